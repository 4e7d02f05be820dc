"""A store in one SQLite file."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Unpack

from ..._vocabulary.errors import DefinitionError, FormatError, StoreError
from .._options import StoreOptions
from . import file_locks
from .database import READERS
from .driver import Driver, KeepTrying, Refused, Row, Statement, Unavailable, Work
from .packing import new_id
from .schema import FORMAT_VERSION, check_version, tables
from .store import SQLStore

_APPLICATION_ID = int.from_bytes(b"TrAg")
# A large turn is cheaper in larger pages. Past this size, each small write pays for that.
_PAGE_BYTES = 8192
_BUSY_SECONDS = 0.25
_OLDEST_SQLITE = (3, 27)

_drivers: "weakref.WeakSet[_SQLite]" = weakref.WeakSet()
_forking = threading.Lock()
_paused: list[ExitStack] = []


class SQLiteStore(SQLStore):
    """Keeps conversations and calls in a file, which processes on one machine may share.

    A new file is readable by its owner only. A foreign or newer one is refused, and not changed.
    """

    leases_expire = False

    def __init__(self, path: str | os.PathLike[str], **options: Unpack[StoreOptions]) -> None:
        super().__init__(**options)
        if os.fspath(path) in ("", ":memory:"):
            raise DefinitionError("SQLiteStore needs a file; MemoryStore keeps things in memory")
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise DefinitionError(f"SQLiteStore needs SQLite 3.27, not {sqlite3.sqlite_version}")
        self.path = Path(path).expanduser().absolute()

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def _driver(self, holds_something: Callable[[], bool]) -> Driver:
        return _SQLite(self.path)

    async def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the store, as it is at one moment, to a new file. Calls go on meanwhile."""
        await self._read(_SQLite.backup, Path(path), is_long=True)


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _connect(path: Path, mode: str, timeout: float) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(
        uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True
    )


@cache
def _sql(statement: Statement) -> tuple[str, list[int]]:
    """With the column that each `?` stands for."""
    columns: list[int] = []

    def parameter(at: int, kind: str) -> str:
        columns.append(at)
        return "?"

    return statement.with_parameters(parameter), columns


def _run(connection: sqlite3.Connection, work: Work) -> list[list[Row]]:
    def run(statement: Statement, given: Collection[Row]) -> list[Row]:
        sql, columns = _sql(statement)
        rows = [[row[at] for at in columns] for row in given]
        if statement.is_query:
            return [found for row in rows for found in connection.execute(sql, row)]
        if connection.executemany(sql, rows).rowcount < len(rows) and statement.guard:
            raise Refused
        return []

    return [run(statement, rows) for statement, rows in work]


