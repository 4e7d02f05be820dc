"""`Calls`: the journal's records, for the people and programs that look after them."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import trio

from .._runtime.journal.entries import (
    CallRecord,
    awaits_approval,
    decision_to_data,
    last_decisions,
    reading,
    state_of,
    tool_entries,
)
from .._runtime.journal.recovery import read_record, read_records
from .._tools.approval import Decisions
from .._vocabulary.errors import ClaimLostError, UsageError
from .._vocabulary.json import dumps, loads
from .._vocabulary.requests import ChatRequest
from ..stores._database import Entries, pauses
from ..stores._protocol import Journaling, Store
from ..stores._tables import CallRow, Change
from .agent import Agent


class _NoModel:
    async def chat(self, request: ChatRequest, /) -> Any:
        raise AssertionError("closing a record asks no model")


def _by_id(decision: Any, ids: Iterable[str]) -> dict[str, Any]:
    chosen = decision if isinstance(decision, Mapping) else dict.fromkeys(ids, decision)
    return {id: decision_to_data(it) for id, it in chosen.items()}


class Calls:
    """The calls on record in a durable store, of every agent. It runs no tool or compensator."""

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Journaling):
            raise UsageError("only SQLiteStore and PostgresStore keep a record of calls")
        self._store, self._journaling = store, store

    async def list(self) -> list[CallRecord]:
        """Those that are not over, oldest first."""
        database = self._journaling.database
        return await read_records(database, await database.open_calls())

    async def get(self, call_id: str, /) -> CallRecord | None:
        """One call. Of those that are over, only ones with a `call_id` are kept, without tools."""
        database = self._journaling.database
        found = await database.call(call_id)
        return found and await read_record(database, *found)

    async def decide(self, call_id: str, decision: Decisions, /) -> None:
        """Record decisions for a parked call, which take effect when it is resumed.

        Once the call has gone on, repeating its last decision does nothing, and any other raises.
        """
        try:
            row, entries = await self._claim(call_id, "parked")
        except UsageError:
            if await self._went_on_with(call_id, decision):
                return
            raise
        try:
            waiting = {
                entry["call"]["id"]: key
                for key, entry in tool_entries(entries)
                if awaits_approval(entry)
            }
            chosen = _by_id(decision, waiting)
            if unknown := chosen.keys() - waiting.keys():
                raise UsageError(f"no tool call {min(unknown)!r} awaits approval: {[*waiting]} do")
            step = {waiting[id]: {"decision": it} for id, it in chosen.items()}
        except Exception:
            await self._release(row)
            raise
        await self._release(row, dumps(step).decode())

    async def _went_on_with(self, call_id: str, decision: Decisions) -> bool:
        database = self._journaling.database
        # The journal is read first, as a commit moves its decisions to the result.
        [entries], found = await database.journals([call_id]), await database.call(call_id)
        if found is None or isinstance(entries, Exception):
            return False
        if state_of(*found, time.time()) not in ("running", "resumable", "committed"):
            return False
        result = found[0].result
        with reading(call_id):
            made = loads(result).get("decisions", {}) if result else last_decisions(entries)
        return bool(made) and loads(dumps(made | _by_id(decision, made))) == made

    async def resolve(self, call_id: str, /, *, force: bool = False) -> None:
        """Close the record of a call whose effects someone has settled by hand.

        With `force` it may also be `dead`, for when no agent is left that could undo it. History
        goes on saying what was known of each effect. The `call_id` may then be tried again.
        """
        database = self._journaling.database
        if (found := await database.call(call_id)) and state_of(*found, time.time()) == "dead":
            if not force:
                raise UsageError(
                    f"call {call_id!r} is dead, and its agent's next recovery undoes it; if it has "
                    "no agent or compensator any more, resolve it by force"
                )
            # An agent with no tools undoes nothing, but stores the call's turn.
            agent = Agent(_NoModel(), name=found[0].agent, store=self._store)
            record = await agent._durable().undo(found[0], None, None, give_up=True)
            if record is not None and record.state == "undone":
                return
        row, _ = await self._claim(call_id, "unsettled")
        now = time.time()
        await self._release(
            row._replace(state="undone", updated=now, expires=now + database.keep_results_for)
        )

    async def _claim(self, call_id: str, wanted: str) -> tuple[CallRow, Entries]:
        database, waits = self._journaling.database, pauses()
        while found := await database.call(call_id):
            row, live = found
            if not live or row.state != wanted:
                if (state := state_of(row, live, time.time())) != wanted:
                    raise UsageError(f"call {call_id!r} is {state}, not {wanted}")
                if claimed := await database.claim(row):
                    return claimed
            await trio.sleep(next(waits))
        raise UsageError(f"the store has no call {call_id!r}")

    async def _release(self, row: CallRow, steps: str | None = None) -> None:
        database = self._journaling.database
        change = Change(row._replace(owner=None), steps=steps)
        if not await database.writer.write(change, database.timeout, owed=True, shield=True):
            raise ClaimLostError(f"another process has taken over call {row.id!r}")
