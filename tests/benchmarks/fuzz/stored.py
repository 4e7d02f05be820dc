"""What a store gives back, once something has damaged it."""

import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import trio

import trio_agents as ta
from tests.durable import test_old_files
from tests.durable.world import World
from trio_agents.stores import SQLiteStore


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


OLD_FILE = Path(test_old_files.__file__).with_name("format-1.sqlite")


def journals():
    """A call's id on the first line, its stored result on the next, and then each step."""
    with closing(sqlite3.connect(f"file:{OLD_FILE}?immutable=1", uri=True)) as database:
        for id, result in database.execute("SELECT id, result FROM trio_agents_calls").fetchall():
            steps = "SELECT entries FROM trio_agents_steps WHERE call = ? ORDER BY id"
            lines = [id, result or "", *[row[0] for row in database.execute(steps, [id])]]
            yield "\n".join(lines).encode()


async def go_on(folder, id):
    async with SQLiteStore(folder / "store", resumable_for=1e11, keep_results_for=1e11) as store:
        agent = test_old_files.build(World(folder / "ledger"), store, "Done.")
        await ta.Calls(store).list()
        await agent.recover()
        with suppress(ta.TrioAgentsError), trio.fail_after(20):
            await agent.resume(id, ta.Allow() if id == "parked" else None)


def journal(data):
    id, result, *steps = [*data.decode("utf-8", "replace").split("\n"), ""]
    # In memory where that is possible, as each input waits for several flushes.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as at:
        shutil.copy(OLD_FILE, Path(at, "store"))
        with closing(sqlite3.connect(Path(at, "store"))) as database, database:
            database.execute("DELETE FROM trio_agents_steps")
            database.execute("DELETE FROM trio_agents_calls WHERE id != ?", [id])
            database.execute("UPDATE trio_agents_calls SET result = ?", [result or None])
            database.executemany(
                "INSERT INTO trio_agents_steps (call, entries) VALUES (?, ?)",
                [(id, step) for step in steps if step],
            )
        trio.run(go_on, Path(at), id)


TARGETS = {"messages": (messages, conversations), "journal": (journal, journals)}
