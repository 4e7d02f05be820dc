"""Every statement that the stores run, in the order in which a transaction runs them."""

from .driver import Statement

_HEADER = (
    "id text, agent text, conversation text, state text, updated float8, expires float8,"
    " due float8, has_effects bigint, token text, owner bigint"
)
_HEADER_NAMES = [column.split()[0] for column in _HEADER.split(",")]
_INSERT_HEADER = (
    f"INSERT INTO trio_agents_headers SELECT {', '.join(_HEADER_NAMES)} FROM {{rows}} WHERE true"
)
_HEADER_COLUMNS = ", ".join(f"h.{name}" for name in _HEADER_NAMES)


def _set_header(source: str) -> str:
    return "SET " + ", ".join(f"{name} = {source}.{name}" for name in _HEADER_NAMES[1:])


# Locks and claims.

LOCK = Statement(
    "id text, owner bigint, token text",
    "INSERT INTO trio_agents_conversations (id, owner, token) SELECT * FROM {rows} WHERE true"
    " ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, token = excluded.token"
    " WHERE trio_agents_conversations.token IS NULL",
)
TAKE_LOCK = Statement(
    "id text, owner bigint, token text, seen text",
    "UPDATE trio_agents_conversations AS c SET owner = r.owner, token = r.token FROM {rows}"
    " WHERE c.id = r.id AND c.token = r.seen",
)
HOLD_LOCK = Statement(
    "id text, token text",
    "UPDATE trio_agents_conversations AS c SET token = r.token FROM {rows}"
    " WHERE c.id = r.id AND c.token = r.token",
    guard=True,
)
CLAIM_NEW = Statement(_HEADER, f"{_INSERT_HEADER} ON CONFLICT DO NOTHING")
CLAIM = Statement(
    "id text, owner bigint, token text, seen text, updated float8, state text",
    "UPDATE trio_agents_headers AS h SET owner = r.owner, token = r.token, state = r.state"
    " FROM {rows} WHERE h.id = r.id AND h.token = r.seen AND h.updated = r.updated",
)

# Headers. `held` is the token of the lease that writes.

CREATE_CALL = Statement(
    _HEADER,
    f"{_INSERT_HEADER} ON CONFLICT (id) DO UPDATE {_set_header('excluded')}"
    " WHERE trio_agents_headers.token = excluded.token",
    guard=True,
)
UPDATE_CALL = Statement(
    f"{_HEADER}, held text",
    f"UPDATE trio_agents_headers AS h {_set_header('r')} FROM {{rows}}"
    " WHERE h.id = r.id AND h.token = r.held",
    guard=True,
)
DELETE_CALL = Statement(
    "id text, held text",
    "DELETE FROM trio_agents_headers WHERE (id, token) IN (SELECT id, held FROM {rows})",
    guard=True,
)
RELEASE_CALL = Statement(
    "id text, token text, held text",
    "UPDATE trio_agents_headers AS h SET owner = NULL, token = r.token FROM {rows}"
    " WHERE h.id = r.id AND h.token = r.held",
)
# The next two change a call that no lease has. `token` is new, and marks those that they reached.
PUT_CALL = Statement(
    _HEADER,
    f"{_INSERT_HEADER} ON CONFLICT (id) DO UPDATE {_set_header('excluded')}"
    " WHERE trio_agents_headers.owner IS NULL",
)
CHANGE_CALL = Statement(
    f"{_HEADER}, seen text",
    f"UPDATE trio_agents_headers AS h {_set_header('r')} FROM {{rows}}"
    " WHERE h.id = r.id AND h.token = r.seen AND h.updated = r.updated",
)
PRUNE_CALL = Statement(
    "id text, token text",
    "DELETE FROM trio_agents_headers WHERE (id, token) IN (SELECT id, token FROM {rows})",
)

# What goes. Uses are marked first, and the values that nothing else uses are deleted last.

