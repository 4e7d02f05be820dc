"""The statements that both databases run, in the order in which a transaction runs them."""

from .driver import Statement

_HEADER = (
    "id text, agent text, conversation text, state text, updated float8, expires float8,"
    " due float8, has_effects bigint, token text, owner bigint"
)
_NAMES = [column.split()[0] for column in _HEADER.split(",")]
_INSERT_HEADER = f"INSERT INTO trio_agents_headers VALUES ({', '.join(f':{it}' for it in _NAMES)})"
_SET_HEADER = "SET " + ", ".join(f"{name} = :{name}" for name in _NAMES[1:])
_SELECT_HEADERS = f"SELECT {', '.join(_NAMES)} FROM trio_agents_headers"

# Locks and claims.

# An upsert would lock the row of a conversation that is held, and deadlock with its holder.
LOCK = Statement(
    "id text, owner bigint, token text",
    "INSERT INTO trio_agents_conversations (id, owner, token) SELECT :id, :owner, :token WHERE"
    " NOT EXISTS (SELECT 1 FROM trio_agents_conversations WHERE id = :id AND token IS NOT NULL)"
    " ON CONFLICT (id) DO UPDATE SET owner = :owner, token = :token"
    " WHERE trio_agents_conversations.token IS NULL",
)
TAKE_LOCK = Statement(
    "id text, owner bigint, token text, seen text",
    "UPDATE trio_agents_conversations SET owner = :owner, token = :token"
    " WHERE id = :id AND token = :seen",
)
HOLD_LOCK = Statement(
    "id text, token text",
    "UPDATE trio_agents_conversations SET token = :token WHERE id = :id AND token = :token",
    guard=True,
)
CLAIM_NEW = Statement(_HEADER, f"{_INSERT_HEADER} ON CONFLICT DO NOTHING")
CLAIM = Statement(
    "id text, owner bigint, token text, seen text, updated float8, state text",
    "UPDATE trio_agents_headers SET owner = :owner, token = :token, state = :state"
    " WHERE id = :id AND token = :seen AND updated = :updated",
)

# Headers. `held` is the token of the lease that writes.

CREATE_CALL = Statement(
    _HEADER,
    f"{_INSERT_HEADER} ON CONFLICT (id) DO UPDATE {_SET_HEADER}"
    " WHERE trio_agents_headers.token = :token",
    guard=True,
)
UPDATE_CALL = Statement(
    f"{_HEADER}, held text",
    f"UPDATE trio_agents_headers {_SET_HEADER} WHERE id = :id AND token = :held",
    guard=True,
)
DELETE_CALL = Statement(
    "id text, held text",
    "DELETE FROM trio_agents_headers WHERE id = :id AND token = :held",
    guard=True,
)
RELEASE_CALL = Statement(
    "id text, token text, held text",
    "UPDATE trio_agents_headers SET owner = NULL, token = :token WHERE id = :id AND token = :held",
)
# The next two change a call that no lease has. `token` is new, and marks those that they reached.
PUT_CALL = Statement(
    _HEADER,
    f"{_INSERT_HEADER} ON CONFLICT (id) DO UPDATE {_SET_HEADER}"
    " WHERE trio_agents_headers.owner IS NULL",
)
CHANGE_CALL = Statement(
    f"{_HEADER}, seen text",
    f"UPDATE trio_agents_headers {_SET_HEADER}"
    " WHERE id = :id AND token = :seen AND updated = :updated",
)
PRUNE_CALL = Statement(
    "id text, token text", "DELETE FROM trio_agents_headers WHERE id = :id AND token = :token"
)

# What goes. Uses are marked first, and the values that nothing else uses are deleted last.

