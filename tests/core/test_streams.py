"""Promises 6 to 9: what is read, what is stored, and when tools start."""

import contextvars

import pytest
import trio
import trio.testing

from tests.support.trips import MODES, Ledger, assert_valid, said, statuses
from trio_agents import (
    Agent,
    AssistantMessage,
    AuthenticationError,
    CallStoppedError,
    ChatChunk,
    ChatResponse,
    IncompleteAnswerError,
    Limits,
    ModelError,
    ModelSettings,
    SlowConsumerError,
    Thinking,
    ToolCall,
    ToolContext,
    UsageError,
    events,
    tool,
)
from trio_agents.deltas import Finish, PartialThinking, RawEvent, ThinkingEnd, ToolCallDelta
from trio_agents.testing import Pause, ScriptedModel, tool_call

BOOK = tool_call("book", item="a")


async def test_events_come_in_order():
    async def work(context: ToolContext) -> str:
        await context.progress(0.5)
        return "worked"

    first = [PartialThinking("hm"), "On it.", RawEvent("x", {}), tool_call("work")]
    async with Agent(ScriptedModel(first, ["", "Done."]), tools=[work]).stream("go") as stream:
        seen = [event async for event in stream]
    assert [type(event).__name__ for event in seen] == [
        *("PartialThinking", "PartialResponse", "RawEvent", "PartialToolCall", "CompleteToolCall"),
        *("IntermediateResponse", "BeforeToolExecution", "ToolProgress", "AfterToolExecution"),
        *("PartialResponse", "PartialResponse", "FinalResponse"),
    ]
    assert seen[-3] == events.PartialResponse("")
    assert seen[-1].result.output == stream.output == "Done."
    assert [execution.result for execution in stream.result.tool_executions] == ["worked"]


async def test_a_stream_is_cold_and_each_entry_is_a_new_call():
    model = ScriptedModel("a", "b")
    stream = Agent(model).stream_text("go")
    await trio.testing.wait_all_tasks_blocked()
    with pytest.raises(UsageError, match="async with"):
        aiter(stream)
    assert not model.requests
    for expected in "ab":
        async with stream:
            assert [piece async for piece in stream] == [expected]


async def test_entry_waits_for_the_first_chunk_and_raises_there(autojump_clock):
    agent = Agent(ScriptedModel([Pause(3), "a", Pause(9)], AuthenticationError("bad key")))
    async with agent.stream("go"):
        assert trio.current_time() == 3
    with pytest.raises(AuthenticationError):
        async with agent.stream("go"):
            pytest.fail("it was entered")


async def test_context_is_captured_when_the_method_is_called():
    who = contextvars.ContextVar("who")

    def whoami() -> str:
        return who.get()

    who.set("early")
    stream = Agent(ScriptedModel(tool_call("whoami"), "ok"), tools=[whoami]).stream("go")
    who.set("late")
    async with stream:
        async for _ in stream:
            pass
    assert stream.result.tool_executions[0].result == "early"


async def test_a_reader_that_stops_one_read_short_has_not_committed():
    ledger = Ledger()
    agent = Agent(ScriptedModel(BOOK, ["All ", "done."]), tools=[ledger.book])
    async with agent.stream_text("go", conversation="c") as pieces:
        await trio.testing.wait_all_tasks_blocked()
        assert [await anext(pieces), await anext(pieces)] == ["All ", "done."]
    assert (pieces.committed, ledger.undone) == (False, ["a"])
    assert (await agent.store.read("c"))[-1].interrupted
    with pytest.raises(CallStoppedError):
        _ = pieces.output


async def test_stop_keeps_what_was_read_and_no_half_thinking():
    script = [PartialThinking("plan"), ThinkingEnd("sig"), "So ", BOOK, PartialThinking("half")]
    agent = Agent(ScriptedModel([*script, "unread", Pause(99)]), tools=[Ledger().book])
    async with agent.stream_text("go", conversation="c") as pieces:
        await anext(pieces)
        await trio.testing.wait_all_tasks_blocked()
        pieces.cancel()
        assert [piece async for piece in pieces] == []
    history = await agent.store.read("c")
    assert (said(history), statuses(history), history[1].interrupted) == ("So ", ["undone"], True)
    assert [p for p in history[1].parts if isinstance(p, Thinking)] == [Thinking("plan", "sig")]
    assert pieces.messages == history


async def test_nothing_is_stored_if_nothing_happened():
    agent = Agent(ScriptedModel(["unread", ModelError("down")]))
    with pytest.raises(ModelError):
        await agent.run("go", conversation="c")
    assert await agent.store.read("c") == []