# With the call's token, or with none for a call that has gone.
_REACHED = (
    "SELECT r.id FROM {rows} LEFT JOIN trio_agents_headers AS h ON h.id = r.id"
    " WHERE coalesce(h.token, '') = r.token"
)
STALE_USES = Statement(
    "id text", "UPDATE trio_agents_uses SET stale = 1 WHERE holder IN (SELECT id FROM {rows})"
)
STALE_USES_IF_REACHED = Statement(
    "id text, token text", f"UPDATE trio_agents_uses SET stale = 1 WHERE holder IN ({_REACHED})"
)
STALE_USES_OF_TURNS = Statement(
    "id text",
    "UPDATE trio_agents_uses SET stale = 1 WHERE holder IN (SELECT t.id FROM {rows}"
    " JOIN trio_agents_history AS t ON t.conversation = r.id WHERE t.refs IS NOT NULL)",
)
DROP_FACTS = Statement(
    "id text", "DELETE FROM trio_agents_facts WHERE call IN (SELECT id FROM {rows})"
)
DROP_FACTS_IF_REACHED = Statement(
    "id text, token text", f"DELETE FROM trio_agents_facts WHERE call IN ({_REACHED})"
)
DROP_POSTS_IF_REACHED = Statement(
    "id text, token text", f"DELETE FROM trio_agents_posts WHERE call IN ({_REACHED})"
)
DROP_TURN = Statement(
    "conversation text, id text",
    "DELETE FROM trio_agents_history WHERE (conversation, id) IN (SELECT * FROM {rows})",
)
DROP_TURNS = Statement(
    "id text", "DELETE FROM trio_agents_history WHERE conversation IN (SELECT id FROM {rows})"
)
RESET_CONVERSATION = Statement(
    "id text, keeps_title bigint",
    "UPDATE trio_agents_conversations AS c SET turns = 0, length = 0,"
    " title = CASE WHEN r.keeps_title = 1 THEN c.title END FROM {rows} WHERE c.id = r.id",
)

# What comes.

ADD_FACTS = Statement(
    "call text, start bigint, refs text, data text",
    "INSERT INTO trio_agents_facts SELECT * FROM {rows} WHERE true"
    " ON CONFLICT (call, start) DO UPDATE SET refs = excluded.refs, data = excluded.data",
)
PUT_FACTS = Statement(
    "call text, token text, refs text, data text",
    "INSERT INTO trio_agents_facts SELECT r.call, 0, r.refs, r.data FROM {rows}"
    " JOIN trio_agents_headers AS h ON h.id = r.call AND h.token = r.token",
)
COUNT_TURNS = Statement(
    "id text, turns bigint, length bigint, updated float8",
    "INSERT INTO trio_agents_conversations (id, turns, length, updated) SELECT * FROM {rows}"
    " WHERE true ON CONFLICT (id) DO UPDATE SET updated = excluded.updated,"
    " turns = trio_agents_conversations.turns + excluded.turns,"
    " length = trio_agents_conversations.length + excluded.length",
)
# `later` counts the turns that this transaction appends after it.
ADD_TURN = Statement(
    "conversation text, later bigint, id text, has_system bigint, refs text, data text",
    "INSERT INTO trio_agents_history"
    " SELECT r.conversation, c.turns - r.later, r.id, r.has_system, r.refs, r.data FROM {rows}"
    " JOIN trio_agents_conversations AS c ON c.id = r.conversation",
)
REWRITE_TURN = Statement(
    "conversation text, id text, refs text, data text",
    "UPDATE trio_agents_history AS t SET refs = r.refs, data = r.data FROM {rows}"
    " WHERE t.conversation = r.conversation AND t.id = r.id",
)
ADD_VALUE = Statement(
    "id bigint, data bytea",
    "INSERT INTO trio_agents_values SELECT * FROM {rows} WHERE true ON CONFLICT DO NOTHING",
)
ADD_USE = Statement(
    "holder text, value bigint",
    "INSERT INTO trio_agents_uses SELECT holder, value, 0 FROM {rows} WHERE true"
    " ON CONFLICT (holder, value) DO UPDATE SET stale = 0",
)
ADD_USE_OF_TURN = Statement(
    "conversation text, id text, value bigint",
    "INSERT INTO trio_agents_uses SELECT r.id, r.value, 0 FROM {rows} JOIN trio_agents_history AS t"
    " ON t.conversation = r.conversation AND t.id = r.id WHERE true"
    " ON CONFLICT (holder, value) DO UPDATE SET stale = 0",
)
ADD_POST = Statement(
    "call text, topic text, number bigint, data text",
    "INSERT INTO trio_agents_posts SELECT r.* FROM {rows}"
    " JOIN trio_agents_headers AS h ON h.id = r.call WHERE true ON CONFLICT DO NOTHING",
)
SET_TITLE = Statement(
    "id text, title text, updated float8",
    "INSERT INTO trio_agents_conversations (id, title, updated) SELECT * FROM {rows} WHERE true"
    " ON CONFLICT (id) DO UPDATE SET title = excluded.title,"
    " updated = coalesce(nullif(trio_agents_conversations.updated, 0), excluded.updated)",
)

