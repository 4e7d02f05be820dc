"""An index in PostgreSQL. psycopg's async API needs asyncio, so the blocking one is threaded.

A search costs less than a hop to a thread does, so the loop sends it itself, through libpq.
"""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import trio

from .._per_run import PerRun
from .._vocabulary.errors import DefinitionError, StoreError
from .._vocabulary.extras import needs_extra
from ..stores._sql.postgres import _connection_settings as connection_settings
from ._embedding import Embedder
from ._index import Hit, Index, Search, Tables
from ._postgres_tables import PostgresTables
from ._retrieval import require_positive

with needs_extra("postgres"):
    import psycopg
    from psycopg import pq
    from psycopg.adapt import Transformer

T = TypeVar("T")

_STOP_SECONDS = 5.0
# Writers take turns, so that two versions of a document cannot mix.
_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(hashtext('rag {}'))"


class _Transaction:
    """One thread runs it, and another may stop it."""

    def __init__(self) -> None:
        self.connection: psycopg.Connection[Any] | None = None
        self.stopped = False
        self.lock = threading.Lock()

    def check(self) -> None:
        if self.stopped:
            raise StoreError("the transaction was cancelled")

    def stop(self) -> None:
        # The server ignores a request to cancel that comes between two statements.
        deadline = time.monotonic() + _STOP_SECONDS
        while time.monotonic() < deadline:
            with self.lock, suppress(psycopg.Error):
                if self.connection is None:
                    return
                self.connection.cancel_safe(timeout=_STOP_SECONDS)
            time.sleep(0.01)


async def _last_result(connection: "psycopg.Connection[Any]") -> Any:
    libpq, last = connection.pgconn, None
    while libpq.flush():
        await trio.lowlevel.wait_writable(libpq.socket)
    while True:
        while libpq.is_busy():
            await trio.lowlevel.wait_readable(libpq.socket)
            libpq.consume_input()
        if (result := libpq.get_result()) is None:
            return last
        last = result


async def _ask(connection: "psycopg.Connection[Any]", statements: str) -> list[Any]:
    """The last statement's rows. If this raises, it is stopped and the connection closed."""
    try:
        connection.pgconn.send_query(statements.encode())
        result = await _last_result(connection)
        if result.status != pq.ExecStatus.TUPLES_OK:
            raise psycopg.DatabaseError(result.error_message.decode(errors="replace").strip())
    except BaseException:
        try:
            with trio.move_on_after(_STOP_SECONDS, shield=True), suppress(psycopg.Error):
                cancel = partial(connection.cancel_safe, timeout=_STOP_SECONDS)
                while connection.pgconn.transaction_status == pq.TransactionStatus.ACTIVE:
                    await trio.to_thread.run_sync(cancel, abandon_on_cancel=True)
                    with trio.move_on_after(0.01):
                        await _last_result(connection)
        finally:
            connection.close()
        raise
    rows = Transformer(connection)
    rows.set_pgresult(result)
    return rows.load_rows(0, result.ntuples, tuple)


class PostgresIndex(Index):
    """An index in the tables `{name}_passages` and `{name}_settings`, on pgvector 0.8 or later.

    Each Trio thread uses at most `connections` at once. `create=False` makes no new index.
    """

    def __init__(
        self,
        dsn: str,
        embedder: Embedder | None = None,
        *,
        name: str = "rag",
        connections: int = 4,
        create: bool = True,
    ) -> None:
        super().__init__(embedder, create=create)
        require_positive(connections=connections)
        if not re.fullmatch("[a-z][a-z0-9_]{0,39}", name):
            raise DefinitionError("an index's name is up to 40 of a-z, 0-9 and _, a letter first")
        self._settings = connection_settings(dsn)
        self._name = name
        self._slots = PerRun(partial(trio.CapacityLimiter, connections))
        self._idle_by_process: defaultdict[int, list[psycopg.Connection[Any]]] = defaultdict(list)

    @property
    def _idle(self) -> list["psycopg.Connection[Any]"]:
        # A forked child that shared a socket would read another tenant's passages.
        return self._idle_by_process[os.getpid()]

    def __repr__(self) -> str:
        return f"PostgresIndex({self._settings.get('dbname', '')!r}, name={self._name!r})"

    def _attempt(
        self, transaction: _Transaction, work: Callable[[Tables], T], write: bool
    ) -> tuple["psycopg.Connection[Any]", T]:
        """The server may have dropped an idle connection, and then the next one is tried."""
        while True:
            transaction.check()
            try:
                connection, fresh = self._idle.pop(), False
            except IndexError:
                connection, fresh = psycopg.connect(autocommit=True, **self._settings), True
            with transaction.lock:
                transaction.connection = connection
            transaction.check()
            try:
                if write:
                    connection.execute(_WRITE.format(self._name))
                return connection, work(PostgresTables(connection, self._name, transaction.check))
            except psycopg.OperationalError:
                if fresh or not connection.broken:
                    raise
                with transaction.lock:
                    connection.close()

    def _run(self, transaction: _Transaction, work: Callable[[Tables], T], write: bool) -> T:
        committed = False
        try:
            connection, result = self._attempt(transaction, work, write)
            transaction.check()
            if write:
                connection.execute("COMMIT")
            committed = True
            return result
        except psycopg.Error as error:
            raise StoreError(f"{self!r} failed: {error}") from error
        finally:
            with transaction.lock:
                used, transaction.connection = transaction.connection, None
                if used is not None and committed and not transaction.stopped:
                    self._idle.append(used)
                elif used is not None:
                    used.close()

    async def _transact(self, work: Callable[[Tables], T], *, write: bool = False) -> T:
        transaction = _Transaction()
        async with self._slots.get():
            try:
                return await trio.to_thread.run_sync(
                    self._run, transaction, work, write, abandon_on_cancel=True
                )
            finally:
                transaction.stopped = True
                if transaction.connection is not None:
                    with trio.move_on_after(_STOP_SECONDS, shield=True):
                        await trio.to_thread.run_sync(transaction.stop, abandon_on_cancel=True)

    async def _search(self, search: Search) -> Sequence[Hit]:
        async with self._slots.get():
            # With no idle connection, or after an error, a thread connects and says what is wrong.
            with suppress(IndexError, psycopg.Error):
                connection = self._idle.pop()
                tables = PostgresTables(connection, self._name, lambda: None)
                hits = await _ask(connection, tables.statements_for(search))
                self._idle.append(connection)
                return hits
        return await super()._search(search)

    async def aclose(self) -> None:
        self._ready, self._dimensions = False, None
        while self._idle:
            self._idle.pop().close()
