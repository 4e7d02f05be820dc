"""A connection to PostgreSQL that never waits without a limit."""

import time
from collections.abc import Generator
from typing import Any, Self

import psycopg

from .driver import Refused, Row, Work
from .postgres_functions import REFUSED, Function


def is_lost(error: psycopg.Error) -> bool:
    """Whether the connection broke, or its server is shutting down or has become a standby."""
    return error.sqlstate is None or error.sqlstate.startswith(("08", "57P", "25006"))


class Connection(psycopg.Connection[Any]):
    """`patience` is how many seconds of silence end it, as a proxy may drop it without a word."""

    patience = 10.0
    fell_silent = False

    @classmethod
    def open(cls, settings: dict[str, Any]) -> Self:
        # A pooler cannot keep prepared statements.
        return cls.connect(
            **settings, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        )

    def __del__(self, *_: Any) -> None:
        """A forked child lets go of its parent's connection in silence."""

    def is_usable(self) -> bool:
        """Closes it if the other side has. Nothing is then sent whose outcome would be unknown."""
        try:
            for _ in range(2):  # An error message may come before the end of the stream.
                self.pgconn.consume_input()
        except psycopg.OperationalError:
            self.close()
        return not self.closed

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
                    raise psycopg.OperationalError(f"no reply in {self.patience:g} s")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value

    def run(self, function: Function, work: Work) -> list[list[Row]]:
        """One transaction. If it raises and the connection is still open, nothing was written."""
        try:
            cursor = self.execute(function.call, function.arguments(work), binary=True)
        except psycopg.Error as error:
            if error.sqlstate == REFUSED:
                raise Refused from None
            if is_lost(error):
                self.close()
            raise
        return function.results(work, cursor.fetchall())
