"""Promise 13: a call is one worker's, and a former owner can only add a late result."""

import pytest
import trio

from tests.support.crashes import dead_booking, hanging, leave_dead
from tests.support.faults import at_a_pause, take_for_dead
from tests.support.outages import two_rounds
from tests.support.scripts import HI, charge_tool
from tests.support.trips import Ledger, statuses
from tests.support.world import booking, by_round, die_during
from trio_agents import (
    Agent,
    BusyError,
    Calls,
    ClaimLostError,
    CompensationError,
    Limits,
    RecoveryReport,
)
from trio_agents.testing import ScriptedModel, tool_call


async def test_a_live_call_is_left_alone_and_a_dead_one_is_known_at_once(place, world):
    async with place.store() as theirs, place.store() as ours:
        agent = hanging(theirs, [world.book], booking("a"))
        async with die_during(agent, conversation="c"):
            assert await world.trip(ours).recover() == RecoveryReport()
            assert [record.state for record in await Calls(ours).list()] == ["running"]
        [record] = (await world.trip(ours).recover()).undone
        assert (record.conversation, record.tools[0].state) == ("c", "undone")
        assert len(world.lines("unbook")) == 1
        assert statuses(await ours.read("c")) == ["undone"]


async def test_each_dead_call_goes_to_one_of_many_workers(place, world):
    async with die_during(hanging(place.store(), [world.book], booking("a")), calls=60):
        pass
    reports = []

    async def recover():
        async with place.store() as store:
            reports.append(await world.trip(store).recover())

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(recover)
    assert sum(len(report.undone) for report in reports) == 60
    assert sorted(world.lines("unbook")) == sorted(world.lines("book"))


async def test_a_worker_that_another_was_quicker_than_reports_nothing(file, caplog):
    async def late_claim(lease, header):
        await Agent(HI, tools=[ledger.book], store=other).recover()
        caplog.clear()
        return await claim(lease, header)

    remains, ledger = await dead_booking(file), Ledger()
    async with remains.store() as store, remains.store() as other:
        claim, store.claim = store.claim, late_claim
        report = await Agent(HI, tools=[ledger.book], store=store).recover()
    assert (report.undone, report.unsettled, caplog.messages) == ([], [], [])
    assert ledger.undone == ["a"]


async def test_a_worker_that_has_lost_its_claim_undoes_nothing(place, world):
    async def cut_off():
        async with place.store() as other:
            await take_for_dead(other)
            assert (await world.trip(other).recover()).undone

    async with place.store() as store:
        with pytest.raises(CompensationError) as caught:
            await two_rounds(world, store, cut_off).run("go", conversation="c")
        assert statuses(await store.read("c")) == ["undone"]
    assert isinstance(caught.value.__cause__, ClaimLostError)
    assert len(world.lines("unbook")) == 1


@pytest.mark.parametrize("state", ["undone", "resumable"])
async def test_a_call_that_loses_the_race_for_its_id_gets_the_winners_result(file, world, state):
    async def claim_late(lease, header):
        seen.set()
        await won.wait()
        return await claim(lease, header)

    async def lose():
        results.append(await world.trip(ours).run("go", call_id="id"))

    seen, won = trio.Event(), trio.Event()
    await leave_dead(file, world, call_id="id")
    async with file.store() as ours, file.store() as theirs, trio.open_nursery() as nursery:
        if state == "undone":
            await world.trip(theirs).abandon("id")
        results, claim, ours.claim = [], ours.claim, claim_late
        nursery.start_soon(lose)
        await seen.wait()
        result = await world.trip(theirs).run("go", call_id="id")
        won.set()
    assert [(it.messages, it.replayed) for it in results] == [(result.messages, True)]
    assert [item for item, _ in world.lines("book")].count("c") == 1


@pytest.mark.parametrize("how", ["abandon", "run"])
async def test_a_live_call_is_waited_for_with_pauses(file, monkeypatch, how):
    async def wait() -> str:
        started.set()
        await may_end.wait()
        return "waited"

    started, may_end = trio.Event(), trio.Event()
    at_a_pause(monkeypatch, may_end.set)
    async with file.store() as store, trio.open_nursery() as nursery:
        agent = Agent(by_round(tool_call("wait"), "ok"), tools=[wait], store=store)
        nursery.start_soon(lambda: agent.run("go", call_id="id"))
        await started.wait()
        with trio.fail_after(10):
            if how == "abandon":
                assert (await agent.abandon("id")).state == "committed"
            else:
                assert (await agent.run("go", call_id="id")).output == "ok"


