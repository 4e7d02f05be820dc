"""A call as it is found in a store: its header, its ledger and its record."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar, final

import trio
from attrs import evolve, frozen

from .._ledger import decisions, facts, records
from .._ledger.facts import Fact, Key
from .._ledger.ledger import Ledger
from .._ledger.records import CallRecord, RecordState
from .._ledger.values import Returned
from .._tools.approval import Allow, Answer, Decisions, Deny, Edit
from .._tools.results import render
from .._vocabulary import errors
from .._vocabulary.json import dumps, loads
from .._vocabulary.requests import NO_USAGE
from ..stores._protocol import CallHeader, Change, DurableStore, StoredCall
from . import ending, results
from .journal import replay
from .limits import DEFAULT_LIMITS
from .log import Log
from .outcome import attach_outcome
from .settling import any_codec

E = TypeVar("E", bound=BaseException)


def pauses() -> Iterator[float]:
    """How long to wait before each new look at something that another process holds."""
    pause = 0.004
    while True:
        yield (pause := min(pause * 1.5, 0.1))


def state_of(header: CallHeader) -> RecordState:
    if header.state in ("acting", "committed", "rewindable"):
        return "committed"
    if header.live:
        return "running"
    if header.state in ("undone", "nested"):
        return "undone"
    if header.state == "unsettled":
        return "unsettled"
    if header.state == "undoing" or header.expires <= time.time():
        return "dead"
    return "parked" if header.state == "parked" else "resumable"


@final
@frozen
class Found:
    """If its facts cannot be read, `ledger` is empty and `damage` says why.

    An empty ledger is otherwise that of a call that had done nothing, or that was deleted.
    """

    call: StoredCall
    ledger: Ledger
    state: RecordState
    damage: errors.FormatError | None = None

    @classmethod
    def of(cls, store: DurableStore, call: StoredCall) -> Self:
        try:
            return cls(call, replay(store, call), state_of(call.header))
        except errors.FormatError as error:
            return cls(call, Ledger(), state_of(call.header), error)

    @classmethod
    async def load(cls, store: DurableStore, call_id: str) -> Self | None:
        return next((cls.of(store, call) for call in await store.load([call_id])), None)

    @property
    def header(self) -> CallHeader:
        return self.call.header

    def require_readable(self) -> None:
        if self.damage is not None:
            raise self.damage

    def record(self, missing: Mapping[Key, str] = {}) -> CallRecord:
        return record_of(self.header, self.ledger, self.state, missing, self.damage)

    async def around(self, store: DurableStore) -> "Found | None":
        """The call that it is inside, while that is not over."""
        if (inside := self.ledger.inside) and (outer := await Found.load(store, inside.call_id)):
            has_it = any(it.began.token == inside.token for it in outer.ledger.calls.values())
            return outer if has_it and outer.state != "undone" else None
        return None

    def explained(self, error: E) -> E:
        """An error about this call, with what `outcome_of` gives."""
        log, root = Log(0), self.ledger.calls.get(())
        log.ledger, is_committed = self.ledger, self.state == "committed"
        usage = root.usage if root else NO_USAGE
        attach_outcome(error, results.outcome(log, root, usage, is_committed))
        return error

    def decide(
        self, decision: Decisions, by: str | None, *, persistent: bool
    ) -> Sequence[facts.Decided]:
        """The facts that it comes to. Raises `UsageError` if it cannot take effect."""
        self.require_readable()
        if decision is None:
            return []
        if not self.ledger.calls:
            raise errors.UsageError(f"call {self.header.id!r} is {self.state}, not parked")
        if isinstance(decision, Mapping):
            by_id = {id: _as_fact(it, by, persistent) for id, it in decision.items()}
            return decisions.decide(self.ledger, self.state, by_id)
        return decisions.decide(self.ledger, self.state, _as_fact(decision, by, persistent))

    def pinned(self, decision: Decisions) -> Decisions:
        """It for what waits now, and not for what a rival's like decision may lead to."""
        may_park = self.state in ("parked", "running", "resumable")
        if decision is None or isinstance(decision, Mapping) or not may_park:
            return decision
        is_changing = self.header.live and self.header.state == "parked"
        found = evolve(self, state="parked") if is_changing else self
        decided = found.decide(decision, None, persistent=False)
        return {self.ledger.run(it.key).request.id: decision for it in decided}


