"""What a store gives back, once something has damaged it."""

import gzip
import sqlite3
import tempfile
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import trio

import trio_agents as ta
from tests.benchmarks.limits.trials import read
from tests.stores.old import scenes
from trio_agents._ledger import details, facts, records
from trio_agents._ledger.storing import fact_to_data, replay
from trio_agents._vocabulary.json import dumps, loads


def messages(data):
    """A field's type is not checked: a program's own model may have stored any."""
    with suppress(ta.FormatError):
        ta.messages_to_json(ta.messages_from_json(data))


def conversations():
    files = [ta.Image(b"x", "image/png"), ta.Document(url="https://a.invalid/b.pdf", name="b")]
    yield ta.messages_to_json([ta.SystemMessage("a"), ta.UserMessage(["b", *files])]).encode()
    parts = [
        ta.Thinking("a", "signature", {"b": 1}),
        ta.Text("c", (ta.Citation("d", "e", "f"),), {"g": 1}),
        ta.ProviderPart({"type": "h"}),
        ta.ToolCall("1", "f", {"a": 1}, "", {"i": 1}),
        ta.ToolCall("2", "f", None, "{"),
    ]
    results = [
        ta.ToolResultMessage("1", "f", files[0]),
        ta.ToolResultMessage("2", "f", "a", "error"),
    ]
    for provider in ("", "elsewhere"):
        yield ta.messages_to_json(
            [ta.AssistantMessage(parts, provider=provider), *results]
        ).encode()


# For each format, the table of calls, and the table and column that have their JSON.
TABLES = {1: ("calls", "steps", "entries"), 2: ("headers", "facts", "data")}


@cache
def old_file(version):
    path = Path(scenes.__file__).with_name(f"format-{version}.sqlite.gz")
    return gzip.decompress(path.read_bytes())


@contextmanager
def copy_of(version):
    # In memory where that is possible, as each input waits for several flushes.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as at:
        (path := Path(at, "store")).write_bytes(old_file(version))
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            yield path, database


def rows_of(version, database, id):
    _, table, column = TABLES[version]
    query = f"SELECT rowid, {column} FROM trio_agents_{table} WHERE call = ? ORDER BY rowid"
    return database.execute(query, [id]).fetchall()


def journals(version):
    """A call's id on the first line, and then each of its rows."""
    with copy_of(version) as (_, database):
        for id in scenes.SCENES:
            lines = [text for _, text in rows_of(version, database, id)]
            if 0 < sum(map(len, lines)) < 20_000:
                yield "\n".join([id, *lines]).encode()


async def go_on(path, id):
    scenes.is_first_life = False
    scenes.refunded.clear()
    async with scenes.open_store(str(path)) as store:
        agent, _ = scenes.agents(id, scenes.SCENES[id], store)
        await ta.Calls(store).list()
        await agent.recover()
        with suppress(ta.TrioAgentsError), trio.fail_after(20):
            await agent.resume(id, ta.Allow() if id.startswith("parked") else None)


def journal(version, data):
    id, *lines = data.decode("utf-8", "replace").split("\n")
    calls, table, column = TABLES[version]
    if id in scenes.SCENES:
        with copy_of(version) as (path, database):
            database.execute(f"DELETE FROM trio_agents_{calls} WHERE id != ?", [id])
            if version == 1:
                database.execute("DELETE FROM trio_agents_turns")
            for (row, _), line in zip(rows_of(version, database, id), lines, strict=False):
                update = f"UPDATE trio_agents_{table} SET {column} = ? WHERE rowid = ?"
                database.execute(update, [line, row])
            trio.run(go_on, path, id)


def ledger(data):
    """Facts that replay must also be fit to show, undo and store. With no database, it is quick."""
    try:
        replayed = replay("id", loads(data), persistent=True)
    except (ta.FormatError, ValueError, RecursionError):
        return
    if replayed.calls:
        [*records.tool_records(replayed, {}), *records.timeline(replayed)]
        replayed.to_undo(()), replayed.to_act(), replayed.waiting()
        for call in replayed.calls.values():
            dumps(details.turn_details(call, "committed", None, settled=True))
        again = loads(dumps([*map(fact_to_data, replayed.facts)]))
        assert len(replay("id", again, persistent=True).facts) == len(replayed.facts)


def lists_of_facts():
    unseen = [facts.Steered((), ta.UserMessage("a"), "1"), facts.HandedOff((), "b")]
    unseen += [facts.Overflowed((), 9), facts.Summarised((), "c", "d"), facts.Resolved((), "e")]
    for seed in journals(2):
        stored = [fact for line in seed.split(b"\n")[1:] for fact in loads(line)]
        yield dumps(stored)
        yield dumps([*stored, *map(fact_to_data, unseen)])


async def talk_on(path, id):
    scenes.is_first_life = False
    scenes.refunded.clear()
    async with scenes.open_store(str(path)) as store:
        agent, _ = scenes.agents(id, scenes.Scene(["Done."] * 9), store)
        for act in (
            lambda: store.read(id),
            lambda: read(agent.regenerate(id)),
            lambda: agent.run("go", conversation=id, call_id=id),
            lambda: agent.rewind(id, force=True),
        ):
            with suppress(ta.TrioAgentsError), trio.fail_after(20):
                await act()


def turn(data):
    id, _, text = data.decode("utf-8", "replace").partition("\n")
    if id in scenes.SCENES:
        with copy_of(2) as (path, database):
            update = "UPDATE trio_agents_history SET data = ? WHERE conversation = ?"
            database.execute(update, [text, id])
            trio.run(talk_on, path, id)


def turns():
    """A conversation's id on the first line, and then its turn."""
    with copy_of(2) as (_, database):
        for id, text in database.execute("SELECT conversation, data FROM trio_agents_history"):
            if id in scenes.SCENES and id.startswith(("committed", "rewindable", "inner, c")):
                yield f"{id}\n{text}".encode()


TARGETS = {
    "ledger": (ledger, lists_of_facts),
    "turns": (turn, turns),
    "messages": (messages, conversations),
    "format-1": (partial(journal, 1), partial(journals, 1)),
    "facts": (partial(journal, 2), partial(journals, 2)),
}
