"""Stores and recovery, on SQLite unless a row names another."""

import sqlite3
import time
from contextlib import closing
from functools import partial

import trio
from pytest import raises

import trio_agents as ta
from tests.support.parking import parking_agent
from tests.support.postgres import shared_server
from tests.support.world import Place, by_round, die_during
from trio_agents import Agent, UserMessage
from trio_agents.stores import Lease, MemoryStore, SQLiteStore
from trio_agents.testing import Pause, tool_call

from .trials import CLOCK, DAY, Gauge, booking, later, row, scripted, takes, together

FILE = "calls.db"
HELLO = [UserMessage("hello")]


def locked(path=FILE):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.execute("BEGIN IMMEDIATE")
    return closing(connection)


@row("A conversation's id or a `call_id`, on a durable store")
async def _():
    async with SQLiteStore(FILE) as store:
        agent = scripted("a", store=store)
        await agent.run("go", conversation="é" * 512, call_id="é" * 512)
        for id in ("é" * 512 + "x", "x" * 10**7, "\0", "\ud83d"):
            for option in ("conversation", "call_id"):
                with raises(ta.UsageError):
                    await agent.run("go", **{option: id})
        assert len(agent.model.requests) == 1


@row("Waiting for a locked or unreachable database")
async def _():
    async with SQLiteStore(FILE) as store:
        with locked():
            began, CLOCK.rate = trio.current_time(), 3
            with raises(ta.StoreError, match="30 s"):
                await store.add("c", HELLO)
            assert 30 <= trio.current_time() - began <= 32.5
        assert await store.read("c") == []


@row("One turn or journal step, on a durable store", slow=True, gigabytes=6)
async def _():
    async def too_large():
        with raises(ta.StoreError):
            await store.add("large", [UserMessage("x" * 10**9)])

    async with SQLiteStore(FILE) as store:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(too_large)
            nursery.start_soon(store.add, "small", HELLO)
        assert (await store.read("small"), await store.read("large")) == (HELLO, [])


def watch_sqlite(on_statement):
    """Hears each statement of each connection that is made from now on."""
    connect = sqlite3.connect

    def watched(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(on_statement)
        return connection

    sqlite3.connect = watched


@row("Writes that share a transaction")
async def _():
    watch_sqlite((statements := []).append)
    ids = map(str, range(2000))
    async with SQLiteStore(FILE) as store:
        async with trio.open_nursery() as nursery:
            with locked():
                nursery.start_soon(together, lambda: store.add(next(ids), HELLO), 2000)
                await trio.sleep(1)
        assert len(await store.conversations()) == 2000
    transactions = "\n".join(statements).split("COMMIT")
    assert 100 < max(it.count("INSERT INTO trio_agents_history") for it in transactions) <= 512


@row("Reads of durable stores at once")
async def _():
    def dawdle(statement):
        if statement.startswith("SELECT c.id"):
            with gauge:
                time.sleep(0.05)

    gauge = Gauge()
    watch_sqlite(dawdle)
    async with SQLiteStore(FILE) as store:
        await together(partial(store.read, "c"), 40)
    assert gauge.most == 4


def traveller(book, last="Done.", **options):
    model = by_round(tool_call("book"), last, "Done.")
    return Agent(model, **{"tools": [book], "store": SQLiteStore(FILE), **options})


@row("Finished calls that a `MemoryStore` keeps")
async def _():
    agent = scripted("a")
    for number in range(1001):
        await agent.run("go", call_id=str(number))
    kept = await ta.Calls(agent.store).list("committed")
    assert [record.id for record in kept] == [*map(str, range(1, 1001))]


@row("A PostgreSQL worker's silence")
async def _():
    place = Place(".", shared_server().new_database())
    async with place.store() as store, place.store(restart_grace=0) as other:
        await store.lock(Lease(), "c", None)  # Nothing keeps the lease, so no heartbeat follows.
        for seconds, is_live in (11, True), (2, False):
            await trio.sleep(seconds)
            assert (await other.lock(Lease(), "c", None)).live == is_live


@row("Dead calls that one `recover()` undoes at once")
async def _():
    @ta.tool
    async def book() -> None: ...

    @book.compensate
    async def unbook(result: None) -> None:
        with gauge:
            await trio.sleep(0.3)

    gauge = Gauge()
    async with die_during(traveller(book, Pause(999)), calls=100):
        pass
    gauge = Gauge()
    assert len((await traveller(book).recover()).undone) == 100 and gauge.most == 32


@row("Waiting calls that a runner takes up")
async def _():
    agent = parking_agent(MemoryStore())
    for _ in range(300):
        with raises(ta.CallParkedError) as caught:
            await agent.run("go")
        await ta.Calls(agent.store).decide(caught.value.call_id, ta.Allow())
    with takes(1.5, idle=0):
        async with agent.background():
            for seconds, asked in ((0.5, 256), (1, 300)):
                await trio.sleep(seconds)
                assert len(agent.model.requests) == 300 + asked


async def waits_for(seconds, book):
    later(seconds - 60)
    assert len((await traveller(book).recover()).waiting) == 1
    later(61)
    assert len((await traveller(book).recover()).undone) == 1


@row("A dead call's time to be resumed")
async def _():
    async with die_during(traveller(booking([]), Pause(999)), call_id="1"):
        pass
    await waits_for(3600, booking(ledger := ["booked"]))
    assert not ledger


@row("A parked call's wait")
async def _():
    @ta.tool(approval=True)
    async def pay() -> None: ...

    async def park(request):
        return ta.Park()

    book = booking(ledger := [])
    with raises(ta.CallParkedError):
        await traveller(book, tool_call("pay"), tools=[book, pay], approver=park).run("go")
    await waits_for(7 * DAY, book)
    assert not ledger


@row("Memory of a finished `call_id`")
async def _():
    for wait, asked in ((0, 1), (7 * DAY - 60, 0), (61, 1)):
        later(wait)
        async with SQLiteStore(FILE) as store:
            await (agent := scripted("a", store=store)).run("go", call_id="1")
            assert (len(agent.model.requests), (await ta.Calls(store).get("1")).attempt) == (
                asked,
                1,
            )
