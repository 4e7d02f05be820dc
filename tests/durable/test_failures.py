"""A full disk, a locked file and a lost connection."""

import sqlite3
from contextlib import closing, suppress

import pytest
import trio

from tests.durable.world import Place, booking, by_round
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


async def test_a_full_disk_undoes_the_call_and_loses_nothing(file, world):
    async def limit(pages):
        await store.database.writer.write(lambda s: s.run(f"PRAGMA max_page_count = {pages}"), 30)

    async with file.store() as store:
        await store.add("c", KEPT)
        agent = two_rounds(world, store, lambda: limit(1), "long " * 100_000)
        with pytest.raises(StoreError, match="disk is full"):
            await agent.run("go", conversation="c")
        assert world.standing == []
        with pytest.raises(StoreError, match="disk is full"):
            await world.trip(store).run("long " * 100_000)
        assert len(world.lines("book")) == 1, "a tool started with no intent on disk"
        await limit(100_000)
        await until_nothing_is_open(agent)
        history = await store.read("c")
    assert (history[:1], statuses(history)) == (KEPT, ["undone"])
    assert len(world.lines("unbook")) == 1


async def test_one_write_that_does_not_fit_fails_alone(file):
    async def add(text):
        with suppress(StoreError):
            await store.add("c", [UserMessage(text)])

    async with file.store() as store:
        await store.database.writer.write(lambda s: s.run("PRAGMA max_page_count = 1"), 30)
        async with trio.open_nursery() as nursery:
            for text in ["a", "b", "long " * 100_000, "c", "d"]:
                nursery.start_soon(add, text)
        assert sorted(message.text for message in await store.read("c")) == list("abcd")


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
            await trio.sleep(0.05)  # So that the thread is idle, and lends its connection.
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


async def test_postgres_flushes_each_write_but_the_taking_of_a_seat(postgres, world):
    async with postgres.store() as store:
        postgres.sql(
            "CREATE TABLE seen (id serial, setting text);"
            " CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO seen"
            " (setting) VALUES (current_setting('synchronous_commit')); RETURN NULL; END$$;"
        )
        agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
        await agent.run("go")
        postgres.sql(
            "CREATE CONSTRAINT TRIGGER t AFTER UPDATE ON trio_agents_owners INITIALLY DEFERRED"
            " FOR EACH ROW EXECUTE FUNCTION see()"
        )
        await agent.run("go", conversation="c")
        seen = postgres.sql("SELECT setting FROM seen ORDER BY id")
    assert seen == [("off",), ("on",), ("on",), ("on",)]


async def test_a_full_postgres_disk_leaves_the_undo_to_recovery(postgres, world):
    async def fill():
        postgres.sql(
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS"
            " $$BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END$$;"
            " CREATE TRIGGER t BEFORE UPDATE OR DELETE ON trio_agents_headers EXECUTE FUNCTION fail()"
        )

    async with postgres.store() as store:
        agent = two_rounds(world, store, fill)
        with pytest.raises(CompensationError, match=r"book .* not undone.*No space left"):
            await agent.run("go", conversation="c")
        postgres.sql("DROP TRIGGER t ON trio_agents_headers")
        await until_nothing_is_open(agent)
        assert statuses(await store.read("c")) == ["undone"]
    assert len(world.lines("unbook")) == 1


async def test_a_live_call_outlasts_a_restart_and_is_not_taken_for_dead(server, postgres, world):
    async def restart():
        driver = store.database.driver
        tend, driver.tend = driver.tend, lambda: None
        await trio.to_thread.run_sync(lambda: (server.stop("immediate"), server.start()))
        async with postgres.store() as other:
            assert not (await world.trip(other).recover()).undone
        driver.tend = tend

    async with postgres.store(restart_grace=60) as store:
        result = await two_rounds(world, store, restart).run("go", conversation="c")
        assert await store.read("c") == list(result.messages)
    assert (world.standing, postgres.open_rows()) == (["a"], 0)


async def test_what_a_crash_drops_before_the_first_flush_is_written_again(postgres, world):
    class Crash:
        async def shape(self, messages, invocation):
            if len(messages) == 1:
                [(process,)] = postgres.live_owners() - others
                postgres.sql(
                    "DELETE FROM trio_agents_seats; DELETE FROM trio_agents_headers;"
                    " UPDATE trio_agents_owners SET batch = 0"
                )
                postgres.sql(f"SELECT pg_terminate_backend({process}, 30000)")
            return messages

    others = postgres.live_owners()
    async with postgres.store() as store:
        result = await world.trip(store, window=Crash()).run("go", conversation="c", call_id="id")
        assert await store.read("c") == list(result.messages)
    assert world.standing == ["a", "b", "c"]