async def test_an_error_comes_after_its_events_but_the_undo_does_not_wait():
    ledger, seen = Ledger(), []
    agent = Agent(ScriptedModel(BOOK, ["x", "y", ModelError("down")]), tools=[ledger.book])
    with pytest.raises(ModelError):
        async with agent.stream("go", conversation="c") as stream:
            await trio.testing.wait_all_tasks_blocked()
            assert ledger.undone == ["a"]
            async for event in stream:
                seen.append(event)
    assert [type(event) for event in seen[-3:]] == [
        *[events.PartialResponse] * 2,
        events.ToolCompensated,
    ]
    assert said(await agent.store.read("c")) == "xy"


async def test_an_error_is_raised_once():
    async with Agent(ScriptedModel(["x", ModelError("down")])).stream_text("go") as pieces:
        await anext(pieces)
        with pytest.raises(ModelError):
            await anext(pieces)
    assert not pieces.committed


async def test_a_read_can_time_out_and_the_call_goes_on(autojump_clock):
    async with Agent(ScriptedModel(["a", Pause(5), "b"])).stream_text("go") as pieces:
        await anext(pieces)
        with trio.move_on_after(1):
            await anext(pieces)
        assert [piece async for piece in pieces] == ["b"]
    assert pieces.output == "ab"


async def test_a_buffered_read_checks_for_cancellation():
    got = []
    with trio.CancelScope() as scope:
        async with Agent(ScriptedModel(ChatChunk(["a", "b", "c"]))).stream_text("go") as pieces:
            async for piece in pieces:
                got.append(piece)
                scope.cancel()
    assert got == ["a"]


@pytest.mark.parametrize(
    ("limits", "held", "seconds"),
    [
        (Limits(), 16_384, 60),
        (Limits(buffer=10, slow_consumer_timeout=0), 10, 0),
        (Limits(buffer_bytes=100), 25, 60),
    ],
)
async def test_a_full_buffer_fails_the_call(limits, held, seconds, autojump_clock):
    undone_at, got = [], []

    @tool
    async def hold() -> str:
        return "held"

    @hold.compensate
    async def release(result):
        undone_at.append(trio.current_time())

    model = ScriptedModel(tool_call("hold"), ChatChunk(["word"] * 20_000))
    with pytest.raises(SlowConsumerError):
        async with Agent(model, tools=[hold], limits=limits).stream_text("go") as pieces:
            await trio.sleep(1000)
            async for piece in pieces:
                got.append(piece)
    assert (len(got), undone_at) == (held, [seconds])


async def test_a_slow_but_steady_reader_loses_nothing(autojump_clock):
    words, got = [str(number) for number in range(40)], []
    agent = Agent(ScriptedModel(ChatChunk(words)), limits=Limits(buffer=8))
    async with agent.stream_text("go") as pieces:
        async for piece in pieces:
            got.append(piece)
            await trio.sleep(50)
    assert got == words


@pytest.mark.parametrize(
    ("kind", "eager", "starts"),
    [("read_only", False, 1), ("undoable", False, 1), ("plain", False, 6), ("plain", True, 1)],
)
async def test_when_a_tool_starts(kind, eager, starts, autojump_clock):
    times = []

    @tool(read_only=kind == "read_only")
    async def work(text: str) -> str:
        times.append(trio.current_time())

    if kind == "undoable":
        work.compensate(lambda result: None)
    half, rest = ToolCallDelta(0, '{"text": "\\"}', "id", "work"), ToolCallDelta(0, '"}')
    model = ScriptedModel([half, Pause(1), rest, Pause(5)], "ok")
    await MODES[1](Agent(model, tools=[work], eager_tools=eager), "go", [])
    assert times == [starts]


@pytest.mark.parametrize(
    ("concurrency", "ends"), [(None, [1, 2, 3]), (1, [3, 5, 6]), (2, [2, 3, 3])]
)
async def test_tool_concurrency(concurrency, ends, autojump_clock):
    ended = []

    async def wait(seconds: int) -> int:
        await trio.sleep(seconds)
        ended.append(trio.current_time())
        return seconds

    model = ScriptedModel([tool_call("wait", seconds=n) for n in (3, 2, 1)], "ok")
    await Agent(model, tools=[wait], limits=Limits(tool_concurrency=concurrency)).run("go")
    assert ended == ends
    assert [message.text for message in model.requests[1].messages[-3:]] == ["3", "2", "1"]


