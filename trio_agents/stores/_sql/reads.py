"""Turns the rows of a store's queries into what it gives. All of it blocks, and runs in threads."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from ..._vocabulary.errors import FormatError
from ..._vocabulary.messages import SystemMessage
from .._protocol import CallHeader, History, StoredCall, Turn
from . import statements as sql
from .driver import Driver, Row, Statement
from .packing import ids_in, unpack, unpack_turn

ALL_TURNS = 2**60


def query(driver: Driver, statement: Statement, rows: Sequence[Row]) -> list[Row]:
    return driver.read([(statement, rows)])[0] if rows else []


def _values(driver: Driver, refs: Sequence[str | None]) -> dict[int, bytes]:
    return {id: bytes(data) for id, data in query(driver, sql.READ_VALUES, ids_in(refs))}


def _turns(driver: Driver, rows: Sequence[Row]) -> list[Turn]:
    """Each row ends with a turn's number, id, refs and data."""
    rows = sorted([row for row in rows if row[-3] is not None], key=lambda row: row[-4])
    values = _values(driver, [row[-2] for row in rows])
    return [unpack_turn(*row[-3:], values) for row in rows]  # type: ignore[call-arg]


def needs_no_query(rows: Sequence[Row], last: int) -> bool:
    """Whether `history` can be made of these rows alone."""
    return not rows or (rows[0][3] <= last and not any(row[-2] for row in rows))


def history(driver: Driver, rows: Sequence[Row], last: int) -> History:
    """From the rows of `READ_TURNS`."""
    if not rows:
        return History()
    id, _, _, count, length = rows[0][:5]
    if count <= last:
        return History(_turns(driver, rows), length)
    older = _turns(driver, query(driver, sql.READ_SYSTEM_TURNS, [(id, count - last)]))
    system = [it for turn in older for it in turn.messages if type(it) is SystemMessage]
    return History(_turns(driver, rows), length, False, system)


def read_history(driver: Driver, conversation: str, last: int) -> History:
    return history(driver, query(driver, sql.READ_TURNS, [(conversation, last, "")]), last)


def live_owners(driver: Driver, owners: Collection[int | None]) -> set[int]:
    others = {owner for owner in owners if owner is not None and owner != driver.owner}
    return {driver.owner, *(driver.alive(others) if others else ())}


def headers(driver: Driver, rows: Sequence[Row]) -> list[CallHeader]:
    live = live_owners(driver, {row[-1] for row in rows})
    return [
        CallHeader(
            id=id,
            agent=agent,
            conversation=conversation,
            state=state,
            updated=updated,
            expires=expires,
            due=due,
            has_effects=bool(has_effects),
            token=token,
            live=owner in live,
        )
        for id, agent, conversation, state, updated, expires, due, has_effects, token, owner in rows
    ]


def calls(driver: Driver, ids: Sequence[str]) -> list[StoredCall]:
    wanted = [(id,) for id in dict.fromkeys(ids)]
    header_rows, fact_rows = driver.read([(sql.READ_HEADERS, wanted), (sql.READ_FACTS, wanted)])
    values = _values(driver, [row[2] for row in fact_rows])
    facts: defaultdict[str, list[Any]] = defaultdict(list)
    for id, start, refs, data in sorted(fact_rows, key=lambda row: (row[0], row[1])):
        try:
            some = unpack(refs, data, values)
        except FormatError:
            some = None
        facts[id] += some if type(some) is list and start == len(facts[id]) else [None]
    return [StoredCall(header, facts[header.id]) for header in headers(driver, header_rows)]
