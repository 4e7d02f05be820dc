"""Turns the rows of a store's queries into what it gives. All of it blocks, and runs in threads."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..._vocabulary.errors import FormatError
from ..._vocabulary.messages import SystemMessage
from .._protocol import CallHeader, History
from . import statements as sql
from .driver import Driver, Row, Statement
from .packing import NEVER, Large, unpack, unpack_turn

ALL = 2**60


def query(driver: Driver, statement: Statement, rows: Sequence[Row]) -> list[Row]:
    return driver.read([(statement, rows)])[0] if rows else []


def history(rows: Sequence[Row], last: int, values: Mapping[int, bytes]) -> History:
    """From the rows of `READ_TURNS`."""
    if not rows:
        return History()
    count, length = rows[0][3:5]
    newest, system = [], []
    for *_, number, id, refs, data in sorted(rows, key=lambda row: row[5] or 0):
        if number is None:
            continue
        turn = unpack_turn(id, refs, data, values)
        if number > count - last:
            newest.append(turn)
        else:
            system += [it for it in turn.messages if type(it) is SystemMessage]
    return History(newest, length, count <= last, system or ())


def read_history(driver: Driver, id: str, last: int) -> History:
    rows, values = driver.read(
        [(sql.READ_TURNS, [(id, last, "")]), (sql.READ_VALUES_OF_TURNS, [(id, last)])]
    )
    return history(rows, last, {row[0]: row[1] for row in values})


def live_owners(driver: Driver, owners: Collection[int | None]) -> set[int]:
    others = {owner for owner in owners if owner is not None and owner != driver.owner}
    return {driver.owner, *(driver.alive(others) if others else ())}


def _headers(driver: Driver, rows: Sequence[Row]) -> list[CallHeader]:
    live = live_owners(driver, {row[-1] for row in rows})
    return [
        CallHeader(
            id=id,
            agent=agent,
            conversation=conversation,
            state=state,
            updated=updated,
            expires=math.inf if expires >= NEVER else expires,
            due=due,
            has_effects=bool(has_effects),
            token=token,
            live=owner in live,
        )
        for id, agent, conversation, state, updated, expires, due, has_effects, token, owner in rows
    ]


def headers(driver: Driver, statement: Statement, rows: Sequence[Row]) -> list[CallHeader]:
    return _headers(driver, query(driver, statement, rows))


class Facts(list[Any]):
    """`large` has the ids of their large values, for a worker that takes the call over."""

    def __init__(self) -> None:
        self.large: dict[Large, int] = {}


def calls(driver: Driver, ids: Sequence[str]) -> list[tuple[CallHeader, Facts]]:
    wanted = [(id,) for id in dict.fromkeys(ids)]
    statements = sql.READ_HEADERS, sql.READ_FACTS, sql.READ_VALUES_OF_CALL
    header_rows, fact_rows, value_rows = driver.read([(it, wanted) for it in statements])
    values = {row[0]: row[1] for row in value_rows}
    facts = defaultdict[str, Facts](Facts)
    for id, start, refs, data in sorted(fact_rows, key=lambda row: (row[0], row[1])):
        try:
            some = unpack(refs, data, values, facts[id].large)
        except FormatError:
            some = None
        facts[id] += some if type(some) is list and start == len(facts[id]) else [None]
    return [(header, facts[header.id]) for header in _headers(driver, header_rows)]
