"""`cancel`, `finish` and leaving the block."""

import pytest
import trio
import trio.testing

from tests.support.scripts import BOOK
from tests.support.trips import Ledger, statuses
from trio_agents import Agent, CallStoppedError, ChatChunk, ModelError
from trio_agents.events import ToolCompensated
from trio_agents.testing import Pause, ScriptedModel, tool_call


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


async def test_finishing_between_rounds_gives_the_last_text_that_was_read(autojump_clock):
    agent = Agent(ScriptedModel(["Booking.", BOOK], Pause(99)), tools=[Ledger().book])
    async with agent.stream_text("go") as pieces:
        await anext(pieces)
        await trio.sleep(1)
        assert (await pieces.finish()).output == "Booking."


async def test_finishing_undoes_only_what_a_cut_off_tool_left(autojump_clock):
    ledger = Ledger()

    async def delegate() -> None:
        await Agent(ScriptedModel(tool_call("book", item="b"), "ok"), tools=[ledger.book]).run("in")
        await trio.sleep_forever()

    agent = Agent(ScriptedModel(BOOK, tool_call("delegate")), tools=[ledger.book, delegate])
    async with agent.stream("go") as events:
        await trio.sleep(1)
        result = await events.finish()
    assert (ledger.standing, statuses(result.messages)) == (["a"], ["ok", "undone"])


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


async def test_stop_after_a_failure_shows_the_undoing_and_logs_the_error(caplog):
    agent = Agent(ScriptedModel(BOOK, ModelError("down")), tools=[Ledger().book])
    async with agent.stream("go") as events:
        await trio.testing.wait_all_tasks_blocked()
        events.cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert [type(event) async for event in events] == [ToolCompensated]
    assert "down" in caplog.text


async def test_finishing_a_failed_or_cancelled_stream_raises():
    async with Agent(ScriptedModel(["a", ModelError("down")])).stream_text("go") as pieces:
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(ModelError):
            await pieces.finish()
    async with Agent(ScriptedModel("a")).stream_text("go") as pieces:
        pieces.cancel()
        with pytest.raises(CallStoppedError):
            await pieces.finish()


async def test_a_shielded_reader_never_takes_a_stopped_call_for_a_whole_one():
    with trio.CancelScope() as scope:
        async with Agent(ScriptedModel(["a", Pause(99)])).stream_text("go") as pieces:
            await anext(pieces)
            scope.cancel()
            with trio.CancelScope(shield=True), pytest.raises(CallStoppedError):
                await anext(pieces)
    assert scope.cancelled_caught
