"""A read timeout for live streams, where a cancel scope for each token is a fifth of the cost."""

import math
import socket

import trio


class StallTimer:
    """A task in `nursery` that wakes once in `patience`, and ends a wait that has lasted that long.

    The reader sets `due` before each wait, and to infinity after it. The wait then raises
    `trio.ClosedResourceError`.
    """

    __slots__ = ("_scope", "due")

    def __init__(self, nursery: trio.Nursery, raw: socket.socket, patience: float) -> None:
        self.due = math.inf
        self._scope = trio.CancelScope()
        nursery.start_soon(self._watch, raw, patience, name="stall timer")

    @trio.lowlevel.enable_ki_protection
    async def _watch(self, raw: socket.socket, patience: float) -> None:
        with self._scope:
            while True:
                await trio.sleep_until(min(self.due, trio.current_time() + patience))
                if trio.current_time() >= self.due and not self._scope.cancel_called:
                    self.due = math.inf
                    trio.lowlevel.notify_closing(raw)

    def stop(self) -> None:
        self._scope.cancel()
