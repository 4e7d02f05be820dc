"""What an operator can ask for on one stored call."""

from collections.abc import Awaitable, Callable

import trio

from .._ledger import facts
from .._ledger.records import CallRecord
from .._tools.approval import Decisions
from .._vocabulary import errors
from .._vocabulary.results import Result
from ..stores._protocol import OPEN_STATES, DurableStore
from . import ending
from .journal import ANY_AGENT
from .limits import DEFAULT_LIMITS
from .lookup import Lending
from .plan import Plan
from .recovery import Recovery, still_unsettled, unsettled_effects
from .stored import Found, add_to_waiting, claimed, close_empty, pauses


async def _when_free(
    store: DurableStore,
    call_id: str,
    seconds: float,
    act: Callable[[Found], Awaitable[CallRecord | None]],
) -> CallRecord | None:
    """Do `act` once no live worker has the call. It gives `None` if one was quicker."""
    waits, deadline = pauses(), trio.current_time() + seconds
    while found := await Found.load(store, call_id):
        if not found.header.live and (record := await act(found)):
            return record
        if trio.current_time() > deadline:
            raise errors.BusyError(f"call {call_id!r} still runs after {seconds:g} s")
        await trio.sleep(next(waits))
    return None


def _check_ours(plan: Plan, found: Found) -> None:
    if found.header.agent not in (plan.name, ANY_AGENT):
        id, agent = found.header.id, found.header.agent
        raise errors.UsageError(f"call {id!r} belongs to the agent named {agent!r}")
    found.require_readable()


async def abandon(plan: Plan, call_id: str, lending: Lending, by: str | None) -> CallRecord | None:
    async def act(found: Found) -> CallRecord | None:
        _check_ours(plan, found)
        if found.state in ("committed", "undone", "unsettled"):
            return found.record()
        return await Recovery(plan, lending).settle(found, facts.Intervened((), "abandon", by))

    return await _when_free(plan.store, call_id, plan.limits.wait_timeout, act)


async def retry(plan: Plan, call_id: str, lending: Lending, by: str | None) -> CallRecord:
    async def act(found: Found) -> CallRecord | None:
        _check_ours(plan, found)
        if found.state in ("parked", "resumable"):
            raise errors.UsageError(f"call {call_id!r} is {found.state}: resume or abandon it")
        if found.header.state not in OPEN_STATES:
            return found.record()
        asked = facts.Intervened((), "retry", by)
        record = await Recovery(plan, lending).settle(found, asked, insist=True)
        if record and record.state == "committed" and record.unsettled:
            result = Result(None, record.usage, (), "stop", call_id=call_id, replayed=True)
            raise found.explained(errors.OnCommitError(result, unsettled_effects(record)))
        if record and record.state in ("dead", "unsettled"):
            raise found.explained(still_unsettled(record))
        return record

    if (record := await _when_free(plan.store, call_id, plan.limits.wait_timeout, act)) is None:
        raise errors.UsageError(f"the store has no call {call_id!r}")
    return record


async def decide(store: DurableStore, call_id: str, decision: Decisions, by: str | None) -> None:
    waits, deadline = pauses(), trio.current_time() + DEFAULT_LIMITS.store_timeout
    while found := await Found.load(store, call_id):
        decision = found.pinned(decision)
        # Whoever has a call that is still marked as parked is about to change or release it.
        if not (
            found.header.live and found.header.state == "parked" and trio.current_time() < deadline
        ):
            decided = found.decide(decision, by, persistent=store.persistent)
            if not decided or await add_to_waiting(store, found, *decided):
                return
        await trio.sleep(next(waits))
    raise errors.UsageError(f"the store has no call {call_id!r}")


async def resolve(store: DurableStore, call_id: str, force: bool, by: str | None) -> None:
    async def act(found: Found) -> CallRecord | None:
        is_open_commit = found.header.state == "acting"
        if found.state == "dead" and not force:
            raise errors.UsageError(
                f"call {call_id!r} is dead, and its agent's next recovery undoes it; if it has "
                "no agent or compensator any more, resolve it by force"
            )
        if found.state not in ("dead", "unsettled") and not is_open_commit:
            raise errors.UsageError(f"call {call_id!r} is {found.state}, not unsettled")
        if not found.ledger.calls:
            if not force:
                found.require_readable()
            return await close_empty(store, found)
        async with claimed(store, found) as log:
            if log is None:
                return None
            log.add(facts.Resolved((), by))
            if is_open_commit:
                await ending.end_commit(log)
            else:
                if log.ledger.root.stopped is None:
                    log.add(facts.Stopped((), "crashed"))
                for failure in await ending.close(log):
                    raise failure
        return found.record()

    if (
        (found := await Found.load(store, call_id))
        and found.header.live
        and found.header.state == "running"
    ):
        raise errors.UsageError(f"call {call_id!r} is running, not unsettled")
    if await _when_free(store, call_id, DEFAULT_LIMITS.wait_timeout, act) is None:
        raise errors.UsageError(f"the store has no call {call_id!r}")
