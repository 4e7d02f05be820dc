"""Guardrails and moderation, in every mode."""

import pytest
import trio
import trio.testing

from tests.support.scripts import BOOK
from tests.support.trips import MODES, Ledger, assert_valid, by_events, by_run, said
from trio_agents import (
    Agent,
    Allow,
    InputRejectedError,
    Limits,
    ModelError,
    OutputRejectedError,
    Usage,
    UsageError,
)
from trio_agents.deltas import PartialThinking
from trio_agents.guardrails import Reject, Reprompt, Retry, Rewrite
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep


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


@pytest.mark.parametrize("option", ["input_guardrails", "output_guardrails"])
async def test_guardrails_from_a_generator_are_applied(option):
    agent = Agent(ScriptedModel("ok"), **{option: iter([verdicts(Reject("rude"))])})
    with pytest.raises((InputRejectedError, OutputRejectedError)):
        await agent.run("go")


async def test_an_approver_or_a_moderator_that_gives_no_verdict_lets_nothing_run():
    class Vague:
        async def moderate(self, message):
            return "fine"

    ledger = Ledger()
    with pytest.raises(UsageError, match="no verdict"):
        await Agent(ScriptedModel(BOOK), tools=[ledger.book], moderation=Vague()).run("go")
    ledger.book.approval = True
    with pytest.raises(UsageError, match="approver"):
        await Agent(ScriptedModel(BOOK), tools=[ledger.book], approver=Vague().moderate).run("go")
    assert not ledger.ran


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


async def test_a_stream_is_read_only_so_far_ahead_of_moderation(autojump_clock):
    class Slow:
        async def moderate(self, message):
            await trio.sleep(9)

    model = ScriptedModel(["a", "b", "c"])
    with trio.move_on_after(5):
        async with trio.open_nursery() as nursery:
            agent = Agent(model, moderation=Slow(), limits=Limits(buffer=4))
            nursery.start_soon(by_events, agent, "go", [])
            await trio.sleep(1)
            open_streams = model.open_streams
    assert open_streams == 1