def _as_fact(decision: Any, by: str | None, persistent: bool) -> facts.Decided:
    match decision:
        case Allow() | True:
            return facts.Decided((), "allow", by=by)
        case Edit(arguments):
            return facts.Decided((), "edit", loads(dumps(arguments)), by=by)
        case Deny() | False:
            return facts.Decided((), "deny", reason=decision.reason if decision else "", by=by)
        case Answer(value):
            try:
                render(value)
            except Exception as error:
                raise errors.UsageError(f"the answer cannot go to a model: {error}") from None
            answer = Returned(value, any_codec)
            if persistent and answer.lost:
                raise errors.UsageError(f"the answer cannot be stored: {answer.lost}")
            return facts.Decided((), "answer", answer=answer, by=by)
    raise errors.UsageError(f"a decision is Allow, Edit, Deny or Answer, not {decision!r}")


def record_of(
    header: CallHeader,
    ledger: Ledger,
    state: RecordState,
    missing: Mapping[Key, str] = {},
    damage: Exception | None = None,
) -> CallRecord:
    waits = state in ("parked", "resumable") and header.expires < 1e299
    expires = header.expires if waits else None
    id, agent, updated = header.id, header.agent or None, header.updated
    if not ledger.calls:
        error = str(damage) if damage else None
        return CallRecord(
            id, state, agent, header.conversation, 1, updated, expires, [], error=error
        )
    root = ledger.root
    cause = root.stopped or root.committed or ledger.parked
    return CallRecord(
        *(id, state, agent, root.began.conversation, root.began.attempt, updated, expires),
        tools=list(records.tool_records(ledger, missing)),
        prompt=root.prompt.text if root.prompt else None,
        metadata=root.began.metadata,
        usage=root.usage,
        error=cause and cause.error and cause.error.text,
        background=root.began.background,
        timeline=list(records.timeline(ledger)),
        error_kind=cause and cause.error and cause.error.kind,
        stopped=root.stopped and root.stopped.reason,
        due=header.due,
        has_turn=root.turn_stored is not None and root.turn_stored.final,
        message=root.prompt,
        queued=root.queued,
        resolved=ledger.resolved is not None,
    )


@asynccontextmanager
async def claimed(store: DurableStore, found: Found) -> AsyncIterator[Log | None]:
    """The record's log, or `None` if another worker was quicker."""
    log = Log(DEFAULT_LIMITS.store_timeout)
    if not await log.claim(store, found.header):
        yield None
        return
    try:
        log.take_over(store, found.call, found.ledger)
        yield log
    finally:
        await ending.release(log)


async def add_to_waiting(store: DurableStore, found: Found, *news: Fact) -> bool:
    """Add facts to a parked or resumable call. Gives whether it still was as it had been found."""
    async with claimed(store, found) as log:
        if log is not None:
            for fact in news:
                log.add(fact)
            await ending.leave_waiting(log, found.header)
        return log is not None


async def close_empty(store: DurableStore, found: Found) -> CallRecord | None:
    """Of a record that has no facts, or none that can be read."""
    log = Log(DEFAULT_LIMITS.store_timeout)
    if not await log.claim(store, found.header):
        return None
    header = evolve(
        found.header, state="undone", expires=time.time() + store.keep_results_for, due=None
    )
    try:
        await log.write(store, Change(call=StoredCall(header), then="release"), None)
    except BaseException:
        with trio.CancelScope(shield=True):
            await store.write_later(log.lease, Change(release=header.id))
        raise
    return record_of(header, found.ledger, "undone")
