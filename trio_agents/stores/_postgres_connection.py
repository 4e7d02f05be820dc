"""A connection that sends any number of prepared statements in one round trip.

It uses libpq's pipeline mode through `psycopg.pq`, as a cursor costs more than the server's work.
"""

from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult
from psycopg.waiting import Wait

from ._driver import Row, Statement

_Steps = Generator[Wait, None, list[PGresult]]


def _numbered(statement: str) -> bytes:
    first, *rest = statement.split("?")
    return "".join([first, *(f"${at}{text}" for at, text in enumerate(rest, 1))]).encode()


def _encoded(value: object) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else str(value)).encode()  # An enum's `str` is a name.


class Exchange:
    """Statements on their way. One thread may start it, and another finish it.

    They run in order until one fails. Outside `BEGIN` they are one transaction.
    """

    def __init__(self, connection: "Connection", statements: Sequence[Statement]) -> None:
        self._connection, self._steps = connection, connection.exchanging(statements)
        self._error: Exception | None = None
        self.results: list[PGresult] | None = None

    def advance(self) -> Wait | None:
        """Do what needs no waiting. Gives what to wait for, until it has ended or failed."""
        if self.results is None and self._error is None:
            try:
                return next(self._steps)
            except StopIteration as end:
                self.results = end.value
            except Exception as error:
                self._error = error
        return None

    def _waits(self) -> Generator[Wait, Any, None]:
        while wait := self.advance():
            yield wait

    def finish(self) -> list[PGresult]:
        self._connection.wait(self._waits())
        if self._error is not None:
            raise self._error
        assert self.results is not None
        return self.results


class Connection(psycopg.Connection[Any]):
    """Open it with `autocommit=True` and `prepare_threshold=None`."""

    @cached_property
    def _names(self) -> dict[str, bytes]:
        return {}

    def exchange(self, statements: Sequence[Statement]) -> list[PGresult]:
        return Exchange(self, statements).finish()

    def exchanging(self, statements: Sequence[Statement]) -> _Steps:
        names = self._names
        for statement, _ in statements:
            if statement not in names:
                name = b"trio_agents_%d" % len(names)
                yield from self._round_trip(
                    self.pgconn.send_prepare, [(name, _numbered(statement))]
                )
                names[statement] = name
        calls = [
            (
                names[statement],
                [_encoded(value) for value in values],
                # In the text format a NUL would end a string, rather than be refused.
                [
                    Format.BINARY if isinstance(value, str | bytes) else Format.TEXT
                    for value in values
                ],
            )
            for statement, values in statements
        ]
        return (yield from self._round_trip(self.pgconn.send_query_prepared, calls))

    def rows(self, result: PGresult) -> list[Row]:
        if not result.ntuples:
            return []
        loader = Transformer(self)
        loader.set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)

    def has_hung_up(self) -> bool:
        """Whether the server is known to be gone. This sends nothing, and does not wait."""
        try:
            self.pgconn.consume_input()  # Its last words,
            self.pgconn.consume_input()  # and the end of the stream.
        except psycopg.OperationalError:
            self.close()
        return self.closed

    def _round_trip(self, send: Callable[..., None], calls: Sequence[Any]) -> _Steps:
        pgconn = self.pgconn
        try:
            pgconn.enter_pipeline_mode()
            for arguments in calls:
                send(*arguments)
            pgconn.pipeline_sync()
            results = yield from self._results(len(calls))
            pgconn.exit_pipeline_mode()
        except BaseException:
            self.close()  # Replies may be left, which the next statement would take for its own.
            raise
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        return results

    def _results(self, count: int) -> _Steps:
        pgconn = self.pgconn
        results: list[PGresult] = []
        while pgconn.flush():
            yield Wait.RW
            pgconn.consume_input()
        # `None` follows each statement's result, and the error of a commit that fails.
        for _ in range(2 * (count + 1) + 1):
            while pgconn.is_busy():
                yield Wait.R
                pgconn.consume_input()
            if (result := pgconn.get_result()) is not None:
                if result.status == ExecStatus.PIPELINE_SYNC:
                    return results
                results.append(result)
        raise psycopg.OperationalError(pgconn.error_message.decode(errors="replace"))
