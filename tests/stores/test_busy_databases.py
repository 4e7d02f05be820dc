"""A write waits off the loop, can be cancelled, and fails alone."""

import sqlite3
from contextlib import closing, suppress

import pytest
import trio

from tests.support.outages import KEPT, refuse
from trio_agents import StoreError, UserMessage
from trio_agents.stores import Change, Lease, Turn
from trio_agents.testing import cancellation_sweep, no_stalls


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
