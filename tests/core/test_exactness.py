"""Details that a small change to the runtime would break unseen."""

import gc
import threading
import weakref

import pytest
import trio
import trio.testing

from tests.support.trips import MODES, Ledger
from trio_agents import (
    Agent,
    AssistantMessage,
    CallStoppedError,
    ChatChunk,
    ChatResponse,
    Content,
    LimitError,
    Limits,
    Listener,
    ModelError,
    SlowConsumerError,
    ToolContext,
    ToolTimeoutError,
    Usage,
    tool,
)
from trio_agents.deltas import Finish, ToolCallDelta
from trio_agents.events import CompleteToolCall, RetrievedContents
from trio_agents.rag import Retrieval
from trio_agents.testing import Pause, ScriptedModel, tool_call

BOOK = tool_call("book", item="a")


async def test_the_token_limit_itself_is_allowed():
    agent = Agent(ScriptedModel(["ok", Usage(5, 5)], repeat=True))
    assert (await agent.run("go", limits=Limits(tokens=10))).output == "ok"
    with pytest.raises(LimitError):
        await agent.run("go", limits=Limits(tokens=9))


async def test_a_call_that_a_tool_begins_in_its_grace_never_starts(autojump_clock):
    inner = ScriptedModel("unasked")

    @tool
    async def delegate() -> None:
        await trio.sleep(2)
        with pytest.raises(CallStoppedError):
            await Agent(inner).run("late")

    @delegate.compensate
    async def nothing(result): ...

    with trio.move_on_after(1):
        await Agent(ScriptedModel(tool_call("delegate")), tools=[delegate]).run("go")
    assert not inner.requests


async def test_a_task_that_outlives_a_call_makes_calls_of_its_own(nursery):
    inner, outer_is_over, done = Agent(ScriptedModel("in")), trio.Event(), trio.Event()

    async def later():
        await outer_is_over.wait()
        await inner.run("late", conversation="i")
        done.set()

    await Agent(ScriptedModel("ok"), system=lambda _: nursery.start_soon(later) or "s").run("go")
    outer_is_over.set()
    await done.wait()
    assert len(await inner.store.read("i")) == 2


async def test_a_threads_timeout_stops_and_undoes_the_call_inside_it(mock_clock):
    ledger = Ledger()

    def stall(request):
        mock_clock.jump(2)
        return Pause(1000)

    @tool(timeout=1)
    def delegate() -> None:
        Agent(ScriptedModel(BOOK, stall), tools=[ledger.book]).run_sync("inner")

    with pytest.raises(ToolTimeoutError):
        await Agent(ScriptedModel(tool_call("delegate")), tools=[delegate]).run("go")
    assert ledger.undone == ["a"]


@pytest.mark.parametrize("steps", range(6))
async def test_text_that_was_on_its_way_is_not_read_after_stop(steps, autojump_clock):
    async def stop():
        await trio.sleep(1)
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        read.append("stop")
        pieces.cancel()

    read, agent = [], Agent(ScriptedModel(["a", Pause(1), "late", Pause(99)]))
    async with agent.stream_text("go") as pieces, trio.open_nursery() as nursery:
        nursery.start_soon(stop)
        async for piece in pieces:
            read.append(piece)
    assert read[-1] == "stop"


async def test_no_round_starts_after_a_cancellation_that_a_hook_did_not_notice():
    asked = []

    class Eager:
        async def chat(self, request):
            asked.append(request)
            return ChatResponse(AssistantMessage("ok"))

    with trio.CancelScope() as scope:
        await Agent(Eager(), system=lambda _: scope.cancel() or "s").run("go")
    assert (scope.cancelled_caught, asked) == (True, [])


async def test_listeners_hear_no_end_of_a_tool_that_never_started(autojump_clock):
    ended, limiter = [], trio.CapacityLimiter(1)

    class Ends(Listener):
        def on_tool_end(self, invocation, execution):
            ended.append(execution)

    def work() -> None: ...

    model = ScriptedModel(tool_call("work"))
    async with limiter:
        with trio.move_on_after(1):
            await Agent(model, tools=[work], listeners=[Ends()], thread_limiter=limiter).run("go")
    assert (len(model.requests), ended) == (1, [])


async def test_the_call_does_not_wait_for_a_thread_that_it_abandons():
    release, finished = threading.Event(), []

    @tool(timeout=0.01)
    def stuck() -> None:
        finished.append(release.wait(5))

    with pytest.raises(ToolTimeoutError):
        await Agent(ScriptedModel(tool_call("stuck")), tools=[stuck]).run("go")
    assert not finished
    release.set()


async def test_later_errors_are_in_the_first_ones_notes():
    async def fail(name: str) -> None:
        try:
            await trio.lowlevel.checkpoint()
        finally:
            raise KeyError(name)

    model = ScriptedModel([tool_call("fail", name="a"), tool_call("fail", name="b")])
    with pytest.raises(KeyError) as caught:
        await Agent(model, tools=[fail]).run("go")
    assert repr(caught.value.other_errors[0]) in caught.value.__notes__[0]


async def test_passages_are_a_streams_first_event():
    async def find(query):
        return [Content("a passage")]

    async with Agent(ScriptedModel("ok"), retrieval=Retrieval([find])).stream("go") as events:
        assert await anext(events) == RetrievedContents((Content("a passage"),))


async def test_finishing_between_rounds_gives_the_last_text_that_was_read(autojump_clock):
    agent = Agent(ScriptedModel(["Booking.", BOOK], Pause(99)), tools=[Ledger().book])
    async with agent.stream_text("go") as pieces:
        await anext(pieces)
        await trio.sleep(1)
        assert (await pieces.finish()).output == "Booking."


