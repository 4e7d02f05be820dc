"""The cancellation sweep."""

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Self

import trio


class SweepPoint(trio.abc.Instrument):
    """A cancel scope that is cancelled just before the `step`th task step inside its block.

    `fired` tells whether that step came. Set `action` to stop the call in another way, as in
    `point.action = stream.cancel`.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.scope = trio.CancelScope()
        self.action: Callable[[], object] = self.scope.cancel
        self.fired = self.entered = False
        self._steps_left = step
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        self.entered = True
        self.scope.__enter__()
        trio.lowlevel.add_instrument(self)
        self._count()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        trio.lowlevel.remove_instrument(self)
        caught = self.scope.__exit__(kind, error, traceback)
        if self._failure is not None:
            raise self._failure
        return bool(caught)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._count()

    def _count(self) -> None:
        self._steps_left -= 1
        if self._steps_left == -1:
            self.fired = True
            try:
                self.action()
            except Exception as error:  # Trio would log it, and drop the instrument.
                self._failure = error


async def cancellation_sweep(
    scenario: Callable[[SweepPoint], Awaitable[object]], *, max_points: int = 5000
) -> int:
    """Run `scenario` once for each scheduling point, and return how many there were.

    The scenario builds fresh state, makes its call inside `with point:`, and then asserts its
    invariant. The last run is not cancelled. A failure is raised with a note of its point.
    """
    for step in range(max_points + 1):
        point = SweepPoint(step)
        try:
            await scenario(point)
        except Exception as error:
            when = f"cancelled at point {step}" if point.fired else "not cancelled"
            error.add_note(f"In the cancellation sweep, the run that was {when}.")
            raise
        if not point.entered:
            raise AssertionError("the scenario must make its call inside `with point:`")
        if not point.fired:
            return step
    raise AssertionError(f"the call had not ended after {max_points} scheduling points")
