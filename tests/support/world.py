"""A database, and a world outside it that outlives any process."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import trio

from trio_agents import (
    Agent,
    CompensationError,
    ModelError,
    StoreError,
    ToolContext,
    UserMessage,
    stores,
    tool,
)
from trio_agents.testing import ScriptedModel, tool_call

ROOT = Path(__file__).parents[2]


class Place:
    def __init__(self, folder, address):
        self.folder, self.address = Path(folder), address
        self.is_postgres = address.startswith("postgresql://")

    def store(self, **options):
        kind = stores.PostgresStore if self.is_postgres else stores.SQLiteStore
        return kind(self.address, **options)

    def sql(self, statement):
        if self.is_postgres:
            import psycopg

            connection = psycopg.connect(self.address, autocommit=True)
        else:
            import sqlite3

            connection = sqlite3.connect(self.address, isolation_level=None)
        try:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []
        finally:
            connection.close()

    def owners(self):
        if self.is_postgres and self.sql("SELECT to_regclass('trio_agents_owners')") != [(None,)]:
            return set(self.sql("SELECT id FROM trio_agents_owners"))
        return set()

    def declare_dead(self, owners):
        """As PostgreSQL's workers would once they had missed these owners' heartbeats."""
        for (id,) in owners:
            self.sql(f"DELETE FROM trio_agents_owners WHERE id = {id}")

    def open_rows(self):
        [(count,)] = self.sql(
            "SELECT count(*) FROM trio_agents_headers"
            " WHERE state NOT IN ('committed', 'undone', 'nested', 'rewindable')"
        )
        [(orphans,)] = self.sql(
            "SELECT count(*) FROM trio_agents_facts"
            " WHERE call NOT IN (SELECT id FROM trio_agents_headers)"
        )
        return count + orphans


@dataclass
class Booking:
    item: str
    day: date


def by_round(*rounds):
    """A model that keeps no count of its own, so that any process may go on with its call."""

    def answer(request):
        asked = max(at for at, it in enumerate(request.messages) if type(it) is UserMessage)
        step = rounds[sum(hasattr(it, "tool_calls") for it in request.messages[asked:])]
        return step(request) if callable(step) else step

    return ScriptedModel(answer, repeat=True)


def booking(item):
    return tool_call("book", item=item, day="2030-01-02")


def plain_key(key):
    return re.sub(r"-[0-9a-f]{12}:", ":", key)


class World:
    """Its ledger is a file of lines. `moment` is called wherever a process might die."""

    def __init__(self, ledger, *, when_unknown=False, idempotent=False):
        self.ledger = Path(ledger)
        self.moment = lambda name: None

        @tool(idempotent=idempotent)
        async def book(item: str, day: date, context: ToolContext) -> Booking:
            """Book an item."""
            self.write("book", item, context.idempotency_key)
            await trio.lowlevel.checkpoint()
            return Booking(item, day)

        @book.compensate(when_unknown=when_unknown)
        async def unbook(result: Booking | None, item: str, day: date, context: ToolContext):
            assert result == Booking(item, day) or (when_unknown and result is None)
            assert type(day) is date
            self.write("unbook", item, context.idempotency_key)

        self.book = book

    def write(self, *line):
        self.moment(f"before {line[0]} {line[1]}")
        with self.ledger.open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.moment(f"after {line[0]} {line[1]}")

    def lines(self, kind):
        text = self.ledger.read_text() if self.ledger.exists() else ""
        whole = [it for it in text.split("\n")[:-1] if it.startswith(f'["{kind}",')]
        return [tuple(line[1:]) for line in json.loads(f"[{','.join(whole)}]")]

    def keys(self, kind="book"):
        """Without the part that keeps them apart from those of an id that a store has forgotten."""
        return [plain_key(key) for _, key in self.lines(kind)]

    @property
    def standing(self):
        """Each key counts once, as it would at a service that honours idempotency keys."""
        return sorted(item for item, _ in set(self.lines("book")) - set(self.lines("unbook")))

    def trip(self, store, *, fails=False, nested=False, **options):
        """Two rounds of tools, which book a and b, and then c."""

        def asked(number, answer):
            return lambda request: self.write("ask", number) or answer

        first, tools = ["Booking. ", booking("a"), booking("b")], [self.book]
        if nested:
            inner = Agent(by_round(first, "Booked."), tools=[self.book])
            first, tools = tool_call("helper", task="a and b"), [self.book, inner.as_tool("helper")]
        last = ModelError("down") if fails else "Done."
        model = by_round(asked(1, first), asked(2, booking("c")), asked(3, last))
        return Agent(model, tools=tools, store=store, **options)


@asynccontextmanager
async def die_during(agent, *, calls=1, run=None, **options):
    """Runs the block once the agent's model has been asked a second time, and then kills it.

    Its store closes, which to every other store is what the death of its process looks like.
    """

    async def call():
        with suppress(CompensationError, StoreError):
            await (run or agent.run)("go", **options)

    async with trio.open_nursery() as nursery:
        for _ in range(calls):
            nursery.start_soon(call)
        with trio.fail_after(60):
            while len(agent.model.requests) < 2 * calls:  # noqa: ASYNC110
                await trio.sleep(0.001)
        yield
        await agent.store.aclose()
        logging.disable()
        nursery.cancel_scope.cancel()
    logging.disable(logging.NOTSET)


def _live_until(place, ledger, point, world={}, trip={}, call={}, stream=False, recover=False):  # noqa: B006
    """Make a call, or recover, and be killed at moment number `point`, or the one of that name."""
    world, passed = World(ledger, **world), []

    def moment(name):
        passed.append(name)
        if point in (name, len(passed) - 1):
            os.kill(os.getpid(), signal.SIGKILL)

    async def main():
        async with Place(*place).store() as store:
            write = store.write

            async def watched(*arguments):
                moment("before a write")
                await write(*arguments)
                moment("after a write")

            store.write, world.moment = watched, moment
            agent = world.trip(store, **trip)
            try:
                if recover:
                    await agent.recover()
                elif stream:
                    async with agent.stream_text("go", **call) as pieces:
                        async for _ in pieces:
                            pass
                else:
                    await agent.run("go", **call)
            except ModelError:
                pass

    trio.run(main)


class Crasher:
    """Runs `_live_until` in real processes. They are forked from one, to save the imports."""

    def __init__(self):
        command = [sys.executable, "-m", "tests.support.world"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)

    def __call__(self, place, ledger, point, **options):
        """Whether the process was killed, rather than reaching its end."""
        job = {"place": [str(place.folder), place.address], "ledger": str(ledger), "point": point}
        owners = place.owners()
        print(json.dumps(job | options), file=self.process.stdin, flush=True)
        code = int(self.process.stdout.readline())
        assert code in (0, -signal.SIGKILL)
        place.declare_dead(place.owners() - owners)
        return code != 0


def _serve():
    from tests.durable import world

    for line in sys.stdin:
        job = json.loads(line)
        Place(*job["place"]).store()  # This loads its modules, and opens nothing.
        if not (child := os.fork()):
            world._live_until(**job)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
