"""A store in PostgreSQL."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Unpack

from ..._vocabulary.errors import DefinitionError, MissingExtraError
from ..._vocabulary.extras import needs_extra
from .._options import StoreOptions
from .driver import Driver
from .store import SQLStore

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    from .postgres_driver import Postgres, Timing

_CLIENT_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    "fallback_application_name": "trio_agents",
}


def _connection_settings(dsn: str) -> dict[str, Any]:
    """The keywords of `psycopg.connect`."""
    given = None
    with suppress(psycopg.Error, UnicodeError):  # The error quotes the string, password and all.
        given = conninfo_to_dict(dsn)
    if given is None:
        raise DefinitionError("the dsn is neither a postgresql:// URL nor key=value pairs")
    # libpq takes the rest of such a password for the address, which its errors then quote.
    address = dsn.partition("://")[2].partition("?")[0] if dsn.startswith("postgres") else ""
    credentials, at, _ = address.rpartition("@")
    if (at and {"@", "/"} & {*credentials}) or "@" in str(given.get("host", ""))[1:]:
        raise DefinitionError("the dsn has a stray @ or /; in a password, write them %40 and %2F")
    return {**_CLIENT_DEFAULTS, **given, "client_encoding": "UTF8"}


class PostgresStore(SQLStore):
    """Keeps conversations and calls in PostgreSQL 14 or later, for any number of machines.

    The others count this worker as dead once it has not reached the database for `dead_after`
    seconds. After the server has restarted, or this worker was cut off too, it gives the others
    `restart_grace` seconds to come back.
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
        if psycopg.__version__.startswith(("3.0.", "3.1.", "3.2.")):  # They cannot end a wait.
            raise MissingExtraError("PostgresStore needs psycopg 3.3; install the extra again")
        for name, value in ("dead_after", dead_after or None), ("restart_grace", restart_grace):
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise DefinitionError(f"{name} is a number of seconds, not {value!r}")
        self._timing = Timing(self._timeout, dead_after, restart_grace)
        self._settings = _connection_settings(dsn)

    def __repr__(self) -> str:
        return f"<PostgresStore {self._settings.get('dbname', '')}>"

    def _driver(self, holds_something: Callable[[], bool]) -> Driver:
        return Postgres(self._settings, self._timing, holds_something)
