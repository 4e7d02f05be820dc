"""Who has a call: deaths, workers taken for dead, and workers that wait for each other."""

import pytest
import trio

from tests.stores.support import Forwarding
from tests.support.bank import eventually
from tests.support.outages import QUICK, two_rounds, until_nothing_is_open
from tests.support.trips import statuses
from tests.support.world import by_round
from trio_agents import (
    Agent,
    BusyError,
    Calls,
    ClaimLostError,
    CompensationError,
    Limits,
    ReentrantCallError,
    StoreError,
    ToolContext,
    tool,
)
from trio_agents.testing import tool_call


async def is_dead(store):
    return all(record.state != "running" for record in await Calls(store).list())


async def test_a_worker_that_has_lost_its_claim_undoes_nothing(postgres, proxied, proxy, world):
    async def cut_off():
        proxy.go_down()
        await eventually(lambda: is_dead(other))
        assert (await world.trip(other).recover()).undone
        proxy.is_down = False

    async with proxied.store(dead_after=0.5) as store, postgres.store() as other:
        with pytest.raises(CompensationError) as caught:
            await two_rounds(world, store, cut_off).run("go", conversation="c")
        assert statuses(await store.read("c")) == ["undone"]
    assert isinstance(caught.value.__cause__, ClaimLostError)
    assert len(world.lines("unbook")) == 1


async def test_a_worker_that_vanishes_inside_a_transaction_loses_its_locks(
    postgres, proxied, proxy, world
):
    async def vanish():
        proxy.fail_at(b"Done.", "stall", stays_down=True)
        proxy.idle = 0.2, "drop"

    async with proxied.store(dead_after=1) as store, postgres.store(timeout=10) as other:
        with pytest.raises(StoreError):
            await two_rounds(world, store, vanish, limits=QUICK).run("go", conversation="c")
        await eventually(lambda: is_dead(other))
        assert len((await world.trip(other).recover()).undone) == 1
        assert (statuses(await other.read("c")), world.standing) == (["undone"], [])


async def test_a_worker_whose_write_is_slow_is_not_dead(postgres, world):
    async def slow_down():
        postgres.sql(
            "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS"
            " 'BEGIN PERFORM pg_sleep(3); RETURN NULL; END';"
            " CREATE TRIGGER t AFTER INSERT ON trio_agents_history EXECUTE FUNCTION slow()"
        )
        nursery.start_soon(watch)

    async def watch():
        while records := await Calls(other).list():
            seen.update(record.state for record in records)
            await trio.sleep(0.1)

    seen = set()
    store, other = postgres.store(dead_after=2), postgres.store()
    async with store, other, trio.open_nursery() as nursery:
        await two_rounds(world, store, slow_down).run("go", conversation="c")
    assert seen == {"running"}


async def test_each_worker_is_judged_by_its_own_dead_after(postgres, world):
    async def look():
        await trio.sleep(0.3)
        assert not await is_dead(hasty)

    async with postgres.store(dead_after=600) as store, postgres.store(dead_after=0.1) as hasty:
        await two_rounds(world, store, look).run("go")


async def test_a_worker_that_was_cut_off_too_gives_the_others_time(postgres, proxied, proxy, world):
    async def outage():
        proxy.go_down()
        with trio.move_on_after(1.2):
            await world.trip(other).recover()
        postgres.sql("UPDATE trio_agents_owners SET seen = seen - interval '1 hour'")
        proxy.is_down = False
        assert not (await world.trip(other).recover()).undone

    async with postgres.store(dead_after=600) as store, proxied.store(dead_after=1) as other:
        await two_rounds(world, store, outage).run("go")
    assert world.standing == ["a"]


class Till:
    """Its first charge waits until the test lets it go on."""

    def __init__(self, when_unknown, idempotent=False):
        self.charges, self.refunds = set(), []
        self.waiting, self.go_on = trio.Event(), trio.Event()

        @tool(idempotent=idempotent)
        async def charge(context: ToolContext) -> str:
            if not self.waiting.is_set():
                self.waiting.set()
                await self.go_on.wait()
            self.charges.add(context.idempotency_key)
            return "paid"

        @charge.compensate(when_unknown=when_unknown)
        async def refund(result: str | None, context: ToolContext) -> None:
            self.refunds.append(result)
            self.charges.discard(context.idempotency_key)

        self._tools = [charge]

    def agent(self, store, **options):
        return Agent(
            by_round(tool_call("charge"), "Paid."), tools=self._tools, store=store, **options
        )


