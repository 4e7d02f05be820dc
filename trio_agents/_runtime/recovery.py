"""Finishes what calls have left: it claims a record, replays it, and undoes or completes it."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import trio
from attrs import evolve, field, frozen
from msgspec.structs import replace

from .._ledger import facts
from .._ledger.facts import Fact, Key
from .._ledger.records import CallRecord
from .._vocabulary import errors
from .._vocabulary.listening import Observer, logger
from .._vocabulary.messages import ToolCall
from .._vocabulary.results import Invocation, UnsettledEffect
from ..stores._protocol import OPEN_STATES, CallHeader, StoredCall
from . import ending, late, results
from .call import Call
from .control import current_frame
from .journal import ANY_AGENT
from .lookup import Lending, Lookup
from .outcome import leaves, one_error
from .plan import Plan
from .settling import can_be_undone, is_due, recovering
from .state import State
from .stored import Found, add_to_waiting, close_empty, pauses, record_of, state_of

T = TypeVar("T")

CONCURRENT_RECOVERIES = 32
_PAGE = 256
# A record that has not changed, and with which nothing could be done, is left alone for so long.
_LOOK_AGAIN_SECONDS = 60.0


@frozen
class RecoveryReport:
    """What a recovery found of its agent's calls. Live ones are left out.

    Attributes:
        undone: Calls that it undid wholly.
        unsettled: Calls, from now or earlier, with an effect that is in doubt or failed to undo,
            with a commit action that failed, or whose code is missing here. They stay on record.
        waiting: Parked and resumable calls, which are left alone until they expire.
        completed: Committed calls whose last commit actions it ran.
    """

    undone: list[CallRecord] = field(factory=list)
    unsettled: list[CallRecord] = field(factory=list)
    waiting: list[CallRecord] = field(factory=list)
    completed: list[CallRecord] = field(factory=list)


def needs_attention(record: CallRecord) -> bool:
    if record.state in ("parked", "resumable"):
        stuck = ("not_run", "awaiting_approval", "awaiting_answer", "standing")
        return any(it.error and it.state in stuck for it in record.tools)
    return record.state in ("unsettled", "dead") or bool(record.unsettled)


async def recover_if_due(plan: Plan) -> None:
    """Before an agent's first call on a store, and when a call has expired or been left open."""
    shared, kind = plan.shared, plan.kind
    if shared.recovery_due.get(kind, 0) > time.time() or recovering.get():
        return
    waits = pauses()
    # Calls come from more than one Trio thread, so no Trio lock will do.
    while shared.recovering.setdefault(kind, waits) is not waits:  # noqa: ASYNC110
        await trio.sleep(next(waits))
    try:
        if shared.recovery_due.get(kind, 0) <= time.time():
            await Recovery(plan, Lending()).run()
    finally:
        del shared.recovering[kind]


async def recover_conversation(plan: Plan, conversation: str) -> None:
    """Its holder has died. Store the turns of its dead calls, for the next turn to follow."""
    if recovering.get():  # A compensator's call would wait for itself.
        return
    store, recovery, waits = plan.store, Recovery(plan, Lending()), pauses()
    open_calls = partial(store.calls, ("running", "undoing"), conversation=conversation)
    deadline = trio.current_time() + (seconds := plan.limits.wait_timeout)
    while True:
        headers = await open_calls()
        # Other calls may have died with these, and fall due with them.
        plan.shared.recover_by(min([it.expires for it in headers if not it.live], default=math.inf))
        await recovery.settle_all(headers)
        # What is left waits for a worker, or for code that is not here.
        for header in await open_calls():
            found = None if header.live else await Found.load(store, header.id)
            if found and found.ledger.calls and found.state in ("dead", "resumable"):
                await add_to_waiting(store, found)
        if not any(it.live and it.state == "undoing" for it in await open_calls()):
            return
        if trio.current_time() > deadline:
            raise errors.BusyError(
                f"another worker has been undoing a call of conversation {conversation!r} for "
                f"{seconds:g} s"
            )
        await trio.sleep(next(waits))