class _Slot:
    """A connection, which is closed for a fork and opened again on its next use."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None


class _SQLite:
    """An owner lives for as long as it holds a lock on its file in the folder `PATH-owners`."""

    is_migrating = False

    def __init__(self, path: Path) -> None:
        self.owner = new_id()
        self._path = self._owners = path
        self._slots = [_Slot() for _ in range(2 + READERS)]
        self._writer, self._copier, *self._readers = self._slots
        self._presence: file_locks.Presence | None = None
        self._flushes: bool | None = None
        self._closed = False
        with _forking:
            _drivers.add(self)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise Unavailable(f"{self._path} is locked by another connection") from error
            damaged = _code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
            hint = " (is the disk full?)" if _code(error) == sqlite3.SQLITE_IOERR else ""
            raise (FormatError if damaged else StoreError)(
                f"{self._path}: {error}{hint}"
            ) from error
        except OSError as error:
            path = error.filename or self._path
            raise StoreError(f"cannot open {path}: {error.strerror}") from error

    def _version(self, connection: sqlite3.Connection) -> int:
        """It is 0 for a new file."""
        [(application, version, tables)] = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if application != _APPLICATION_ID and (application or version or tables):
            raise FormatError(f"{self._path} is another program's database; name a new file")
        if application and version != 1:
            check_version(version, str(self._path))
        return int(version)

    def _open(self) -> sqlite3.Connection:
        if self._presence is None:
            self._path = self._path.resolve()
            self._owners = self._path.with_name(f"{self._path.name}-owners")
            file_locks.create_private(self._path)
        with ExitStack() as on_error:
            connection = on_error.enter_context(closing(_connect(self._path, "rw", _BUSY_SECONDS)))
            on_error.callback(setattr, self, "is_migrating", False)
            version = self._version(connection)
            connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # An old file keeps its own.
            connection.execute("PRAGMA journal_mode = WAL")
            if version != FORMAT_VERSION:
                self._make_tables(connection)
            connection.execute("PRAGMA cache_spill = OFF")  # Or a large write puts pages out twice.
            self._version(connection)  # A backup has its -wal and -shm files only after a read.
            self._presence = self._presence or file_locks.Presence(
                self._path, self._owners / str(self.owner)
            )
            on_error.pop_all()
        self._flushes = None
        return connection

    def _make_tables(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            # Another process may have been quicker.
            if (version := self._version(connection)) == FORMAT_VERSION:
                return
            for statement in tables(id_type="TEXT", blob_type="BLOB"):
                connection.execute(statement)
            if version == 1:
                self._migrate(connection)
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _migrate(self, connection: sqlite3.Connection) -> None:
        from . import migration

        if any(map(_is_held_by_0_2, self._owners.glob("*"))):
            raise migration.old_worker_is_live()
        self.is_migrating = True
        migration.from_format_1(
            lambda sql, *parameters: connection.execute(sql, parameters).fetchall(),
            lambda work: _run(connection, work),
        )

    def transact(self, work: Work, flush: bool, keep_trying: KeepTrying) -> list[list[Row]]:
        with self._explained(), self._writer.lock:
            connection = self._writer.connection = self._writer.connection or self._open()
            if flush is not self._flushes:
                connection.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
                self._flushes = flush
            if not work:
                return []
            assert self._presence is not None
            with self._presence.writing(_BUSY_SECONDS):
                connection.execute("BEGIN IMMEDIATE")
                with connection:
                    return _run(connection, work)

    @contextmanager
    def _reader(self, slot: _Slot) -> Iterator[sqlite3.Connection]:
        with self._explained(), slot.lock:
            if self._closed:
                raise StoreError("the store is closed")
            slot.connection = slot.connection or _connect(self._path, "rw", _BUSY_SECONDS)
            yield slot.connection

    def read(self, work: Work) -> list[list[Row]]:
        slot = next((it for it in self._readers if not it.lock.locked()), self._readers[0])
        with self._reader(slot) as connection, connection:
            connection.execute("BEGIN")
            return _run(connection, work)

    def backup(self, target: Path) -> None:
        target = target.expanduser()
        # It gets its name last, so that a crash leaves nothing that looks like a backup.
        unfinished = target.with_name(f"{target.name}.{new_id()}.partial")
        with self._reader(self._copier) as connection:
            if target.exists():
                raise StoreError(f"{target} exists already; name a new file for the backup")
            file_locks.create_private(unfinished)
            try:
                connection.execute("VACUUM INTO ?", [str(unfinished)])
                unfinished.rename(target)
            finally:
                unfinished.unlink(missing_ok=True)

    def alive(self, owners: Collection[int]) -> set[int]:
        with self._explained():
            return {it for it in owners if file_locks.is_held(self._owners / str(it))}

    def forget_dead_owners(self) -> None:
        file_locks.delete_unheld(self._owners)

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """Wait until no connection is in use, close them all, and open none within the block."""
        with ExitStack() as held:
            for slot in self._slots:
                held.enter_context(slot.lock)
                slot.close()
            yield

    def disown(self) -> None:
        """In a forked child, which must not keep its parent's owner alive."""
        if self._presence is not None:
            self._presence.disown()
        self._presence, self._closed = None, True

    def close(self) -> None:
        self._closed = True
        with ExitStack() as held:
            for slot in self._slots:
                held.enter_context(slot.lock)
            if self._presence is not None:
                held.enter_context(self._presence.leaving())
            for slot in self._slots:
                slot.close()
            self._presence = None


def _is_held_by_0_2(file: Path) -> bool:
    """That release's owners hold SQLite's own lock on their files."""
    try:
        with closing(_connect(file, "ro", 0)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return _code(error) == sqlite3.SQLITE_BUSY
    return False


# A child that inherits a connection believes that it holds its locks, and then loses commits.


def _before_fork() -> None:
    (paused := ExitStack()).enter_context(_forking)
    _paused.append(paused)
    for driver in list(_drivers):
        paused.enter_context(driver.disconnected())


def _after_fork() -> None:
    _paused.pop().close()


def _in_child() -> None:
    for driver in list(_drivers):
        driver.disown()
    _drivers.clear()
    file_locks.forget_parents_marks()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
