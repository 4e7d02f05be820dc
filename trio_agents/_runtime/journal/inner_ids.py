"""The `call_id`s of the calls inside a call.

Such a call has no journal of its own. Before it starts, its id gets a record that says `undone`,
so that its attempt is used up whatever follows. The record has an owner while the outermost call
runs, names that call in place of a result, and becomes `committed` when that call does.
"""

import time
from typing import Any

from ..._vocabulary.errors import UsageError
from ..._vocabulary.json import dumps, loads
from ...stores._database import Database
from ...stores._tables import CallRow, Change
from ..call import Call
from ..conversations import PendingTurn
from .entries import reading, result_to_json, state_of


class InnerIds:
    """Those of one tree of calls. `results` are to be stored if their turn is kept."""

    def __init__(self, database: Database) -> None:
        self.results: list[tuple[PendingTurn | None, CallRow]] = []
        self._database = database
        self._held: dict[Call[Any], CallRow] = {}
        self._ending = False

    def hold(self, call: Call[Any], row: CallRow) -> None:
        self._held[call] = row
        if self._ending:  # It has outlived the call around it.
            self._database.writer.owe(Change(inner_ids=self.let_go()))

    def has_ended(self, row: CallRow) -> bool:
        """Whether this record is held for a call in this tree that is over."""
        return any(call.over and it.claim == row.claim for call, it in self._held.items())

    def committed(self, call: Call[Any]) -> CallRow | None:
        """The record that `call` is to have, if it holds an id."""
        if (row := self._held.get(call)) is None or call.result is None:
            return None
        row = row._replace(state="committed", owner=None, result=result_to_json(call.result, {}))
        self.results.append((call.turn, row))
        return row

    def kept_results(self) -> list[CallRow]:
        return [row for turn, row in self.results if turn is None or turn.kept]

    def let_go(self) -> list[tuple[str, int]]:
        self._ending = True
        return [(row.id, row.claim) for row in self._held.values()]


def held_inside(outer: str, keep_for: float) -> dict[str, Any]:
    """The fields of a record that is held."""
    now, result = time.time(), dumps({"inside": outer}).decode()
    return {"state": "undone", "updated": now, "expires": now + keep_for, "result": result}


async def is_in_use(database: Database, row: CallRow, *, unless_by: str | None = None) -> bool:
    """Whether an `undone` record stands for a call inside one that runs. Raises if that waits."""
    with reading(row.id):
        outer = row.result and loads(row.result)["inside"]
    if not outer or outer == unless_by or not (found := await database.call(outer)):
        return False
    if (state := state_of(*found, time.time())) in ("parked", "resumable", "unsettled"):
        raise UsageError(f"call {row.id!r} is inside call {outer!r}, which is {state}")
    return bool(state == "running")
