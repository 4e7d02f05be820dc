"""State that cannot be shared between Trio threads."""

from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import trio

T = TypeVar("T")


class PerRun(Generic[T]):
    """State for each `trio.run`, as no two share a clock or can wake each other's tasks."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._states: WeakKeyDictionary[trio.lowlevel.TrioToken, T] = WeakKeyDictionary()

    def get(self) -> T:
        token = trio.lowlevel.current_trio_token()
        if token not in self._states:
            self._states[token] = self._make()
        return self._states[token]
