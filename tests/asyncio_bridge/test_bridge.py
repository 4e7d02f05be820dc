import asyncio
import contextvars
import threading
import time

import pytest
import trio

from tests.asyncio_bridge.support import BOOK, FOREVER, Seats, in_asyncio
from tests.support.openai_chat import answer
from tests.support.server import serve
from tests.support.trips import MODES, Ledger, assert_valid, said, statuses
from trio_agents import (
    Agent,
    CompensationError,
    DefinitionError,
    Limits,
    ModelError,
    SlowConsumerError,
    ToolContext,
    ToolTimeoutError,
    UsageError,
    offload,
    tool,
)
from trio_agents.asyncio import AsyncioAgent, enter_in_trio, on_asyncio, run_in_trio
from trio_agents.events import FinalResponse, PartialResponse, ToolCompensated, ToolProgress
from trio_agents.providers import OpenAIChat
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call


def history_of(agent):
    return run_in_trio(agent.agent.store.read, "c")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", [False, True])
@in_asyncio
async def test_a_call_happens_wholly_or_is_undone(mode, fault):
    async def call(outcome):
        seats, received = Seats(), []
        last = ["All ", ModelError("down") if fault else "done."]
        model = ScriptedModel(["One. ", BOOK, tool_call("book", item="b")], last)
        agent = AsyncioAgent(model, tools=[seats.book])
        outcome += seats, received, agent
        outcome.append(await mode(agent, "go", received, conversation="c"))

    async def scenario(point):
        outcome = []
        try:
            with point:  # It cancels the asyncio task.
                await on_asyncio(call)(outcome)
        except ModelError:
            assert fault
        if not outcome:
            return
        seats, received, agent, *result = outcome
        history = await agent.agent.store.read("c")
        assert_valid(history)
        assert agent.agent.model.open_streams == 0
        if result:
            assert (sorted(seats.booked), seats.undone) == (["a", "b"], [])
            assert history == list(result[0].messages)
        else:
            assert sorted(seats.undone) == sorted(seats.booked)
            assert "ok" not in statuses(history)
            assert said(history) == "".join(received)

    assert await run_in_trio(cancellation_sweep, scenario) > 10


@pytest.mark.parametrize("keep", [False, True])
@in_asyncio
async def test_stopping_or_finishing_at_any_point(keep):
    async def read(outcome):
        seats = Seats()
        agent = AsyncioAgent(ScriptedModel(["a", BOOK], ["b", "c"]), tools=[seats.book])
        pieces = agent.stream_text("go")
        outcome += seats, pieces
        async with pieces:
            await anext(pieces)
            await pieces.finish() if keep else pieces.cancel()
            assert [piece async for piece in pieces] == []
        outcome.append("left the block")

    async def scenario(point):
        outcome = []
        with point:
            await on_asyncio(read)(outcome)
        if outcome:
            seats, pieces, *left = outcome
            assert pieces.committed == bool(keep and left)
            assert seats.undone == ([] if pieces.committed else seats.booked)

    assert await run_in_trio(cancellation_sweep, scenario) > 5


@in_asyncio
async def test_partial_values_commit_only_in_the_read_that_ends_them():
    async def read(outcome):
        seats = Seats()
        agent = AsyncioAgent(ScriptedModel(BOOK, ['{"value": [1, ', "2]}"]), tools=[seats.book])
        stream = agent.stream("go", output=list[int])
        outcome += seats, stream
        async with stream:
            outcome.append([list(value) async for value in stream.partial_values()])

    async def scenario(point):
        outcome = []
        with point:
            await on_asyncio(read)(outcome)
        if outcome:
            seats, stream, *values = outcome
            assert values == ([[[1], [1, 2]]] if stream.committed else [])
            assert seats.undone == ([] if stream.committed else seats.booked)

    assert await run_in_trio(cancellation_sweep, scenario) > 5


