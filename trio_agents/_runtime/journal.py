"""Keeps a ledger's facts in one store."""

import math
import time
from collections.abc import Sequence
from typing import Any

from .._ledger.facts import Fact
from .._ledger.ledger import Ledger
from ..stores._protocol import CallHeader, CallState, DurableStore, StoredCall

# The `agent` of a record in which no agent has run a tool. Any that has its tools recovers it.
ANY_AGENT = ""


def as_stored(store: DurableStore, facts: Sequence[Fact]) -> Sequence[Any]:
    if not store.persistent:
        return facts
    from .._ledger.storing import fact_to_data

    return [fact_to_data(fact) for fact in facts]


def replay(store: DurableStore, call: StoredCall) -> Ledger:
    """Raises `FormatError` if it cannot be understood."""
    from .._ledger import storing

    return storing.replay(call.header.id, call.facts, persistent=store.persistent)


class Journal:
    """A call's record in one store.

    Attributes:
        token: That of its lease once the store has the record, and else empty.
        written: How many of the ledger's facts the store has.
        conversation: `None` once that conversation has been deleted.
    """

    token = ""
    written = 0
    tried = False  # Whether a write may have made the record.

    def __init__(
        self, store: DurableStore, id: str, agent: str | None, conversation: str | None
    ) -> None:
        self.store, self.id, self.agent, self.conversation = store, id, agent, conversation

    def can_resume(self, ledger: Ledger) -> bool:
        """Whether the record is of the outermost call, and someone may come back for that."""
        began = ledger.root.began
        return self.id == began.id and (began.has_id or began.background or ledger.has_parked)

    def header(self, state: CallState, ledger: Ledger) -> CallHeader:
        now, expires, due = time.time(), 0.0, None
        if state == "parked":
            expires, due = _when_parked(ledger, now)
        elif state == "running" and self.can_resume(ledger) and not ledger.root.began.attached:
            expires = now + self.store.resumable_for
            due = now if ledger.root.began.background or ledger.has_decisions else None
        elif state in ("committed", "undone"):
            expires = now + self.store.keep_results_for
        return CallHeader(
            id=self.id,
            agent=self.agent,
            conversation=self.conversation,
            state=state,
            updated=now,
            expires=expires,
            due=due,
            has_effects=ledger.has_acted,
            token=self.token,
        )


def _when_parked(ledger: Ledger, now: float) -> tuple[float, float | None]:
    """When it expires, and when it is due. Once all is decided, it waits only for a worker."""
    assert ledger.parked is not None
    waiting = ledger.waiting()
    if waiting and all(run.decided for run in waiting):
        return math.inf, now if ledger.is_newly_decided else ledger.parked.retry_at
    return ledger.parked.until, ledger.parked.retry_at
