"""A full disk, a locked file and a lost connection."""

import sqlite3
from contextlib import closing, suppress
from functools import partial

import pytest
import trio

from tests.durable.world import Place, booking, by_round
from tests.support.faults import fail_once, take_for_dead
from tests.support.postgres import shared_server
from tests.support.trips import statuses
from trio_agents import (
    Agent,
    Calls,
    ClaimLostError,
    CommitUnknownError,
    CompensationError,
    Limits,
    StoreError,
    UserMessage,
)
from trio_agents.stores import Change, Lease, Turn
from trio_agents.testing import cancellation_sweep, no_stalls

QUICK = Limits(store_timeout=0.5)
KEPT = [UserMessage("committed earlier")]


@pytest.fixture
def server():
    server = shared_server()
    yield server
    if not server.running:
        server.start()


@pytest.fixture
def postgres(server, tmp_path):
    return Place(tmp_path, server.new_database())


def two_rounds(world, store, between, answer="Done.", **options):
    """It books a, and then waits for `between` before it is answered."""
    model = by_round(booking("a"), answer)

    class Between:
        async def shape(self, messages, invocation):
            if messages[-1] != UserMessage("go"):
                await between()
            return messages

    return Agent(model, tools=[world.book], store=store, window=Between(), **options)


async def until_nothing_is_open(agent):
    with trio.fail_after(60):
        while True:
            with suppress(StoreError):
                assert not (await agent.recover()).unsettled
                if not await Calls(agent.store).list():
                    return
            await trio.sleep(0.05)


def refuse(place, table, when="INSERT", *, condition="true"):
    """Make the database itself refuse such writes, as a full disk does. Gives the cure."""
    if place.is_postgres:
        place.sql(
            "CREATE OR REPLACE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS"
            " $$BEGIN RAISE disk_full USING MESSAGE = 'No space left'; END$$"
        )
    act = (
        "EXECUTE FUNCTION fail()"
        if place.is_postgres
        else "BEGIN SELECT RAISE(ABORT, 'No space left'); END"
    )
    name, on = f"full_{table}", f"ON trio_agents_{table}"
    place.sql(f"CREATE TRIGGER {name} BEFORE {when} {on} FOR EACH ROW WHEN ({condition}) {act}")
    return lambda: place.sql(f"DROP TRIGGER {name} {on if place.is_postgres else ''}")


async def test_a_full_disk_is_named_starts_no_tool_and_loses_nothing(place, world):
    async def fill():
        cures.extend([refuse(place, "facts"), refuse(place, "history")])

    cures = []
    async with place.store() as store:
        await store.add("c", KEPT)
        agent = two_rounds(world, store, fill)
        # Where a worker may be taken for dead, it undoes only what it can put on record.
        with pytest.raises(
            CompensationError if place.is_postgres else StoreError, match="No space"
        ):
            await agent.run("go", conversation="c")
        assert world.standing == ["a"] * place.is_postgres
        with pytest.raises(StoreError, match="No space left"):
            await world.trip(store).run("go")
        assert len(world.lines("book")) == 1, "a tool started with no intent on disk"
        for cure in cures:
            cure()
        await until_nothing_is_open(agent)
        history = await store.read("c")
    assert (history[:1], statuses(history)) == (KEPT, ["undone"])
    assert len(world.lines("unbook")) == 1


async def test_a_write_that_fails_or_is_refused_takes_nothing_from_its_neighbours(place):
    async def add(text):
        turn = Turn(text[:9], [UserMessage(text)])
        holds = [text] if text == "not held" else []
        with suppress(StoreError):
            await store.write(Lease(), Change(append=[(turn.id, turn)], holds=holds), 30)

    async with place.store() as store:
        refuse(place, "history", condition="length(new.data) > 500")
        async with trio.open_nursery() as nursery:
            for text in ["a", "b", "long " * 100, "c", "not held", "d"]:
                nursery.start_soon(add, text)
        assert sorted(it.id for it in await store.conversations()) == list("abcd")


@pytest.mark.parametrize("call_id", [None, "id"])
async def test_a_locked_file_is_named_and_the_record_is_mended_later(slow, file, world, call_id):
    async def lock():
        other.execute("BEGIN IMMEDIATE")

    async with file.store() as store:
        with closing(sqlite3.connect(file.address, isolation_level=None)) as other:
            await store.add("c", KEPT)
            agent = two_rounds(world, store, lock, limits=QUICK)
            # A call that could be resumed is not undone before the journal says so.
            with pytest.raises(CompensationError if call_id else StoreError, match="is locked"):
                await agent.run("go", conversation="c", call_id=call_id)
            assert world.standing == (["a"] if call_id else [])
            assert await store.read("c") == KEPT
        await until_nothing_is_open(agent)
        assert statuses(await store.read("c")) == ["undone"]
    assert len(world.lines("unbook")) == 1


