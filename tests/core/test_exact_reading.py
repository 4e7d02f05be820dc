"""Details of streams, and of a stopped call's history, that a small change would break unseen."""

import signal

import pytest
import trio
import trio.testing

from tests.support.trips import MODES, Ledger, by_events, said
from trio_agents import (
    Agent,
    ChatChunk,
    Citation,
    Image,
    Limits,
    ModelError,
    ToolContext,
    tool,
)
from trio_agents.deltas import Finish, PartialThinking, TextEnd, ThinkingEnd, ToolCallDelta
from trio_agents.events import CompleteToolCall
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, tool_call

BOOK = tool_call("book", item="a")
DOWN = ModelError("down")


async def plain() -> None:
    await trio.sleep(9)


def test_limits_are_named_and_a_stream_that_was_not_entered_has_no_turn():
    assert Limits(rounds=3).rounds == 3
    with pytest.raises(TypeError):
        Limits(3)
    assert Agent(ScriptedModel()).stream("go").messages == []


async def test_a_call_in_a_cancelled_scope_runs_no_hook():
    asked = []
    with trio.CancelScope() as scope:
        scope.cancel()
        await Agent(ScriptedModel("ok"), system=asked.append).run("go")
    assert asked == []


@pytest.mark.parametrize("by", ["finishing", "leaving"])
async def test_nothing_is_read_after(by, autojump_clock):
    ledger = Ledger()
    agent = Agent(ScriptedModel(BOOK, [ChatChunk(["a", "b"]), Pause(9)]), tools=[ledger.book])
    async with agent.stream("go") as events:
        await trio.sleep(1)
        await anext(events)
        if by == "finishing":
            await events.finish()
            assert [event async for event in events] == []
    assert [event async for event in events] == []


async def test_finishing_drops_the_news_of_what_it_had_to_undo(autojump_clock):
    ledger = Ledger()

    async def delegate() -> None:
        await Agent(ScriptedModel(BOOK, "ok"), tools=[ledger.book]).run("go")
        await trio.sleep(9)

    async with Agent(ScriptedModel(tool_call("delegate")), tools=[delegate]).stream("go") as events:
        await trio.sleep(1)
        await events.finish()
        assert [event async for event in events] == []
    assert ledger.undone == ["a"]


async def test_an_inner_streams_reader_gets_no_text_once_the_outer_call_stops(autojump_clock):
    read = []

    @tool
    async def relay() -> None:
        inner = Agent(ScriptedModel([ChatChunk(["a", "b"]), Pause(99)]), tools=[])
        async with inner.stream_text("go") as pieces:
            async for piece in pieces:
                read.append(piece)
                await trio.sleep(2)

    @relay.compensate(when_unknown=True)
    async def nothing(result): ...

    with trio.move_on_after(1):
        await Agent(ScriptedModel(tool_call("relay")), tools=[relay]).run("go")
    assert read == ["a"]


async def test_a_failure_lets_go_a_tool_that_waits_to_report_progress(autojump_clock):
    ended = []

    @tool
    async def chatter(context: ToolContext) -> None:
        for number in range(9):
            await context.progress(number)
        ended.append(trio.current_time())

    @chatter.compensate
    async def nothing(result): ...

    model = ScriptedModel([tool_call("chatter"), Pause(1), DOWN])
    with pytest.raises(ModelError):
        async with Agent(model, tools=[chatter], limits=Limits(buffer=6)).stream("go"):
            await trio.sleep(9)
    assert ended == [1]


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


async def test_a_tools_image_counts_against_the_buffer(autojump_clock):
    async def look() -> Image:
        return Image(bytes(900), "image/png")

    model = ScriptedModel(tool_call("look"), "ok")
    async with Agent(model, tools=[look], limits=Limits(buffer_bytes=500)).stream("go"):
        await trio.sleep(1)
        assert model.open_streams == 1


async def test_a_cut_off_round_completes_no_tool_call():
    async def ping() -> None: ...

    script = ScriptedModel([ChatChunk([ToolCallDelta(0, "", "1", "ping"), Finish("length")])])
    async with Agent(script, tools=[ping], accept_incomplete=True).stream("go") as events:
        assert [event async for event in events if type(event) is CompleteToolCall] == []


