"""A full disk, a locked file and a server that is down."""

import sqlite3
from contextlib import closing
from functools import partial

import pytest
import trio

from tests.support.outages import KEPT, QUICK, refuse, two_rounds, until_nothing_is_open
from tests.support.trips import statuses
from tests.support.world import booking
from trio_agents import CompensationError, StoreError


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


async def test_a_long_outage_is_named_and_the_call_is_undone_afterwards(
    postgres_server, postgres, world
):
    async with postgres.store(timeout=0.5) as store:
        await store.add("c", KEPT)
        stop = partial(trio.to_thread.run_sync, postgres_server.stop)
        agent = two_rounds(world, store, stop, booking("b"), limits=QUICK)
        with pytest.raises(CompensationError, match=r"PostgreSQL is lost|fell silent|did not take"):
            await agent.run("go", conversation="c")
        with pytest.raises(StoreError, match="connection to PostgreSQL is lost"):
            await store.read("c")
        await trio.to_thread.run_sync(postgres_server.start)
        await until_nothing_is_open(agent)
        history = await store.read("c")
    assert (history[:1], statuses(history)) == (KEPT, ["undone"])
    assert len(world.lines("book")) == len(world.lines("unbook")) == 1