async def test_a_short_lock_is_waited_out_off_the_loop_and_the_wait_can_be_cancelled(file):
    async with file.store() as store, trio.open_nursery() as nursery:
        with closing(sqlite3.connect(file.address, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            with no_stalls(5), trio.move_on_after(0.05):
                nursery.start_soon(store.add, "c", KEPT)
                await store.add("c", [UserMessage("cancelled")])
    async with file.store() as store:
        assert await store.read("c") == KEPT


async def test_a_lone_write_to_postgres_never_blocks_and_can_be_cancelled(postgres):
    import psycopg

    async with postgres.store() as store:
        await store.add("c", KEPT)
        with psycopg.connect(postgres.address) as other:
            other.execute("LOCK trio_agents_history")
            with no_stalls(0.9), trio.move_on_after(0.05) as scope:
                await store.add("c", [UserMessage("cancelled")])
        assert scope.cancelled_caught
        await store.add("c", large := [UserMessage("long " * 2_000_000)])
        assert await store.read("c") == KEPT + large


async def test_a_write_that_is_cancelled_at_any_point_happened_if_it_returned(place):
    async def scenario(point):
        id, returned = str(point.step), False
        await store.read(id)
        with point:
            await store.add(id, KEPT)
            returned = True
        assert await store.read(id) == KEPT * returned

    async with place.store() as store:
        await store.add("c", KEPT)
        assert await cancellation_sweep(scenario) > 1


async def test_a_call_with_one_round_of_tools_takes_three_flushes_and_calls_share_them(
    postgres, world
):
    def flushes():
        return postgres.sql("SELECT count(DISTINCT id) FROM seen WHERE setting = 'on'")[0][0]

    async with postgres.store() as store:
        postgres.sql(
            "CREATE TABLE seen (id xid8, setting text);"
            " CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO seen"
            " VALUES (pg_current_xact_id(), current_setting('synchronous_commit'));"
            " RETURN NULL; END$$;"
            " CREATE CONSTRAINT TRIGGER t AFTER INSERT OR UPDATE ON trio_agents_owners"
            " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION see()"
        )
        agent = Agent(by_round([booking(i) for i in "abc"], "ok"), tools=[world.book], store=store)
        await agent.run("go", conversation="c", call_id="id")
        assert flushes() == 3
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(agent.run, "go")
        assert flushes() < 3 * 50 / 2


async def test_a_live_call_outlasts_a_restart_and_is_not_taken_for_dead(server, postgres, world):
    async def restart():
        await trio.to_thread.run_sync(lambda: (server.stop("immediate"), server.start()))
        async with postgres.store() as other:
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


async def test_a_long_outage_is_named_and_the_call_is_undone_afterwards(server, postgres, world):
    async with postgres.store(timeout=0.5) as store:
        await store.add("c", KEPT)
        stop = partial(trio.to_thread.run_sync, server.stop)
        agent = two_rounds(world, store, stop, booking("b"), limits=QUICK)
        with pytest.raises(CompensationError, match=r"PostgreSQL is lost|fell silent|did not take"):
            await agent.run("go", conversation="c")
        with pytest.raises(StoreError, match="connection to PostgreSQL is lost"):
            await store.read("c")
        await trio.to_thread.run_sync(server.start)
        await until_nothing_is_open(agent)
        history = await store.read("c")
    assert (history[:1], statuses(history)) == (KEPT, ["undone"])
    assert len(world.lines("book")) == len(world.lines("unbook")) == 1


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


async def test_an_error_at_the_commit_itself_is_named_and_not_taken_for_an_outage(postgres):
    async with postgres.store(timeout=5) as store:
        postgres.sql(
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS"
            " $$BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END$$;"
            " CREATE CONSTRAINT TRIGGER t AFTER INSERT ON trio_agents_history INITIALLY DEFERRED"
            " FOR EACH ROW EXECUTE FUNCTION fail()"
        )
        with pytest.raises(StoreError, match=r"^PostgreSQL: No space left"):
            await store.add("c", KEPT)
        postgres.sql("DROP TRIGGER t ON trio_agents_history")
        await store.add("c", KEPT)
        assert await store.read("c") == KEPT
