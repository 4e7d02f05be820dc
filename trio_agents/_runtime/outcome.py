"""Chooses the one exception that comes out of a call, and says with it what came of the call."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._vocabulary.errors import CompensationError
from .._vocabulary.results import Outcome, UnsettledEffect

COMMITTED_NOTE = "The agent call had committed: its effects stand, and its turn is stored."


_OUTCOME = "_trio_agents_outcome"


class _Attached:
    """An error must still be copied and pickled, whatever the tools returned."""

    def __init__(self, outcome: Outcome | None = None) -> None:
        self.outcome = outcome

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Attached, ()


def attach_outcome(error: BaseException, outcome: Outcome) -> None:
    vars(error)[_OUTCOME] = _Attached(outcome)


def outcome_of(error: BaseException, /) -> Outcome | None:
    """What came of the call that raised `error`. It is `None` for a cancellation."""
    attached: _Attached | None = vars(error).get(_OUTCOME)
    return attached.outcome if attached else None


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def without_cancellation(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup) and error.subgroup(trio.Cancelled):
        return error.split(trio.Cancelled)[1]
    return None if isinstance(error, trio.Cancelled) else error


def interrupt_in(*errors: BaseException) -> BaseException | None:
    """The `KeyboardInterrupt` or `SystemExit` among these, which nothing may replace."""
    found = (leaf for error in errors for leaf in leaves(error))
    return next((leaf for leaf in found if isinstance(leaf, KeyboardInterrupt | SystemExit)), None)


def note(error: BaseException, text: str) -> None:
    if text not in getattr(error, "__notes__", ()):
        with suppress(AttributeError):  # A frozen exception takes none.
            error.add_note(text)


def one_error(
    errors: Sequence[BaseException], unsettled: Sequence[UnsettledEffect], *, committed: bool
) -> BaseException | None:
    """An interrupt, else a failed undo, else the first real error, else the cancellation."""
    real = [error for error in errors if without_cancellation(error) is not None]
    interrupt = interrupt_in(*real)
    first = interrupt or next(iter(real or errors), None)
    others = [error for error in real if first not in (error, *leaves(error))]
    if first is not None and others:
        for other in others:
            note(first, f"The call also raised {other!r}")
        with suppress(AttributeError):
            first.other_errors = tuple(others)  # type: ignore[attr-defined]
    if interrupt is not None:
        if unsettled or committed:
            note(interrupt, COMMITTED_NOTE if committed else str(CompensationError(unsettled)))
        return interrupt
    if not unsettled:
        return first
    failure = CompensationError(unsettled)
    failure.__cause__ = first
    return failure


async def notice_interrupt() -> None:
    """Raise a Ctrl-C that was put off during the commit, and never `Cancelled`."""
    if trio.current_effective_deadline() > -math.inf:
        return await checkpoint_if_cancelled()
    with trio.CancelScope(shield=True):
        await checkpoint_if_cancelled()