@pytest.mark.parametrize(
    ("concurrency", "calls"), [(None, [tool_call("plain"), BOOK]), (1, [BOOK, tool_call("plain")])]
)
async def test_a_safe_tool_starts_early_if_it_need_not_wait_its_turn(
    concurrency, calls, autojump_clock
):
    ledger, limits = Ledger(), Limits(tool_concurrency=concurrency)
    agent = Agent(ScriptedModel([*calls, Pause(9)]), tools=[plain, ledger.book], limits=limits)
    async with agent.stream("go"):
        await trio.sleep(1)
        assert ledger.booked == ["a"]


async def test_history_tells_a_tool_that_was_cut_short_from_one_that_never_began(autojump_clock):
    model = ScriptedModel(["Looking.", tool_call("plain"), tool_call("plain")])
    agent = Agent(model, tools=[plain], limits=Limits(tool_concurrency=1))
    with trio.move_on_after(1):
        await by_events(agent, "go", [], conversation="c")
    _, asked, first, second = await agent.store.read("c")
    assert ("partly run" in first.text, "did nothing" in second.text) == (True, True)
    assert not asked.interrupted


async def test_a_stopped_answer_keeps_its_citations_and_drops_its_thinking(autojump_clock):
    cited = (Citation("https://example.com"),)
    steps = [PartialThinking("Hm."), ThinkingEnd("signed"), "Yes.", TextEnd(cited), Pause(9)]
    agent = Agent(ScriptedModel(steps))
    with trio.move_on_after(1):
        await by_events(agent, "go", [], conversation="c")
    [part] = (await agent.store.read("c"))[-1].parts
    assert (part.text, part.citations) == ("Yes.", cited)


async def test_a_reader_who_is_cancelled_before_a_failures_text_leaves_it_unstored(autojump_clock):
    agent = Agent(ScriptedModel(["a", "b", DOWN]))
    with trio.CancelScope() as scope, pytest.raises(ModelError):
        await read_one_then(agent, scope.cancel)
    assert said(await agent.store.read("c")) == "a"


async def read_one_then(agent, stop):
    async with agent.stream_text("go", conversation="c") as pieces:
        await anext(pieces)
        await trio.sleep(1)
        stop()
        with trio.CancelScope(shield=True):
            await trio.sleep(1)
            assert await anext(pieces, None) is None


async def test_a_read_that_begins_during_the_commit_is_not_cancelled(autojump_clock):
    class SlowStore(MemoryStore):
        async def add(self, conversation, messages):
            await trio.sleep(5)

    agent = Agent(ScriptedModel(["a", Pause(99)]), store=SlowStore())
    async with agent.stream_text("go", conversation="c") as pieces, trio.open_nursery() as nursery:
        await anext(pieces)
        nursery.start_soon(pieces.finish)
        await trio.sleep(1)
        with trio.move_on_after(1) as scope:
            assert await anext(pieces, None) is None
    assert (scope.cancelled_caught, pieces.committed) == (False, True)


def test_ctrl_c_in_a_tool_interrupts_a_block_that_is_not_reading():
    async def interrupt() -> None:
        raise KeyboardInterrupt

    async def main():
        async with Agent(ScriptedModel(tool_call("interrupt")), tools=[interrupt]).stream("go"):
            await trio.sleep(99)

    clock = trio.testing.MockClock(autojump_threshold=0)
    with pytest.raises(KeyboardInterrupt):
        trio.run(main, clock=clock)
    assert clock.current_time() == 0


@pytest.mark.parametrize("mode", MODES)
def test_ctrl_c_in_a_cancelled_commit_is_raised_with_its_note(mode):
    class Interrupted(MemoryStore):
        async def add(self, conversation, messages):
            scope.cancel()

    class AfterTheCommit(trio.abc.Instrument):
        def task_exited(self, task):
            if task.name == "trio_agents call":
                signal.raise_signal(signal.SIGINT)

    async def main():
        with scope:
            await mode(Agent(ScriptedModel("ok"), store=Interrupted()), "go", [], conversation="c")

    scope = trio.CancelScope()
    with pytest.raises(KeyboardInterrupt) as caught:
        trio.run(main, instruments=[AfterTheCommit()])
    assert "had committed" in caught.value.__notes__[0]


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
