"""An index in PostgreSQL. psycopg's async API needs asyncio, so the blocking one is threaded.

Each use is one transaction that leaves nothing in its session, so any pooler may stand between.
"""

import os
import re
import selectors
import time
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import trio

from .._per_run import PerRun
from .._vocabulary.errors import DefinitionError, StoreError
from .._vocabulary.extras import needs_extra
from ._embedding import Embedder
from ._index import Index
from ._postgres_tables import HNSW_CANDIDATES, PostgresTables
from ._retrieval import require_positive
from ._tables import Tables

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

T = TypeVar("T")

_GREETING_SECONDS = 3.0  # A connection that was idle and takes longer to begin has been dropped.
_STOP_SECONDS = 1.0
_MAX_SECONDS = 86_400.0
# The server ends a transaction whose client has vanished, or its lock would stop every writer.
_BEGIN = """BEGIN ISOLATION LEVEL {level};
    SET LOCAL idle_in_transaction_session_timeout = {milliseconds};
    SET LOCAL statement_timeout = {milliseconds}; SET LOCAL jit = off;
    SET LOCAL hnsw.iterative_scan = strict_order; SET LOCAL hnsw.ef_search = {candidates}"""


class _Connection(psycopg.Connection[Any]):
    """Each wait for the server ends if its task is cancelled, or after `patience` seconds."""

    patience: float

    def wait(self, gen: Generator[Any, Any, T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, operation: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """psycopg resumes an operation ten times a second, whether the socket is ready or not."""
        deadline, ready = time.monotonic() + self.patience, None
        while True:
            trio.from_thread.check_cancelled()
            try:
                wanted = operation.send(ready)
            except StopIteration as end:
                result: T = end.value
                return result
            if ready := (yield wanted):
                deadline = time.monotonic() + self.patience
            elif time.monotonic() > deadline:
                raise psycopg.OperationalError(f"the server was silent for {self.patience:g} s")

    def abandon(self) -> None:
        """Stop the statement that is running, if there is one, and close."""
        if self.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
            with suppress(psycopg.Error), selectors.DefaultSelector() as selector:
                self.cancel_safe(timeout=_STOP_SECONDS)
                selector.register(self.fileno(), selectors.EVENT_READ)
                selector.select(_STOP_SECONDS)  # The server answers once it has stopped.
        self.close()


def _settings_of(dsn: str, timeout: float) -> dict[str, Any]:
    with suppress(psycopg.Error):  # The error quotes the string, and so the password.
        given = conninfo_to_dict(dsn)
        return {"connect_timeout": max(int(timeout), 2), **given, "client_encoding": "UTF8"}
    raise DefinitionError("the dsn is neither a postgresql:// URL nor key=value pairs")


class PostgresIndex(Index):
    """An index in tables whose names start with `name`, on pgvector 0.8 or later.

    Each Trio thread uses at most `connections` at once. A wait for one of them, for a lock or for
    an answer raises `StoreError` after `timeout` seconds. `create=False` makes no new index.
    """

    def __init__(
        self,
        dsn: str,
        embedder: Embedder | None = None,
        *,
        name: str = "rag",
        connections: int = 4,
        timeout: float = 30.0,
        create: bool = True,
        tenant_key: str = "tenant",
    ) -> None:
        super().__init__(embedder, create=create, tenant_key=tenant_key)
        require_positive(connections=connections, timeout=timeout)
        if not re.fullmatch("[a-z][a-z0-9_]{0,39}", name):
            raise DefinitionError("an index's name is up to 40 of a-z, 0-9 and _, a letter first")
        self._name, self._timeout = name, min(timeout, _MAX_SECONDS)
        self._settings = _settings_of(dsn, self._timeout)
        self._slots = PerRun(partial(trio.CapacityLimiter, connections))
        self._idle_by_process: defaultdict[int, list[_Connection]] = defaultdict(list)

    @property
    def _idle(self) -> list[_Connection]:
        # A forked child that shared a socket would read another tenant's passages.
        return self._idle_by_process[os.getpid()]

    def __repr__(self) -> str:
        return f"PostgresIndex({self._settings.get('dbname', '')!r}, name={self._name!r})"

    def _connect(self) -> _Connection:
        connection = _Connection.connect(autocommit=True, prepare_threshold=None, **self._settings)
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            connection.close()
            raise
        return connection

    def _run(
        self, connection: _Connection, work: Callable[[Tables], T], write: bool, was_idle: bool
    ) -> tuple[T] | None:
        """Gives `None` if an idle connection turns out to be dead, before any work is done."""
        begin = _BEGIN.format(
            level="READ COMMITTED" if write else "REPEATABLE READ",
            milliseconds=int(self._timeout * 1000) + 1,
            candidates=HNSW_CANDIDATES,
        )
        try:
            connection.patience = min(
                self._timeout, _GREETING_SECONDS if was_idle else _MAX_SECONDS
            )
            try:
                connection.execute(begin)
            except psycopg.Error:
                if not was_idle:
                    raise
                connection.close()
                return None
            connection.patience = self._timeout
            if write:  # Writers take turns, so that two versions of a document cannot mix.
                connection.execute(f"SELECT pg_advisory_xact_lock(hashtext('rag {self._name}'))")
            result = work(PostgresTables(connection, self._name))
            connection.execute("COMMIT")
        except BaseException:
            connection.abandon()
            raise
        self._idle.append(connection)
        return (result,)

    async def _attempt(self, work: Callable[[Tables], T], write: bool) -> T:
        def on_idle() -> tuple[T] | None:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            return self._run(connection, work, write, was_idle=True)

        if self._idle and (done := await trio.to_thread.run_sync(on_idle)):
            return done[0]
        self._close_idle()  # The others have been idle for longer.
        with trio.fail_after(self._timeout):  # Looking up a name cannot be interrupted.
            connection = await trio.to_thread.run_sync(self._connect, abandon_on_cancel=True)
        try:
            done = await trio.to_thread.run_sync(self._run, connection, work, write, False)
        except trio.Cancelled:  # It may have come before the thread started.
            connection.close()
            raise
        assert done is not None
        return done[0]

    async def _transact(self, work: Callable[[Tables], T], *, write: bool = False) -> T:
        slots = self._slots.get()
        try:
            with trio.fail_after(self._timeout):
                await slots.acquire()
            try:
                return await self._attempt(work, write)
            finally:
                slots.release()
        except trio.TooSlowError:
            raise StoreError(f"{self!r} got no connection in {self._timeout:g} s") from None
        except psycopg.Error as error:
            raise StoreError(f"{self!r} failed: {error}") from error

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    async def aclose(self) -> None:
        self._ready, self._dimensions = False, None
        self._close_idle()
