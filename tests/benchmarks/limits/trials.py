"""What the trials share. Each runs in an empty folder, with the manual's numbers written out."""

import math
import time
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import trio
import trio.testing

from trio_agents import Agent, tool
from trio_agents.testing import ScriptedModel

KIB, MIB, DAY = 2**10, 2**20, 86_400
CLOCK = trio.testing.MockClock(rate=1)


class Trial(NamedTuple):
    function: Callable
    slow: bool = False
    gigabytes: float = 1.5
    cpu_seconds: int = 30
    wall_seconds: int = 200


TRIALS = {}


def row(first_cell, **options):
    def register(function):
        assert first_cell not in TRIALS
        TRIALS[first_cell] = Trial(function, **options)
        return function

    return register


@contextmanager
def takes(seconds, *, within=0.01, idle=0.02):
    """Time jumps once every task has waited for `idle` real seconds, and must come to `seconds`."""
    CLOCK.rate, CLOCK.autojump_threshold, began = 0, idle, trio.current_time()
    yield
    took = trio.current_time() - began
    CLOCK.rate, CLOCK.autojump_threshold = 1, math.inf
    assert abs(took - seconds) <= within, f"it took {took} s"


def peak_mib():
    """`ru_maxrss` would start at the size of the parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def later(seconds, clock="time"):
    """Move one of the system's clocks on."""
    before = getattr(time, clock)
    setattr(time, clock, lambda: before() + seconds)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.005)


async def together(function, count):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(function)


class Gauge:
    """Counts those that are inside its block at once, in any thread."""

    def __init__(self):
        self.inside, self.most = [], 0

    def __enter__(self):
        self.inside.append(None)
        self.most = max(self.most, len(self.inside))

    def __exit__(self, *exception):
        self.inside.pop()


def scripted(*answers, **options):
    return Agent(ScriptedModel(*answers, repeat=True), **options)


async def read(stream):
    async with stream as items:
        return [item async for item in items]


async def nothing(value: object = None) -> None: ...


def booking(ledger, *, seconds=0, undo_seconds=0):
    """The tool `book`, whose standing effects are in the list."""

    @tool
    async def book() -> None:
        await trio.sleep(seconds)
        ledger.append("booked")

    @book.compensate
    async def unbook(result: None) -> None:
        await trio.sleep(undo_seconds)
        ledger.pop()

    return book


@asynccontextmanager
async def background():
    """A nursery that is cancelled when its block ends."""
    async with trio.open_nursery() as nursery:
        yield nursery
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def sending(start, filler=b""):
    """The URL of a server that sends `start`, and then `filler` for ever, or else nothing."""

    async def send(stream):
        with suppress(trio.BrokenResourceError):
            await stream.receive_some()
            await stream.send_all(start)
            while filler:
                await stream.send_all(filler * (65536 // len(filler)))
            await trio.sleep_forever()

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with background() as nursery:
        nursery.start_soon(trio.serve_listeners, send, [listener])
        yield f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