# The call has this token, or has gone and the token is empty.
_REACHED = "coalesce((SELECT token FROM trio_agents_headers WHERE id = :id), '') = :token"
_MARK_STALE = "UPDATE trio_agents_uses SET stale = 1 WHERE conversation ="
# Ids have no index, as the turn that is wanted is nearly always among the newest.
_THE_TURN = (
    "conversation = :conversation AND number = (SELECT number FROM trio_agents_history"
    " WHERE conversation = :conversation AND id = :id ORDER BY number DESC LIMIT 1)"
)
STALE_USES = Statement(
    "conversation text, holder text", f"{_MARK_STALE} :conversation AND holder = :holder"
)
STALE_USES_IF_REACHED = Statement(
    "id text, token text", f"{_MARK_STALE} '' AND holder = :id AND {_REACHED}"
)
STALE_USES_OF_TURNS = Statement("id text", f"{_MARK_STALE} :id")
DROP_FACTS = Statement(
    "id text, start bigint", "DELETE FROM trio_agents_facts WHERE call = :id AND start >= :start"
)
DROP_POSTS = Statement("id text", "DELETE FROM trio_agents_posts WHERE call = :id")
DROP_FACTS_IF_REACHED = Statement(
    "id text, token text", f"DELETE FROM trio_agents_facts WHERE call = :id AND {_REACHED}"
)
DROP_POSTS_IF_REACHED = Statement(
    "id text, token text", f"DELETE FROM trio_agents_posts WHERE call = :id AND {_REACHED}"
)
DROP_TURN = Statement(
    "conversation text, id text", f"DELETE FROM trio_agents_history WHERE {_THE_TURN}"
)
DROP_TURNS = Statement("id text", "DELETE FROM trio_agents_history WHERE conversation = :id")
RESET_CONVERSATION = Statement(
    "id text, keeps_title bigint",
    "UPDATE trio_agents_conversations SET turns = 0, length = 0,"
    " title = CASE WHEN :keeps_title = 1 THEN title END WHERE id = :id",
)

# What comes.

ADD_FACTS = Statement(
    "call text, start bigint, refs text, data text",
    "INSERT INTO trio_agents_facts VALUES (:call, :start, :refs, :data)"
    " ON CONFLICT (call, start) DO UPDATE SET refs = excluded.refs, data = excluded.data",
)
PUT_FACTS = Statement(
    "id text, token text, refs text, data text",
    f"INSERT INTO trio_agents_facts SELECT :id, 0, :refs, :data WHERE {_REACHED}",
)
COUNT_TURNS = Statement(
    "id text, turns bigint, length bigint, updated float8",
    "INSERT INTO trio_agents_conversations (id, turns, length, updated)"
    " VALUES (:id, :turns, :length, :updated) ON CONFLICT (id) DO UPDATE SET updated = :updated,"
    " turns = trio_agents_conversations.turns + :turns,"
    " length = trio_agents_conversations.length + :length",
)
# `later` counts the turns that this transaction appends after it.
ADD_TURN = Statement(
    "conversation text, later bigint, id text, has_system bigint, refs text, data text",
    "INSERT INTO trio_agents_history SELECT id, turns - :later, :id, :has_system, :refs, :data"
    " FROM trio_agents_conversations WHERE id = :conversation",
)
REWRITE_TURN = Statement(
    "conversation text, id text, has_system bigint, refs text, data text",
    "UPDATE trio_agents_history SET has_system = :has_system, refs = :refs, data = :data"
    f" WHERE {_THE_TURN}",
)
ADD_VALUE = Statement(
    "id bigint, data bytea",
    "INSERT INTO trio_agents_values VALUES (:id, :data) ON CONFLICT DO NOTHING",
)
_ON_USE = "ON CONFLICT (conversation, holder, value) DO UPDATE SET stale ="
ADD_USE = Statement(
    "conversation text, holder text, value bigint",
    f"INSERT INTO trio_agents_uses VALUES (:conversation, :holder, :value, 0) {_ON_USE} 0",
)
# These two are for writes that may find nothing to change. Their values must then go again.
ADD_USE_IF_REWRITTEN = Statement(
    "conversation text, id text, value bigint",
    "INSERT INTO trio_agents_uses VALUES (:conversation, :id, :value,"
    f" (SELECT 1 - count(*) FROM trio_agents_history WHERE {_THE_TURN})) {_ON_USE} excluded.stale",
)
ADD_USE_IF_REACHED = Statement(
    "id text, token text, value bigint",
    f"INSERT INTO trio_agents_uses VALUES ('', :id, :value, CASE WHEN {_REACHED} THEN 0 ELSE 1 END)"
    f" {_ON_USE} trio_agents_uses.stale * excluded.stale",
)
ADD_POST = Statement(
    "call text, topic text, number bigint, data text",
    "INSERT INTO trio_agents_posts SELECT id, :topic, :number, :data FROM trio_agents_headers"
    " WHERE id = :call ON CONFLICT DO NOTHING",
)
SET_TITLE = Statement(
    "id text, title text, updated float8",
    "INSERT INTO trio_agents_conversations (id, title, updated) VALUES (:id, :title, :updated)"
    " ON CONFLICT (id) DO UPDATE SET title = :title, updated = CASE"
    " trio_agents_conversations.updated WHEN 0 THEN :updated"
    " ELSE trio_agents_conversations.updated END",
)

