"""The durable stores as keepers of conversations."""

import gc
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from enum import Enum

import pytest
import trio

from tests.support.postgres import free_port, postgres_dsn  # noqa: F401
from trio_agents import (
    Agent,
    DefinitionError,
    FormatError,
    StoreError,
    UsageError,
    UserMessage,
    stores,
)
from trio_agents.stores import MemoryStore, SQLiteStore
from trio_agents.testing import ScriptedModel, check_store

HELLO = [UserMessage("hello")]


async def test_memory_keeps_the_contract():
    await check_store(MemoryStore())


async def test_databases_keep_the_contract(place):
    async with place.store() as store:
        await check_store(store)
    assert place.sql("SELECT count(*) FROM trio_agents_history") == [(0,)]


async def test_the_contract_catches_a_store_that_folds_case():
    class Folding(MemoryStore):
        async def add(self, conversation, messages):
            await super().add(conversation.lower(), messages)

    with pytest.raises(AssertionError) as caught:
        await check_store(Folding())
    assert "ids that look alike" in caught.value.__notes__[0]


async def test_many_stores_may_create_the_tables_at_once(place):
    async def add():
        async with place.store() as store:
            await store.add("c", HELLO)

    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(add)
    async with place.store() as store:
        assert await store.read("c") == HELLO * 6


@pytest.mark.parametrize("id", ["a\0b", "\ud83d", "x" * 1025, ""])
async def test_an_id_that_cannot_be_stored_is_refused(tmp_path, id):
    async with SQLiteStore(tmp_path / "a.db") as store:
        with pytest.raises(UsageError, match="conversation's id"):
            await store.add(id, HELLO)


def test_blocking_callers_need_no_async_with(place):
    before = set(threading.enumerate())
    agent = Agent(ScriptedModel("one", "two"), store=place.store())
    agent.run_sync("a", conversation="c")
    agent.run_sync("b", conversation="c")
    assert len(trio.run(agent.store.read, "c")) == 4
    [writer] = [t for t in set(threading.enumerate()) - before if t.name == "trio_agents store"]
    trio.run(agent.store.aclose)
    assert not writer.is_alive()


def test_a_forgotten_store_closes_itself(tmp_path):
    store = SQLiteStore(tmp_path / "a.db")
    trio.run(store.add, "c", HELLO)
    writer = store.database.writer
    del store
    gc.collect()
    writer.join(10)
    assert not list((tmp_path / "a.db-owners").iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
async def test_a_new_file_is_private(tmp_path):
    async with SQLiteStore(tmp_path / "odd ?#% name.db") as store:
        await store.add("c", HELLO)
        modes = {file.name: file.stat().st_mode & 0o077 for file in tmp_path.iterdir()}
    assert modes == {f"odd ?#% name.db{end}": 0 for end in ("", "-wal", "-shm", "-owners")}


@pytest.mark.parametrize("kind", ["text", "foreign", "newer"])
async def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path, kind):
    file = tmp_path / "a.db"
    if kind == "text":
        file.write_text("my notes\n" * 100)
    else:
        if kind == "newer":
            async with SQLiteStore(file):
                pass
        with closing(sqlite3.connect(file, isolation_level=None)) as other:
            other.execute("PRAGMA user_version = 2" if kind == "newer" else "CREATE TABLE t (a)")
    before = file.read_bytes(), sorted(tmp_path.iterdir())
    reason = {"text": "not a database", "foreign": "another program", "newer": "version 2"}[kind]
    with pytest.raises(FormatError, match=reason):
        async with SQLiteStore(file):
            pass
    assert (file.read_bytes(), sorted(tmp_path.iterdir())) == before


async def test_a_bad_path_is_named(tmp_path):
    with pytest.raises(StoreError, match=r"cannot open .*missing"):
        async with SQLiteStore(tmp_path / "missing" / "a.db"):
            pass
    with pytest.raises(DefinitionError, match="MemoryStore"):
        SQLiteStore(":memory:")


async def test_newer_postgres_tables_are_refused(postgres_dsn):  # noqa: F811
    import psycopg

    async with stores.PostgresStore(postgres_dsn):
        pass
    with psycopg.connect(postgres_dsn) as connection:
        connection.execute("UPDATE trio_agents_format SET version = 2")
    with pytest.raises(FormatError, match="version 2"):
        await stores.PostgresStore(postgres_dsn).__aenter__()


async def test_a_password_is_never_shown():
    pytest.importorskip("psycopg_pool")
    with pytest.raises(DefinitionError) as caught:
        stores.PostgresStore("postgres:/me:hunter2@127.0.0.1")
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"
    store = stores.PostgresStore(f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db")
    with pytest.raises(StoreError, match="cannot open") as caught:
        await store.__aenter__()
    assert "hunter2" not in f"{store!r} {caught.value} {caught.value.__cause__}"


def test_importing_the_package_loads_no_database():
    code = (
        "import sys, trio_agents, trio_agents.stores; words = 'sqlite', 'psycopg', 'journal';"
        "print([name for name in sys.modules if any(word in name for word in words)])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


async def test_an_id_that_is_a_member_of_a_text_enum_counts_as_its_value(place):
    desk = Enum("Desk", {"SALES": "sales"}, type=str)
    async with place.store() as store:
        await store.add(desk.SALES, [UserMessage("hi")])
        assert await store.read("sales") == [UserMessage("hi")]


async def test_a_new_file_has_large_pages(file):
    async with file.store():
        assert file.sql("PRAGMA page_size") == [(8192,)]
