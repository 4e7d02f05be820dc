"""Lets the tasks of one call share a write."""

from collections.abc import Awaitable, Callable

from trio import lowlevel


class _Flush:
    """Like an event that is waited for under a shield, without a cancel scope for each waiter."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.waiting: list[lowlevel.Task] = []

    async def wait(self) -> None:
        self.waiting.append(lowlevel.current_task())
        await lowlevel.wait_task_rescheduled(lambda _: lowlevel.Abort.FAILED)

    def end(self) -> None:
        for task in self.waiting:
            lowlevel.reschedule(task)


class Flushes:
    """One write is under way at a time, and all who come before the next one starts share it."""

    def __init__(self) -> None:
        self._next: _Flush | None = None
        self._current: _Flush | None = None

    async def share(self, write: Callable[[], Awaitable[None]]) -> None:
        """It cannot be cancelled, so `write` must be shielded too."""
        if (flush := self._next) is not None:
            await flush.wait()
        else:
            flush = self._next = _Flush()
            await lowlevel.cancel_shielded_checkpoint()
            if self._current is not None:
                await self._current.wait()
            self._next, self._current = None, flush
            try:
                await write()
            except Exception as error:
                flush.error = error
            finally:
                self._current = None
                flush.end()
            if flush.waiting:  # Go on in step with them, so as to share the next write too.
                await lowlevel.cancel_shielded_checkpoint()
        if flush.error is not None:
            raise flush.error
