"""A store in PostgreSQL. psycopg's async API needs asyncio, so the blocking one runs in threads."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from itertools import takewhile
from typing import Any, TypeVar, Unpack

from .._vocabulary.errors import CommitUnknownError, DefinitionError, FormatError, StoreError
from .._vocabulary.extras import needs_extra
from ._database import READERS
from ._driver import Driver, Row, Script, Session, Statement, Unavailable, Work, new_id, perform
from ._durable import DurableStore, StoreOptions
from ._tables import FORMAT_VERSION, check_version, schema
from ._writer import RETRY_SECONDS

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import TransactionStatus
    from psycopg.pq.abc import PGresult
    from psycopg.waiting import Wait
    from psycopg_pool import ConnectionPool

    from ._postgres_connection import Connection, Exchange

T = TypeVar("T")

_SETUP_LOCK = int.from_bytes(b"TrioAgnt")
# With these each side notices in about 25 s that the other's machine has gone.
_CLIENT_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    "fallback_application_name": "trio_agents",
}
_SERVER_SETTINGS = (
    "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;"
    " SET tcp_user_timeout = 25000; SET idle_session_timeout = 0; SET lock_timeout = 1000;"
    " SET default_transaction_isolation = 'read committed'"
)
# A deadlock, a lock that was not free in time, and a server that has become a standby.
_PASSING = ("40P01", "55P03", "25006")
_STAMP = "UPDATE trio_agents_owners SET batch = ?, seen = now() WHERE id = ?"
_STAMP_UNFLUSHED = f"{_STAMP} RETURNING set_config('synchronous_commit', 'off', true)"
# Where the guard changes no row the cast fails, and takes the whole transaction back.
_OR_FAIL = (
    "WITH changed AS ({} RETURNING 1) SELECT"
    " (CASE count(*) WHEN 0 THEN 'trio_agents: a claim was lost' ELSE '1' END)::int FROM changed"
)


def connection_settings(dsn: str) -> dict[str, Any]:
    """The keywords of `psycopg.connect`."""
    with suppress(psycopg.Error):  # The error quotes the string, and so the password.
        return {**_CLIENT_DEFAULTS, **conninfo_to_dict(dsn), "client_encoding": "UTF8"}
    raise DefinitionError("the dsn is neither a postgresql:// URL nor key=value pairs")


class PostgresStore(DurableStore):
    """Keeps conversations and the journal in PostgreSQL 14 or later, for any number of machines.

    A restart of the server drops every store's lock. For `restart_grace` seconds after it, a
    store that was live before counts as live, so that it has time to take its lock again.
    """

    def __init__(
        self, dsn: str, *, restart_grace: float = 15.0, **options: Unpack[StoreOptions]
    ) -> None:
        super().__init__(**options)
        self._restart_grace = float(restart_grace)
        self._settings = connection_settings(dsn)

    def __repr__(self) -> str:
        return f"<PostgresStore {self._settings.get('dbname', '')}>"

    def _driver(self) -> Driver:
        return _Postgres(self._settings, self._restart_grace)


class _Session:
    def __init__(self, connection: Connection, driver: "_Postgres") -> None:
        self.connection = connection
        self._driver = driver

    def run(self, statement: str, *parameters: object) -> list[Row]:
        [result] = self.connection.exchange([(statement, parameters)])
        return self.connection.rows(result)

    def change(self, statement: str, *parameters: object) -> int:
        [result] = self.connection.exchange([(statement, parameters)])
        return result.command_tuples or 0

    def start(self, scripts: Sequence[Script], *last: Statement) -> Exchange:
        """For one round trip. A refusal fails it, unless it is of a script with a `proof`."""
        statements: list[Statement] = []
        for first, guards, then, query, proof in scripts:
            guards = guards if proof else [(_or_fail(it), values) for it, values in guards]
            statements += [*first, *guards, *then, *([query] if query else [])]
        return Exchange(self.connection, [*statements, *last])

    def answers(self, scripts: Sequence[Script], results: Sequence[PGresult]) -> list[Any]:
        answers, at = [], 0
        for first, guards, then, query, proof in scripts:
            refused = proof and not results[at].command_tuples
            at += len(first) + len(guards) + len(then) + bool(query)
            answers.append(not refused and (not query or self.connection.rows(results[at - 1])))
        return answers

    def is_alive(self, owner: int) -> bool:
        [(alive,)] = self.run(
            "SELECT NOT pg_try_advisory_xact_lock_shared(?) OR EXISTS (SELECT FROM"
            " trio_agents_owners, greatest(pg_postmaster_start_time(), ?::timestamptz) AS restart"
            " WHERE id = ? AND seen < restart AND now() < restart + make_interval(secs => ?))",
            owner,
            self._driver.reconnected,
            owner,
            self._driver.restart_grace,
        )
        return bool(alive)

    def forget_dead_owners(self) -> None:
        self.run(
            "DELETE FROM trio_agents_owners WHERE id IN (SELECT id FROM trio_agents_owners"
            " WHERE seen < now() - interval '7 days' LIMIT 100 FOR UPDATE SKIP LOCKED)"
            " AND id NOT IN (SELECT classid::bigint << 32 | objid::bigint FROM pg_locks"
            " WHERE locktype = 'advisory')"
        )


@cache
def _or_fail(guard: str) -> str:
    return _OR_FAIL.format(guard)


def _leading_scripts(works: Sequence[Work]) -> list[Any]:
    return [*takewhile(lambda work: isinstance(work, Script), works)]


def _check_tables(session: _Session) -> None:
    session.connection.execute("BEGIN; SET LOCAL lock_timeout = 30000")
    session.run("SELECT pg_advisory_xact_lock(?)", _SETUP_LOCK)
    ours = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema() AND tablename ~ ?"
    names = [name for (name,) in session.run(ours, "^trio_agents_(format|turns|calls|steps)$")]
    if "trio_agents_format" in names:
        [(version,)] = session.run("SELECT max(version) FROM trio_agents_format")
        check_version(version, "the PostgreSQL database")
    elif names:
        raise FormatError(f"the table {names[0]} is another program's; use another schema")
    else:
        for statement in (
            *schema("BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"),
            "CREATE TABLE trio_agents_owners (id BIGINT PRIMARY KEY, batch BIGINT NOT NULL,"
            " seen TIMESTAMPTZ NOT NULL)",
            f"CREATE TABLE trio_agents_format AS SELECT {FORMAT_VERSION} AS version",
        ):
            session.connection.execute(statement)
    session.run("COMMIT")


class _Postgres:
    """The owner's lock is an advisory lock on the connection that writes.

    A transaction of scripts is one round trip. Each transaction records its number, from which a
    lost reply is read back.
    """

    keeps_lock = False
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def __init__(self, settings: dict[str, Any], restart_grace: float) -> None:
        self.owner = new_id()
        self._settings: dict[str, Any] = {**settings, "autocommit": True, "prepare_threshold": None}
        self.restart_grace = restart_grace
        # What cut this store off may have cut off the others, even with no restart.
        self.reconnected: datetime | None = None
        self._writer: _Session | None = None
        self._pool: ConnectionPool[Connection] | None = None
        self._sent: Exchange | None = None
        self._batch = self._last_landed = 0
        # The server flushes these by itself within a second, so only the latest can be lost.
        self._unflushed: deque[tuple[int, Sequence[Work]]] = deque(maxlen=4096)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            reason, state = " ".join(str(error).split()), error.sqlstate or "08"
            lost = isinstance(error, psycopg.OperationalError) and state.startswith(("08", "57P"))
            if self._pool is None:  # It never worked, so the address or the password is wrong.
                raise StoreError(f"cannot open the PostgreSQL database: {reason}") from error
            if lost:
                raise Unavailable(f"the connection to PostgreSQL is lost: {reason}") from error
            kind = Unavailable if state in _PASSING else StoreError
            raise kind(f"PostgreSQL: {reason}") from error

    def _connected(self) -> _Session:
        if self._writer is not None and not self._writer.connection.has_hung_up():
            return self._writer
        session = _Session(Connection.connect(**self._settings), self)
        try:
            session.connection.execute(_SERVER_SETTINGS)
            if self._pool is None:
                _check_tables(session)
            # This waits for our earlier connection to end, so its last transaction is settled.
            session.run("SELECT pg_advisory_lock(?)", self.owner)
            [(self._last_landed, now)] = session.run(
                "INSERT INTO trio_agents_owners VALUES (?, 0, now())"
                " ON CONFLICT (id) DO UPDATE SET seen = now() RETURNING batch, seen",
                self.owner,
            )
            self._write_again_what_was_lost(session)
        except BaseException:
            session.connection.close()
            raise
        self.reconnected = None if self._writer is None else now
        self._writer = session
        self._pool = self._pool or ConnectionPool(
            connection_class=Connection,
            kwargs=self._settings,
            min_size=0,
            max_size=READERS,
            reconnect_timeout=1,
            open=True,
        )
        return session

    def _write_again_what_was_lost(self, session: _Session) -> None:
        """A crash of the server may drop what was not flushed, such as the seats of live calls."""
        lost = [it for batch, works in self._unflushed if batch > self._last_landed for it in works]
        if lost:
            session.run("BEGIN")
            for work in lost:
                perform(work, session)
            session.run("COMMIT")
        self._unflushed.clear()

    def _stamp(self, batch: int, flush: bool) -> Statement:
        return _STAMP if flush else _STAMP_UNFLUSHED, (batch, self.owner)

    def send(self, works: Sequence[Work], flush: bool) -> int | None:
        session, scripts = self._writer, _leading_scripts(works)
        if session is None or len(scripts) < len(works) or session.connection.has_hung_up():
            return None
        self._sent = session.start(scripts, self._stamp(self._batch + 1, flush))
        return session.connection.fileno() if self._sent.advance() == Wait.R else None

    def has_reply(self) -> bool:
        return self._sent is not None and not self._sent.advance() and bool(self._sent.results)

    def transact(
        self, works: Sequence[Work], flush: bool, closing: Callable[[], bool]
    ) -> list[Any]:
        self._batch += 1
        stamp, scripts = self._stamp(self._batch, flush), _leading_scripts(works)
        with self._explained():
            try:
                results = self._commit(scripts, works[len(scripts) :], stamp, closing)
            except psycopg.errors.InvalidTextRepresentation:
                results = self._commit([], works, stamp, closing)  # To learn which was refused.
        if flush:
            self._unflushed.clear()
        else:
            self._unflushed.append((self._batch, works))
        return results

    def _commit(
        self,
        together: Sequence[Script],
        singly: Sequence[Work],
        stamp: Statement,
        closing: Callable[[], bool],
    ) -> list[Any]:
        sent, self._sent, results = self._sent, None, None
        session = self._writer if sent and self._writer else self._connected()
        if singly:
            with self._rolled_back_on_error(session):
                session.run("BEGIN")
                results = session.answers(together, session.start(together).finish())
                results += [perform(work, session) for work in singly]
        try:
            with self._rolled_back_on_error(session):
                if results is None:
                    sent = sent or session.start(together, stamp)
                    return session.answers(together, sent.finish())
                session.connection.exchange([stamp, ("COMMIT", ())])
        except psycopg.Error:
            if not session.connection.closed or not self._has_landed(closing):
                raise
        return results or [self._was_taken(script, closing) for script in together]

    @contextmanager
    def _rolled_back_on_error(self, session: _Session) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if session.connection.pgconn.transaction_status != TransactionStatus.IDLE:
                with suppress(psycopg.Error):
                    session.connection.execute("ROLLBACK")
            if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                session.connection.close()  # The next connection may find the new primary.
            raise

    def _has_landed(self, closing: Callable[[], bool]) -> bool:
        return self._read_back(lambda session: self._last_landed == self._batch, closing)

    def _was_taken(self, script: Script, closing: Callable[[], bool]) -> bool:
        """Of a script in a transaction that has landed."""
        proof = script.proof
        return not proof or self._read_back(lambda it: bool(it.run(proof[0], *proof[1])), closing)

    def _read_back(self, ask: Callable[[Session], bool], closing: Callable[[], bool]) -> bool:
        while not closing():
            with suppress(psycopg.Error):
                return ask(self._connected())
            time.sleep(RETRY_SECONDS)
        raise CommitUnknownError("the connection to PostgreSQL was lost during a commit")

    def read(self, work: Callable[[Session], T]) -> T:
        assert self._pool is not None
        with self._explained():
            connection = self._pool.getconn(timeout=1)
            try:
                return work(_Session(connection, self))
            finally:
                self._pool.putconn(connection)

    def tend(self) -> None:
        if self._writer is not None:
            with self._explained():
                self._connected()

    def close(self) -> None:
        if self._writer is not None:
            with suppress(psycopg.Error):
                self._writer.run("DELETE FROM trio_agents_owners WHERE id = ?", self.owner)
                # At once, rather than when the server notices that we have gone.
                self._writer.run("SELECT pg_advisory_unlock_all()")
            self._writer.connection.close()
        if self._pool is not None:
            self._pool.close()
