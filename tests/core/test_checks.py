"""Guardrails, moderation, approval, listeners and blocking components."""

import time

import pytest
import trio

from tests.support.openai_chat import answer
from tests.support.server import reply, serve
from tests.support.trips import MODES, Ledger, assert_valid, by_events, by_run, said
from trio_agents import (
    Agent,
    Allow,
    AssistantMessage,
    BlockingComponentError,
    ChatRequest,
    ChatResponse,
    DefinitionError,
    Deny,
    Edit,
    InputRejectedError,
    Limits,
    Listener,
    ModelError,
    OutputRejectedError,
    Usage,
    UsageError,
    offload,
    tool,
)
from trio_agents.deltas import PartialThinking
from trio_agents.guardrails import Reject, Reprompt, Retry, Rewrite
from trio_agents.providers import OpenAIChat
from trio_agents.routing import Limiter
from trio_agents.testing import (
    LoopStalledError,
    Pause,
    ScriptedModel,
    cancellation_sweep,
    no_stalls,
    tool_call,
)

BOOK = tool_call("book", item="a")


def verdicts(*queued):
    pending = list(queued)

    async def guardrail(text, context):
        await trio.lowlevel.checkpoint()
        return pending.pop(0) if pending else None

    return guardrail


class SlowModerator:
    def __init__(self, verdict):
        self.verdict = verdict

    async def moderate(self, message):
        await trio.sleep(5)
        return self.verdict


@pytest.mark.parametrize("mode", MODES)
class TestInEveryMode:
    async def test_rewritten_input_is_all_that_is_sent_or_stored(self, mode):
        model = ScriptedModel("ok")
        agent = Agent(model, input_guardrails=[verdicts(Rewrite("card [hidden]"))])
        await mode(agent, "card 4111", [], conversation="c")
        assert "4111" not in repr((model.requests, await agent.store.read("c")))

    async def test_rejected_input_is_never_stored(self, mode):
        agent = Agent(ScriptedModel(), input_guardrails=[verdicts(Reject("rude"))])
        with pytest.raises(InputRejectedError, match="rude"):
            await mode(agent, "go", [], conversation="c")
        assert await agent.store.read("c") == []

    async def test_only_text_that_passed_is_read_or_stored_and_no_tool_reruns(self, mode):
        ledger, received = Ledger(), []
        model = ScriptedModel(["secret", BOOK], "secret 1", "secret 2", ["sec", "ret 3"])
        check = verdicts(Retry(), Reprompt("Be discreet."), Rewrite("clean"))
        agent = Agent(model, tools=[ledger.book], output_guardrails=[check])
        result = await mode(agent, "go", received, conversation="c")
        assert result.output == said(await agent.store.read("c")) == "clean"
        assert (received, ledger.ran) == ([] if mode is by_run else ["clean"], ["a"])
        assert model.requests[1].messages == model.requests[2].messages
        assert [m.text for m in model.requests[3].messages[-2:]] == ["secret 2", "Be discreet."]

    @pytest.mark.parametrize("check", [[Reject("no")], [Retry()] * 3])
    async def test_rejected_output_undoes(self, mode, check):
        ledger, received = Ledger(), []
        model = ScriptedModel(BOOK, *["secret"] * 3)
        agent = Agent(model, tools=[ledger.book], output_guardrails=[verdicts(*check)])
        with pytest.raises(OutputRejectedError):
            await mode(agent, "go", received, conversation="c")
        assert (ledger.undone, received, said(await agent.store.read("c"))) == (["a"], [], "")

    @pytest.mark.parametrize("verdict", [None, Reject("hate")])
    async def test_moderation_runs_beside_the_round_and_holds_it(
        self, mode, verdict, autojump_clock
    ):
        ledger, received, asked_at = Ledger(), [], []
        model = ScriptedModel(lambda _: asked_at.append(trio.current_time()) or ["hi", BOOK], "ok")
        agent = Agent(model, tools=[ledger.book], moderation=SlowModerator(verdict))
        if verdict is None:
            assert (await mode(agent, "go", received)).output == "ok"
        else:
            with pytest.raises(InputRejectedError):
                await mode(agent, "go", received, conversation="c")
            assert (ledger.ran, received, await agent.store.read("c")) == ([], [], [])
        assert (asked_at, trio.current_time()) == ([0], 5)

    async def test_sweep_with_every_check(self, mode, autojump_clock):
        async def approve(request):
            await trio.lowlevel.checkpoint()
            return Allow()

        async def scenario(point):
            ledger, result = Ledger(), None
            ledger.book.approval = True
            agent = Agent(
                ScriptedModel(BOOK, "secret", "clean"),
                tools=[ledger.book],
                input_guardrails=[verdicts()],
                output_guardrails=[verdicts(Retry())],
                moderation=SlowModerator(None),
                approver=approve,
            )
            with point:
                result = await mode(agent, "go", [], conversation="c")
            assert_valid(history := await agent.store.read("c"))
            assert "secret" not in repr(history)
            assert ledger.standing == (["a"] if result else [])

        assert await cancellation_sweep(scenario) > 20


