"""What the shared code needs of one kind of database. All of it blocks, and runs in threads."""

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeAlias

from attrs import define, field

from ..._vocabulary.errors import StoreError

Row: TypeAlias = Sequence[Any]


@define(eq=False)
class Statement:
    """SQL that is run once for each row that it is given.

    `columns` are the row's, as in `"id text, number bigint"`, and `:id` in the SQL stands for one.
    In a transaction, statements run in the order of their definition. If a `guard` changes no row,
    the transaction is refused. A query that `gives_values` has rows of an id and its bytes.
    """

    columns: str
    sql: str
    guard: bool = False
    gives_values: bool = False
    order: int = field(factory=itertools.count().__next__, init=False)

    @property
    def is_query(self) -> bool:
        return self.sql.startswith("SELECT")

    def with_parameters(self, parameter: Callable[[int, str], str]) -> str:
        """Its SQL, with what `parameter` makes of each column's position and type."""
        typed = [column.split() for column in self.columns.split(",") if column]
        columns = {name: (at, kind) for at, (name, kind) in enumerate(typed)}
        return re.sub(r"(?<!:):(\w+)", lambda found: parameter(*columns[found[1]]), self.sql)


Work: TypeAlias = Sequence[tuple[Statement, Sequence[Row]]]
# It is told why the outcome of a transaction cannot be learnt yet, and says whether to go on.
KeepTrying: TypeAlias = Callable[[Exception], bool]


class Unavailable(StoreError):
    """The database is locked or out of reach. Nothing was written, so try again."""


class Refused(Exception):
    """A guard failed, and nothing was written."""


class Driver(Protocol):
    """Only `read` and `alive` are called by two threads at once. Errors are `StoreError`s.

    `owner` is the id under which this process holds calls and conversations. `is_migrating` is
    set when a migration begins, and cleared only if it fails.
    """

    owner: int
    is_migrating: bool

    def transact(self, work: Work, flush: bool, keep_trying: KeepTrying) -> list[list[Row]]:
        """One transaction, on disk afterwards if `flush` is set. Gives each statement's rows.

        The first one creates or migrates the tables, even if it has no work.
        """

    def read(self, work: Work) -> list[list[Row]]:
        """Queries that see one state of the database."""

    def alive(self, owners: Collection[int]) -> set[int]:
        """Those of these owners whose processes live."""

    def forget_dead_owners(self) -> None: ...

    def close(self) -> None:
        """Close the connections. From then on this owner is dead."""
