"""Promise 8: nothing happens before entry, and a slow reader holds only so much."""

import pytest
import trio
import trio.testing

from tests.support.scripts import BOOK
from tests.support.trips import Ledger, said
from trio_agents import (
    Agent,
    AuthenticationError,
    ChatChunk,
    Image,
    Limits,
    ModelError,
    SlowConsumerError,
    ToolContext,
    UsageError,
    events,
    tool,
)
from trio_agents.testing import Pause, ScriptedModel, tool_call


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


async def test_a_buffered_read_checks_for_cancellation():
    got = []
    with trio.CancelScope() as scope:
        async with Agent(ScriptedModel(ChatChunk(["a", "b", "c"]))).stream_text("go") as pieces:
            async for piece in pieces:
                got.append(piece)
                scope.cancel()
    assert got == ["a"]


async def test_a_read_can_time_out_and_the_call_goes_on(autojump_clock):
    async with Agent(ScriptedModel(["a", Pause(5), "b"])).stream_text("go") as pieces:
        await anext(pieces)
        with trio.move_on_after(1):
            await anext(pieces)
        assert [piece async for piece in pieces] == ["b"]
    assert pieces.output == "ab"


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


async def test_the_size_of_the_buffer_bounds_text_that_comes_piece_by_piece(autojump_clock):
    read, agent = [], Agent(ScriptedModel(["word"] * 100), limits=Limits(buffer_bytes=40))
    with pytest.raises(SlowConsumerError):
        async with agent.stream_text("go") as pieces:
            await trio.sleep(99)
            async for piece in pieces:
                read.append(piece)
    assert len(read) == 10


async def test_a_tools_image_counts_against_the_buffer(autojump_clock):
    async def look() -> Image:
        return Image(bytes(900), "image/png")

    model = ScriptedModel(tool_call("look"), "ok")
    async with Agent(model, tools=[look], limits=Limits(buffer_bytes=500)).stream("go"):
        await trio.sleep(1)
        assert model.open_streams == 1


@pytest.mark.parametrize("inside", [False, True])
async def test_progress_counts_against_the_buffer_from_a_sub_agent_too(inside, autojump_clock):
    async def work(context: ToolContext) -> None:
        for _ in range(50):
            await context.progress({"text": "x" * 1000})
            reported.append(None)

    reported, limits = [], Limits(buffer_bytes=2000)
    agent = Agent(ScriptedModel(tool_call("work")), tools=[work], limits=limits)
    if inside:
        model = ScriptedModel(tool_call("help", task="x"))
        agent = Agent(model, tools=[agent.as_tool("help")], limits=limits)
    async with agent.stream("go"):
        await trio.sleep(1)
        assert len(reported) == (5 if inside else 2)


async def test_room_that_one_producer_leaves_goes_to_the_next(autojump_clock):
    async def work(context: ToolContext) -> None:
        await trio.sleep(2)
        await context.progress(None)
        reported.append(None)
        await trio.sleep(9)

    reported, model = [], ScriptedModel([tool_call("work")] * 9, "ok")
    async with Agent(model, tools=[work], limits=Limits(buffer=4)).stream("go") as events:
        with trio.move_on_after(1):
            async for _ in events:
                pass
        await trio.sleep(2)
        assert len(reported) == 4
        for _ in range(3):
            await anext(events)
        await trio.sleep(1)
        assert len(reported) == 7


async def test_reading_one_large_event_lets_every_waiting_tool_go_on(autojump_clock):
    sent = []

    @tool(read_only=True)
    async def report(size: int, delay: int, context: ToolContext) -> None:
        await trio.sleep(delay)
        await context.progress("x" * size)
        sent.append(trio.current_time())
        await trio.sleep(20)

    calls = [tool_call("report", size=size, delay=2 + (size < 9)) for size in (900, 1, 1, 1)]
    agent = Agent(ScriptedModel(calls), tools=[report], limits=Limits(buffer_bytes=500))
    async with agent.stream("go") as events:
        with trio.move_on_after(1):
            async for _ in events:
                pass
        await trio.sleep(4)
        await anext(events)
        await trio.sleep(5)
    assert sent == [2, 5, 5, 5]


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
