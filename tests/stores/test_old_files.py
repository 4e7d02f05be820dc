"""What each format stored must go on working. `old/scenes.py` says how the files were made."""

import gzip
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import trio

from tests.stores.old import scenes
from tests.stores.support import HELLO, count
from tests.support.trips import statuses
from tests.support.world import ROOT, booking, by_round
from trio_agents import (
    Agent,
    Allow,
    Calls,
    CannotRewindError,
    FormatError,
    Image,
    StoreError,
    tool,
)
from trio_agents.stores._sql import migration

OLD = Path(scenes.__file__).parent
RELEASE_0_2 = "84e0f33"


def restore(name, place):
    if not place.is_postgres:
        return Path(place.address).write_bytes(
            gzip.decompress((OLD / f"{name}.sqlite.gz").read_bytes())
        )
    psql = Path(shutil.which("initdb")).resolve().with_name("psql")
    dump = gzip.decompress((OLD / f"{name}.sql.gz").read_bytes())
    subprocess.run([psql, "-Xq", place.address], input=dump, stdout=subprocess.DEVNULL, check=True)


def expected(name):
    """What the release that made the data did with it, and what has changed on purpose since."""
    seen = json.loads((OLD / f"{name}.json").read_text(encoding="utf-8"))
    if name == "format-1":
        # A call that parks now shows its turn so far.
        for scene in "parked, expired", "parked, deleted":
            receipt = f'{{"key":"{scene}:2:1.0","day":"2030-01-02","amount":"1.10"}}'
            waits = "This call has not run yet. It waits for approval, and may still run."
            seen[scene]["history"] += ["U str | go", "A pay-a |", f"ok str | {receipt}"]
            seen[scene]["history"] += ["A wire-w |", f"waiting str | {waits} Do not repeat it."]
        # An inner call that is undone keeps the text that it had given, as a live one does.
        seen["inner, dead afterwards"]["inner history"].insert(3, "A cut Text | Helped.")
        # A sub-agent that a crash cut off is now run again, with new keys.
        scene = seen["inner, resumable"]
        scene["done"].append("pay b ID:1:1.0")
        scene["repeated"][2], scene["repeated"][-2] = "helper-None str", "ok str | Done."
        scene["history"][-2] = "ok str | Done."
    return seen


@pytest.mark.parametrize("name", sorted(it.stem for it in OLD.glob("format-*.json")))
async def test_every_stored_call_goes_on_as_it_would_have(name, place):
    restore(name, place)
    async with scenes.open_store(place.address) as store:
        for scene, seen in expected(name).items():
            assert (scene, await scenes.go_on(scene, store)) == (scene, seen)


async def test_the_migration_works_through_pgbouncer(pooled, postgres):
    restore("format-1", postgres)
    async with scenes.open_store(pooled.address) as store:
        assert await scenes.go_on("parked", store) == expected("format-1")["parked"]


async def test_an_old_approval_no_longer_expires_unless_it_has_already(file):
    restore("format-1", file)
    file.sql("UPDATE trio_agents_calls SET expires = 1 WHERE id = 'parked, edited'")
    async with file.store() as store:
        decided = {it.id: it.expires for it in await Calls(store).list("decided")}
        assert decided == {"parked, allowed": None, "parked, denied": None}
        assert (await Calls(store).get("parked, edited")).state == "dead"


async def test_an_old_turn_whose_effects_stand_is_not_taken_back(file):
    restore("format-1", file)
    async with file.store() as store:
        agent, _ = scenes.agents("committed", scenes.SCENES["committed"], store)
        with pytest.raises(CannotRewindError, match="pay"):
            await agent.rewind("committed")
        await agent.rewind("long 0", turns=2)
        assert len(await store.read("long 0")) == 246


def version(place):
    query = "SELECT version FROM trio_agents_format" if place.is_postgres else "PRAGMA user_version"
    return place.sql(query)[0][0]


def old_rows(place):
    tables = "turns", "seats", "calls", "steps"
    return [place.sql(f"SELECT * FROM trio_agents_{it} ORDER BY 1") for it in tables]


async def assert_migrated_once(place):
    async with place.store() as store:
        for name in "by hand", "long 0":
            assert await scenes.go_on(name, store) == expected("format-1")[name]
        assert (await Calls(store).get("parked")).state == "parked"
    assert version(place) == 2


KILLED = """
import os, signal, sys, trio
from tests.support.world import Place
from trio_agents.stores._sql import migration

whole = migration.from_format_1
migration.from_format_1 = lambda *given: (whole(*given), os.kill(os.getpid(), signal.SIGKILL))
trio.run(Place(".", sys.argv[1]).store().__aenter__)
"""


async def test_a_migration_that_is_killed_changes_nothing(place):
    restore("format-1", place)
    before = old_rows(place)
    command = [sys.executable, "-c", KILLED, place.address]
    assert (await trio.run_process(command, cwd=ROOT, check=False)).returncode == -signal.SIGKILL
    assert (version(place), old_rows(place)) == (1, before)
    await assert_migrated_once(place)


async def test_workers_that_open_at_once_migrate_once(place):
    restore("format-1", place)
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(assert_migrated_once, place)


async def test_a_migration_may_outlast_the_timeout_and_others_are_told_why_they_wait(
    place, monkeypatch
):
    def slowly(*arguments):
        trio.from_thread.run(wait_beside_it, trio_token=token)
        whole(*arguments)

    async def wait_beside_it():
        try:
            await place.store(timeout=1.2).__aenter__()
        except StoreError as error:
            errors.append(str(error))

    restore("format-1", place)
    whole, token, errors = migration.from_format_1, trio.lowlevel.current_trio_token(), []
    monkeypatch.setattr(migration, "from_format_1", slowly)
    async with place.store(timeout=1):
        assert ("migrating" if place.is_postgres else "locked") in errors[0]
    await assert_migrated_once(place)


