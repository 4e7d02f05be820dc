"""The indexes that run on SQLite: in a file, and in memory."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio

from .._per_run import PerRun
from .._vocabulary.errors import FormatError, StoreError
from ..stores._sql.file_locks import create_private
from ._embedding import Embedder
from ._index import Hit, Index, Search, Tables
from ._sqlite_tables import SQLiteTables

T = TypeVar("T")

_LOCK_SECONDS = 60.0
_RETRY_SECONDS = 0.02
_STEPS_BETWEEN_CHECKS = 20_000
# About 100 passages. Searching so few takes less of the loop than a hop to a thread does.
_SMALL_BYTES = 384 * 1024


def _is_cancelled() -> bool:
    try:
        trio.from_thread.check_cancelled()
    except trio.Cancelled:
        return True
    except RuntimeError:  # This is the loop's own thread.
        pass
    return False


class _OnSQLite(Index):
    def __init__(self, address: str, embedder: Embedder | None, *, create: bool) -> None:
        super().__init__(embedder, create=create)
        self._address = address
        self._tables: SQLiteTables | None = None
        self._turn = PerRun(partial(trio.CapacityLimiter, 1))
        self._lock = threading.Lock()  # Held by whichever thread is using the tables.

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._address, uri=True, timeout=0, isolation_level=None, check_same_thread=False
        )

    def _connected(self) -> SQLiteTables:
        if self._tables is None:
            connection = self._connect()
            connection.set_progress_handler(_is_cancelled, _STEPS_BETWEEN_CHECKS)
            self._tables = SQLiteTables(connection)
            weakref.finalize(self._tables, connection.close).atexit = False
        return self._tables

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
            if self._tables is not None:
                self._tables.connection.close()
            self._tables, self._ready, self._dimensions = None, False, None

        with trio.CancelScope(shield=True):
            await self._in_thread(close)


class SQLiteIndex(_OnSQLite):
    """An index in a file, which several processes may share. `create=False` makes no new one."""

    def __init__(
        self, path: str | os.PathLike[str], embedder: Embedder | None = None, *, create: bool = True
    ) -> None:
        self.path = Path(path).expanduser()
        self._file = self.path.absolute()
        address = f"{self._file.as_uri()}?mode={'rwc' if create else 'rw'}"
        super().__init__(address, embedder, create=create)

    def _connect(self) -> sqlite3.Connection:
        if self._create:
            with suppress(OSError):  # SQLite then says what is wrong.
                create_private(self._file)  # It will hold the text of files that may be private.
        return super()._connect()

    def __repr__(self) -> str:
        return f"SQLiteIndex({str(self.path)!r})"


class MemoryIndex(_OnSQLite):
    """An index that lasts until it is closed, or until nothing refers to it."""

    def __init__(self, embedder: Embedder | None = None) -> None:
        super().__init__(":memory:", embedder, create=True)
        self._small = False

    def _attempt(self, work: Callable[[Tables], T], write: bool) -> T:
        self._small &= not write
        result = super()._attempt(work, write)
        if write:
            self._small = self._connected().size() <= _SMALL_BYTES
        return result

    @trio.lowlevel.enable_ki_protection  # SQLite would swallow a Ctrl-C in `_is_cancelled`.
    async def _search(self, search: Search) -> Sequence[Hit]:
        await trio.lowlevel.checkpoint()
        if self._lock.acquire(blocking=False):
            try:
                if self._small and self._tables is not None:
                    return self._tables.search(search)
            except sqlite3.Error:
                pass  # The thread will say what is wrong.
            finally:
                self._lock.release()
        return await super()._search(search)

    def __repr__(self) -> str:
        return "MemoryIndex()"
