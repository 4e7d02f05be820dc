"""What the shared code needs of one kind of database. All of it blocks, and runs in threads."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from .._vocabulary.errors import StoreError

T = TypeVar("T")

Row = Sequence[Any]
Statement = tuple[str, Sequence[object]]


class Unavailable(StoreError):
    """The database is locked or out of reach. Nothing was written, so try again."""


class Session(Protocol):
    """A connection. Statements have `?` for each parameter."""

    def run(self, statement: str, *parameters: object) -> list[Row]: ...

    def change(self, statement: str, *parameters: object) -> int:
        """Run it, and give how many rows it changed."""

    def is_alive(self, owner: int) -> bool:
        """Whether the store with this id still holds the lock that dies with it."""

    def forget_dead_owners(self) -> None: ...


class Script(NamedTuple):
    """A write whose statements are all known beforehand, so that they can be sent together.

    It gives `False` if it is refused, and else the rows of its `query`, or `True`.

    Attributes:
        first: These run in any case.
        guards: If one of these changes no row, the write is refused and goes no further.
        then: These run if it is not refused.
        proof: For a lone guard that is often refused: a query that finds the row which it made.
    """

    first: Sequence[Statement] = ()
    guards: Sequence[Statement] = ()
    then: Sequence[Statement] = ()
    query: Statement | None = None
    proof: Statement | None = None


Work: TypeAlias = Script | Callable[[Session], Any]


def perform(work: Work, session: Session) -> Any:
    if not isinstance(work, Script):
        return work(session)
    for statement, values in work.first:
        session.change(statement, *values)
    for statement, values in work.guards:
        if not session.change(statement, *values):
            return False
    for statement, values in work.then:
        session.change(statement, *values)
    return session.run(work.query[0], *work.query[1]) if work.query else True


class Driver(Protocol):
    """Only `read` is called by two threads at once. Each method raises only `StoreError`.

    `owner` is this store's id, and `keeps_lock` tells whether its lock outlasts a failed write.
    `skip_locked` ends a `SELECT` that must not wait for another writer's rows.
    """

    owner: int
    keeps_lock: bool
    skip_locked: str

    def transact(
        self, works: Sequence[Work], flush: bool, closing: Callable[[], bool]
    ) -> list[Any]:
        """Do them in one transaction, which is on disk afterwards if `flush` is set."""

    def read(self, work: Callable[[Session], T]) -> T: ...

    def tend(self) -> None:
        """Take the lock again, if it was lost while there was nothing to write."""

    def close(self) -> None: ...


@runtime_checkable
class Remote(Protocol):
    """A driver that can start a transaction without blocking, so that Trio waits for the reply."""

    def send(self, works: Sequence[Work], flush: bool) -> int | None:
        """Gives the socket to wait on, if that is all. Either way, `transact` them next."""

    def has_reply(self) -> bool:
        """Whether that `transact` will return at once."""


def new_id() -> int:
    """A random number that fits a signed 64-bit column."""
    return int.from_bytes(os.urandom(8)) >> 1
