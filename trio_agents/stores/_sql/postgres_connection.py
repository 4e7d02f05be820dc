"""A connection to PostgreSQL with one round trip for a transaction, and no endless wait."""

import os
import time
from collections.abc import Generator, Sequence
from functools import cache
from typing import Any, Self

import psycopg

from ..._vocabulary.json import dumps
from .driver import Refused, Row, Statement, Work

# Where the guard changes too few rows the cast fails, and takes the whole transaction back.
_OR_FAIL = (
    "WITH changed AS ({} RETURNING 1) SELECT (CASE WHEN count(*) < {}"
    " THEN 'trio_agents: a claim was lost' ELSE '1' END)::int FROM changed"
)


@cache
def _sql(columns: str, sql: str, guard: bool, many: bool) -> bytes:
    """Many rows go as one JSON array of arrays, and a single row as parameters."""
    typed = [column.split() for column in columns.split(",")]
    if many:
        values = [f"(row->>{at})::{kind} AS {name}" for at, (name, kind) in enumerate(typed)]
        source = " FROM jsonb_array_elements($1::jsonb) AS row"
    else:
        values = [f"${at}::{kind} AS {name}" for at, (name, kind) in enumerate(typed, 1)]
        source = ""
    sql = sql.format(rows=f"(SELECT {', '.join(values)}{source}) AS r")
    if guard:
        sql = _OR_FAIL.format(sql, "jsonb_array_length($1::jsonb)" if many else 1)
    return sql.encode()


class Connection(psycopg.Connection[Any]):
    """`patience` is how many seconds of silence end it, as a proxy may drop it without a word."""

    patience = 10.0
    fell_silent = False
    _process = 0

    @classmethod
    def open(cls, settings: dict[str, Any], patience: float) -> Self:
        # A pooler cannot keep prepared statements.
        self = cls.connect(
            **settings, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        )
        self.patience, self._process = patience, os.getpid()
        return self

    def __del__(self, *_: Any) -> None:
        """A forked child lets go of its parent's connection in silence."""

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(self._unless_silent(gen), *arguments, **options)

    def _unless_silent(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes this when the socket is ready, and with no news every 0.1 s."""
        heard_at = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self.patience:
                    self.fell_silent = True
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no reply in {self.patience:g} s")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def run(self, work: Work) -> list[list[Row]]:
        """All that is sent before a pipeline's end is one transaction."""
        try:
            with self.pipeline():
                sent = [self._send(statement, rows) for statement, rows in work]
        except psycopg.errors.InvalidTextRepresentation:
            raise Refused from None
        return [
            [row for cursor in cursors for row in cursor.fetchall()] if statement.is_query else []
            for (statement, _), cursors in zip(work, sent, strict=True)
        ]

    def _send(self, statement: Statement, rows: Sequence[Row]) -> list[psycopg.Cursor[Any]]:
        many = len(rows) > 1 and "bytea" not in statement.columns
        sql = _sql(statement.columns, statement.sql, statement.guard, many)
        parameters = [[dumps(rows).decode()]] if many else rows
        return [self.execute(sql, it, binary=statement.is_query) for it in parameters]