async def test_a_long_outage_is_named_and_the_call_is_undone_afterwards(server, postgres, world):
    async with postgres.store(timeout=0.5) as store:
        await store.add("c", KEPT)
        agent = two_rounds(world, store, lambda: trio.to_thread.run_sync(server.stop), limits=QUICK)
        with pytest.raises(CompensationError, match="connection to PostgreSQL is lost"):
            await agent.run("go", conversation="c")
        with pytest.raises(StoreError, match="connection to PostgreSQL is lost"):
            await store.read("c")
        await trio.to_thread.run_sync(server.start)
        await until_nothing_is_open(agent)
        history = await store.read("c")
    assert (history[:1], statuses(history)) == (KEPT, ["undone"])
    assert len(world.lines("unbook")) == 1


async def test_a_worker_that_has_lost_its_claim_undoes_nothing(postgres, world):
    async def cut_off():
        store.database.driver.tend = lambda: None
        [(process,)] = postgres.live_owners() - others
        postgres.sql(f"SELECT pg_terminate_backend({process}, 30000)")
        async with postgres.store() as other:
            assert (await world.trip(other).recover()).undone

    others = postgres.live_owners()
    async with postgres.store() as store:
        with pytest.raises(CompensationError) as caught:
            await two_rounds(world, store, cut_off).run("go", conversation="c")
        assert statuses(await store.read("c")) == ["undone"]
    assert isinstance(caught.value.__cause__, ClaimLostError)
    assert len(world.lines("unbook")) == 1


def lose_next_reply(driver, *, landed, comes_back=True):
    """Of the round trip that commits a transaction."""
    import psycopg

    connection = driver._writer.connection
    exchange = connection.exchanging

    def unanswered(statements):
        if not any("SET batch" in statement for statement, _ in statements):
            return (yield from exchange(statements))
        if landed:
            yield from exchange(statements)
        connection.close()
        if not comes_back:
            driver._settings = {**driver._settings, "dbname": "absent"}
        raise psycopg.OperationalError("the connection is lost")

    connection.exchanging = unanswered


@pytest.mark.parametrize("landed", [True, False])
async def test_a_lost_reply_gives_each_write_its_true_answer(postgres, landed):
    async def write(it):
        await store.database.writer.write(lambda session: None, 30)
        lose_next_reply(store.database.driver, landed=landed)
        return await store.database.writer.write(it, 30)

    async with postgres.store() as store:
        row = CallRow("id", None, None, "", 1, "running", 1, 1, 0, 0)
        assert await write(Sit("c", 1, 1)) is not False
        assert await write(Sit("c", 1, 2)) is False
        assert await write(Change(row, "create")) is True
        assert await write(Change(row._replace(claim=2), "create")) is False
        assert await write(Change(row._replace(claim=2), turns=[("c", "refused")])) is False
        assert await write(lambda session: session.change(ADD_TURN, "c", "once")) == 1
    assert postgres.sql("SELECT messages FROM trio_agents_history") == [("once",)]


async def test_a_refused_write_takes_nothing_from_its_batch(place):
    ours = CallRow("id", None, None, "", 1, "running", 1, 1, 0, 0)
    writes = [
        Sit("c", 1, 1),
        Change(ours, "create", "{}", [("c", "kept")]),
        Change(ours._replace(claim=2), "update", "{}", [("c", "not its call")]),
        Change(ours, "delete", None, [("c", "not its seat")], [("c", 2)], needs_seats=True),
        Change(turns=[("c", "kept too")]),
    ]
    async with place.store() as store:
        results = store.database.driver.transact(works_of(writes), True, lambda: False)
    assert results == [[], True, False, False, True]
    turns = place.sql("SELECT messages FROM trio_agents_history ORDER BY id")
    assert (turns, place.open_rows()) == ([("kept",), ("kept too",)], 2)


@pytest.mark.parametrize("comes_back", [True, False])
@pytest.mark.parametrize("landed", [True, False])
async def test_a_commit_with_no_reply_is_read_back(postgres, world, landed, comes_back):
    async def lose():
        lose_next_reply(driver, landed=landed, comes_back=comes_back)

    async with postgres.store() as store:
        driver = store.database.driver
        settings = driver._settings
        agent = two_rounds(world, store, lose, limits=None if comes_back else QUICK)
        if comes_back:
            await agent.run("go", conversation="c")
        else:
            with pytest.raises(CommitUnknownError):
                await agent.run("go", conversation="c")
            assert world.standing == ["a"]
            driver._settings = settings
        await until_nothing_is_open(agent)
        stands = landed or comes_back
        assert statuses(await store.read("c")) == ["ok" if stands else "undone"]
        assert world.standing == ["a"] * stands


async def test_an_error_at_the_commit_itself_is_named_and_not_taken_for_an_outage(postgres):
    async with postgres.store(timeout=5) as store:
        postgres.sql(
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS"
            " $$BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END$$;"
            " CREATE CONSTRAINT TRIGGER t AFTER INSERT ON trio_agents_history INITIALLY DEFERRED"
            " FOR EACH ROW EXECUTE FUNCTION fail()"
        )
        owners = postgres.live_owners()
        with pytest.raises(StoreError, match=r"^PostgreSQL: No space left"):
            await store.add("c", KEPT)
        assert postgres.live_owners() == owners
        postgres.sql("DROP TRIGGER t ON trio_agents_history")
        await store.add("c", KEPT)
        assert await store.read("c") == KEPT
