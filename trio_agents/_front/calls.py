"""`Calls`: the records of a store, for the people and programs that look after them."""

from typing import Literal

from attrs import evolve

from .._ledger.records import CallRecord, RecordState
from .._runtime import interventions
from .._runtime.plan import attach
from .._runtime.stored import Found
from .._tools.approval import Decisions
from .._vocabulary.errors import UsageError
from ..stores._protocol import OPEN_STATES, CallState, Store

_PAGE = 256
_STORED_AS: dict[str | None, tuple[CallState, ...]] = {
    None: OPEN_STATES,
    "running": OPEN_STATES,
    "dead": ("running", "parked", "undoing"),
    "resumable": ("running",),
    "parked": ("parked",),
    "decided": ("parked",),
    "unsettled": ("unsettled", "acting"),
    "committed": ("committed", "acting"),
    "undone": ("undone",),
}


class Calls:
    """The calls on record in a store, of every agent. It runs no tool or compensator."""

    def __init__(self, store: Store) -> None:
        self._given_store = store
        self._store, _ = attach(store)

    async def list(
        self,
        state: RecordState | Literal["decided"] | None = None,
        *,
        conversation: str | None = None,
        limit: int | None = None,
    ) -> list[CallRecord]:
        """Those in one state, or else those that are not over, oldest first.

        `"decided"` gives the parked calls that need only a worker, and `"unsettled"` includes
        those whose commit actions have failed. With `limit`, only the newest are looked at.
        """
        if state not in _STORED_AS:
            raise UsageError(
                f"there is no state {state!r}; there are {[*filter(None, _STORED_AS)]}"
            )
        store, records = self._store, []
        headers = await store.calls(_STORED_AS[state], conversation=conversation, limit=limit)
        for start in range(0, len(headers), _PAGE):
            calls = await store.load([header.id for header in headers[start : start + _PAGE]])
            records += [Found.of(store, call).record() for call in calls]
        records.sort(key=lambda record: record.updated)
        return [record for record in records if _is_in(state, record)]

    async def get(self, call_id: str, /) -> CallRecord | None:
        """One call. Of those that are over, only ones that had an id or were parked are kept."""
        found = await Found.load(self._store, call_id)
        if found is not None:
            found.require_readable()
            if outer := await found.around(self._store):
                return evolve(found.record(), state=outer.state)
        return found and found.record()

    async def decide(self, call_id: str, decision: Decisions, /, *, by: str | None = None) -> None:
        """Record decisions for a parked call, and who made them. They apply when it is resumed.

        Once the call has gone on, repeating its last decision does nothing, and any other raises.
        """
        await interventions.decide(self._store, call_id, decision, by)

    async def resolve(self, call_id: str, /, *, force: bool = False, by: str | None = None) -> None:
        """Close the record of a call whose effects or commit actions someone has settled by hand.

        With `force` it may also be `dead`, for when no agent is left that could undo it. History
        goes on saying what was known of each effect. The `call_id` may then be tried again.
        """
        await interventions.resolve(self._store, call_id, force, by)


def _is_in(state: str | None, record: CallRecord) -> bool:
    if state == "decided":
        return record.decided
    if state == "unsettled" and record.state == "committed":
        return bool(record.unsettled)
    return state in (None, record.state)
