"""Promise 5: a call has committed if and only if its caller is told so."""

import pytest
import trio
import trio.testing

from tests.support.faults import fail_once, leaves_it
from tests.support.faulty_stores import FaultyStore
from tests.support.outages import until_nothing_is_open
from tests.support.parking import ask_later, pay
from tests.support.scripts import BOOK, PAY, book, booker, raising
from tests.support.shop import parked
from tests.support.trips import MODES, Ledger, assert_valid, statuses
from tests.support.world import booking, by_round
from trio_agents import (
    Agent,
    CallStoppedError,
    CommitUnknownError,
    ModelError,
    StoreError,
    UsageError,
)
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel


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


@pytest.mark.parametrize("mode", MODES)
async def test_cancellation_during_the_commit_is_too_late(mode):
    async def cancel():
        scope.cancel()
        await trio.lowlevel.checkpoint()

    agent, result = Agent(ScriptedModel("Done."), store=FaultyStore(cancel, lands=True)), None
    with trio.CancelScope() as scope:
        result = await mode(agent, "go", [], conversation="c")
    assert result.output == "Done."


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


async def test_after_the_commit_cancel_and_finish_change_nothing():
    async with Agent(ScriptedModel("a")).stream_text("go") as pieces:
        with pytest.raises(UsageError, match="open already"):
            await pieces.__aenter__()
        assert [piece async for piece in pieces] == ["a"]
        pieces.cancel()
        assert (await pieces.finish()).finish_reason == "stop"
    assert [message.text for message in pieces.messages] == ["go", "a"]


async def test_finishing_inside_a_cancelled_scope_keeps_nothing():
    ledger = Ledger()
    async with Agent(ScriptedModel(BOOK, "ok"), tools=[ledger.book]).stream_text("go") as pieces:
        await anext(pieces)
        with trio.CancelScope() as scope:
            scope.cancel()
            await pieces.finish()
    assert (pieces.committed, ledger.undone) == (False, ["a"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("behave", "options", "raised", "standing", "stored"),
    [
        (raising(OSError()), {"lands": False}, OSError, [], ["undone"]),
        (trio.sleep_forever, {"lands": False}, StoreError, [], ["undone"]),
        (raising(OSError()), {"lands": True}, None, ["a"], ["ok"]),
        (raising(OSError()), {"lands": True, "readable": False}, CommitUnknownError, ["a"], ["ok"]),
    ],
)
async def test_a_failed_commit(mode, behave, options, raised, standing, stored, autojump_clock):
    ledger, store, error = Ledger(), FaultyStore(behave, **options), None
    agent = Agent(ScriptedModel(book("a"), "Done."), tools=[ledger.book], store=store)
    try:
        await mode(agent, "go", [], conversation="c")
    except Exception as caught:
        error = type(caught)
    history = await MemoryStore.read(store, "c")
    assert_valid(history)
    assert (error, ledger.standing, statuses(history)) == (raised, standing, stored)


async def test_a_write_is_read_back_although_the_caller_is_cancelled():
    class LosesItsReply(MemoryStore):
        async def add(self, conversation, messages):
            await super().add(conversation, messages)
            scope.cancel()
            raise StoreError("no reply")

    ledger = Ledger()
    with trio.CancelScope() as scope:
        await booker(ledger, store=LosesItsReply()).run("go", conversation="c")
    assert (scope.cancelled_caught, ledger.standing) == (False, ["a"])


@pytest.mark.parametrize("lands", [True, False])
async def test_a_commit_whose_outcome_is_unknown_undoes_nothing_until_recovery_knows(
    place, world, lands
):
    async with place.store() as store:
        fail_once(store, lambda it: it.append, CommitUnknownError, lands=lands)
        agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
        with pytest.raises(CommitUnknownError):
            await agent.run("go", conversation="c")
        assert world.standing == ["a"]
        await until_nothing_is_open(agent)
        assert statuses(await store.read("c")) == ["ok" if lands else "undone"]
        assert world.standing == ["a"] * lands


async def test_an_undo_whose_last_write_has_no_reply_is_not_called_a_commit(file, world):
    async with file.store() as store:
        fail_once(store, lambda it: it.then != "keep", CommitUnknownError, lands=True)
        with pytest.raises(ModelError) as caught:
            await world.trip(store, fails=True).run("go")
    assert [type(error) for error in caught.value.other_errors] == [StoreError]
    assert (world.standing, file.open_rows()) == ([], 0)


async def test_a_call_that_may_or_may_not_have_parked_can_be_resumed(file):
    async with file.store() as store:
        fail_once(store, lambda it: leaves_it(it, "parked"), CommitUnknownError)
        agent = Agent(by_round(PAY), tools=[pay], store=store, approver=ask_later)
        with pytest.raises(CommitUnknownError):
            await agent.run("go", call_id="id")
        with trio.fail_after(10):
            await parked(agent)
