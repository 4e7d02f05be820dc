"""Talks to PostgreSQL. psycopg's async API needs asyncio, so the blocking one runs in threads."""

import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from attrs import frozen

from ..._vocabulary.errors import CommitUnknownError, StoreError
from . import postgres_statements as sql
from .driver import KeepTrying, Row, Unavailable, Work
from .packing import new_id
from .postgres_connection import Connection, is_lost
from .postgres_functions import Function
from .postgres_setup import Setup
from .writer import RETRY_SECONDS

_HEARTBEATS_BEFORE_DEATH = 6
_MOST_PATIENCE = 60.0
# A serialisation failure, a deadlock, and a lock that was not free in time.
_PASSING = ("40001", "40P01", "55P03")


@frozen
class Timing:
    timeout: float
    dead_after: float
    restart_grace: float

    @property
    def patience(self) -> float:
        """The silence after which a connection is given up, with time left to try another."""
        return max(min(self.dead_after, self.timeout) / 4, 0.5)


def _reason(error: psycopg.Error) -> str:
    return " ".join((error.diag.message_primary or str(error)).split())


class Postgres:
    """It sends heartbeats for as long as `holds_something()`, so an idle store sends nothing."""

    is_migrating = False

    def __init__(
        self, settings: dict[str, Any], timing: Timing, holds_something: Callable[[], bool]
    ) -> None:
        self.owner = new_id()
        self._settings, self._timing, self._holds_something = settings, timing, holds_something
        self._us = self.owner, timing.dead_after
        self._writer: Connection | None = None
        self._idle: queue.LifoQueue[Connection] = queue.LifoQueue()
        self._write_patience = timing.patience
        self._number = 0
        self._is_set_up = False
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="trio_agents heartbeat", daemon=True)
        self._stamped_at = self._trust_others_until = 0.0
        self._cut_off_since: float | None = None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if error.sqlstate in _PASSING:
                raise Unavailable(f"PostgreSQL: {_reason(error)}") from error
            if not self._is_set_up:  # It never worked, so the address or the password is wrong.
                raise StoreError(
                    f"cannot open the PostgreSQL database: {_reason(error)}"
                ) from error
            if is_lost(error):
                raise Unavailable(
                    f"the connection to PostgreSQL is lost: {_reason(error)}"
                ) from error
            raise StoreError(f"PostgreSQL: {_reason(error)}") from error

    # Connections.

    def _connect(self) -> Connection:
        began = time.monotonic()
        try:
            return Connection.open(self._settings)
        except psycopg.OperationalError:
            self._cut_off_since = self._cut_off_since or began
            raise

    def _run(
        self, connection: Connection, function: Function, work: Work, patience: float
    ) -> list[list[Row]]:
        connection.patience, began = patience, time.monotonic()
        try:
            results = connection.run(function, work)
        finally:
            if connection.closed:
                self._cut_off_since = self._cut_off_since or began
                self._close_idle()  # Whatever cut this one off has cut them off too.
        now = time.monotonic()
        if now - (self._cut_off_since or now) > self._timing.dead_after / 2:
            self._trust_others_until = now + self._timing.restart_grace
        self._cut_off_since = None
        return results

    @contextmanager
    def _borrowed(self) -> Iterator[Connection]:
        try:
            while not (connection := self._idle.get_nowait()).is_usable():
                pass
        except queue.Empty:
            connection = self._connect()
        try:
            yield connection
        finally:
            if not connection.closed:
                self._idle.put(connection)
            if self._closed.is_set():
                self._close_idle()

    def _close_idle(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()

    def _writing_connection(self) -> Connection:
        if self._writer is None or not self._writer.is_usable():
            self._writer = self._connect()
        return self._writer

    def _set_up(self) -> None:
        connection = self._writing_connection()
        try:
            Setup(connection, lambda: setattr(self, "is_migrating", True)).run()
        except BaseException:
            self.is_migrating = False
            connection.close()  # That takes the transaction back.
            raise
        self._is_set_up = True
        self._heart.start()

    # Writing.

    def transact(self, work: Work, flush: bool, keep_trying: KeepTrying) -> list[list[Row]]:
        with self._explained():
            if not self._is_set_up:
                self._set_up()
            if not work:
                return []
            self._number += 1
            first: Work = [
                (sql.STAMP, [(*self._us, self._number)]),
                (sql.NO_FLUSH, [] if flush else [()]),
            ]
            connection, began = self._writing_connection(), time.monotonic()
            try:
                results = self._run(connection, sql.WRITE, [*first, *work], self._write_patience)
            except psycopg.Error:
                if connection.fell_silent:  # It may only be slow.
                    self._write_patience = min(self._write_patience * 2, _MOST_PATIENCE)
                results = self._read_back(work, keep_trying) if connection.closed else []
                if not results:
                    raise
        self._stamped_at, self._write_patience = began, self._timing.patience
        return results[-len(work) :]

    def _read_back(self, work: Work, keep_trying: KeepTrying) -> list[list[Row]]:
        """The results of the transaction whose reply was lost, or none if it did not land."""
        us = [(self.owner,)]
        check: Work = [
            (sql.END_TRANSACTION, us),
            (sql.FENCE, [(*self._us, self._number)]),
            (sql.LANDED, us),
            *[(statement, rows if statement.is_query else []) for statement, rows in work],
        ]
        while True:
            try:
                with self._explained():
                    connection = self._writing_connection()
                    results = self._run(connection, sql.WRITE, check, self._write_patience)
                return results if results[2][0][0] == self._number else []
            except StoreError as error:
                if not keep_trying(error):
                    raise CommitUnknownError(
                        f"the outcome of a write could not be read back: {error}"
                    ) from error.__cause__
            time.sleep(RETRY_SECONDS)

    # Reading.

    def read(self, work: Work) -> list[list[Row]]:
        patience = self._timing.patience
        while True:
            with self._explained(), self._borrowed() as connection:
                try:
                    return self._run(connection, sql.READ, work, patience)
                except psycopg.Error:
                    # It may only be slow.
                    if not connection.fell_silent or patience * 2 > self._timing.timeout:
                        raise
            patience *= 2

    # Life and death.

    def alive(self, owners: Collection[int]) -> set[int]:
        # What cut this store off may have cut off the others.
        terms = time.monotonic() < self._trust_others_until, self._timing.restart_grace
        alive = {id for (id,) in self.read([(sql.ALIVE, [(it, *terms) for it in owners])])[0]}
        if dead := [(it,) for it in owners if it not in alive]:
            self.read([(sql.END_TRANSACTION, dead)])
        return alive

    def _beat(self) -> None:
        interval, has_failed = self._timing.dead_after / _HEARTBEATS_BEFORE_DEATH, False
        while not self._closed.wait(min(interval / 4, 1.0)):
            if (now := time.monotonic()) - self._stamped_at > interval and self._holds_something():
                work: Work = [
                    (sql.END_TRANSACTION, [(self.owner,)] if has_failed else []),
                    (sql.NO_FLUSH, [()]),
                    (sql.HEARTBEAT, [self._us]),
                ]
                has_failed = True
                with suppress(psycopg.Error), self._borrowed() as connection:
                    self._run(connection, sql.WRITE, work, self._timing.patience)
                    self._stamped_at, has_failed = now, False

    def forget_dead_owners(self) -> None:
        with self._explained(), self._borrowed() as connection:
            self._run(connection, sql.WRITE, [(sql.FORGET_OWNERS, [()])], self._timing.patience)

    def close(self) -> None:
        self._closed.set()
        if self._is_set_up:
            self._heart.join()
            leave: Work = [(sql.LEAVE, [(self.owner,)])]
            for _ in range(2):  # A proxy may have dropped the connection.
                with suppress(psycopg.Error):
                    self._run(self._writing_connection(), sql.WRITE, leave, self._timing.patience)
                    break
        if self._writer is not None:
            self._writer.close()
        self._close_idle()
