"""A read timeout for live streams, where a cancel scope for each token is a fifth of the cost."""

import math
import socket

import trio


class StallTimer:
    """A task that wakes once in `patience`, and ends a wait that has lasted that long.

    The reader sets `due` before each wait, and to infinity after it. The wait then raises
    `trio.ClosedResourceError`. A transport has no nursery, so it is a system task.
    """

    __slots__ = ("_scope", "due")

    def __init__(self, raw: socket.socket, patience: float) -> None:
        self.due = math.inf
        self._scope = trio.CancelScope()
        trio.lowlevel.spawn_system_task(self._watch, raw, patience)

    async def _watch(self, raw: socket.socket, patience: float) -> None:
        with self._scope:
            while True:
                await trio.sleep_until(min(self.due, trio.current_time() + patience))
                if trio.current_time() >= self.due and not self._scope.cancel_called:
                    self.due = math.inf
                    trio.lowlevel.notify_closing(raw)

    def stop(self) -> None:
        self._scope.cancel()

    @staticmethod
    async def wait_for_stopped() -> None:
        """Two turns of the scheduler, as the order within one is random."""
        for _ in range(2):
            await trio.lowlevel.cancel_shielded_checkpoint()
