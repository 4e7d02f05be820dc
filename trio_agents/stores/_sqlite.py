"""A store in one SQLite file."""

import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, Unpack

from .._vocabulary.errors import DefinitionError, FormatError, StoreError
from ._driver import Driver, Row, Session, Unavailable, Work, new_id, perform
from ._durable import DurableStore, StoreOptions
from ._tables import FORMAT_VERSION, check_version, schema

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"TrAg")
# A large turn is cheaper in larger pages. Past this size, each small write pays for that.
PAGE_BYTES = 8192
_BUSY_SECONDS = 0.25
# A new owner's file is not locked for an instant, and must not be taken for a dead one's.
_OWNER_MIN_AGE = 60.0

# Closing any descriptor of a file drops every lock that this process holds on it.
_creating = threading.Lock()


class SQLiteStore(DurableStore):
    """Keeps conversations and the journal in a file, which processes on one machine may share.

    A new file is readable by its owner only. A foreign or newer one is refused, and not changed.
    """

    def __init__(self, path: str | os.PathLike[str], **options: Unpack[StoreOptions]) -> None:
        super().__init__(**options)
        if os.fspath(path) in ("", ":memory:"):
            raise DefinitionError("SQLiteStore needs a file; MemoryStore keeps things in memory")
        self.path = Path(path).expanduser().absolute()

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def _driver(self) -> Driver:
        return _SQLite(self.path)


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _connect(path: Path, mode: str, timeout: float) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(
        uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True
    )


def create_private(path: Path) -> None:
    with _creating, suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


class _Session:
    def __init__(self, path: Path, owners: Path) -> None:
        self.connection = _connect(path, "rw", _BUSY_SECONDS)
        self._owners = owners

    def run(self, statement: str, *parameters: object) -> list[Row]:
        return self.connection.execute(statement, parameters).fetchall()

    def change(self, statement: str, *parameters: object) -> int:
        return self.connection.execute(statement, parameters).rowcount

    def is_alive(self, owner: int) -> bool:
        file = self._owners / str(owner)
        try:
            with closing(_connect(file, "ro", 0)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            if _code(error) == sqlite3.SQLITE_BUSY:
                return True
            if file.exists():
                raise
        return False

    def forget_dead_owners(self) -> None:
        for file in self._owners.iterdir():
            with suppress(OSError, ValueError, sqlite3.Error):
                old = time.time() - file.stat().st_mtime > _OWNER_MIN_AGE
                if old and not self.is_alive(int(file.name)):
                    file.unlink()


class _SQLite:
    """The owner's lock is SQLite's own, on an empty file, so it works wherever SQLite does."""

    keeps_lock = True
    skip_locked = ""

    def __init__(self, path: Path) -> None:
        self.owner = new_id()
        self._path = self._owners = path
        self._writer: _Session | None = None
        self._lock: sqlite3.Connection | None = None
        self._readers: queue.SimpleQueue[_Session] = queue.SimpleQueue()
        self._flushes: bool | None = None
        self._closed = False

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
            raise StoreError(f"cannot open {self._path}: {error.strerror}") from error

    def _is_new(self, session: _Session) -> bool:
        [(application, version, tables)] = session.run(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if application == _APPLICATION_ID:
            check_version(version, str(self._path))
        elif application or version or tables:
            raise FormatError(f"{self._path} is another program's database; name a new file")
        return not application

    def _open(self) -> _Session:
        self._path = self._path.resolve()
        self._owners = self._path.with_name(f"{self._path.name}-owners")
        create_private(self._path)
        session = _Session(self._path, self._owners)
        try:
            new = self._is_new(session)
            session.run(f"PRAGMA page_size = {PAGE_BYTES}")  # A file that has tables keeps its own.
            session.run("PRAGMA journal_mode = WAL")
            session.run("PRAGMA cache_spill = OFF")  # Or a large write puts pages out twice.
            if new:
                session.run("BEGIN IMMEDIATE")
                if self._is_new(session):  # Another process may have been quicker.
                    for statement in schema("INTEGER PRIMARY KEY"):
                        session.run(statement)
                    session.run(f"PRAGMA application_id = {_APPLICATION_ID}")
                    session.run(f"PRAGMA user_version = {FORMAT_VERSION}")
                session.run("COMMIT")
            self._take_lock()
        except BaseException:
            session.connection.close()
            raise
        return session

    def _take_lock(self) -> None:
        # Whoever may use the database may see who else does.
        mode = self._path.stat().st_mode & 0o666
        with suppress(FileExistsError):
            self._owners.mkdir()
            self._owners.chmod(mode | (mode & 0o444) >> 2)
        file = self._owners / str(self.owner)
        self._lock = self._lock or _connect(file, "rwc", _BUSY_SECONDS)
        self._lock.execute("PRAGMA journal_mode = MEMORY")
        self._lock.execute("BEGIN EXCLUSIVE")

    def transact(
        self, works: Sequence[Work], flush: bool, closing: Callable[[], bool]
    ) -> list[Any]:
        with self._explained():
            session = self._writer = self._writer or self._open()
            if flush is not self._flushes:
                session.run(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
                self._flushes = flush
            session.connection.execute("BEGIN IMMEDIATE")
            with session.connection:
                return [perform(work, session) for work in works]

    def read(self, work: Callable[[Session], T]) -> T:
        with self._explained():
            try:
                session = self._readers.get_nowait()
            except queue.Empty:
                session = _Session(self._path, self._owners)
            try:
                return work(session)
            finally:
                self._readers.put(session)
                if self._closed:
                    self._close_readers()

    def tend(self) -> None:
        """The lock cannot be lost."""

    def _close_readers(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._readers.get_nowait().connection.close()

    def close(self) -> None:
        self._closed = True
        self._close_readers()
        if self._writer is not None:
            self._writer.connection.close()
        if self._lock is not None:
            self._lock.close()
            with suppress(OSError):
                (self._owners / str(self.owner)).unlink()