# Tidying up.

DROP_UNUSED_VALUES = Statement(
    "stale bigint",
    "DELETE FROM trio_agents_values WHERE id IN (SELECT u.value FROM {rows}, trio_agents_uses AS u"
    " WHERE u.stale = 1 AND NOT EXISTS"
    " (SELECT 1 FROM trio_agents_uses WHERE value = u.value AND stale = 0))",
)
DROP_STALE_USES = Statement(
    "stale bigint",
    "DELETE FROM trio_agents_uses WHERE stale = 1 AND EXISTS (SELECT 1 FROM {rows})",
)
UNLOCK = Statement(
    "id text, token text",
    "UPDATE trio_agents_conversations AS c SET owner = NULL, token = NULL FROM {rows}"
    " WHERE c.id = r.id AND c.token = r.token",
)
DROP_EMPTY_CONVERSATION = Statement(
    "id text",
    "DELETE FROM trio_agents_conversations WHERE id IN (SELECT id FROM {rows})"
    " AND turns = 0 AND title IS NULL AND token IS NULL",
)

# Queries. Each row begins with the id that it answers for.

_NEWEST = "FROM {rows} JOIN trio_agents_conversations AS c ON c.id = r.id"
_TURN = "r.id, c.token, c.owner, c.turns, c.length, t.number, t.id, t.refs, t.data"
# A conversation and its `last` turns, if `token` holds it or is empty. A row with no turn is the
# conversation alone.
READ_TURNS = Statement(
    "id text, last bigint, token text",
    f"SELECT {_TURN} {_NEWEST} LEFT JOIN trio_agents_history AS t ON t.conversation = r.id"
    " AND t.number > c.turns - r.last AND r.token IN ('', c.token)",
)
READ_SYSTEM_TURNS = Statement(
    "id text, below bigint",
    "SELECT r.id, t.number, t.id, t.refs, t.data FROM {rows} JOIN trio_agents_history AS t"
    " ON t.conversation = r.id AND t.has_system = 1 AND t.number <= r.below",
)
READ_VALUES = Statement(
    "id bigint", "SELECT v.id, v.data FROM {rows} JOIN trio_agents_values AS v ON v.id = r.id"
)
READ_HEADERS = Statement(
    "id text",
    f"SELECT {_HEADER_COLUMNS} FROM {{rows}} JOIN trio_agents_headers AS h ON h.id = r.id",
)
READ_FACTS = Statement(
    "id text",
    "SELECT f.call, f.start, f.refs, f.data FROM {rows} JOIN trio_agents_facts AS f"
    " ON f.call = r.id",
)
READ_POSTS = Statement(
    "id text, topic text, seen bigint",
    "SELECT p.call, p.number, p.data FROM {rows} JOIN trio_agents_posts AS p"
    " ON p.call = r.id AND p.topic = r.topic AND p.number > r.seen",
)
HEADERS_OF_CONVERSATION = Statement(
    "id text",
    f"SELECT {_HEADER_COLUMNS} FROM {{rows}} JOIN trio_agents_headers AS h"
    " ON h.conversation = r.id",
)
HEADERS_DUE = Statement(
    "state text, due float8",
    f"SELECT {_HEADER_COLUMNS} FROM {{rows}} JOIN trio_agents_headers AS h"
    " ON h.state = r.state AND h.due <= r.due",
)


def headers_in_state(limit: int | None) -> Statement:
    """The newest `limit` of them."""
    newest = "" if limit is None else f" ORDER BY h.updated DESC LIMIT {int(limit)}"
    return Statement(
        "state text",
        f"SELECT {_HEADER_COLUMNS} FROM {{rows}} JOIN trio_agents_headers AS h"
        f" ON h.state = r.state{newest}",
    )


PRUNE_ROWS = 2000
HEADERS_EXPIRED = Statement(
    "state text, now float8",
    "SELECT h.id, h.token FROM {rows} JOIN trio_agents_headers AS h"
    f" ON h.state = r.state AND h.expires <= r.now LIMIT {PRUNE_ROWS}",
)


def conversations_between(limit: int | None) -> Statement:
    return Statement(
        "low text, high text",
        "SELECT c.id, c.title, c.updated FROM {rows} JOIN trio_agents_conversations AS c"
        " ON c.id >= r.low AND c.id < r.high WHERE c.length > 0 OR c.title IS NOT NULL"
        " ORDER BY c.updated DESC" + ("" if limit is None else f" LIMIT {int(limit)}"),
    )