# Tidying up.

DROP_UNUSED_VALUES = Statement(
    "",
    "DELETE FROM trio_agents_values WHERE id IN (SELECT value FROM trio_agents_uses AS u"
    " WHERE stale = 1 AND (SELECT min(stale) FROM trio_agents_uses WHERE value = u.value) = 1)",
)
DROP_STALE_USES = Statement("", "DELETE FROM trio_agents_uses WHERE stale = 1")
UNLOCK = Statement(
    "id text, token text",
    "UPDATE trio_agents_conversations SET owner = NULL, token = NULL"
    " WHERE id = :id AND token = :token",
)
DROP_EMPTY_CONVERSATION = Statement(
    "id text",
    "DELETE FROM trio_agents_conversations"
    " WHERE id = :id AND turns = 0 AND title IS NULL AND token IS NULL",
)

# Queries. Those that a write may hold give rows that begin with the id that they answer for.

_TURN = "SELECT c.id, c.token, c.owner, c.turns, c.length, t.number, t.id, t.refs, t.data"
_NEWEST = "t.conversation = :id AND t.number > c.turns - :last"
# `+ 0` leaves the index of such turns as the only one that helps.
_OLDER_WITH_SYSTEM = "t.conversation = :id AND t.has_system = 1 AND t.number + 0 <= c.turns - :last"
# A conversation, with its turns if `token` holds it or is empty. It has a row even with no turn.
READ_TURNS = Statement(
    "id text, last bigint, token text",
    f"{_TURN} FROM trio_agents_conversations AS c LEFT JOIN trio_agents_history AS t"
    f" ON {_NEWEST} AND :token IN ('', c.token) WHERE c.id = :id UNION ALL"
    f" {_TURN} FROM trio_agents_conversations AS c JOIN trio_agents_history AS t"
    f" ON {_OLDER_WITH_SYSTEM} AND :token IN ('', c.token) WHERE c.id = :id",
)
_USED = "SELECT u.value, (SELECT data FROM trio_agents_values WHERE id = u.value)"
READ_VALUES_OF_TURNS = Statement(
    "id text, last bigint",
    " UNION ALL ".join(
        f"{_USED} FROM trio_agents_conversations AS c CROSS JOIN trio_agents_history AS t"
        f" CROSS JOIN trio_agents_uses AS u WHERE c.id = :id AND {turns} AND t.refs IS NOT NULL"
        " AND u.conversation = :id AND u.holder = t.id"
        for turns in (_NEWEST, _OLDER_WITH_SYSTEM)
    ),
    gives_values=True,
)
READ_VALUES_OF_CALL = Statement(
    "id text",
    f"{_USED} FROM trio_agents_uses AS u WHERE conversation = '' AND holder = :id",
    gives_values=True,
)
READ_HEADERS = Statement("id text", f"{_SELECT_HEADERS} WHERE id = :id")
READ_FACTS = Statement(
    "id text", "SELECT call, start, refs, data FROM trio_agents_facts WHERE call = :id"
)
READ_POSTS = Statement(
    "id text, topic text, seen bigint",
    "SELECT call, number, data FROM trio_agents_posts"
    " WHERE call = :id AND topic = :topic AND number > :seen",
)
HEADERS_OF_CONVERSATION = Statement("id text", f"{_SELECT_HEADERS} WHERE conversation = :id")
HEADERS_DUE = Statement("due float8", f"{_SELECT_HEADERS} WHERE due <= :due")
HEADERS_IN_STATE = Statement(
    "state text, most bigint",
    f"{_SELECT_HEADERS} WHERE state = :state ORDER BY updated DESC LIMIT :most",
)
HEADERS_EXPIRED = Statement(
    "state text, now float8",
    f"{_SELECT_HEADERS} WHERE state = :state AND expires <= :now ORDER BY expires LIMIT 500",
)
CONVERSATIONS = Statement(
    "low text, high text, most bigint",
    "SELECT id, title, updated FROM trio_agents_conversations WHERE id >= :low AND id < :high"
    " AND (length > 0 OR title IS NOT NULL) ORDER BY updated DESC LIMIT :most",
)
