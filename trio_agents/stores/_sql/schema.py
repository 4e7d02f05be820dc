"""The tables of format 2. Stored data depends on all that is written here."""

from ..._vocabulary.errors import FormatError

FORMAT_VERSION = 2


def tables(*, id_type: str, blob_type: str) -> list[str]:
    """`id_type` is text that sorts by its bytes."""
    return [
        # `turns` and `length` count all the turns and messages that were ever appended.
        f"CREATE TABLE trio_agents_conversations (id {id_type} PRIMARY KEY,"
        " turns BIGINT NOT NULL DEFAULT 0, length BIGINT NOT NULL DEFAULT 0, title TEXT,"
        " updated DOUBLE PRECISION NOT NULL DEFAULT 0, owner BIGINT, token TEXT)",
        # `data` is JSON. `refs` lists the places in it whose values are in `trio_agents_values`.
        f"CREATE TABLE trio_agents_history (conversation {id_type} NOT NULL,"
        " number BIGINT NOT NULL, id TEXT NOT NULL, has_system BIGINT NOT NULL, refs TEXT,"
        " data TEXT NOT NULL, PRIMARY KEY (conversation, number))",
        "CREATE INDEX trio_agents_history_with_system ON trio_agents_history (conversation, number)"
        " WHERE has_system = 1",
        f"CREATE TABLE trio_agents_headers (id {id_type} PRIMARY KEY, agent TEXT,"
        f" conversation {id_type}, state TEXT NOT NULL, updated DOUBLE PRECISION NOT NULL,"
        " expires DOUBLE PRECISION NOT NULL, due DOUBLE PRECISION, has_effects BIGINT NOT NULL,"
        " token TEXT NOT NULL, owner BIGINT)",
        "CREATE INDEX trio_agents_headers_by_state ON trio_agents_headers (state, expires)",
        "CREATE INDEX trio_agents_headers_by_conversation ON trio_agents_headers (conversation)",
        "CREATE INDEX trio_agents_headers_by_due ON trio_agents_headers (due)"
        " WHERE due IS NOT NULL",
        # A row has the facts of one write, and `start` counts those before it.
        f"CREATE TABLE trio_agents_facts (call {id_type} NOT NULL, start BIGINT NOT NULL,"
        " refs TEXT, data TEXT NOT NULL, PRIMARY KEY (call, start))",
        f"CREATE TABLE trio_agents_posts (call {id_type} NOT NULL, topic TEXT NOT NULL,"
        " number BIGINT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (call, topic, number))",
        f"CREATE TABLE trio_agents_values (id BIGINT PRIMARY KEY, data {blob_type} NOT NULL)",
        # `holder` is the id of a turn, or of a call if `conversation` is empty. A use is `stale`
        # only inside a transaction.
        f"CREATE TABLE trio_agents_uses (conversation {id_type} NOT NULL,"
        f" holder {id_type} NOT NULL, value BIGINT NOT NULL, stale BIGINT NOT NULL,"
        " PRIMARY KEY (conversation, holder, value))",
        "CREATE INDEX trio_agents_uses_by_value ON trio_agents_uses (value)",
        "CREATE INDEX trio_agents_stale_uses ON trio_agents_uses (stale) WHERE stale = 1",
    ]


def check_version(version: object, where: str) -> None:
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{where} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}; upgrade trio_agents"
        )
