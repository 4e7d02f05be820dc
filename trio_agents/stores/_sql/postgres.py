"""A store in PostgreSQL. psycopg's async API needs asyncio, so the blocking one runs in threads.

Nothing here depends on a session, so a pooler may stand between. An owner lives for as long as it
renews its row in `trio_agents_owners`, which each of its transactions does.
"""

import queue
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Unpack

from ..._vocabulary.errors import CommitUnknownError, DefinitionError, FormatError, StoreError
from ..._vocabulary.extras import needs_extra
from .._options import StoreOptions
from .driver import Driver, Refused, Row, Statement, Unavailable, Work
from .packing import new_id
from .schema import FORMAT_VERSION, check_version, tables
from .store import SQLStore
from .writer import RETRY_SECONDS

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    from .postgres_connection import Connection

_SETUP_LOCK = int.from_bytes(b"TrioAgnt")
_CLIENT_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    "fallback_application_name": "trio_agents",
}
_HEARTBEATS_BEFORE_DEATH = 6
# A serialisation failure, a deadlock, a lock that was not free in time, and a new standby.
_PASSING = ("40001", "40P01", "55P03", "25006")
_SETUP_SECONDS = 3600.0

# Every statement is a lookup by key, whatever the planner guesses of the rows that it is given.
_SETTINGS = ", ".join(
    f"set_config('{name}', '{value}', true)"
    for name, value in {"lock_timeout": 1000, "enable_seqscan": "off", "jit": "off"}.items()
)
# It records the transaction's number, from which a lost reply is read back.
_STAMP = Statement(
    "id bigint, number bigint, flush text",
    "INSERT INTO trio_agents_owners SELECT id, number, 0, clock_timestamp() FROM {rows}"
    f" WHERE concat({_SETTINGS}, CASE flush WHEN 'off' THEN"
    " set_config('synchronous_commit', 'off', true) END) <> ''"
    " ON CONFLICT (id) DO UPDATE SET landed = excluded.landed, seen = excluded.seen"
    " WHERE trio_agents_owners.fence < excluded.landed",
    guard=True,
)
# A transaction whose connection was cut in the middle may hold its locks for a long time.
_END_LAST_TRANSACTION = Statement(
    "id bigint",
    "SELECT pg_terminate_backend(a.pid) FROM {rows} JOIN trio_agents_owners AS o ON o.id = r.id"
    " JOIN pg_stat_activity AS a ON a.backend_xid = o.xmax AND a.wait_event = 'ClientRead'",
)
# After this, a transaction that is still on its way can no longer land.
_FENCE = Statement(
    "id bigint, number bigint",
    "INSERT INTO trio_agents_owners SELECT id, 0, number, clock_timestamp() FROM {rows}"
    f" WHERE concat({_SETTINGS}) <> ''"
    " ON CONFLICT (id) DO UPDATE SET fence = excluded.fence, seen = excluded.seen",
)
_LANDED = Statement(
    "id bigint", "SELECT o.landed FROM {rows} JOIN trio_agents_owners AS o ON o.id = r.id"
)
_ALIVE = Statement(
    "id bigint, dead_after float8, grace float8",
    "SELECT o.id FROM {rows} JOIN trio_agents_owners AS o ON o.id = r.id"
    " WHERE o.seen > now() - make_interval(secs => r.dead_after)"
    " OR (o.seen < pg_postmaster_start_time()"
    " AND now() < pg_postmaster_start_time() + make_interval(secs => r.grace))",
)
_LEAVE = Statement(
    "id bigint", "DELETE FROM trio_agents_owners WHERE id IN (SELECT id FROM {rows})"
)
_FORGET_OWNERS = Statement(
    "days bigint",
    "DELETE FROM trio_agents_owners"
    " WHERE seen < (SELECT now() - interval '1 day' * days FROM {rows})",
)


def _connection_settings(dsn: str) -> dict[str, Any]:
    """The keywords of `psycopg.connect`."""
    with suppress(psycopg.Error):  # The error quotes the string, and so the password.
        return {**_CLIENT_DEFAULTS, **conninfo_to_dict(dsn), "client_encoding": "UTF8"}
    raise DefinitionError("the dsn is neither a postgresql:// URL nor key=value pairs")


