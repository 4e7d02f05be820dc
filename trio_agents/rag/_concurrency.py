"""Runs jobs at once, within limits, and lets one error out as itself."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import trio

from .._vocabulary.errors import CompensationError

T = TypeVar("T")


def _gravity(error: BaseException) -> int:
    return 2 if not isinstance(error, Exception) else int(isinstance(error, CompensationError))


async def gather(jobs: Sequence[Callable[[], Awaitable[T]]], limit: int | None = None) -> list[T]:
    """The jobs' results in order, `limit` running at a time. The first failure stops the rest."""
    if len(jobs) < 2:
        await trio.lowlevel.checkpoint_if_cancelled()
        return [await job() for job in jobs]
    results: list[Any] = [None] * len(jobs)
    failures: list[BaseException] = []
    waiting = enumerate(jobs)

    async def work() -> None:
        try:
            for position, job in waiting:
                await trio.lowlevel.checkpoint_if_cancelled()
                results[position] = await job()
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            failures.append(error)
            nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            for _ in jobs[:limit]:
                nursery.start_soon(work)
    except BaseExceptionGroup as group:
        # Ctrl-C can land in the nursery itself. A failure is reported even under cancellation.
        if group.subgroup(KeyboardInterrupt):
            failures.append(KeyboardInterrupt())
        elif not failures:
            raise group.exceptions[0] from None
    except trio.Cancelled:
        if not failures:
            raise
    if not failures:
        return results
    first = max(failures, key=_gravity)
    for other in failures:
        if other is not first:
            first.add_note(f"Another task failed too: {other!r}")
    raise first
