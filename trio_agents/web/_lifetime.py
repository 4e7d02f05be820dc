"""Starts the app with its server, and ends its calls before the process ends."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from types import FrameType
from typing import Any

import trio

from .._calling.blocking import in_trio
from ..asyncio._either_loop import on_trio
from ._host import Host


class Lifetime:
    """Runs on the server's loop. An app that is mounted may get no lifespan events."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._has_started = False
        self._stand_in: object = None  # asyncio holds its tasks only weakly.

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._has_started = True
        await on_trio(self._host.start)
        try:
            with _closed_by_signals(self._host, server_waits=True):
                yield
        finally:
            await on_trio(self._host.close)

    async def ensure_started(self) -> None:
        if self._has_started or self._host.is_closing:
            return
        await on_trio(self._host.runner)
        is_first, self._has_started = not self._has_started, True
        # A loop in another thread gets no signals, and a test client has one for each request.
        if is_first and _is_main_thread():
            if in_trio():
                trio.lowlevel.spawn_system_task(self._stand_in_for_lifespan)
            else:
                self._stand_in = asyncio.create_task(self._stand_in_for_lifespan())

    async def _stand_in_for_lifespan(self) -> None:
        """A loop that ends cancels this task, and waits for it."""
        host = self._host
        with _closed_by_signals(host, server_waits=False):
            try:
                await on_trio(host.wait_until_closed)
            finally:
                was_shut_down = host.is_closing
                await on_trio(host.close)
                if not was_shut_down:  # Another loop may use the app.
                    host.is_closing = self._has_started = False


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _closed_by_signals(host: Host, *, server_waits: bool) -> Iterator[None]:
    """Close `host` on a signal that ends the process, and pass the signal on.

    uvicorn sends the lifespan's end only after the last response, and a stream may have no end
    until the app knows of the shutdown. hypercorn's Trio worker does not handle SIGTERM at all.
    So unless a server handles the signal and then waits for the app, the signal is held back.
    """
    before: dict[int, Any] = {}
    process = os.getpid()
    if _is_main_thread():
        terminate, interrupt = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
        if callable(terminate) or terminate is signal.SIG_DFL:
            before[signal.SIGTERM] = terminate
        if callable(terminate) and interrupt == terminate:  # Any other is no server's.
            before[signal.SIGINT] = interrupt

    def listen_in(number: int, frame: FrameType | None) -> None:
        if callable(handler := before[number]) and server_waits:
            host.close_soon()
            handler(number, frame)
        elif os.getpid() != process:  # A forked child has the handler, and none of the calls.
            signal.signal(number, handler)
            signal.raise_signal(number)
        else:
            signal.signal(number, handler)
            host.close_soon(lambda: os.kill(process, number))

    for number in before:
        signal.signal(number, listen_in)
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is listen_in:
                signal.signal(number, handler)