async def test_a_live_call_outlasts_a_restart_and_is_not_taken_for_dead(
    postgres_server, postgres, world
):
    async def restart():
        await trio.to_thread.run_sync(
            lambda: (postgres_server.stop("immediate"), postgres_server.start())
        )
        async with postgres.store(restart_grace=60) as other:
            assert not (await world.trip(other).recover()).undone

    async with postgres.store(restart_grace=60) as store:
        result = await two_rounds(world, store, restart).run("go", conversation="c")
        assert await store.read("c") == list(result.messages)
    assert (world.standing, postgres.open_rows()) == (["a"], 0)


@pytest.mark.parametrize("lost", ["headers", "conversations"])
async def test_a_claim_that_a_server_crash_drops_fails_the_call_with_nothing_left(
    postgres, world, lost
):
    class Crash:
        async def shape(self, messages, invocation):
            if len(messages) == 1:  # Nothing has been flushed yet.
                postgres.sql(f"DELETE FROM trio_agents_{lost}")
            return messages

    async with postgres.store() as store:
        with pytest.raises(ClaimLostError):
            await world.trip(store, window=Crash()).run("go", conversation="c", call_id="id")
        assert world.standing == []
        await world.trip(store).run("go", conversation="c", call_id="id")
    assert world.standing == ["a", "b", "c"]


async def test_no_tool_starts_under_a_claim_that_was_lost(place, world):
    async with place.store() as store, place.store() as other:
        agent = two_rounds(world, store, lambda: take_for_dead(other), booking("b"))
        with pytest.raises(CompensationError) as caught:
            await agent.run("go")
    assert (type(caught.value.__cause__), world.standing) == (ClaimLostError, ["a"])


@pytest.mark.parametrize("when_unknown", [False, True])
@pytest.mark.parametrize("recovered", ["before it", "after it", "by its former owner"])
async def test_a_former_owners_late_result_is_undone(place, recovered, when_unknown):
    async def behave():
        await take_for_dead(theirs)
        if recovered == "before it":
            await other.recover()
        return "charged"

    charge, refunds = charge_tool(behave, when_unknown=when_unknown)
    async with place.store() as ours, place.store() as theirs:
        agent = Agent(ScriptedModel(tool_call("charge"), "hi"), tools=[charge], store=ours)
        other = Agent(HI, tools=[charge], store=theirs)
        with pytest.raises(CompensationError):
            await agent.run("go", conversation="c")
        assert "charged" not in refunds
        await (agent.run("hi") if recovered == "by its former owner" else other.recover())
        assert statuses(await ours.read("c")) == ["undone"]
    # Before the result came, the doubt could only be settled without it.
    assert refunds == [None] * (when_unknown and recovered == "before it") + ["charged"]
    assert place.open_rows() == 0


async def test_a_late_result_stands_if_the_new_owner_ran_the_tool_again_and_committed(place):
    async def behave():
        if not started.is_set():
            started.set()
            await committed.wait()
        return "charged"

    async def take_over():
        await started.wait()
        await take_for_dead(theirs)
        await other.resume("id")
        committed.set()

    started, committed = trio.Event(), trio.Event()
    charge, refunds = charge_tool(behave, idempotent=True)
    model = by_round(tool_call("charge"), "Done.")
    async with place.store() as ours, place.store() as theirs, trio.open_nursery() as nursery:
        other = Agent(model, tools=[charge], store=theirs)
        nursery.start_soon(take_over)
        with pytest.raises(CompensationError):
            await Agent(model, tools=[charge], store=ours).run("go", call_id="id")
        await other.recover()
        assert (await Calls(ours).get("id")).state == "committed"
    assert (refunds, place.open_rows()) == ([], 0)


@pytest.mark.parametrize("held", ["call_id", "conversation"])
async def test_the_wait_for_another_worker_has_a_limit(place, world, held):
    async with (
        place.store() as store,
        die_during(hanging(place.store(), [world.book], booking("a")), **{held: "x"}),
    ):
        with pytest.raises(BusyError, match=r"0\.02 s"):
            await Agent(HI, store=store, limits=Limits(wait_timeout=0.02)).run("go", **{held: "x"})
        assert world.standing == ["a"]
