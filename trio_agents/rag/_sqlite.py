"""The indexes that run on SQLite: in a file, and in memory."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio

from .._per_run import PerRun
from .._vocabulary.errors import FormatError, StoreError
from ._embedding import Embedder
from ._forks import no_fork
from ._index import Index
from ._sqlite_tables import SQLiteTables
from ._tables import Hit, Tables

T = TypeVar("T")

_LOCK_SECONDS = 60.0
_RETRY_SECONDS = 0.02
_STEPS_BETWEEN_CHECKS = 20_000
# About 100 passages. Searching so few takes less of the loop than a hop to a thread does.
_SMALL_BYTES = 384 * 1024
# Closing any descriptor of a file drops the locks that this process holds on it.
_CREATING = threading.Lock()


def _is_cancelled() -> bool:
    try:
        trio.from_thread.check_cancelled()
    except trio.Cancelled:
        return True
    except RuntimeError:  # This is the loop's own thread.
        pass
    return False


class _OnSQLite(Index):
    def __init__(
        self, address: str, embedder: Embedder | None, *, create: bool, tenant_key: str
    ) -> None:
        super().__init__(embedder, create=create, tenant_key=tenant_key)
        self._address = address
        self._tables: SQLiteTables | None = None
        self._disconnect: Callable[[], object] | None = None
        self._turn = PerRun(partial(trio.CapacityLimiter, 1))
        self._lock = threading.Lock()  # Held by whichever thread is using the tables.

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._address, uri=True, timeout=0, isolation_level=None, check_same_thread=False
        )

    def _connected(self) -> SQLiteTables:
        if self._tables is None or self._disconnect is None:
            connection = self._connect()
            connection.set_progress_handler(_is_cancelled, _STEPS_BETWEEN_CHECKS)
            self._tables = self._tables or SQLiteTables(connection)
            self._tables.connection = connection
            self._disconnect = closer = weakref.finalize(self, connection.close)
            closer.atexit = False
        return self._tables

    def _close_connection(self) -> None:
        if self._disconnect is not None:
            self._disconnect()
        self._disconnect = None

    def _attempt(self, work: Callable[[Tables], T], write: bool) -> T:
        tables = self._connected()
        connection = tables.connection
        if write and not self._ready:
            connection.execute("PRAGMA journal_mode = WAL")  # Readers need not wait for a writer.
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        try:
            result = work(tables)
            connection.commit()
            return result
        finally:
            if connection.in_transaction:
                connection.set_progress_handler(None, 0)
                connection.rollback()
                connection.set_progress_handler(_is_cancelled, _STEPS_BETWEEN_CHECKS)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        def locked() -> T:
            with no_fork:
                while not self._lock.acquire(timeout=_RETRY_SECONDS):
                    trio.from_thread.check_cancelled()
                try:
                    return function()
                finally:
                    self._lock.release()

        return await trio.to_thread.run_sync(locked, limiter=self._turn.get())

    async def _transact(self, work: Callable[[Tables], T], *, write: bool = False) -> T:
        patience = _LOCK_SECONDS
        while True:
            try:
                return await self._in_thread(partial(self._attempt, work, write))
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                    raise FormatError(f"{self!r} is damaged, or is no index: {error}") from error
                if code not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_INTERRUPT) or patience <= 0:
                    raise StoreError(f"{self!r} failed: {error}") from error
            # SQLite's own wait for a lock cannot be cancelled. After an interrupt, this raises.
            await trio.sleep(_RETRY_SECONDS)
            patience -= _RETRY_SECONDS

    async def aclose(self) -> None:
        def close() -> None:
            self._close_connection()
            self._tables, self._ready, self._dimensions = None, False, None

        with trio.CancelScope(shield=True):
            await self._in_thread(close)


class SQLiteIndex(_OnSQLite):
    """An index in a file, which several processes may share. `create=False` makes no new one."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        embedder: Embedder | None = None,
        *,
        create: bool = True,
        tenant_key: str = "tenant",
    ) -> None:
        self.path = Path(path).expanduser()
        self._file = self.path.absolute()
        address = f"{self._file.as_uri()}?mode={'rwc' if create else 'rw'}"
        super().__init__(address, embedder, create=create, tenant_key=tenant_key)
        # A child would believe that it held its parent's locks on the file, and lose commits.
        no_fork.before_each_fork(self, SQLiteIndex._close_connection)

    def _connect(self) -> sqlite3.Connection:
        if self._create:
            with _CREATING, suppress(OSError):  # It is there, or SQLite will say what is wrong.
                self._file.touch(0o600, exist_ok=False)  # Its text may be private.
        return super()._connect()

    def __repr__(self) -> str:
        return f"SQLiteIndex({str(self.path)!r})"


class MemoryIndex(_OnSQLite):
    """An index that lasts until it is closed, or until nothing refers to it."""

    def __init__(self, embedder: Embedder | None = None, *, tenant_key: str = "tenant") -> None:
        super().__init__(":memory:", embedder, create=True, tenant_key=tenant_key)
        self._small = False

    def _attempt(self, work: Callable[[Tables], T], write: bool) -> T:
        self._small &= not write
        result = super()._attempt(work, write)
        if write:
            self._small = self._connected().size() <= _SMALL_BYTES
        return result

    @trio.lowlevel.enable_ki_protection  # SQLite would swallow a Ctrl-C in `_is_cancelled`.
    async def _search(self, search: Callable[[Tables], list[Hit]]) -> list[Hit]:
        await trio.lowlevel.checkpoint()
        if self._small:
            with no_fork, suppress(sqlite3.Error):  # The thread will say what is wrong.
                if self._lock.acquire(blocking=False):
                    try:
                        if self._small and self._tables is not None:
                            return search(self._tables)
                    finally:
                        self._lock.release()
        return await super()._search(search)

    def __repr__(self) -> str:
        return "MemoryIndex()"