async def fails(agent, **options):
    with pytest.raises((CompensationError, StoreError)):
        await agent.run("go", conversation="c", **options)


@pytest.mark.parametrize("still_cut_off", [False, True])
@pytest.mark.parametrize("when_unknown", [False, True])
async def test_a_late_result_is_undone(postgres, proxied, proxy, when_unknown, still_cut_off):
    till = Till(when_unknown)
    async with proxied.store(dead_after=0.5) as store, postgres.store() as other:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fails, till.agent(store, limits=QUICK if still_cut_off else None))
            await till.waiting.wait()
            proxy.go_down()
            await eventually(lambda: is_dead(other))
            report = await till.agent(other).recover()
            assert len(report.undone if when_unknown else report.unsettled) == 1
            proxy.is_down = still_cut_off
            till.go_on.set()
        assert len(till.charges) == 1
        proxy.is_down = False

        async def is_refunded():
            await till.agent(other).recover()
            return not till.charges

        await eventually(is_refunded)
        await until_nothing_is_open(till.agent(other))
        assert till.refunds == [None] * when_unknown + ["paid"]
        assert statuses(await other.read("c")) == ["undone"]


async def test_a_result_from_an_outage_with_no_takeover_is_undone_once(proxied, proxy):
    till = Till(when_unknown=True)
    async with proxied.store() as store:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fails, agent := till.agent(store, limits=QUICK))
            await till.waiting.wait()
            proxy.go_down()
            till.go_on.set()
        proxy.is_down = False
        await until_nothing_is_open(agent)
    assert (till.charges, till.refunds) == (set(), ["paid"])


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_retry_that_overtakes_a_slow_charge_is_paid_once(
    postgres, proxied, proxy, idempotent
):
    till = Till(when_unknown=True, idempotent=idempotent)
    async with proxied.store(dead_after=0.5) as store, postgres.store() as other:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: fails(till.agent(store), call_id="order"))
            await till.waiting.wait()
            proxy.go_down()
            result = await till.agent(other).run("go", conversation="c", call_id="order")
            proxy.is_down = False
            till.go_on.set()
        await until_nothing_is_open(till.agent(other))
    # The model is told of a charge that was undone, and this one does not try again.
    assert statuses(result.messages) == ["ok" if idempotent else "undone"]
    assert len(till.charges) == idempotent


async def test_two_workers_that_wait_for_each_other_get_an_error(place):
    holding, errors = set(), []

    async def work(ours, theirs):
        async def tell() -> str:
            holding.add(ours)
            await eventually(lambda: theirs in holding)
            return (
                await Agent(by_round("Noted."), **options).run("hi", conversation=theirs)
            ).output

        async with place.store() as store:
            options = {"store": store, "limits": Limits(store_timeout=1)}
            agent = Agent(by_round(tool_call("tell"), "Told."), tools=[tell], **options)
            try:
                await agent.run("go", conversation=ours)
            except BusyError as error:
                errors.append(error)

    with trio.fail_after(30):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, "ann", "bob")
            nursery.start_soon(work, "bob", "ann")
    assert errors and all("may be waiting for this one" in str(error) for error in errors)


@pytest.mark.parametrize("second", ["store", "wrapper"])
async def test_entering_ones_own_conversation_through_another_object_raises(new_store, second):
    async def ask() -> str:
        again = new_store() if second == "store" else Forwarding(store)
        return (await Agent(by_round("Inner."), store=again).run("hi", conversation="c")).output

    agent = Agent(by_round(tool_call("ask"), "Done."), tools=[ask], store=(store := new_store()))
    with trio.fail_after(20), pytest.raises(ReentrantCallError):
        await agent.run("go", conversation="c")
    assert (await Agent(by_round("Free."), store=store).run("go", conversation="c")).output
