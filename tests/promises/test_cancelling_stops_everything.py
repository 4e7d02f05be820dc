"""Promise 2: nothing new starts, and only a tool that is unsafe to interrupt gets grace."""

import threading

import pytest
import trio
import trio.testing

from tests.support.scripts import BOOK, book, outer
from tests.support.trips import MODES, Ledger, statuses
from trio_agents import (
    Agent,
    AssistantMessage,
    CallStoppedError,
    ChatChunk,
    ChatResponse,
    CompensationError,
    Limits,
    ModelError,
    ToolContext,
    VisibleToolError,
    tool,
)
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def test_only_a_compensable_tool_gets_grace(autojump_clock):
    ledger, cut_at = Ledger(seconds=4), []

    async def look() -> str:
        try:
            await trio.sleep(4)
        finally:
            cut_at.append(trio.current_time())

    agent = Agent(ScriptedModel([book("a"), tool_call("look")]), tools=[ledger.book, look])
    with trio.move_on_after(1) as scope:
        await agent.run("go", conversation="c")
    assert scope.cancelled_caught
    assert (cut_at, trio.current_time(), ledger.undone) == ([1], 4, ["a"])
    assert statuses(await agent.store.read("c")) == ["undone", "interrupted"]


async def test_a_call_in_a_cancelled_scope_runs_no_hook():
    asked = []
    with trio.CancelScope() as scope:
        scope.cancel()
        await Agent(ScriptedModel("ok"), system=asked.append).run("go")
    assert asked == []


async def test_no_round_starts_after_a_cancellation_that_a_hook_did_not_notice():
    asked = []

    class Eager:
        async def chat(self, request):
            asked.append(request)
            return ChatResponse(AssistantMessage("ok"))

    with trio.CancelScope() as scope:
        await Agent(Eager(), system=lambda _: scope.cancel() or "s").run("go")
    assert (scope.cancelled_caught, asked) == (True, [])


async def test_no_tool_starts_after_a_cancellation_that_its_approver_did_not_notice():
    ledger = Ledger()
    ledger.book.approval = True

    async def approver(request):
        scope.cancel()
        return True

    with trio.CancelScope() as scope:
        await Agent(ScriptedModel(BOOK), tools=[ledger.book], approver=approver).run("go")
    assert (scope.cancelled_caught, ledger.ran) == (True, [])


async def test_a_cancellation_in_one_tool_keeps_the_next_in_line_from_starting():
    ledger = Ledger()

    async def stop() -> None:
        scope.deadline = trio.current_time()

    model = ScriptedModel([tool_call("stop"), BOOK])
    with trio.CancelScope() as scope:
        await Agent(model, tools=[stop, ledger.book], limits=Limits(tool_concurrency=1)).run("go")
    assert (scope.cancelled_caught, ledger.ran) == (True, [])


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


async def test_a_tool_that_declines_in_its_grace_did_nothing(autojump_clock):
    @tool
    async def charge() -> None:
        await trio.sleep(2)
        raise VisibleToolError("declined")

    charge.compensate(lambda result: 1 / 0, when_unknown=True)
    agent = Agent(ScriptedModel(tool_call("charge")), tools=[charge])
    with trio.move_on_after(1):
        await agent.run("go", conversation="c")
    assert (await agent.store.read("c"))[-1].text == "declined"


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


async def test_a_failure_lets_go_a_tool_that_waits_to_report_progress(autojump_clock):
    ended = []

    @tool
    async def chatter(context: ToolContext) -> None:
        for number in range(9):
            await context.progress(number)
        ended.append(trio.current_time())

    @chatter.compensate
    async def nothing(result): ...

    model = ScriptedModel([tool_call("chatter"), Pause(1), ModelError("down")])
    with pytest.raises(ModelError):
        async with Agent(model, tools=[chatter], limits=Limits(buffer=6)).stream("go"):
            await trio.sleep(9)
    assert ended == [1]


@pytest.mark.parametrize("thread_is_free", [False, True])
async def test_a_plain_tool_that_is_stopped_before_its_thread_never_starts(thread_is_free, caplog):
    limiter, ran = trio.CapacityLimiter(1), []

    def work() -> None:
        ran.append(None)

    limiter.acquire_nowait()
    agent = outer(work, thread_limiter=limiter)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(agent.run, "go")
        await trio.testing.wait_all_tasks_blocked()
        if thread_is_free:
            limiter.release()
        nursery.cancel_scope.cancel()
    assert (ran, limiter.borrowed_tokens, caplog.text) == ([], not thread_is_free, "")


class TestThreads:
    async def test_a_thread_is_waited_for_and_its_effect_undone(self):
        started, release, log = threading.Event(), threading.Event(), []

        @tool
        def write() -> str:
            started.set()
            release.wait(10)
            return "written"

        write.compensate(lambda result: log.append((result, threading.current_thread())))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Agent(ScriptedModel(tool_call("write")), tools=[write]).run, "go")
            await trio.to_thread.run_sync(started.wait)
            nursery.cancel_scope.cancel()
            release.set()
        [(result, thread)] = log
        assert (result, thread is threading.current_thread()) == ("written", False)

    async def test_an_overrunning_thread_is_abandoned_and_never_raced(self, caplog):
        release, undone = threading.Event(), []

        @tool
        def write() -> str:
            trio.from_thread.run_sync(scope.cancel)
            release.wait(10)

        write.compensate(undone.append, when_unknown=True)
        agent = Agent(ScriptedModel(tool_call("write")), tools=[write], limits=Limits(grace=0))
        with pytest.raises(CompensationError, match="in doubt"), trio.CancelScope() as scope:
            await agent.run("go")
        release.set()
        assert not undone
        assert "abandoned" in caplog.text

    async def test_a_wait_for_a_thread_is_cancelled_at_once(self, autojump_clock):
        limiter, ran = trio.CapacityLimiter(1), []

        @tool
        def write() -> str:
            ran.append(1)

        write.compensate(ran.append)
        agent = Agent(ScriptedModel(tool_call("write")), tools=[write], thread_limiter=limiter)
        async with limiter:
            with trio.move_on_after(1):
                await agent.run("go", conversation="c")
        assert (trio.current_time(), ran, await agent.store.read("c")) == (1, [], [])
