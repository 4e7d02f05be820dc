"""Who recovers which dead call, and when."""

import itertools

import pytest
import trio

from tests.support.bank import eventually
from tests.support.crashes import Remains, dead_booking, hanging, leave_dead
from tests.support.faults import at_a_pause, before_each_write, fail_once, leaves_it, skip_time
from tests.support.parking import ask_later, pay
from tests.support.scripts import BOOK, HI, PAY
from tests.support.shop import parked
from tests.support.trips import Ledger, said, statuses
from tests.support.world import booking, by_round, die_during
from trio_agents import (
    Agent,
    Calls,
    CommitUnknownError,
    CompensationError,
    Listener,
    ModelError,
    StoreError,
    UsageError,
    tool,
)
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def test_an_agent_recovers_before_its_first_call(file, world):
    async with die_during(hanging(file.store(), [world.book], booking("x")), conversation="c"):
        pass
    async with file.store() as store:
        agent = world.trip(store)
        await agent.run("again", conversation="c")
    assert world.standing == ["a", "b", "c"]
    assert statuses(agent.model.requests[0].messages) == ["undone"]


async def test_a_dead_calls_turn_is_stored_before_the_next_on_its_conversation(place, world):
    async with place.store() as store:
        agent = Agent(by_round("Hello."), tools=[world.book], store=store)
        await agent.recover()
        dying = hanging(place.store(), [world.book], booking("x"))
        async with die_during(dying, conversation="c"):
            pass
        await agent.run("again", conversation="c")
        assert statuses(agent.model.requests[0].messages) == ["undone"]
        assert (world.standing, (await store.read("c"))[-1].text) == ([], "Hello.")


@pytest.mark.parametrize("at_write", [1, 2, 3])
async def test_a_new_turn_waits_for_the_worker_that_undoes_its_conversations_dead_call(
    place, world, monkeypatch, at_write
):
    async def held(*arguments):
        if next(writes) == at_write:
            started.set()
            await may_end.wait()
        await write(*arguments)

    await leave_dead(place, world, conversation="c")
    started, may_end, writes, model = (
        trio.Event(),
        trio.Event(),
        itertools.count(1),
        ScriptedModel("hi"),
    )
    at_a_pause(monkeypatch, may_end.set)
    async with place.store() as ours, place.store() as theirs, trio.open_nursery() as nursery:
        write, theirs.write = theirs.write, held
        nursery.start_soon(world.trip(theirs).recover)
        await started.wait()
        await Agent(model, tools=[world.book], store=ours).run("go", conversation="c")
        may_end.set()
    assert statuses(model.requests[0].messages) == ["undone"]


async def test_recovery_goes_on_in_the_background(file, world, nursery):
    async with file.store() as store:
        nursery.start_soon(lambda: world.trip(store).keep_recovering(every=0.01))
        async with die_during(hanging(file.store(), [world.book], booking("a"))):
            pass
        with trio.fail_after(20):
            while await Calls(store).list():
                await trio.sleep(0.01)
                assert len(world.lines("unbook")) <= 1
        nursery.cancel_scope.cancel()
    assert world.standing == []


@pytest.mark.parametrize("expired", [False, True])
async def test_recovery_leaves_a_resumable_call_until_it_expires(file, world, expired):
    store = file.store(resumable_for=0 if expired else 60)
    agent = Agent(by_round(booking("a"), Pause(1000)), tools=[world.book], store=store)
    async with die_during(agent, call_id="id"):
        pass
    async with file.store() as store:
        report = await world.trip(store).recover()
        assert (len(report.undone), len(report.waiting)) == (expired, not expired)
        assert (await world.trip(store).abandon("id")).state == "undone"
    assert world.lines("unbook") == world.lines("book")


async def test_an_agent_looks_for_dead_calls_again_only_when_one_expires(file, monkeypatch):
    async def calls(*arguments, **options):
        looks.append(None)
        return await look(*arguments, **options)

    looks, ledger = [], Ledger()
    async with (await dead_booking(file, call_id="id")).store() as store:
        look, store.calls = store.calls, calls
        agent = Agent(HI, tools=[ledger.book], store=store)
        for seconds, expected in [(0, (1, [])), (60, (1, [])), (3600, (2, ["a"]))]:
            skip_time(monkeypatch, seconds)
            await agent.run("go")
            assert (len(looks), ledger.undone) == expected


@pytest.mark.parametrize("last", [PAY, ModelError("down")], ids=["approval", "on_failure"])
async def test_a_call_that_parked_and_expired_is_undone_by_the_next_call(store, monkeypatch, last):
    ledger, model = Ledger(), ScriptedModel(BOOK, last, "hi")
    agent = Agent(
        model, tools=[ledger.book, pay], store=store, approver=ask_later, on_failure=ask_later
    )
    await parked(agent)
    skip_time(monkeypatch, 8 * 86_400)
    await agent.run("go")
    assert ledger.undone == ["a"]