class Recovery:
    """It may be run again and again, and then passes over the records that have not changed."""

    def __init__(self, plan: Plan, lending: Lending) -> None:
        self._plan, self._lending, self._store = plan, lending, plan.store
        self._seen: dict[str, tuple[object, float, CallRecord]] = {}

    async def run(self) -> RecoveryReport:
        shared = self._plan.shared
        shared.recovery_due[self] = math.inf  # It is lowered by what falls due meanwhile.
        try:
            await self._store.prune()
            leaving, parked = {*shared.leaving}, {*shared.inner_bindings}
            headers = await self._store.calls(OPEN_STATES)
            for id in parked - {header.id for header in headers}:
                shared.inner_bindings.pop(id, None)
            report = await self.settle_all(headers)
        finally:
            due = shared.recovery_due.pop(self)
        shared.leaving -= leaving - {header.token for header in headers if header.live}
        expiries = [it.expires or math.inf for it in report.waiting]
        shared.recovery_due[self._plan.kind] = 0 if shared.leaving else min([due, *expiries])
        shared.reported &= {header.id for header in headers}
        self._seen = {it.id: self._seen[it.id] for it in headers if it.id in self._seen}
        return report

    async def settle_all(self, headers: Sequence[CallHeader]) -> RecoveryReport:
        records: list[CallRecord] = []
        changed, now = list[str](), time.monotonic()
        for header in headers:
            if not header.live and header.agent in (self._plan.name, ANY_AGENT):
                version, until, record = self._seen.get(header.id, (None, 0, None))
                if record and version == (header.token, state_of(header)) and now < until:
                    records.append(record)
                else:
                    changed.append(header.id)

        async def settle(call: StoredCall) -> None:
            found = Found.of(self._store, call)
            try:
                found.require_readable()
                record = None if found.header.live else await self.settle(found)
            except Exception as error:
                if isinstance(error, errors.StoreError) and type(error) is not errors.FormatError:
                    raise
                record = evolve(found.record(), state="unsettled", error=str(error))
                self._alert(record, error)
            records.extend(filter(None, [record]))

        # Late results come first, so that no effect is undone both without its result and with it.
        for is_late in (True, False):
            ids = [id for id in changed if (late.MARK in id) is is_late]
            for start in range(0, len(ids), _PAGE):
                await _for_each(await self._store.load(ids[start : start + _PAGE]), settle)
        if undone := [record for record in records if record.state == "undone"]:
            logger.warning("undid %d calls that had died or expired", len(undone))
        return RecoveryReport(
            undone,
            [record for record in records if needs_attention(record)],
            [record for record in records if record.state in ("parked", "resumable")],
            [it for it in records if it.state == "committed" and not needs_attention(it)],
        )

    async def settle(self, found: Found, *asked: Fact, insist: bool = False) -> CallRecord | None:
        """Do what can be done with a record that is not live. `None` if another worker was quicker.

        If it is `asked` for, by these facts, a call that waits is undone too. With `insist`, what
        has raised before is tried again.
        """
        ledger, waits = found.ledger, found.state in ("parked", "resumable") and not asked
        if found.header.state not in OPEN_STATES:
            return None
        if not ledger.calls:
            return found.record() if waits else await close_empty(self._store, found)
        if ledger.late is not None and not await self._hold_against_its_call(found):
            self._look_again_soon()
            return None
        lookup = Lookup(self._plan, found, self._lending)
        try:
            missing = await lookup.missing()
            if not waits and (asked or await self._has_work(found, lookup, missing)):
                return await self._take_over(found, lookup, asked, insist)
        finally:
            if lookup.failure is not None:
                self._look_again_soon()
        record = found.record(missing)
        version = found.header.token, found.state
        self._seen[record.id] = version, time.monotonic() + _LOOK_AGAIN_SECONDS, record
        if needs_attention(record):
            self._alert(record)
        return record

    def _look_again_soon(self) -> None:
        self._plan.shared.recover_by(time.time() + _LOOK_AGAIN_SECONDS)

    async def _has_work(self, found: Found, lookup: Lookup, missing: dict[Key, str]) -> bool:
        """Whether claiming it would change anything. It may be another agent's, of this name."""
        ledger = found.ledger
        runs = ledger.to_act() if ledger.root.committed else None
        runs = [it for it in ledger.runs_under(()) if it.is_unsettled] if runs is None else runs
        if not runs:
            return True
        if not (runs := [run for run in runs if run.key not in missing]):
            return False
        if found.state == "dead" and found.header.state != "undoing":
            return True
        for run in runs:
            tool = await lookup.tool(ledger.call_of(run), run)
            if not isinstance(tool, str) and is_due(run, tool) and can_be_undone(run, tool):
                return True
        return found.state == "dead" and not missing

    async def _take_over(
        self, found: Found, lookup: Lookup, asked: Sequence[Fact], insist: bool
    ) -> CallRecord | None:
        plan, header, root = self._plan, found.header, found.ledger.root

        async def work(call: Call[Any]) -> Any:
            log = call.log
            log.bindings, log.stores = await lookup.bindings(call.observer), await lookup.stores()
            # From the claim on, the next turn of its conversation is to wait for it.
            state = "undoing" if header.state == "running" else header.state
            if await log.claim(self._store, evolve(header, state=state)):
                log.take_over(self._store, found.call, found.ledger)
                call.take_up(root)
                for fact in asked:
                    log.add(fact)
                if root.committed is not None:
                    return results.nothing(call.observer)  # The call goes on from its commit.
                if root.stopped is None:
                    has_expired = header.state == "parked"
                    reason = "cancelled" if asked else "expired" if has_expired else "crashed"
                    log.add(facts.Stopped((), reason))  # type: ignore[arg-type]
            call.abort()

        calls: list[Call[Any]] = []

        async def live(_: object) -> None:
            current_frame.set(None)
            calls.append(
                call := Call(
                    work,
                    plan.limits,
                    plan.hooks,
                    id=header.id,
                    conversation=root.began.conversation,
                    name=header.agent,
                    metadata=root.began.metadata,
                    thread_limiter=plan.thread_limiter,
                )
            )
            call.insist = insist
            recovering.set(call.log)
            await call.live()

        await _for_each([None], live)  # In a task of its own, as `Call.live` must be.
        [call] = calls
        failures = [it for it in call.errors if not isinstance(it, errors.OnCommitError)]
        failure = one_error(failures, (), committed=False)
        if failure is not None and not isinstance(failure, errors.ClaimLostError):
            raise failure
        if call.entry is None or failure is not None or call.state is State.COMMITTING:
            await trio.lowlevel.checkpoint_if_cancelled()
            return None
        after = evolve(header, state=ending.final_state(call.log), updated=time.time(), expires=0)
        record = record_of(after, found.ledger, state_of(after))
        if needs_attention(record):
            self._log(record)
        return record

    async def _hold_against_its_call(self, found: Found) -> bool:
        """Whether a record of late results can be undone now, as far as it still has to be."""
        ledger = found.ledger
        assert ledger.late is not None
        if (call := await Found.load(self._store, ledger.late.call_id)) is None:
            return True
        call.require_readable()
        if late.must_wait(ledger, call.state, call.ledger):
            return False
        twins = [(run, late.twin_of(run, call.ledger)) for run in ledger.to_undo()]
        news = [
            replace(fact, key=twin.key)
            for run, twin in twins
            if twin and twin.effect == "in_doubt" and run.ended and run.returned
            for fact in [run.ended]
        ]
        if news and await self.settle(call, *news) is None:
            return False
        for run, twin in twins:
            if twin is not None and (twin.returned or twin.is_unsettled):
                ledger.apply(facts.LeftStanding(run.key))  # The call answers for it.
        return True

    def _log(self, record: CallRecord, error: Exception | None = None) -> bool:
        """Whether it is news in this process."""
        if record.id in (reported := self._plan.shared.reported):
            return False
        reported.add(record.id)
        tools = [it for it in record.tools if it in record.unsettled or it.error]
        why = [f"{it.call.name} is {it.state}: {it.error or ''}".strip(": ") for it in tools]
        logger.error(
            "call %r is unsettled; see `trio-agents calls`: %s",
            record.id,
            "; ".join(why) or record.error,
            exc_info=error,
        )
        return True

    def _alert(self, record: CallRecord, error: Exception | None = None) -> None:
        """Tell the log and the listeners, once, of a record with which nothing could be done."""
        if self._log(record, error) and self._plan.hooks:
            invocation = Invocation(record.id, None, record.conversation, None, record.agent)
            observer = Observer(
                evolve(invocation, metadata=record.metadata), self._plan.hooks, None
            )
            observer.notify("on_call_start")
            observer.notify("on_error", still_unsettled(record, error))
            observer.notify("on_call_end", None)


