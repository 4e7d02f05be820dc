"""Creates or migrates the tables and functions of a PostgreSQL store, in one transaction."""

from collections.abc import Callable

from ..._vocabulary.errors import FormatError
from .driver import Row, Unavailable
from .postgres_connection import Connection
from .postgres_functions import Function
from .postgres_statements import OWNERS_TABLE, READ, WRITE
from .schema import FORMAT_VERSION, check_version, tables

_SETUP_LOCK = int.from_bytes(b"TrioAgnt")
_PATIENCE = 60.0
_SETTINGS = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '5s';"
    " SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '60s'"
)
# Each worker of 0.2.0 holds an advisory lock on its id.
_OLD_WORKERS = (
    "SELECT id FROM trio_agents_owners JOIN pg_locks ON locktype = 'advisory'"
    " AND id = (classid::bigint << 32 | objid::bigint)"
)


class Setup:
    """`on_migration` is called when one begins."""

    def __init__(self, connection: Connection, on_migration: Callable[[], None]) -> None:
        self._connection, self._on_migration = connection, on_migration

    def _query(self, sql: str, *parameters: object) -> list[Row]:
        for number in range(1, len(parameters) + 1):
            sql = sql.replace("?", f"${number}", 1)
        cursor = self._connection.execute(sql, parameters or None)
        return [*cursor.fetchall()] if cursor.description else []

    def _version(self) -> int:
        """It is 0 for a new database."""
        names = self._query(
            "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
            " AND tablename ~ '^trio_agents_(format|turns|calls|steps|history|headers|facts)$'"
        )
        if ("trio_agents_format",) not in names:
            if names:
                raise FormatError(
                    f"the table {names[0][0]} is another program's; use another schema"
                )
            return 0
        [(version,)] = self._query("SELECT max(version) FROM trio_agents_format")
        if version != 1:
            check_version(version, "the PostgreSQL database")
        return int(version)

    def _missing_functions(self) -> list[Function]:
        is_missing = "SELECT to_regproc(?) IS NULL"
        return [it for it in (READ, WRITE) if self._query(is_missing, it.name)[0][0]]

    def run(self) -> None:
        """It changes nothing, and so needs no right to, if all is there."""
        if self._version() == FORMAT_VERSION and not self._missing_functions():
            return
        self._connection.patience = _PATIENCE
        self._query(f"BEGIN; {_SETTINGS}")
        if not self._query(f"SELECT pg_try_advisory_xact_lock({_SETUP_LOCK})")[0][0]:
            raise Unavailable("another worker is creating or migrating the tables")
        version = self._version()  # Another process may have been quicker.
        for function in self._missing_functions():
            self._query(function.definition)
        if version == 0:
            self._create_tables()
            self._query("CREATE TABLE trio_agents_format AS SELECT 0 AS version")
        elif version == 1:
            self._migrate()
        if version != FORMAT_VERSION:
            self._query(f"UPDATE trio_agents_format SET version = {FORMAT_VERSION}")
        self._query("COMMIT")

    def _create_tables(self) -> None:
        for statement in *tables(id_type='TEXT COLLATE "C"', blob_type="BYTEA"), OWNERS_TABLE:
            self._query(statement)

    def _migrate(self) -> None:
        from . import migration

        # A worker of 0.2.0 takes the setup lock to open, and writes to this table to reconnect.
        self._query("LOCK trio_agents_owners")
        if self._query(_OLD_WORKERS):
            raise migration.old_worker_is_live()
        self._on_migration()
        self._query("DROP TABLE trio_agents_owners")
        self._create_tables()
        migration.from_format_1(self._query, lambda work: self._connection.run(WRITE, work))
