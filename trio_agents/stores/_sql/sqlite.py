"""A store in one SQLite file."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Unpack

from ..._vocabulary.errors import DefinitionError, FormatError, StoreError
from .._options import StoreOptions
from . import file_locks
from .driver import Driver, Refused, Row, Statement, Unavailable, Work
from .packing import new_id
from .schema import FORMAT_VERSION, check_version, tables
from .store import READERS, SQLStore

_APPLICATION_ID = int.from_bytes(b"TrAg")
# A large turn is cheaper in larger pages. Past this size, each small write pays for that.
_PAGE_BYTES = 8192
_BUSY_SECONDS = 0.25
_OLDEST_SQLITE = (3, 33)

_drivers: "weakref.WeakSet[_SQLite]" = weakref.WeakSet()
_forking = threading.Lock()
_paused = ExitStack()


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
            raise DefinitionError(f"SQLiteStore needs SQLite 3.33, not {sqlite3.sqlite_version}")
        self.path = Path(path).expanduser().absolute()

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def _driver(self) -> Driver:
        return _SQLite(self.path)

    async def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the store, as it is at one moment, to a new file. Calls go on meanwhile."""
        await self._read(_SQLite.backup, Path(path))


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _connect(path: Path, mode: str, timeout: float) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(
        uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True
    )


@cache
def _sql(columns: str, sql: str) -> str:
    names = ", ".join(f"? AS {column.split()[0]}" for column in columns.split(","))
    return sql.format(rows=f"(SELECT {names}) AS r")


def _run(connection: sqlite3.Connection, work: Work) -> list[list[Row]]:
    def run(statement: Statement, rows: Collection[Row]) -> list[Row]:
        sql = _sql(statement.columns, statement.sql)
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

    def __init__(self, path: Path) -> None:
        self.owner = new_id()
        self._path = self._owners = path
        self._writer, *self._readers = self._slots = [_Slot() for _ in range(1 + READERS)]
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
            version = self._version(connection)
            connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # An old file keeps its own.
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA cache_spill = OFF")  # Or a large write puts pages out twice.
            if version != FORMAT_VERSION:
                self._make_tables(connection)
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
                from . import migration

                connection.execute("PRAGMA cache_spill = ON")
                migration.from_format_1(
                    lambda sql, *parameter: connection.execute(sql, parameter).fetchall(),
                    lambda work: _run(connection, work),
                    old_worker_is_live=any(map(_is_held_by_0_2, self._owners.glob("*"))),
                )
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def transact(self, work: Work, flush: bool, closing: Callable[[], bool]) -> list[list[Row]]:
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
    def _reader(self) -> Iterator[sqlite3.Connection]:
        slot = next((it for it in self._readers if not it.lock.locked()), self._readers[0])
        with self._explained(), slot.lock:
            if self._closed:
                raise StoreError("the store is closed")
            slot.connection = slot.connection or _connect(self._path, "rw", _BUSY_SECONDS)
            yield slot.connection

    def read(self, work: Work) -> list[list[Row]]:
        with self._reader() as connection, connection:
            connection.execute("BEGIN")
            return _run(connection, work)

    def backup(self, target: Path) -> None:
        target = target.expanduser()
        with self._reader() as connection:
            if not file_locks.create_private(target):
                raise StoreError(f"{target} exists already; name a new file for the backup")
            try:
                connection.execute("VACUUM INTO ?", [str(target)])
            except BaseException:
                target.unlink()
                raise

    def alive(self, owners: Collection[int]) -> set[int]:
        with self._explained():
            return {it for it in owners if file_locks.is_held(self._owners / str(it))}

    def heartbeat(self) -> None:
        """The lock on its file shows that an owner lives."""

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
            self._presence.close()
        self._presence, self._closed = None, True

    def close(self) -> None:
        self._closed = True
        if self._presence is not None:
            self._presence.let_sqlite_clean_up()
        with self.disconnected():
            if self._presence is not None:
                with suppress(OSError):
                    (self._owners / str(self.owner)).unlink()
            self.disown()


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
    _paused.enter_context(_forking)
    for driver in list(_drivers):
        _paused.enter_context(driver.disconnected())


def _in_child() -> None:
    for driver in list(_drivers):
        driver.disown()
    _drivers.clear()
    _paused.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_paused.close, after_in_child=_in_child
    )