def unsettled_effects(record: CallRecord) -> list[UnsettledEffect]:
    states: dict[str, Any] = {"in_doubt": "in_doubt", "standing": "standing"}
    states |= {"undo_failed": "standing", "action_pending": "incomplete"}
    states |= {"action_failed": "incomplete"}
    waits = record.state in ("parked", "resumable")
    return [
        UnsettledEffect(
            it.call,
            states.get(it.state, "waiting"),
            it.idempotency_key or "",
            it.result,
            errors.ToolError(it.error) if it.error else None,
        )
        for it in ([it for it in record.tools if it.error] if waits else record.unsettled)
    ]


def still_unsettled(record: CallRecord, cause: Exception | None = None) -> errors.CompensationError:
    """A new attempt could do again what the last one has left standing."""
    unread = UnsettledEffect(ToolCall("", "the record"), "in_doubt", "", None, cause)
    error = errors.CompensationError(unsettled_effects(record) or [unread])
    error.call_id = record.id
    error.add_note(f"Call {record.id!r} stays on record until `trio-agents calls` resolves it.")
    return error


async def _for_each(items: Sequence[T], act: Callable[[T], Awaitable[None]]) -> None:
    """Several at once, so that they share flushes. One error comes out as itself."""

    async def work() -> None:
        for item in left:
            await trio.lowlevel.checkpoint()
            await act(item)

    left, failure = iter(items), None
    try:
        async with trio.open_nursery() as nursery:
            for _ in range(min(len(items), CONCURRENT_RECOVERIES)):
                nursery.start_soon(work)
    except BaseExceptionGroup as group:
        failure = one_error(list(leaves(group)), (), committed=False)
    if failure is not None:
        raise failure