async def test_no_event_carries_text_that_has_not_passed():
    model = ScriptedModel(["secret", BOOK], [PartialThinking("secret"), "secret"])
    agent = Agent(model, tools=[Ledger().book], output_guardrails=[verdicts(Rewrite("clean"))])
    async with agent.stream("go") as events:
        *before, final = [event async for event in events]
    assert "secret" not in repr(before)
    assert final.result.output == "clean"


async def test_a_guardrail_may_ask_the_model():
    async def judge(text, context):
        return None if await context.ask(f"Polite? {text}") == "yes" else Reject("rude")

    model = ScriptedModel(["Hello.", Usage(1, 1)], ["yes", Usage(2, 2)])
    assert (await Agent(model, output_guardrails=[judge]).run("go")).usage == Usage(3, 3)


@pytest.mark.parametrize("side", ["input_guardrails", "output_guardrails"])
async def test_what_is_no_verdict_does_not_pass(side):
    with pytest.raises(UsageError, match="no verdict"):
        await Agent(ScriptedModel("ok"), **{side: [verdicts(False)]}).run("go")


@pytest.mark.parametrize(
    ("amount", "decision", "paid", "told"),
    [
        (5, None, [5], "5"),
        (50, Allow(), [50], "50"),
        (50, Edit({"amount": 20}), [20], 'changed the arguments to {"amount":20}'),
        (50, Deny("Too much."), [], "Too much."),
        (50, False, [], "denied"),
    ],
)
async def test_approval(amount, decision, paid, told):
    payments = []

    @tool(approval=lambda arguments: arguments["amount"] > 10)
    async def pay(amount: int) -> int:
        payments.append(amount)
        return amount

    async def approver(request):
        assert request.call.arguments == {"amount": 50}
        return decision

    with pytest.raises(DefinitionError, match="approver"):
        Agent(ScriptedModel(), tools=[pay])
    model = ScriptedModel(tool_call("pay", amount=amount), "ok")
    await by_events(Agent(model, tools=[pay], approver=approver, eager_tools=True), "go", [])
    assert payments == paid
    assert told in model.requests[1].messages[-1].text


def recorder(*, chunks=False, fails=False):
    log = []

    def hook(name):
        def record(self, invocation, *details):
            log.append(name.removeprefix("on_"))
            if fails:
                raise RuntimeError("listener")

        return record

    names = [name for name in vars(Listener) if name.startswith("on_")]
    skipped = {"on_model"} | (set() if chunks else {"on_chunk"})
    return type("Recorder", (Listener,), {n: hook(n) for n in names if n not in skipped})(), log


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fails", [False, True])
async def test_listeners_see_everything_and_break_nothing(mode, fails, caplog):
    ledger, (listener, log) = Ledger(), recorder(fails=fails)

    async def plain() -> str:
        await Agent(ScriptedModel(BOOK, "in"), tools=[ledger.book]).run("inner")

    agent = Agent(
        ScriptedModel(tool_call("plain"), ModelError("x")), tools=[plain], listeners=[listener]
    )
    with pytest.raises(ModelError):
        await mode(agent, "go", [])
    inner = "call_start request response tool_start tool_end request response provisional"
    assert " ".join(log) == (
        f"call_start request response tool_start {inner} tool_end "
        "request request_failed undo_start undo_end call_end error call_end"
    )
    assert (ledger.undone, "listener" in caplog.text) == (["a"], fails)


