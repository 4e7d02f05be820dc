"""How PostgreSQL knows which workers live, and whether a transaction with no reply has landed.

Nothing depends on a session, so a pooler may stand between. An owner has two rows in
`trio_agents_owners`, and lives while either is fresh. Each of its transactions stamps the first,
and so holds that row's lock. Heartbeats stamp the second, so that a slow write is not a death.
"""

from . import statements
from .driver import Statement
from .postgres_functions import Function

OWNERS_TABLE = (
    "CREATE TABLE trio_agents_owners (id BIGINT, is_heartbeat BOOLEAN, seen TIMESTAMPTZ NOT NULL,"
    " dead_after DOUBLE PRECISION NOT NULL, landed BIGINT NOT NULL, fence BIGINT NOT NULL,"
    " PRIMARY KEY (id, is_heartbeat))"
)
# The lock excludes nobody, and ends with the transaction. It shows whose the transaction is.
_UPSERT = (
    "INSERT INTO trio_agents_owners AS o SELECT :id, {}, clock_timestamp(), :dead_after, {}, {}"
    " FROM pg_advisory_xact_lock_shared(:id)"
    " ON CONFLICT (id, is_heartbeat) DO UPDATE SET seen = excluded.seen"
)
_OWNER = "id bigint, dead_after float8"
_IS_FRESH = "seen > now() - make_interval(secs => dead_after)"

NO_FLUSH = Statement("", "PERFORM set_config('synchronous_commit', 'off', true)")
HEARTBEAT = Statement(_OWNER, _UPSERT.format("true", 0, 0))
# It records the transaction's number, from which a lost reply is read back.
STAMP = Statement(
    f"{_OWNER}, number bigint",
    f"{_UPSERT.format('false', ':number', 0)}, landed = :number WHERE o.fence < :number",
    guard=True,
)
# After this, a transaction that is still on its way can no longer land.
FENCE = Statement(
    f"{_OWNER}, number bigint", f"{_UPSERT.format('false', 0, ':number')}, fence = :number"
)
LANDED = Statement(
    "id bigint", "SELECT landed FROM trio_agents_owners WHERE id = :id AND NOT is_heartbeat"
)
# A transaction that waits for a client which has vanished may hold its locks for hours.
END_TRANSACTION = Statement(
    "id bigint",
    "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)"
    " WHERE locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint) = :id"
    " AND wait_event_type = 'Client' AND usename = session_user",
)
# After a restart of the server, those that lived before it get `grace` seconds.
ALIVE = Statement(
    "id bigint, is_trusted boolean, grace float8",
    f"SELECT id FROM trio_agents_owners WHERE id = :id AND (:is_trusted OR {_IS_FRESH}"
    " OR (seen < pg_postmaster_start_time()"
    " AND now() < pg_postmaster_start_time() + make_interval(secs => :grace)))",
)
LEAVE = Statement("id bigint", "DELETE FROM trio_agents_owners WHERE id = :id")
FORGET_OWNERS = Statement(
    "", f"DELETE FROM trio_agents_owners WHERE seen < now() - interval '7 days' AND NOT {_IS_FRESH}"
)

_ALL = [it for it in (vars(statements) | globals()).values() if isinstance(it, Statement)]
WRITE = Function("write", "VOLATILE", _ALL)
READ = Function("read", "STABLE", [it for it in _ALL if it.is_query])
