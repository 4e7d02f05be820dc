"""The one way in which a command enters Trio."""

from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import trio

from .._signals import cancel_on_signals
from ._failures import Signalled

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def run_async(function: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
    """As `trio.run`, but SIGTERM and SIGHUP cancel it, and it then raises `Signalled`."""

    async def main() -> T:
        with cancel_on_signals() as scope:
            try:
                return await function(*arguments)
            except* OSError:
                # A terminal that goes in mid-answer may fail a write just before its SIGHUP comes.
                if scope.received is None:
                    raise
        assert scope.received is not None
        raise Signalled(scope.received)

    return trio.run(main)
