"""Runs plain-`def` tools and compensators in threads."""

import inspect
from collections.abc import Callable
from contextvars import copy_context
from typing import Any
from weakref import WeakKeyDictionary

import trio

from .._vocabulary.listening import logger

DEFAULT_THREADS = 40

_Lanes = dict[tuple[int, bool], trio.CapacityLimiter]
_lanes = trio.lowlevel.RunVar[tuple[_Lanes, "WeakKeyDictionary[Any, _Lanes]"]]("trio_agents.lanes")


# The idempotency keys of the tools whose threads run, abandoned ones too.
running_keys: set[str] = set()


def limiter_for(
    given: trio.CapacityLimiter | None, depth: int, *, undoing: bool
) -> trio.CapacityLimiter:
    """A limiter for each depth, and for undoing, so that no thread waits on its own limiter."""
    if given is not None and depth == 0 and not undoing:
        return given
    try:
        default, by_limiter = _lanes.get()
    except LookupError:
        default, by_limiter = {}, WeakKeyDictionary()
        _lanes.set((default, by_limiter))
    lanes = default if given is None else by_limiter.setdefault(given, {})
    if (depth, undoing) not in lanes:
        size = DEFAULT_THREADS if given is None else max(given.total_tokens, 1)
        lanes[depth, undoing] = trio.CapacityLimiter(size)
    return lanes[depth, undoing]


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

    async def run(self, function: Callable[[], Any], name: str) -> Any:
        """Cancelling abandons the thread, which keeps its place in the limiter until it ends."""
        try:
            # In a list, because a plain function may give a coroutine, as a lambda does.
            [result] = await trio.to_thread.run_sync(
                lambda: [self._context.run(function)],
                thread_name=name,
                abandon_on_cancel=True,
                limiter=self,  # type: ignore[arg-type]
            )
        finally:
            if self.running:
                logger.warning("%s overran its time; its thread is abandoned and still runs", name)
        return await result if inspect.isawaitable(result) else result
