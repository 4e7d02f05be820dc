"""Tests that run on asyncio, and a world that only asyncio can change."""

import asyncio
import functools
import socket
from contextlib import asynccontextmanager

import pytest

from tests.support.world import by_round
from trio_agents import Park, ToolContext, tool
from trio_agents.asyncio import AsyncioAgent
from trio_agents.testing import Pause, tool_call

FOREVER = Pause(3600)
BOOK = tool_call("book", item="a")


def in_asyncio(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 60))

    return run


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


@asynccontextmanager
async def on_uvicorn(app, **options):
    """Serve on loopback, and give the URL."""
    uvicorn = pytest.importorskip("uvicorn")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


class Seats:
    """Its tool and its compensator work only on the loop that made it."""

    def __init__(self, seconds=0.0, undo_fails=False):
        self.booked, self.undone = [], []
        self.started, self.undoing = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()

        @tool
        async def book(item: str) -> str:
            assert asyncio.get_running_loop() is loop
            self.started.set()
            await asyncio.sleep(seconds)
            self.booked.append(item)
            return f"booked {item}"

        @book.compensate
        async def unbook(result: str, item: str) -> None:
            assert asyncio.get_running_loop() is loop
            self.undoing.set()
            await asyncio.sleep(min(seconds, 0.02))
            if undo_fails:
                raise OSError("cannot unbook")
            self.undone.append(item)

        self.book = book


class Shop:
    """The tools of `tests.support.bank`, which work only on the loop that made them.

    `down` has the names of what is to fail, once for each time that it is there.
    """

    def __init__(self, **undo):
        self.charges, self.refunds, self.mails, self.down = {}, [], [], []
        self._loop = asyncio.get_running_loop()

        async def pay(cents: int, context: ToolContext) -> str:
            await self.use("charge")
            await context.remember({"cents": cents})
            self.charges[context.idempotency_key] = context.remembered["cents"]
            return f"paid {cents}"

        async def refund(result: str, context: ToolContext) -> None:
            await self.use("refund")
            assert context.remembered == {"cents": self.charges[context.idempotency_key]}
            self.refunds.append(context.idempotency_key)

        self.charge, self.wire = tool(pay, name="charge"), tool(pay, name="wire", approval=True)
        for it in self.charge, self.wire:
            it.compensate(refund, rewind_for=3600, **undo)

        @tool
        async def mail(to: str) -> str:
            return "queued"

        @mail.on_commit
        async def send(result: str, to: str) -> None:
            await self.use("mail")
            self.mails.append(to)

        self.mail, self.tools = mail, [self.charge, self.wire, mail]

    async def use(self, name=None):
        assert asyncio.get_running_loop() is self._loop
        await asyncio.sleep(0)
        if name in self.down:
            self.down.remove(name)
            raise OSError(f"{name} is down")

    async def ask_later(self, request):
        await self.use()
        return Park()

    @property
    def standing(self):
        assert len(set(self.refunds)) == len(self.refunds)
        return sorted(cents for key, cents in self.charges.items() if key not in self.refunds)

    def agent(self, *rounds, **options):
        options = {"name": "shop", "tools": self.tools, "approver": self.ask_later} | options
        return AsyncioAgent(by_round(*rounds), **options)