async def test_in_order_means_that_an_early_tool_waits_its_turn():
    ledger = Ledger()

    async def plain() -> str:
        ledger.ran.append("plain")

    model = ScriptedModel([tool_call("plain"), BOOK, "..."], "ok")
    agent = Agent(model, tools=[plain, ledger.book], limits=Limits(tool_concurrency=1))
    await MODES[2](agent, "go", [])
    assert ledger.ran == ["plain", "a"]


async def test_arguments_that_go_on_after_their_end_fail_the_call():
    ledger = Ledger()
    steps = [ToolCallDelta(0, '{"item": "a"}', "id", "book"), "...", ToolCallDelta(0, '{"x": 1}')]
    with pytest.raises(ModelError, match="went on"):
        await MODES[2](Agent(ScriptedModel(steps), tools=[ledger.book]), "go", [])
    assert not ledger.standing


@pytest.mark.parametrize("mode", MODES)
async def test_missing_and_repeated_ids_are_made_distinct(mode):
    calls = [
        ToolCallDelta(at, f'{{"item": "{at}"}}', id, "book") for at, id in enumerate(["", "x", "x"])
    ]
    result = await mode(Agent(ScriptedModel(calls, "ok"), tools=[Ledger().book]), "go", [])
    assert_valid(result.messages)
    assert len({call.id for call in result.messages[1].tool_calls} - {""}) == 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reason", ["length", "content_filter", "refusal"])
async def test_a_cut_off_answer_is_an_error(mode, reason):
    ledger = Ledger()
    cut = ["Half", ToolCall("id", "book", None, '{"item": "b'), Finish(reason)]
    agent = Agent(ScriptedModel(BOOK, cut, repeat=True), tools=[ledger.book])
    with pytest.raises(IncompleteAnswerError) as caught:
        await mode(agent, "go", [], settings=ModelSettings(max_tokens=5))
    assert (caught.value.text, ledger.ran, ledger.undone) == ("Half", ["a"], ["a"])
    result = await mode(agent, "go", [], accept_incomplete=True)
    assert (result.output, result.finish_reason) == ("Half", reason)
    assert_valid(result.messages)


@pytest.mark.parametrize("level", ["model", "agent", "call", None])
async def test_a_token_limit_that_the_caller_set_is_no_error(level):
    at = {level: ModelSettings(max_tokens=5)}
    model = ScriptedModel(["Half", Finish("length")], settings=at.get("model"))
    call = Agent(model, settings=at.get("agent")).run("go", settings=at.get("call"))
    if level is None:
        with pytest.raises(IncompleteAnswerError):
            await call
    else:
        assert (await call).finish_reason == "length"


async def test_a_model_that_cannot_stream_streams_one_chunk():
    class Plain:
        async def chat(self, request):
            return ChatResponse(AssistantMessage("Whole."))

    async with Agent(Plain()).stream_text("go") as pieces:
        assert [piece async for piece in pieces] == ["Whole."]


async def test_finish_keeps_effects_and_what_was_read(autojump_clock):
    ledger = Ledger()
    agent = Agent(ScriptedModel(BOOK, ["Read", " unread", Pause(99)]), tools=[ledger.book])
    async with agent.stream_text("go", conversation="c") as pieces:
        await anext(pieces)
        await trio.sleep(1)
        result = await pieces.finish()
        assert [piece async for piece in pieces] == []
    assert (result.output, result.finish_reason, ledger.standing) == ("Read", "interrupted", ["a"])
    assert await agent.store.read("c") == list(result.messages)


async def test_a_stop_iteration_from_a_tool_is_not_the_end_of_the_stream():
    async def empty() -> str:
        raise StopAsyncIteration

    with pytest.raises(RuntimeError) as caught:
        await MODES[2](Agent(ScriptedModel(tool_call("empty")), tools=[empty]), "go", [])
    assert isinstance(caught.value.__cause__, StopAsyncIteration)


async def test_progress_after_the_commit_goes_nowhere():
    kept = []

    async def keep(context: ToolContext) -> None:
        kept.append(context)

    result = await MODES[1](Agent(ScriptedModel(tool_call("keep"), "ok"), tools=[keep]), "go", [])
    await kept[0].progress("late")
    assert result.output == "ok"


async def test_many_tools_take_turns_on_a_full_buffer(autojump_clock):
    async def work() -> None: ...

    class Steps(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += 1

    model = ScriptedModel([tool_call("work")] * 200, "ok")
    trio.lowlevel.add_instrument(steps := Steps())
    async with Agent(model, tools=[work], limits=Limits(buffer=4)).stream("go") as stream:
        async for _ in stream:
            await trio.sleep(7)
    assert len(stream.result.tool_executions) == 200
    assert steps.count < 200 * 100