async def test_no_tool_starts_after_a_cancellation_that_its_approver_did_not_notice():
    ledger = Ledger()
    ledger.book.approval = True

    async def approver(request):
        scope.cancel()
        return True

    with trio.CancelScope() as scope:
        await Agent(ScriptedModel(BOOK), tools=[ledger.book], approver=approver).run("go")
    assert (scope.cancelled_caught, ledger.ran) == (True, [])


async def test_a_call_with_no_arguments_is_complete_at_the_rounds_end():
    async def ping() -> None: ...

    model = ScriptedModel([ToolCallDelta(0, "", "id", "ping"), tool_call("nope")], "ok")
    async with Agent(model, tools=[ping]).stream("go") as events:
        names = [event.call.name async for event in events if isinstance(event, CompleteToolCall)]
    assert sorted(names) == ["nope", "ping"]
    assert [execution.name for execution in events.result.tool_executions] == ["ping", "nope"]


async def test_history_says_whose_effect_was_undone():
    ledger = Ledger()
    helper = Agent(ScriptedModel(BOOK, "ok"), tools=[ledger.book]).as_tool("helper")
    model = ScriptedModel(
        tool_call("book", item="b"), tool_call("helper", task=""), ModelError("x")
    )
    agent = Agent(model, tools=[ledger.book, helper])
    with pytest.raises(ModelError):
        await agent.run("go", conversation="c")
    history = await agent.store.read("c")
    assert history[2].text.startswith("This call was undone")
    assert history[4].text.startswith("What this call did through book was undone")


async def test_finishing_inside_a_cancelled_scope_keeps_nothing():
    ledger = Ledger()
    async with Agent(ScriptedModel(BOOK, "ok"), tools=[ledger.book]).stream_text("go") as pieces:
        await anext(pieces)
        with trio.CancelScope() as scope:
            scope.cancel()
            await pieces.finish()
    assert (pieces.committed, ledger.undone) == (False, ["a"])


async def test_a_tool_that_waits_to_report_progress_is_let_go_at_once(autojump_clock):
    @tool
    async def chatter(context: ToolContext) -> None:
        for number in range(9):
            await context.progress(number)

    @chatter.compensate
    async def nothing(result): ...

    agent = Agent(ScriptedModel(tool_call("chatter")), tools=[chatter], limits=Limits(buffer=6))
    async with agent.stream("go"):
        await trio.sleep(1)
    assert trio.current_time() == 1


class Heavy:
    """Stands for what a call holds: its dependencies, files and results."""


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("inner", [None, "by hand", "as a tool"])
@pytest.mark.parametrize("conversation", [None, "c"])
async def test_a_finished_call_is_freed_without_the_cycle_collector(mode, inner, conversation):
    async def delegate(task: str, context: ToolContext) -> None:
        await helper.run(task, dependencies=context.dependencies)

    helper = Agent(ScriptedModel(BOOK, "ok"), tools=[Ledger().book], listeners=[Listener()])
    tools = [Ledger().book, helper.as_tool("delegate") if inner == "as a tool" else delegate]
    agent = Agent(
        ScriptedModel(tool_call("delegate", task="x") if inner else BOOK, "ok"), tools=tools
    )
    gc.disable()
    try:
        held = weakref.ref(heavy := Heavy())
        await mode(agent, "go", [], dependencies=heavy, conversation=conversation)
        del heavy
        await trio.lowlevel.checkpoint()
        assert held() is None
    finally:
        gc.enable()


async def test_an_accepted_cut_off_waits_for_the_tools_that_had_started(autojump_clock):
    ledger = Ledger(seconds=3)
    agent = Agent(ScriptedModel([BOOK, Pause(1), Finish("length")]), tools=[ledger.book])
    result = await MODES[2](agent, "go", [], accept_incomplete=True)
    assert (result.messages[-1].text, ledger.standing) == ("booked a", ["a"])


async def test_a_stopped_round_stores_only_the_tool_calls_that_started(autojump_clock):
    async def plain() -> None: ...

    model = ScriptedModel([BOOK, tool_call("plain"), Pause(99)])
    agent = Agent(model, tools=[Ledger().book, plain])
    async with agent.stream("go") as events:
        await trio.sleep(1)
    assert [call.name for call in events.messages[1].tool_calls] == ["book"]


async def test_the_size_of_the_buffer_bounds_text_that_comes_piece_by_piece(autojump_clock):
    read, agent = [], Agent(ScriptedModel(["word"] * 100), limits=Limits(buffer_bytes=40))
    with pytest.raises(SlowConsumerError):
        async with agent.stream_text("go") as pieces:
            await trio.sleep(99)
            async for piece in pieces:
                read.append(piece)
    assert len(read) == 10


async def test_a_model_that_never_checks_for_cancellation_is_read_no_further():
    class Restless(ScriptedModel):
        chunks = 0

        def stream(self, request):
            return self

        def __aiter__(self):
            return self

        async def __anext__(self):
            self.chunks += 1
            scope.cancel()
            return ChatChunk("a")

    model = Restless()
    with trio.CancelScope() as scope:
        await MODES[2](Agent(model), "go", [])
    assert model.chunks == 1


async def test_a_cancellation_in_one_tool_keeps_the_next_in_line_from_starting():
    ledger = Ledger()

    async def stop() -> None:
        scope.deadline = trio.current_time()

    model = ScriptedModel([tool_call("stop"), BOOK])
    with trio.CancelScope() as scope:
        await Agent(model, tools=[stop, ledger.book], limits=Limits(tool_concurrency=1)).run("go")
    assert (scope.cancelled_caught, ledger.ran) == (True, [])
