"""wide.py's jobs in a stored conversation.

python wide_stores.py peers|journaled|floor|growth|temporal [WORD ...]

Words pick stores (memory, SQLite, PostgreSQL) and jobs. Times are the client's CPU, in ms.
It needs the repository on PYTHONPATH, PostgreSQL and `temporal` on PATH, wide.py's peers, and:
pip install langgraph-checkpoint-sqlite langgraph-checkpoint-postgres "sqlalchemy[asyncio]" asyncpg
"""

import itertools
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import cache, partial

import trio
from _chat_server import ANSWER, running
from _cpu import cpu_seconds, peak_bytes
from _store_peers import PEERS, langgraph, trio_agents
from trio_agents.stores._sqlite import PAGE_BYTES
from wide import JOBS

from tests.durable.world import Place
from tests.support.postgres import PostgresServer, free_port

STORES = ["memory", "SQLite", "PostgreSQL"]
TEMPORAL_JOBS = ["1 tool, 1 message", "1 MB tool result", "50 rounds"]
numbers, cleanup = map(str, itertools.count()), ExitStack()


@cache
def postgres():
    cleanup.callback((server := PostgresServer()).remove)
    return server


def new_place(store):
    if store == "memory":
        return None
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    return Place(folder, postgres().new_database() if store == "PostgreSQL" else f"{folder}/a.db")


@asynccontextmanager
async def talking(library, place, url, job, times):
    """Each run of the job has a conversation of its own, which has been filled and read."""
    job, ids = replace(job, messages=job.messages or 1), [next(numbers) for _ in range(times + 1)]
    async with library(place, url, job) as talk:
        for id in ids:
            await talk.fill(id)
            assert await talk.count(id) == job.messages
        unused = iter(ids)

        async def once():
            assert await talk.run(next(unused)) == "".join(ANSWER)

        yield once
        assert await talk.count(ids[-1]) == job.messages + 2 * job.rounds + 2


def peers(url, store, name, size, job, times):
    """All are timed once, then ours and the cheapest peer again. The lower of the two counts."""
    times = min(times, 20)
    ready = {
        it.__name__: partial(talking, it, new_place(store), url, job, times)
        for it in (trio_agents, *PEERS)
    }
    tried = cpu_seconds(ready, times=times, repeat=1)
    best = min([it.__name__ for it in PEERS], key=tried.get)
    again = cpu_seconds({it: ready[it] for it in ("trio_agents", best)}, times=times, repeat=1)
    ours, theirs = (min(tried[it], again[it]) for it in again)
    print(f"| {store} | {name} | {ours * 1000:.2f} | {theirs * 1000:.1f} ({best}) |", end="")
    print(f" {theirs / ours:.1f} |")


def journaled(url, store, name, size, job, times):
    """Beside the one peer that can also store each step before the next."""
    if store == "memory" or size not in ("image", "result"):
        return
    libraries = {"trio_agents": trio_agents, "langgraph": partial(langgraph, durability="sync")}
    timed = {k: partial(talking, it, new_place(store), url, job, 5) for k, it in libraries.items()}
    ours, theirs = cpu_seconds(timed, times=5).values()
    print(f"| {store} | {name} | {ours * 1000:.1f} | {theirs * 1000:.1f} | {theirs / ours:.1f} |")


@asynccontextmanager
async def bare_insert(place, text):
    """One flushed INSERT by the database's own library, with the store's settings."""
    if place.is_postgres:
        import psycopg

        connection = psycopg.connect(place.address, autocommit=True)
        insert = "INSERT INTO turns VALUES (convert_from(%b, 'UTF8'))"
    else:
        connection = sqlite3.connect(place.address, isolation_level=None)
        connection.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA cache_spill = OFF")
        insert = "INSERT INTO turns VALUES (CAST(? AS TEXT))"

    async def once():
        connection.execute(insert, [text])

    with closing(connection):
        connection.execute("CREATE TABLE IF NOT EXISTS turns (messages TEXT)")
        yield once


def floor(url, store, name, size, job, times):
    """What a large job would cost if it had no journal, and its bytes were only stored once."""
    if store == "memory" or size not in ("image", "result"):
        return
    text = job.picture_url.encode() if job.image else b"x" * job.result
    timed = {
        "trio_agents": partial(talking, trio_agents, new_place(store), url, job, 5),
        "trio_agents in memory": partial(talking, trio_agents, None, url, job, 5),
        "bare": partial(bare_insert, new_place(store), text),
    }
    figures = [f"{it * 1000:.1f}" for it in cpu_seconds(timed, times=5).values()]
    print(f"| {store} | {name} | {' | '.join(figures)} |")


def growth(url, store, name, size, job, times):
    def peak(job):
        return trio.run(peak_bytes, talking(trio_agents, place, url, job, 1))

    (small, large), place = job.tenfold(size), new_place(store)
    times = 2 if size == "depth" else min(times * 2, 10)
    timed = {
        f"trio_agents {at}": partial(talking, trio_agents, place, url, it, times)
        for at, it in enumerate([small, large])
    }
    before, after = cpu_seconds(timed, times=times).values()
    memory = peak(large) / peak(small)
    sizes = f"{size}: {getattr(small, size):,} to {getattr(large, size):,}"
    print(f"| {store} | {sizes} | {after / before:.1f} | {memory:.1f} |")


@cache
def temporal_server():
    from temporalio.runtime import Runtime, TelemetryConfig

    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))  # It logs to stdout.
    address = f"127.0.0.1:{(port := free_port())}"
    command = f"temporal server start-dev --ip 127.0.0.1 --port {port} --headless --log-level never"
    server = cleanup.enter_context(subprocess.Popen(command.split(), stdout=subprocess.DEVNULL))
    cleanup.callback(server.kill)
    for _ in range(100):
        health = ["temporal", "operator", "namespace", "describe", "-n", "default"]
        if not subprocess.run([*health, "--address", address], capture_output=True).returncode:
            return address
        time.sleep(0.2)
    raise TimeoutError("Temporal did not start")


def temporal(url, store, name, size, job, times):
    import _temporal_peers

    @asynccontextmanager
    async def working(library):
        async with library(temporal_server(), new_place(store), url, job) as run:

            async def once():
                assert await run() == "".join(ANSWER)

            yield once

    if store == "PostgreSQL" and name in TEMPORAL_JOBS:
        names = ("trio_agents", "pydantic_ai")
        timed = {it: partial(working, getattr(_temporal_peers, it)) for it in names}
        ours, theirs = cpu_seconds(timed, times=min(times, 10), repeat=1).values()
        print(f"| {name} | {ours * 1000:.1f} | {theirs * 1000:.1f} | {theirs / ours:.1f} |")


TABLES = {
    "peers": (peers, ["Store", "Job", "ms", "Cheapest peer", "Ratio"]),
    "journaled": (journaled, ["Store", "Job", "ms", "LangGraph, sync", "Ratio"]),
    "floor": (floor, ["Store", "Job", "ms", "On MemoryStore", "One bare INSERT"]),
    "growth": (growth, ["Store", "Input", "Time", "Memory"]),
    "temporal": (temporal, ["Job", "ms", "pydantic-ai", "Ratio"]),
}

if __name__ == "__main__":
    (measure, columns), words = TABLES[sys.argv[1]], sys.argv[2:]
    stores = [it for it in STORES if it in words] or STORES
    words = [it for it in words if it not in STORES]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    with cleanup, running() as address:
        for store, (title, details) in itertools.product(stores, JOBS.items()):
            if not words or any(word in title for word in words):
                measure(address, store, title, *details)
                sys.stdout.flush()
