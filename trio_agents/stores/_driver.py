"""What the shared code needs of one kind of database. All of it blocks, and runs in threads."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from .._vocabulary.errors import StoreError

T = TypeVar("T")

Row = Sequence[Any]


class Unavailable(StoreError):
    """The database is locked or out of reach. Nothing was written, so try again."""


class Session(Protocol):
    """A connection. Statements have `?` for each parameter."""

    def run(self, statement: str, *parameters: object) -> list[Row]: ...

    def run_many(self, statement: str, rows: Sequence[Row]) -> list[int]:
        """Run it for each row, in one round trip, and give how many rows each run changed."""

    def is_alive(self, owner: int) -> bool:
        """Whether the store with this id still holds the lock that dies with it."""

    def forget_dead_owners(self) -> None: ...


class Driver(Protocol):
    """Only `read` is called from more than one thread. Each method raises only `StoreError`.

    `owner` is this store's id, and `keeps_lock` tells whether its lock outlasts a failed write.
    `skip_locked` ends a `SELECT` that must not wait for another writer's rows.
    """

    owner: int
    keeps_lock: bool
    skip_locked: str

    def transact(self, work: Callable[[Session], T], flush: bool, closing: Callable[[], bool]) -> T:
        """Do `work` in one transaction, which is on disk afterwards if `flush` is set."""

    def read(self, work: Callable[[Session], T]) -> T: ...

    def tend(self) -> None:
        """Take the lock again, if it was lost while there was nothing to write."""

    def close(self) -> None: ...


def new_id() -> int:
    """A random number that fits a signed 64-bit column."""
    return int.from_bytes(os.urandom(8)) >> 1
