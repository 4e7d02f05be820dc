"""PostgreSQL behind a pooler, or a proxy that cuts and drops connections."""

import pytest
import trio

from tests.stores.conftest import through
from tests.stores.support import HELLO, count
from tests.support.bank import eventually
from tests.support.outages import QUICK, two_rounds, until_nothing_is_open
from tests.support.pgbouncer import pgbouncer
from tests.support.trips import statuses
from tests.support.world import booking, by_round
from trio_agents import Agent, CommitUnknownError, CompensationError, StoreError, UserMessage
from trio_agents.stores import Change, Holder, Lease
from trio_agents.testing import check_durable_store, no_stalls

FAILURES = ["cut request", "drop request", "cut reply", "drop reply", "stall", "delay"]


async def test_the_contract_holds_through_pgbouncer(pooled):
    async with pooled.store() as store:
        await check_durable_store(store, another_worker=pooled.store)


async def test_through_pgbouncer_a_live_call_stays_and_a_dead_one_is_undone(pooled, world, crash):
    async def recover():
        await trio.sleep(1.5)
        assert not (await world.trip(other).recover()).undone

    async with pooled.store(dead_after=1) as store, pooled.store() as other:
        await two_rounds(world, store, recover).run("go", conversation="c")
        assert crash(pooled, world.ledger, "before ask 3")
        assert len((await world.trip(other).recover()).undone) == 1
    assert world.standing == ["a"]


async def test_more_workers_than_the_pool_take_turns_on_shared_conversations(pooled, world):
    async def work(agent, conversation):
        for _ in range(3):
            await agent.run("go", conversation=conversation)

    stores = [pooled.store() for _ in range(4)]
    async with trio.open_nursery() as nursery:
        for store in stores:
            agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
            for conversation in "abc":
                nursery.start_soon(work, agent, conversation)
    for conversation in "abc":
        assert statuses(await stores[0].read(conversation)) == ["ok"] * 12
    for store in stores:
        await store.aclose()
    assert (len(world.lines("book")), count(pooled, "headers")) == (36, 0)


@pytest.mark.parametrize("how", ["cut", "drop"])
async def test_losing_idle_connections_is_no_death(postgres, proxied, proxy, world, how):
    async def watch():
        with trio.move_on_after(4.5):
            while True:
                assert not (await world.trip(other).recover()).undone
                await trio.sleep(0.1)

    proxy.idle = 0.3, how
    async with proxied.store(dead_after=4) as store, postgres.store() as other:
        result = await two_rounds(world, store, watch).run("go", conversation="c")
        assert await store.read("c") == list(result.messages)
    assert world.standing == ["a"]


@pytest.mark.parametrize("how", FAILURES)
@pytest.mark.parametrize("write", [b"ToolStarted", b"Done."], ids=["intent", "commit"])
async def test_a_write_whose_connection_fails_lands_once(proxied, proxy, world, write, how):
    async with proxied.store(timeout=2) as store:
        agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
        await agent.recover()
        proxy.fail_at(write, how)
        result = await agent.run("go", conversation="c")
        if how == "delay":
            assert b"a claim was lost" in proxy.deliver()
        assert proxy.has_failed and await store.read("c") == list(result.messages)
    assert (len(world.lines("book")), world.standing, proxied.open_rows()) == (1, ["a"], 0)


@pytest.mark.parametrize("how", FAILURES)
async def test_a_write_with_no_guard_of_its_own_lands_once_too(proxied, proxy, how):
    async with proxied.store(timeout=2) as store:
        proxy.fail_at(b"hello", how)
        await store.add("c", HELLO)
        if how == "delay":
            proxy.deliver()
        assert proxy.has_failed and await store.read("c") == HELLO


@pytest.mark.parametrize("how", ["cut request", "cut reply"])
async def test_the_same_holds_when_it_is_pgbouncer_that_is_cut_off(postgres, proxy, how):
    with pgbouncer(proxy.port) as port:
        async with through(port, postgres).store() as store:
            proxy.fail_at(b"hello", how)
            await store.add("c", HELLO)
            assert proxy.has_failed and await store.read("c") == HELLO


async def test_a_lock_whose_reply_is_lost_gets_its_true_answer(proxied, proxy):
    async with proxied.store() as store:
        await store.add("locked", HELLO)
        proxy.fail_at(b"locked", "cut reply")
        assert (await store.lock(first := Lease(), "locked", None)).length == 1
        proxy.fail_at(b"locked", "cut reply")
        assert await store.lock(Lease(), "locked", None) == Holder(first.token, True)


@pytest.mark.parametrize("landed", [True, False])
async def test_a_commit_that_cannot_be_read_back_undoes_nothing(proxied, proxy, world, landed):
    async def fail():
        proxy.fail_at(b"Done.", "cut reply" if landed else "cut request", stays_down=True)

    async with proxied.store() as store:
        agent = two_rounds(world, store, fail, limits=QUICK)
        with pytest.raises(CommitUnknownError, match="connection to PostgreSQL is lost"):
            await agent.run("go", conversation="c")
        assert world.standing == ["a"]
        proxy.is_down = False
        await until_nothing_is_open(agent)
        assert statuses(await store.read("c")) == ["ok" if landed else "undone"]
        assert world.standing == ["a"] * landed


async def test_an_outage_is_named_and_the_call_is_undone_afterwards(proxied, proxy, world):
    async def fail():
        proxy.go_down()

    async with proxied.store(timeout=1) as store:
        await store.add("c", HELLO)
        agent = two_rounds(world, store, fail, limits=QUICK)
        with pytest.raises(CompensationError, match="connection to PostgreSQL is lost"):
            await agent.run("go", conversation="c")
        with pytest.raises(StoreError, match="connection to PostgreSQL is lost"):
            await store.read("c")
        proxy.is_down = False
        await until_nothing_is_open(agent)
        history = await store.read("c")
    assert (history[:1], statuses(history), len(world.lines("unbook"))) == (HELLO, ["undone"], 1)