@pytest.mark.parametrize(("chunks", "streaming"), [(True, True), (True, False), (False, True)])
async def test_a_listener_for_chunks_makes_run_stream(chunks, streaming):
    listener, log = recorder(chunks=chunks)
    busy = reply({}, 429, {"retry-after-ms": "1"})
    async with (
        serve(busy, answer("ok")) as server,
        OpenAIChat("m", base_url=server.url, streaming=streaming) as model,
    ):
        await Agent(model, listeners=[listener]).run("go")
    assert server.requests[1].json.get("stream", False) == (chunks and streaming)
    assert ("chunk" in log, log.count("retry")) == (chunks, 1)


class BlockingModel:
    def chat(self, request):
        return ChatResponse(AssistantMessage("ok"))


class BlockingStore:
    def __init__(self):
        self.messages = []

    def read(self, conversation):
        return self.messages

    def add(self, conversation, messages):
        self.messages += messages


def blocking_guardrail(text, context):
    return Rewrite(text.upper())


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"model": BlockingModel()}, r"BlockingModel\.chat"),
        ({"store": BlockingStore()}, r"BlockingStore\.read"),
        ({"input_guardrails": [blocking_guardrail]}, "blocking_guardrail"),
    ],
)
def test_a_blocking_component_is_refused(parts, named):
    with pytest.raises(BlockingComponentError, match=f"{named}.*offload"):
        Agent(**{"model": ScriptedModel(), **parts})


@pytest.mark.parametrize("mode", MODES)
async def test_offloaded_components_work(mode):
    store, guardrails = BlockingStore(), [offload(blocking_guardrail)]
    agent = Agent(offload(BlockingModel()), store=offload(store), output_guardrails=guardrails)
    await mode(agent, "go", [], conversation="c")
    assert [message.text for message in store.messages] == ["go", "OK"]


async def test_the_component_that_stalls_the_loop_is_named():
    class Sluggish(Listener):
        def on_request(self, invocation, request):
            time.sleep(0.4)

    with pytest.raises(LoopStalledError, match=r"Sluggish\.on_request"), no_stalls(0.1):
        await Agent(ScriptedModel("ok"), listeners=[Sluggish()]).run("go")


@pytest.mark.parametrize("option", ["input_guardrails", "output_guardrails"])
async def test_guardrails_from_a_generator_are_applied(option):
    agent = Agent(ScriptedModel("ok"), **{option: iter([verdicts(Reject("rude"))])})
    with pytest.raises((InputRejectedError, OutputRejectedError)):
        await agent.run("go")


@pytest.mark.parametrize("mode", MODES)
async def test_a_moderator_may_ask_the_agents_own_limited_model(mode, autojump_clock):
    class Judge:
        async def moderate(self, message):
            await trio.sleep(1)
            await model.chat(ChatRequest([message]))

    model = Limiter(ScriptedModel(["fi", "ne"], repeat=True), concurrency=1)
    with trio.fail_after(60):
        assert (await mode(Agent(model, moderation=Judge()), "go", [])).output == "fine"


@pytest.mark.parametrize("buffer", [1, 100])
async def test_held_text_is_read_at_the_verdict_and_before_the_models_error(buffer, autojump_clock):
    class Slow:
        async def moderate(self, message):
            await trio.sleep(2)

    async def read(*script):
        agent = Agent(ScriptedModel(script), moderation=Slow(), limits=Limits(buffer=buffer))
        async with agent.stream_text("go") as pieces:
            async for piece in pieces:
                seen.append((piece, trio.current_time()))

    seen = []
    await read("a", "b", Pause(9), "c")
    assert [piece for piece, _ in seen] == ["a", "b", "c"]
    assert seen[1][1] == 2
    seen.clear()
    with pytest.raises(ModelError, match="down"):
        await read("a", ModelError("down"))
    assert [piece for piece, _ in seen] == ["a"]
