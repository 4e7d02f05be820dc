"""Runs plain-`def` tools and compensators in threads."""

import inspect
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import trio

from .._offload import Lane, in_next_lane
from .._vocabulary.listening import logger

# The idempotency keys of the tools whose threads run, abandoned ones too.
running_keys: set[str] = set()


def limiter_for(
    given: trio.CapacityLimiter | None, depth: int, *, undoing: bool
) -> trio.CapacityLimiter:
    """A limiter for each depth, and for undoing, so that no thread waits on its own limiter."""
    return Lane(given, depth, undoing).limiter()


class Thread:
    """One function in a worker thread. It stands in for its limiter, to see it start and end."""

    def __init__(
        self, limiter: trio.CapacityLimiter, on_start: Callable[[], None], key: str | None = None
    ) -> None:
        self._key = key
        self._limiter = limiter
        self._on_start = on_start
        self.running = False

    async def acquire_on_behalf_of(self, borrower: Any) -> None:
        await self._limiter.acquire_on_behalf_of(borrower)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            self._limiter.release_on_behalf_of(borrower)
            raise
        self.running = True
        if self._key is not None:
            running_keys.add(self._key)
        self._on_start()
        self._context = copy_context()  # With what listeners have just set, such as a span.

    def release_on_behalf_of(self, borrower: Any) -> None:
        self.running = False
        running_keys.discard(self._key)
        self._limiter.release_on_behalf_of(borrower)

    def _in_thread(self, function: Callable[[], Any]) -> list[Any]:
        """In a list, because a plain function may give a coroutine, as a lambda does."""
        try:
            return [self._context.run(in_next_lane, function)]
        finally:
            running_keys.discard(self._key)  # Its Trio run may be over, and hear of nothing.

    async def run(self, function: Callable[[], Any], name: str) -> Any:
        """Cancelling abandons the thread, which keeps its place in the limiter until it ends."""
        try:
            [result] = await trio.to_thread.run_sync(
                partial(self._in_thread, function),
                thread_name=name,
                abandon_on_cancel=True,
                limiter=self,  # type: ignore[arg-type]
            )
        finally:
            if self.running:
                logger.warning("%s overran its time; its thread is abandoned and still runs", name)
        return await result if inspect.isawaitable(result) else result