async def test_reads_get_past_connections_that_were_dropped(proxied, proxy):
    async def read():
        assert await store.read("c") == HELLO

    async with proxied.store(timeout=4) as store:
        await store.add("c", HELLO)
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for _ in range(20):
                    nursery.start_soon(read)
            proxy.drop()


async def test_every_wait_on_a_silent_network_ends_and_holds_up_no_other_store(
    proxied, proxy, file
):
    async def fails(method, *arguments):
        with pytest.raises(StoreError):
            await method(*arguments)

    async with proxied.store(timeout=1) as store, file.store() as other:
        await store.read("c")
        proxy.idle = -1, "drop"
        proxy.drop()
        with trio.fail_after(20):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(fails, store.add, "c", HELLO)
                nursery.start_soon(fails, proxied.store(timeout=1).read, "c")
                for _ in range(50):
                    nursery.start_soon(fails, store.read, "c")
                await trio.sleep(0.1)
                assert await other.read("c") == []
                assert len(nursery.child_tasks) > 40
        proxy.idle = None
        proxy.cut()


async def test_a_write_that_is_only_slow_lands_once(postgres):
    async with postgres.store(dead_after=2) as store:
        postgres.sql(
            "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS"
            " 'BEGIN PERFORM pg_sleep(1.2); RETURN NULL; END';"
            " CREATE TRIGGER t AFTER INSERT ON trio_agents_history EXECUTE FUNCTION slow()"
        )
        await store.add("c", HELLO)
        assert await store.read("c") == HELLO


async def test_a_locked_row_stops_only_its_own_writes(postgres):
    import psycopg

    async with postgres.store() as store, trio.open_nursery() as nursery:
        await store.add("locked", HELLO)
        with psycopg.connect(postgres.address) as operator, no_stalls(5), trio.fail_after(20):
            operator.execute("SELECT FROM trio_agents_conversations FOR UPDATE")
            nursery.start_soon(store.add, "locked", HELLO)
            for _ in range(3):
                await store.add("free", HELLO)
            with trio.move_on_after(0.05):
                await store.add("locked", [UserMessage("cancelled")])
    async with postgres.store() as store:
        assert (await store.read("locked"), await store.read("free")) == (HELLO * 2, HELLO * 3)


async def test_an_idle_store_sends_nothing(proxied, proxy, world, monkeypatch):
    async def is_quiet():
        before = proxy.requests
        await trio.sleep(0.8)
        return proxy.requests == before

    monkeypatch.setattr("trio_agents.stores._sql.database._PRUNE_SECONDS", 0.1)
    async with proxied.store(dead_after=0.6) as store:
        await world.trip(store).run("go", conversation="c")
        await store.lock(lease := Lease(), "c", None)
        assert not await is_quiet()
        await store.write(lease, Change(unlock=["c"]), 30)
        await eventually(is_quiet)


@pytest.mark.parametrize(
    "setting", ["default_transaction_isolation = serializable", "extra_float_digits = -3"]
)
async def test_the_contract_holds_under_a_hosts_own_defaults(postgres, setting):
    postgres.sql(f"ALTER DATABASE {postgres.address.rpartition('/')[2]} SET {setting}")
    async with postgres.store() as store:
        await check_durable_store(store, another_worker=postgres.store)


async def test_a_role_needs_to_create_only_on_the_first_opening(postgres, world):
    role = f"app_{postgres.address.rpartition('/')[2]}"
    postgres.sql(f"CREATE ROLE {role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    limited = type(postgres)(postgres.folder, postgres.address.replace("postgres@", f"{role}@"))
    with pytest.raises(StoreError, match="permission denied for schema public"):
        await limited.store().__aenter__()
    async with postgres.store():
        postgres.sql(
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
        )
    async with limited.store() as store:
        await check_durable_store(store, another_worker=limited.store)


async def test_each_write_but_the_taking_of_a_conversation_is_flushed(postgres, world):
    async with postgres.store(dead_after=1000) as store:
        agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
        await agent.run("go")
        postgres.sql(
            "CREATE TABLE seen (id serial, setting text);"
            " CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO seen"
            " (setting) VALUES (current_setting('synchronous_commit')); RETURN NULL; END$$;"
            " CREATE CONSTRAINT TRIGGER t AFTER UPDATE ON trio_agents_owners INITIALLY DEFERRED"
            " FOR EACH ROW EXECUTE FUNCTION see()"
        )
        await agent.run("go", conversation="c")
        seen = postgres.sql("SELECT setting FROM seen ORDER BY id")
    assert seen == [("off",), ("on",), ("on",), ("on",)]


async def test_a_live_call_outlasts_a_crash_of_the_server(
    postgres_server, postgres, proxied, proxy, world
):
    async def crash():
        proxy.go_down()
        await trio.to_thread.run_sync(lambda: (server.stop("immediate"), server.start()))
        await trio.sleep(0.5)
        async with postgres.store(restart_grace=60) as other:
            assert not (await world.trip(other).recover()).undone
        proxy.is_down = False

    server = postgres_server
    async with proxied.store(dead_after=0.3) as store:
        result = await two_rounds(world, store, crash).run("go", conversation="c")
        assert await store.read("c") == list(result.messages)
    assert (world.standing, postgres.open_rows()) == (["a"], 0)