async def test_files_larger_than_a_page_of_the_migration_all_arrive(place, monkeypatch):
    restore("format-1", place)
    monkeypatch.setattr(migration, "_PAGE_CHARACTERS", 3000)
    monkeypatch.setattr(migration, "_PAGE_ROWS", 30)
    calls = count(place, "calls")
    await assert_migrated_once(place)
    assert count(place, "headers") == calls


async def test_the_lock_of_an_old_worker_stops_the_migration(place):
    restore("format-1", place)
    if place.is_postgres:
        import psycopg

        place.sql(f"INSERT INTO trio_agents_owners VALUES ({2**62 + 2**31}, 0, now())")
        (worker := psycopg.connect(place.address)).execute(
            f"SELECT pg_advisory_lock({2**62 + 2**31})"
        )
    else:
        (owners := Path(f"{place.address}-owners")).mkdir()
        (worker := sqlite3.connect(owners / "7")).execute("BEGIN EXCLUSIVE")
    with closing(worker), pytest.raises(StoreError, match=r"a worker of trio_agents 0\.2\.0"):
        await place.store().__aenter__()
    assert version(place) == 1


OLD_WORKER = """
import sys, trio
from trio_agents import FormatError, UserMessage, stores

async def main(address):
    kind = stores.PostgresStore if address.startswith("postgresql") else stores.SQLiteStore
    for _ in range(2):
        try:
            async with kind(address) as store:
                print(flush=True)
                input()
                await store.add("c", [UserMessage("hello")])
        except FormatError as error:
            print(error, flush=True)
        else:
            print(flush=True)
            input()

trio.run(main, sys.argv[1])
"""


@pytest.fixture(scope="module")
def release_0_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", "-o", folder / "source.tar", RELEASE_0_2, "trio_agents"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "xf", "source.tar"], cwd=folder, check=True)
    return folder


def test_release_0_2_works_until_it_stops_and_is_then_refused(slow, place, release_0_2):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, store = [sys.executable, "-c", OLD_WORKER, place.address], place.store()
    with subprocess.Popen(command, cwd=release_0_2, **pipes) as old:
        old.stdout.readline()
        with pytest.raises(StoreError, match="stop every such worker"):
            trio.run(store.read, "c")
        print(file=old.stdin, flush=True)
        old.stdout.readline()
        assert trio.run(store.read, "c") == HELLO
        assert "has format version 2" in old.communicate("\n")[0]
    trio.run(store.aclose)


async def test_a_damaged_turn_spoils_only_its_own_conversation(place):
    restore("format-1", place)
    place.sql("UPDATE trio_agents_turns SET messages = '{\"cut' WHERE messages LIKE '%\"101\"%'")
    await assert_migrated_once(place)
    async with place.store() as store:
        with pytest.raises(FormatError, match="damaged"):
            await store.read("long 1")
        assert len((await store.history("long 1", 70)).turns) == 70
    assert place.sql("SELECT number FROM trio_agents_history WHERE data = '{\"cut'") == [(51,)]


DAMAGE = {
    '"history":': '"_":',
    '"parent_id":': '"_":',
    '"effect":"standing"': '"effect":{}',
    '"conversation":"resumable"': '"conversation":{}',
    '"id":"pay-a"': '"id":{}',
    '"name":"pay"': '"name":0.5',
    '"call":': '"_":',
    '"call":{': '"call":"a","_":{',
    '"usage":[0': '"usage":[[]',
    '"prompt":{': '"prompt":[{',
}


@pytest.mark.parametrize(("old", "new"), DAMAGE.items())
async def test_a_damaged_journal_is_listed_and_says_why_it_cannot_go_on(old, new, file):
    restore("format-1", file)
    file.sql("DELETE FROM trio_agents_calls WHERE id NOT IN ('parked', 'resumable')")
    damage = f"entries = replace(entries, '{old}', '{new}')"
    file.sql(f"UPDATE trio_agents_steps SET {damage} WHERE call = 'resumable'")
    async with file.store() as store:
        assert [record.id for record in await Calls(store).list()] == ["parked", "resumable"]
        agent, _ = scenes.agents("resumable", scenes.SCENES["resumable"], store)
        with pytest.raises(FormatError, match="damaged"):
            await agent.resume("resumable")


async def test_a_file_of_an_earlier_release_opens_and_its_calls_go_on(file, world):
    @tool(approval=True)
    async def pay() -> str:
        return "paid"

    async def deny(request):
        return False

    shutil.copy(OLD / "format-1.sqlite", file.address)
    prompt = ["go", Image(b"\x89PNG", "image/png")]
    async with file.store() as store:
        model = by_round([booking("a"), booking("b")], "Done.", "Done.")
        agent = Agent(model, name="trips", tools=[world.book, pay], store=store, approver=deny)
        states = [record.state for record in await Calls(store).list()]
        assert states == ["parked", "resumable", "dead"]
        assert len((await agent.recover()).undone) == 1
        assert statuses(await store.read("dead")) == ["undone", "undone"]
        stored = await agent.run(prompt, conversation="committed", call_id="committed")
        assert list(stored.messages) == await store.read("committed")
        assert statuses((await agent.run("go", call_id="resumable")).messages) == ["ok"] * 2
        assert statuses((await agent.resume("parked", Allow())).messages) == ["ok"] * 3
    assert (world.lines("book"), len(world.lines("unbook"))) == ([], 2)
