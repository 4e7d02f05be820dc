"""What the shared code needs of one kind of database. All of it blocks, and runs in threads."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeAlias

from attrs import define, field

from ..._vocabulary.errors import StoreError

Row: TypeAlias = Sequence[Any]


@define(eq=False)
class Statement:
    """SQL that both databases speak, done for many rows at once.

    `{rows}` in it stands for a table `r` of the given rows, whose `columns` are written as in
    `"id text, number bigint"`. In a transaction, statements run in the order of their definition.
    A `guard` must change as many rows as it is given, or the transaction is refused.
    """

    columns: str
    sql: str
    guard: bool = False
    order: int = field(factory=itertools.count().__next__, init=False)

    @property
    def is_query(self) -> bool:
        return self.sql.startswith("SELECT")

    def names_and_types(self) -> list[list[str]]:
        return [column.split() for column in self.columns.split(",")]


Work: TypeAlias = Sequence[tuple[Statement, Sequence[Row]]]


class Unavailable(StoreError):
    """The database is locked or out of reach. Nothing was written, so try again."""


class Refused(Exception):
    """A guard failed, and nothing was written."""


class Driver(Protocol):
    """Only `read` and `alive` are called by two threads at once. Errors are `StoreError`s.

    `owner` is the id under which this process holds calls and conversations.
    """

    owner: int

    def transact(self, work: Work, flush: bool, closing: Callable[[], bool]) -> list[list[Row]]:
        """One transaction, on disk afterwards if `flush` is set. Gives each statement's rows.

        The first one creates or migrates the tables.
        """

    def read(self, work: Work) -> list[list[Row]]:
        """Queries that see one state of the database."""

    def alive(self, owners: Collection[int]) -> set[int]:
        """Those of these owners whose processes live."""

    def heartbeat(self) -> None:
        """Show that this owner lives, while it holds something and has nothing to write."""

    def forget_dead_owners(self) -> None: ...

    def close(self) -> None:
        """Close the connections. From then on this owner is dead."""
