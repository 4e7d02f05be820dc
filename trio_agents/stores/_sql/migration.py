"""Moves a store of format 1 into the tables of format 2, in the caller's transaction."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Protocol

from ..._ledger import format_1
from ..._ledger.storing import fact_to_data
from ..._vocabulary.errors import FormatError, StoreError
from ..._vocabulary.serialise import messages_from_json
from .._protocol import CallHeader, StoredCall, Turn, new_token, split_into_turns
from . import statements as sql
from .driver import Row, Work
from .writes import Write, merged

_PAGE_ROWS, _PAGE_CHARACTERS = 1000, 8_000_000
_OLD_TABLES = ("turns", "seats", "calls", "steps")


class Query(Protocol):
    """Runs SQL that has `?` for each parameter."""

    def __call__(self, sql: str, /, *parameters: object) -> list[Row]: ...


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


def _pages(query: Query, table: str, columns: str, size: str, last: object) -> Iterator[list[Row]]:
    """Few enough rows for memory and for one write. `last` is below every id."""
    rest = f"FROM trio_agents_{table} AS t WHERE id > ?"
    while sizes := query(f"SELECT id, {size} {rest} ORDER BY id LIMIT {_PAGE_ROWS}", last):
        room = _PAGE_CHARACTERS
        for id, characters in sizes:
            if (room := room - characters) < 0 or id == sizes[-1][0]:
                yield query(f"SELECT {columns} {rest} AND id <= ? ORDER BY id", last, id)
                last, room = id, _PAGE_CHARACTERS


def _turns(query: Query) -> Iterator[Write]:
    for rows in _pages(query, "turns", "conversation, messages", "length(messages)", -1):
        turns = []
        for conversation, text in rows:
            try:
                turns += [(conversation, it) for it in split_into_turns(messages_from_json(text))]
            except FormatError:  # It is kept as it is, and only its own conversation is unreadable.
                yield _appending(turns)
                turns, write = [], Write()
                write.add(sql.COUNT_TURNS, conversation, 1, 1, time.time())
                write.add(sql.ADD_TURN, conversation, 0, new_token(), 0, None, text)
                yield write
        yield _appending(turns)


def _appending(turns: list[tuple[str, Turn]]) -> Write:
    (write := Write()).append_turns(turns)
    return write


def _calls(query: Query) -> Iterator[Write]:
    steps = "FROM trio_agents_steps WHERE call ="
    size = f"coalesce(length(result), (SELECT sum(length(entries)) {steps} t.id), 0)"
    for rows in _pages(query, "calls", ", ".join(format_1.CallRow._fields), size, ""):
        write = Write()
        for row in map(format_1.CallRow._make, rows):
            is_over = row.state in ("committed", "undone")
            journal = [] if is_over else query(f"SELECT entries {steps} ? ORDER BY id", row.id)
            write.put_call(_call(row, [entries for (entries,) in journal]))
        yield write


def _call(row: format_1.CallRow, steps: list[str]) -> StoredCall:
    state: Any = row.state
    expires, due, has_effects = row.expires, None, True
    try:
        ledger = format_1.convert(row, steps)
        facts = [*map(fact_to_data, ledger.facts)]
    except (FormatError, AttributeError, LookupError, TypeError, ValueError):
        # No release knows this fact, so the record waits for a person.
        facts = [{"fact": "DamagedFormat1", "row": [*row], "steps": steps}]
    else:
        state, has_effects = "nested" if ledger.inside else state, ledger.has_acted
        waiting = ledger.waiting() if ledger.calls and state == "parked" else []
        if waiting and all(run.decided for run in waiting) and expires > time.time():
            expires, due = math.inf, row.updated  # An approval no longer expires.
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