async def test_an_undo_that_could_not_be_recorded_is_made_before_the_next_call(file):
    ledger, model = Ledger(), ScriptedModel(BOOK, ModelError("down"), "hi")
    async with file.store() as store:
        fail_once(store, lambda change: leaves_it(change, "undoing"))
        agent = Agent(model, tools=[ledger.book], store=store)
        with pytest.raises(CompensationError):
            await agent.run("go", call_id="id")
        assert ledger.undone == []
        await agent.run("go")
    assert ledger.undone == ["a"]


async def test_a_recovery_says_how_many_calls_it_undid(file, caplog):
    async with (await dead_booking(file)).store() as store:
        await Agent(HI, tools=[Ledger().book], store=store).recover()
    assert caplog.messages == ["undid 1 calls that had died or expired"]


async def test_a_cancelled_recovery_starts_on_no_further_call(file):
    class Starts(Listener):
        def on_call_start(self, invocation):
            started.append(invocation)

    async def load(calls):
        found = await read(calls)
        scope.cancel()
        return found

    started = []
    async with (await dead_booking(file)).store() as store:
        read, store.load = store.load, load
        with trio.CancelScope() as scope:
            await Agent(HI, tools=[Ledger().book], store=store, listeners=[Starts()]).recover()
    assert (scope.cancelled_caught, started) == (True, [])


async def test_a_cancelled_recovery_finishes_the_call_that_it_has_taken_over(file):
    remains, ledger = await dead_booking(file), Ledger()
    async with remains.store() as store:
        before_each_write(store, lambda change: scope.cancel())
        with trio.CancelScope() as scope:
            await Agent(HI, tools=[ledger.book], store=store).recover()
    assert (scope.cancel_called, ledger.undone, remains.open_rows()) == (True, ["a"], 0)


async def test_a_store_error_ends_a_recovery(file, world):
    async def claim(lease, header):
        raise StoreError("gone")

    await leave_dead(file, world)
    async with file.store() as store:
        store.claim = claim
        with pytest.raises(StoreError, match="gone"):
            await world.trip(store).recover()


async def test_an_empty_record_that_could_not_be_closed_is_left_for_the_next_recovery(file):
    remains = Remains(file)
    async with file.store(resumable_for=0) as store:
        await Agent(ScriptedModel(remains.then("lost")), store=store).run("go", call_id="id")
    async with remains.store() as store:
        fail_once(store, lambda change: True)
        with pytest.raises(StoreError, match="no reply"):
            await (agent := Agent(HI, store=store)).recover()
        await eventually(lambda: Calls(store).list("dead"))
        assert [it.id for it in (await agent.recover()).undone] == ["id"]


@pytest.mark.parametrize("conversation", [None, "s"])
async def test_a_compensator_may_make_calls_during_recovery(file, conversation):
    def build(store):
        @tool
        async def book() -> str:
            """Book."""
            return "booked"

        @book.compensate
        async def apologise(result):
            await Agent(ScriptedModel("sorry"), tools=[book], store=store).run(
                "x", conversation="s"
            )

        return book

    store = file.store()
    async with die_during(
        hanging(store, [build(store)], tool_call("book")), conversation=conversation
    ):
        pass
    async with file.store() as store:
        await Agent(ScriptedModel("hi"), tools=[build(store)], store=store).run("hello")
        assert said(await store.read("s")) == "sorry"


async def test_an_agent_cannot_abandon_the_call_of_another(file):
    async with file.store() as store:
        await parked(
            Agent(by_round(PAY), name="ours", tools=[pay], store=store, approver=ask_later)
        )
        with pytest.raises(UsageError, match="belongs to the agent named 'ours'"):
            await Agent(HI, name="theirs", store=store).abandon("id")
        assert (await Calls(store).get("id")).state == "parked"


async def test_a_record_that_a_failed_write_left_open_is_closed_by_a_later_call(file, world):
    async def later(lease, change):
        waiting.append((lease, change))

    waiting = []
    async with file.store() as store:
        fail_once(store, lambda it: it.append, CommitUnknownError)
        write_later, store.write_later = store.write_later, later
        agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
        with pytest.raises(CommitUnknownError):
            await agent.run("go", conversation="c")
        await agent.run("hi", model=HI)  # The store has not released the record yet.
        assert world.standing == ["a"]
        for lease, change in waiting:
            await write_later(lease, change)
        await eventually(lambda: Calls(store).list("dead"))
        await agent.run("hi", model=HI)
    assert (world.standing, file.open_rows()) == ([], 0)


async def test_a_compensator_that_raises_in_a_recovery_gives_one_line_of_log(file, caplog):
    async with (await dead_booking(file)).store() as store:
        agent = Agent(HI, tools=[Ledger(undo_fails=["a"]).book], store=store)
        for _ in range(2):
            [record] = (await agent.recover()).unsettled
    [message] = caplog.messages
    assert (record.id in message, "cannot unbook a" in message) == (True, True)
