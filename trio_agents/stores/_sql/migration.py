"""Moves a store of format 1 into the tables of format 2, in the caller's transaction."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Protocol

from ..._ledger import format_1
from ..._ledger.storing import fact_to_data
from ..._vocabulary.errors import FormatError, StoreError
from ..._vocabulary.serialise import messages_from_json
from .._protocol import CallHeader, StoredCall, new_token, split_into_turns
from . import statements as sql
from .driver import Row, Work
from .writes import Write, merged

_PAGE = 200
_OLD_TABLES = ("turns", "seats", "calls", "steps")


class Query(Protocol):
    """Runs SQL that has `?` for its one parameter, if it has one."""

    def __call__(self, sql: str, /, *parameter: object) -> list[Row]: ...


def old_worker_is_live() -> StoreError:
    return StoreError(
        "this store has format 1, and a worker of trio_agents 0.2.0 or earlier is using it; "
        "stop every such worker, and it is migrated when it is next opened"
    )


def from_format_1(query: Query, run: Callable[[Work], object]) -> None:
    """The old tables are dropped, so that a worker of that release can no longer write."""
    for write in chain(_turns(query), _calls(query)):
        run(merged([write]))
    for table in _OLD_TABLES:
        query(f"DROP TABLE trio_agents_{table}")


def _pages(query: Query, columns: str, table: str, last: object) -> Iterator[list[Row]]:
    """Each row begins with its id, and `last` is below every id."""
    sql = f"SELECT id, {columns} FROM trio_agents_{table} WHERE id > ? ORDER BY id LIMIT {_PAGE}"
    while rows := query(sql, last):
        yield rows
        last = rows[-1][0]


def _turns(query: Query) -> Iterator[Write]:
    for rows in _pages(query, "conversation, messages", "turns", -1):
        turns = []
        for _, conversation, text in rows:
            try:
                turns += [(conversation, it) for it in split_into_turns(messages_from_json(text))]
            except FormatError:  # It is kept as it is, and only its own conversation is unreadable.
                (write := Write()).append_turns(turns)
                yield write
                turns, write = [], Write()
                write.add(sql.COUNT_TURNS, conversation, 1, 1, 0.0)
                write.add(sql.ADD_TURN, conversation, 0, new_token(), 0, None, text)
                yield write
        (write := Write()).append_turns(turns)
        yield write


def _calls(query: Query) -> Iterator[Write]:
    steps: dict[str, list[str]] = {}  # Only open calls have any.
    for rows in _pages(query, "call, entries", "steps", -1):
        for _, call, entries in rows:
            steps.setdefault(call, []).append(entries)
    for rows in _pages(query, ", ".join(format_1.CallRow._fields[1:]), "calls", ""):
        write = Write()
        for row in map(format_1.CallRow._make, rows):
            write.put_call(_call(row, steps.pop(row.id, [])))
        yield write


def _call(row: format_1.CallRow, steps: list[str]) -> StoredCall:
    state: Any = row.state
    expires, due, has_effects = row.expires, None, True
    try:
        ledger = format_1.convert(row, steps)
    except FormatError:  # No release knows this fact, so the record waits for a person.
        facts = [{"fact": "DamagedFormat1", "row": [*row], "steps": steps}]
    else:
        facts, has_effects = [*map(fact_to_data, ledger.facts)], ledger.has_acted
        state = "nested" if ledger.inside else state
        if ledger.calls and state == "parked" and all(run.decided for run in ledger.waiting()):
            expires, due = (math.inf, row.updated) if expires else (0, None)
    header = CallHeader(
        id=row.id,
        agent=row.agent,
        conversation=row.conversation,
        state=state,
        updated=row.updated,
        expires=expires,
        due=due,
        has_effects=has_effects,
    )
    return StoredCall(header, facts)
