"""Tests that run on asyncio, and a world that only asyncio can change."""

import asyncio
import functools
import socket
from contextlib import asynccontextmanager

import pytest

from trio_agents import tool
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
