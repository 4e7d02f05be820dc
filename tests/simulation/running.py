"""Runs one program with some faults. The ledger is watched from inside, to find each fact."""

import logging

import pytest
import trio
import trio.testing

from tests.simulation.cluster import FAULTS, Cluster, here
from tests.simulation.links import Database
from tests.simulation.users import Users
from trio_agents._ledger import history, records, storing
from trio_agents._runtime.log import Log


def _view(ledger):
    """All that is ever asked of a ledger."""
    return (
        list(records.tool_records(ledger, {})),
        [history.turn(call) for call in ledger.calls.values()],
        [
            (step := ledger.next_step(key)) and getattr(step, "round", step).number
            for key in ledger.calls
        ],
        [
            [run.key for run in runs]
            for runs in (ledger.to_undo(), ledger.to_act(), ledger.waiting())
        ],
    )


@pytest.fixture(autouse=True)
def each_fact_is_a_moment(monkeypatch):
    """After each fact, a ledger that is replayed from stored facts must equal the live one."""
    add, unequal = Log.add, []

    def watched(log, fact):
        add(log, fact)
        if (worker := here.get()) is None:
            return
        if worker.cluster.compares:
            replayed = vars(log.ledger).setdefault("replayed", [])
            replayed += map(storing.fact_to_data, log.ledger.facts[len(replayed) :])
            if _view(storing.replay("", replayed, persistent=True)) != _view(log.ledger):
                unequal.append(fact)
        worker.cluster.moment(f"{type(fact).__name__} {fact.key}")

    monkeypatch.setattr(Log, "add", watched)
    # Trio's own switch, which its Hypothesis plug-in uses too.
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    logging.disable()
    yield
    logging.disable(logging.NOTSET)
    assert not unequal


async def _tick():
    """The clock jumps while a thread waits for the CPU, so keep its jumps short."""
    while True:  # noqa: ASYNC110
        await trio.sleep(0.01)


async def _simulate(program, connect, faults, compares=False):
    async with trio.open_nursery() as nursery:
        cluster = Cluster(program, connect, faults, nursery)
        cluster.compares = compares
        try:
            if program.has_threads:
                nursery.start_soon(_tick)
            with trio.fail_after(60):
                await Users(cluster, program.random).run()
        except BaseException as error:
            error.add_note("\n".join([repr(program), *cluster.moments]))
            raise
        nursery.cancel_scope.cancel()
    return cluster.moments


async def _simulate_on(place, program, faults):
    stores = []
    try:
        return await _simulate(program, lambda: stores.append(place.store()) or stores[-1], faults)
    finally:
        for store in stores:
            await store.aclose()


def simulate(program, faults, *, compares=False, place=None):
    """Gives its moments. With no threads and no real database, it is repeatable."""
    database = Database()
    clock = trio.testing.MockClock(autojump_threshold=0.0005 if program.has_threads else 0)
    trio._core._run._r.seed(program.seed)
    try:
        if place is not None:
            return trio.run(_simulate_on, place, program, faults)
        return trio.run(_simulate, program, lambda: database, faults, compares, clock=clock)
    except BaseException as error:
        error.add_note(f"seed {program.seed}, faults {faults}")
        raise


def faults_for(random, moments, kinds=FAULTS):
    first = random.randrange(moments)
    later = [first + random.randrange(1, 40) for _ in range(random.choice([0, 0, 1, 2]))]
    return {at: random.choice(kinds) for at in [first, *later]}