@pytest.mark.parametrize("mode", MODES)
@in_asyncio
async def test_cancelling_again_and_again_cuts_neither_grace_nor_undo(mode):
    seats = Seats(seconds=0.02)
    agent = AsyncioAgent(ScriptedModel(BOOK, FOREVER), tools=[seats.book])
    task = asyncio.create_task(mode(agent, "go", []))
    await seats.started.wait()
    while task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(0.002)
    assert task.cancelled()
    assert seats.booked == seats.undone == ["a"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seats_options", [{"undo_fails": True}, {"seconds": 3600}])
@in_asyncio
async def test_what_was_not_undone_is_raised_instead_of_the_cancellation(mode, seats_options):
    seats = Seats(**seats_options)
    model = ScriptedModel(BOOK, FOREVER)
    agent = AsyncioAgent(model, tools=[seats.book], limits=Limits(grace=0.02))
    task = asyncio.create_task(mode(agent, "go", []))
    await seats.started.wait()
    task.cancel()
    with pytest.raises(CompensationError, match="book"):
        await task
    assert len(asyncio.all_tasks()) <= 2


@pytest.mark.parametrize("by_timeout", [False, True])
@in_asyncio
async def test_a_cancellation_during_the_commit_lands_after_the_result(by_timeout):
    writing, results, timeouts = asyncio.Event(), [], []
    may_write = asyncio.Event()

    class Store(MemoryStore):
        @on_asyncio
        async def add(self, conversation, messages):
            writing.set()
            await may_write.wait()

    async def call():
        async with asyncio.timeout(None) as timeout:
            timeouts.append(timeout)
            agent = AsyncioAgent(ScriptedModel("done"), store=Store())
            results.append(await agent.run("go", conversation="c"))
        await asyncio.sleep(0.01)

    task = asyncio.create_task(call())
    await writing.wait()
    timeouts[0].reschedule(0) if by_timeout else task.cancel()
    await asyncio.sleep(0.01)
    may_write.set()
    await asyncio.wait([task])
    assert results[0].output == "done"
    assert task.cancelled() != by_timeout


def test_the_end_of_the_program_leaves_a_running_tool_its_grace():
    async def main():
        seats = Seats(seconds=0.02)
        agent = AsyncioAgent(ScriptedModel(BOOK, FOREVER), tools=[seats.book])
        task = asyncio.create_task(agent.run("go"))
        await seats.started.wait()
        return seats, task

    seats, task = asyncio.run(main())
    assert task.cancelled()
    assert seats.booked == seats.undone == ["a"]


@in_asyncio
async def test_stop_shows_the_undo_and_history_has_only_what_was_read():
    seats = Seats()
    agent = AsyncioAgent(ScriptedModel(BOOK, ["a", "b", "c"]), tools=[seats.book])
    after = []
    async with agent.stream("go", conversation="c") as events:
        while not isinstance(await anext(events), PartialResponse):
            pass
        await asyncio.sleep(0.02)
        events.cancel()
        after += [event async for event in events]
    assert [type(event) for event in after] == [ToolCompensated]
    assert not events.committed
    assert said(await history_of(agent)) == said(events.messages) == "a"


@pytest.mark.parametrize("leave", ["break", "raise", "finish"])
@in_asyncio
async def test_only_the_reader_commits_however_fast_the_model(leave):
    seats = Seats()
    agent = AsyncioAgent(ScriptedModel(BOOK, ["a", "b"]), tools=[seats.book])
    try:
        async with agent.stream_text("go", conversation="c") as pieces:
            await anext(pieces)
            await asyncio.sleep(0.02)
            if leave == "raise":
                raise ZeroDivisionError
            if leave == "finish":
                assert (await pieces.finish()).output == "a"
                assert [piece async for piece in pieces] == []
    except ZeroDivisionError:
        assert leave == "raise"
    assert pieces.committed == (not seats.undone) == (leave == "finish")
    assert said(await history_of(agent)) == "a"


@in_asyncio
async def test_a_read_that_times_out_loses_nothing():
    agent = AsyncioAgent(ScriptedModel(["a", Pause(0.05), "b"]))
    got = []
    async with agent.stream_text("go") as pieces:
        while not pieces.committed:
            try:
                async with asyncio.timeout(0.01):
                    got.append(await anext(pieces, ""))
            except TimeoutError:
                pass
    assert "".join(got) == pieces.output == "ab"


@in_asyncio
async def test_a_slow_reader_holds_the_model_back():
    words = [f"{number} " for number in range(600)]
    agent = AsyncioAgent(ScriptedModel(words, repeat=True), limits=Limits(buffer=8))
    async with agent.stream_text("go") as pieces:
        assert [piece async for piece in pieces] == words
    got = []
    with pytest.raises(SlowConsumerError):
        limits = Limits(buffer=8, slow_consumer_timeout=0.02)
        async with agent.stream_text("go", limits=limits) as pieces:
            while agent.agent.model.open_streams:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            async for piece in pieces:
                got.append(piece)
    assert got == words[: len(got)] and len(got) <= 24


@in_asyncio
async def test_hooks_run_on_the_callers_loop_with_its_context():
    user, seen, here = contextvars.ContextVar("user"), [], threading.get_ident()

    def note(what):
        seen.append((what, user.get(), threading.get_ident() == here))

    @tool(approval=True)
    async def look(context: ToolContext) -> str:
        note("tool")
        await context.progress("half")
        return "ok"

    def plain() -> str:
        note("plain")
        return "ok"

    async def approve(request):
        note("approver")
        return True

    async def system(invocation):
        note("system")
        return "Be brief."

    async def choose(invocation):
        note("tools")
        return [look, offload(plain)]

    model = ScriptedModel(tool_call("look"), tool_call("plain"), "done")
    agent = AsyncioAgent(model, tools=choose, approver=approve, system=system)
    user.set("ada")
    stream = agent.stream("go")
    user.set("someone else")
    async with stream:
        events = [event async for event in stream]
    assert [event.progress for event in events if isinstance(event, ToolProgress)] == ["half"]
    assert isinstance(events[-1], FinalResponse)
    names = ["system", "tools", "approver", "tool", "plain"]
    assert seen == [(name, "ada", name != "plain") for name in names]


@pytest.mark.parametrize("how", ["as_tool", "awaited"])
@in_asyncio
async def test_an_inner_call_is_undone_with_the_outer(how):
    seats = Seats()
    inner = AsyncioAgent(ScriptedModel(BOOK, "ok"), tools=[seats.book])

    async def helper(task: str) -> str:
        return (await inner.run(task)).output

    model = ScriptedModel(tool_call("helper", task="x"), ModelError("down"))
    outer = AsyncioAgent(model, tools=[inner.as_tool("helper") if how == "as_tool" else helper])
    with pytest.raises(ModelError):
        await outer.run("go")
    assert seats.booked == seats.undone == ["a"]


@in_asyncio
async def test_a_tools_timeout_cancels_its_task():
    @tool(timeout=0.01)
    async def wait() -> None:
        await asyncio.sleep(3600)

    began = time.monotonic()
    with pytest.raises(ToolTimeoutError):
        await AsyncioAgent(ScriptedModel(tool_call("wait")), tools=[wait]).run("go")
    assert time.monotonic() - began < 30 and len(asyncio.all_tasks()) <= 2


@in_asyncio
async def test_a_trio_agent_over_real_sockets():
    ledger, replies = Ledger(), [answer(calls=[("book", {"item": "a"})]), answer("do", "ne")]
    async with (
        enter_in_trio(serve(*replies)) as server,
        enter_in_trio(OpenAIChat("m", base_url=server.url)) as model,
    ):
        agent = AsyncioAgent.wrap(Agent(model, tools=[ledger.book]))
        async with agent.stream_text("go") as pieces:
            assert [piece async for piece in pieces] == ["do", "ne"]
        assert (await agent.run("again")).output == "done"
    assert ledger.standing == ["a"]


@in_asyncio
async def test_a_failure_before_the_first_chunk_is_raised_on_entry():
    with pytest.raises(ModelError, match="bad key"):
        async with AsyncioAgent(ScriptedModel(ModelError("bad key"))).stream("go"):
            pytest.fail("the block ran")


async def test_using_it_from_trio_says_what_is_wrong():
    with pytest.raises(UsageError, match="asyncio loop"):
        await AsyncioAgent(ScriptedModel("hi")).run("go")
    with pytest.raises(UsageError, match="wrap"):
        AsyncioAgent(Agent(ScriptedModel()))
    with pytest.raises(UsageError, match="made from asyncio"):
        await on_asyncio(trio.sleep)(0)


@in_asyncio
async def test_partial_values():
    agent = AsyncioAgent(ScriptedModel(['{"value": [1, ', "2, ", "3]}"]))
    async with agent.stream("Count", output=list[int]) as stream:
        values = [list(value) async for value in stream.partial_values()]
    assert values == [[1], [1, 2], [1, 2, 3]] and stream.output == [1, 2, 3]
    async with AsyncioAgent(ScriptedModel("text")).stream_text("Go") as stream:
        with pytest.raises(UsageError, match="need a type"):
            stream.partial_values()


def test_wrap_takes_only_an_agent():
    with pytest.raises(DefinitionError, match="not ScriptedModel"):
        AsyncioAgent.wrap(ScriptedModel())
