"""SQLite's file: what is refused, backups, copies, and other processes."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest
import trio

from tests.stores.support import HELLO
from tests.support.outages import two_rounds
from tests.support.world import ROOT, Place
from trio_agents import (
    Calls,
    DefinitionError,
    FormatError,
    StoreError,
    UserMessage,
)
from trio_agents.stores import SQLiteStore

WORKER = """
import sys, trio
from trio_agents import Calls, UserMessage
from trio_agents.stores import SQLiteStore

async def main(path, adds):
    async with SQLiteStore(path) as store:
        for _ in range(int(adds)):
            await store.add("shared", [UserMessage("hello")])
        print(len(await store.read("c")), *[it.state for it in await Calls(store).list()])

trio.run(main, *sys.argv[1:])
"""


async def another_process(file, adds=0):
    """It closes its store, and tells how many messages `c` has and the states of the open calls."""
    command = [sys.executable, "-c", WORKER, file.address, str(adds)]
    return (await trio.run_process(command, cwd=ROOT, capture_stdout=True)).stdout.decode().split()


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
async def test_a_new_file_and_its_backup_are_private(tmp_path):
    async with SQLiteStore(tmp_path / "odd ?#% name.db") as store:
        await store.add("c", HELLO)
        await store.backup(tmp_path / "odd ?#% name.db.copy")
        modes = {file.name: file.stat().st_mode & 0o077 for file in tmp_path.iterdir()}
    assert modes == {f"odd ?#% name.db{end}": 0 for end in ("", "-wal", "-shm", "-owners", ".copy")}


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
            other.execute("PRAGMA user_version = 3" if kind == "newer" else "CREATE TABLE t (a)")
    before = file.read_bytes(), sorted(tmp_path.iterdir())
    reason = {"text": "not a database", "foreign": "another program", "newer": "version 3"}[kind]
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


async def test_the_last_store_to_close_leaves_one_whole_file(file):
    async with file.store() as first, file.store() as second:
        await first.add("c", HELLO)
        await second.add("c", HELLO)
    assert sorted(it.name for it in file.folder.iterdir()) == ["agents.db", "agents.db-owners"]


async def test_a_backup_of_a_live_file_is_whole_and_its_open_calls_are_dead(file, world):
    async def back_up():
        async with trio.open_nursery() as nursery:
            for number in range(50):
                nursery.start_soon(store.add, "busy", [UserMessage(f"{number}" * 20_000)] * 2)
            await store.backup(copy.address)

    copy = Place(file.folder, str(file.folder / "copy.db"))
    async with file.store() as store:
        await store.add("c", HELLO)
        await two_rounds(world, store, back_up).run("go", conversation="c")
        assert len(await store.read("busy")) == 100
    assert copy.sql("PRAGMA integrity_check") == [("ok",)]
    async with copy.store() as restored:
        busy = await restored.read("busy")
        assert (await restored.read("c"), busy[::2]) == (HELLO, busy[1::2])
        assert [record.state for record in await Calls(restored).list()] == ["dead"]


async def test_a_backup_overwrites_nothing_and_names_a_bad_path(file):
    async with file.store() as store:
        await store.add("c", HELLO)
        with pytest.raises(StoreError, match="exists already"):
            await store.backup(file.address)
        with pytest.raises(StoreError, match=r"cannot open .*missing"):
            await store.backup(file.folder / "missing" / "copy.db")
        assert await store.read("c") == HELLO


@pytest.mark.skipif(sys.platform != "linux", reason="needs locks that belong to a descriptor")
@pytest.mark.parametrize("mishap", ["copy", "second store"])
async def test_closing_the_file_elsewhere_in_the_process_loses_nothing(file, world, mishap):
    async def between():
        if mishap == "copy":
            shutil.copytree(file.folder, file.folder.with_name(f"{file.folder.name}-copy"))
        else:
            async with file.store() as second:
                await second.read("c")
        assert await another_process(file) == ["0", "running"]

    async with file.store() as store:
        await two_rounds(world, store, between).run("go", conversation="c")
        assert await another_process(file) == ["4"]


async def test_processes_that_write_at_once_lose_nothing(file):
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(another_process, file, 40)
    async with file.store() as store:
        assert await store.read("shared") == HELLO * 120


async def test_a_death_is_seen_at_once(file, world, crash):
    assert crash(file, world.ledger, "before ask 3")
    async with file.store() as store:
        assert [record.state for record in await Calls(store).list()] == ["dead"]