class PostgresStore(SQLStore):
    """Keeps conversations and calls in PostgreSQL 14 or later, for any number of machines.

    A worker that has not reached the database for `dead_after` seconds counts as dead. After the
    server has restarted, or this worker was cut off too, the others get `restart_grace` seconds
    to come back.
    """

    leases_expire = True

    def __init__(
        self,
        dsn: str,
        *,
        dead_after: float = 12.0,
        restart_grace: float = 15.0,
        **options: Unpack[StoreOptions],
    ) -> None:
        super().__init__(**options)
        if not dead_after > 0:
            raise DefinitionError(f"dead_after is a number of seconds, not {dead_after!r}")
        self._dead_after, self._restart_grace = float(dead_after), float(restart_grace)
        self._settings = _connection_settings(dsn)

    def __repr__(self) -> str:
        return f"<PostgresStore {self._settings.get('dbname', '')}>"

    def _driver(self) -> Driver:
        return _Postgres(self._settings, self._dead_after, self._restart_grace)


def _make_tables(connection: Connection) -> None:
    def run(sql: str, *parameter: object) -> list[Row]:
        cursor = connection.execute(sql.replace("?", "$1"), parameter)
        return [*cursor.fetchall()] if cursor.description else []

    def version() -> int:
        """It is 0 for a new database."""
        names = run(
            "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
            " AND tablename ~ '^trio_agents_(format|turns|calls|steps|history|headers|facts)$'"
        )
        if ("trio_agents_format",) in names:
            return int(run("SELECT max(version) FROM trio_agents_format")[0][0])
        if names:
            raise FormatError(f"the table {names[0][0]} is another program's; use another schema")
        return 0

    if (found := version()) in (0, 1):
        connection.patience = _SETUP_SECONDS
        with connection.transaction():
            run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            run(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
            if (found := version()) in (0, 1):  # Another process may have been quicker.
                _create_or_migrate(connection, run, found)
                return
    check_version(found, "the PostgreSQL database")


def _create_or_migrate(connection: Connection, run: Callable[..., list[Row]], found: int) -> None:
    for statement in tables(id_type='TEXT COLLATE "C"', blob_type="BYTEA"):
        run(statement)
    if found == 1:
        from . import migration

        run("SET LOCAL lock_timeout = 10000")
        run("LOCK trio_agents_owners")  # Each transaction of 0.2.0 ends by writing to it.
        # That release's workers hold an advisory lock on their id.
        live = run(
            "SELECT FROM trio_agents_owners WHERE NOT pg_try_advisory_xact_lock_shared(id) LIMIT 1"
        )
        migration.from_format_1(run, connection.run, old_worker_is_live=bool(live))
        run("DROP TABLE trio_agents_owners, trio_agents_format")
    run(
        "CREATE TABLE trio_agents_owners (id BIGINT PRIMARY KEY, landed BIGINT NOT NULL,"
        " fence BIGINT NOT NULL, seen TIMESTAMPTZ NOT NULL)"
    )
    run(f"CREATE TABLE trio_agents_format AS SELECT {FORMAT_VERSION} AS version")


class _Postgres:
    def __init__(self, settings: dict[str, Any], dead_after: float, restart_grace: float) -> None:
        self.owner = new_id()
        self._settings = settings
        self._dead_after, self._restart_grace = dead_after, restart_grace
        self._writer: Connection | None = None
        self._readers: queue.LifoQueue[Connection] = queue.LifoQueue()
        self._number = 0
        self._has_tables = self._closed = False
        self._stamped_at = 0.0
        self._cut_off_since: float | None = None
        self._trust_others_until = 0.0
        self._patience = self._least_patience = max(dead_after / 4, 1.0)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            reason, state = " ".join(str(error).split()), error.sqlstate or "08"
            lost = isinstance(error, psycopg.OperationalError) and state.startswith(("08", "57P"))
            if not self._has_tables:  # It never worked, so the address or the password is wrong.
                raise StoreError(f"cannot open the PostgreSQL database: {reason}") from error
            if lost:
                raise Unavailable(f"the connection to PostgreSQL is lost: {reason}") from error
            kind = Unavailable if state in _PASSING else StoreError
            raise kind(f"PostgreSQL: {reason}") from error

    def _run(self, connection: Connection, work: Work) -> list[list[Row]]:
        connection.patience = self._patience
        try:
            results = connection.run(work)
        except psycopg.errors.ReadOnlySqlTransaction:
            connection.close()  # The next connection may find the new primary.
            raise
        except psycopg.OperationalError:
            if connection.closed:
                # It may only have been slow. And whatever cut this one off has cut the idle ones.
                self._patience = min(self._patience * (1 + connection.fell_silent), 60.0)
                self._cut_off_since = self._cut_off_since or time.monotonic()
                self._close_readers()
            raise
        now, self._patience = time.monotonic(), self._least_patience
        if now - (self._cut_off_since or now) > self._dead_after / 2:
            self._trust_others_until = now + self._restart_grace
        self._cut_off_since = None
        return results

    def _connect(self) -> Connection:
        try:
            return Connection.open(self._settings, self._patience)
        except psycopg.OperationalError:
            self._cut_off_since = self._cut_off_since or time.monotonic()
            raise

    def _connected(self) -> Connection:
        if self._writer is None or self._writer.closed:
            self._writer = self._connect()
        if not self._has_tables:
            _make_tables(self._writer)
            self._has_tables = True
        return self._writer

    def transact(self, work: Work, flush: bool, closing: Callable[[], bool]) -> list[list[Row]]:
        self._number += 1
        stamp = (_STAMP, [(self.owner, self._number, "on" if flush else "off")])
        with self._explained():
            connection = self._connected()
            try:
                results = self._run(connection, [stamp, *work])[1:]
            except psycopg.OperationalError:
                if not connection.closed or not self._has_landed(closing):
                    raise
                queries = [item for item in work if item[0].is_query]
                answers = iter(self._read_back(queries, closing))
                results = [next(answers) if statement.is_query else [] for statement, _ in work]
        self._stamped_at = time.monotonic()
        return results

    def _has_landed(self, closing: Callable[[], bool]) -> bool:
        us = [(self.owner,)]
        fence: Work = [(_FENCE, [(self.owner, self._number)]), (_LANDED, us)]
        *_, [(landed,)] = self._read_back([(_END_LAST_TRANSACTION, us), *fence], closing)
        return bool(landed == self._number)

    def _read_back(self, work: Work, closing: Callable[[], bool]) -> list[list[Row]]:
        while not closing():
            with suppress(psycopg.Error):
                return self._run(self._connected(), work)
            time.sleep(RETRY_SECONDS)
        raise CommitUnknownError("the connection to PostgreSQL was lost during a commit")

    def read(self, work: Work) -> list[list[Row]]:
        with self._explained():
            try:
                connection = self._readers.get_nowait()
            except queue.Empty:
                connection = self._connect()
            try:
                return self._run(connection, work)
            finally:
                if not connection.closed:
                    self._readers.put(connection)
                if self._closed:
                    self._close_readers()

    def alive(self, owners: Collection[int]) -> set[int]:
        # What cut this store off may have cut off the others.
        trusted = time.monotonic() < self._trust_others_until
        times = (1e6 if trusted else self._dead_after, self._restart_grace)
        return {id for (id,) in self.read([(_ALIVE, [(owner, *times) for owner in owners])])[0]}

    def heartbeat(self) -> None:
        if time.monotonic() - self._stamped_at > self._dead_after / _HEARTBEATS_BEFORE_DEATH:
            # Whether it lands does not matter: the next one follows soon.
            self._number += 1
            with self._explained(), suppress(Refused):
                self._run(self._connected(), [(_STAMP, [(self.owner, self._number, "off")])])
            self._stamped_at = time.monotonic()

    def forget_dead_owners(self) -> None:
        with self._explained():
            self._run(self._connected(), [(_FORGET_OWNERS, [(7,)])])

    def _close_readers(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._readers.get_nowait().close()

    def close(self) -> None:
        self._closed = True
        for _ in range(2 if self._has_tables else 0):  # A proxy may have cut the connection.
            with suppress(psycopg.Error):
                self._run(self._connected(), [(_LEAVE, [(self.owner,)])])
                break
        if self._writer is not None:
            self._writer.close()
        self._close_readers()
