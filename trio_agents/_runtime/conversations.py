"""Takes a conversation for a call, and reads as much of it as the call will send."""

from collections.abc import Callable, Sequence
from typing import Any

import trio
from attrs import evolve

from .._ledger import history as turns
from .._ledger.entries import CallEntry
from .._vocabulary import errors
from ..stores._protocol import History, Holder, Turn
from .call import Call
from .locks import ConversationLock
from .plan import Plan
from .recovery import recover_conversation
from .stored import Found, pauses, state_of


async def open_conversation(call: Call[Any], plan: Plan, conversation: str, window: Any) -> History:
    """Wait until it is this call's. It stays its tree's until the outermost call ends.

    A window that has `turns_wanted` says how many turns to read, given those read so far.
    """
    store, log = plan.store, call.log
    call.lock = lock = await ConversationLock.acquire(store, conversation, call)
    if lock not in log.locks:
        log.locks.append(lock)
    await trio.lowlevel.checkpoint_if_cancelled()
    wanted: Callable[[Sequence[Turn] | None], Any] = getattr(window, "turns_wanted", lambda _: None)
    last = wanted(None)
    if lock.in_store:
        history = await store.history(conversation, last)
    else:
        history = await _lock_in_store(call, plan, lock, last)
    while not history.is_whole and wanted(history.turns):
        history = await store.history(conversation, last := last * 4)
    return _with_this_trees_turns(call, history, conversation)


async def wait_for_earlier(call: Call[Any], plan: Plan, conversation: str) -> None:
    """Background calls keep their order through a deploy or a retry, though not an approval."""
    assert call.entry is not None
    store, ours, waits = plan.store, call.entry.began, pauses()
    is_earlier = {ours.id: False}
    with trio.move_on_after(call.limits.wait_timeout):
        while True:
            headers = await store.calls(("running", "parked"), conversation=conversation)
            due = [it.id for it in headers if it.due is not None and state_of(it) != "dead"]
            unknown = [id for id in due if id not in is_earlier]
            for stored in await store.load(unknown) if unknown else ():
                root = Found.of(store, stored).ledger.calls.get(())
                began = root.began if root else ours
                is_earlier[stored.header.id] = began.background and began.at < ours.at
            if not any(map(is_earlier.get, due)):
                return
            await trio.sleep(next(waits))


async def _lock_in_store(
    call: Call[Any], plan: Plan, lock: ConversationLock, last: int | None
) -> History:
    log, conversation, take_from = call.log, lock.conversation, None
    # Two workers that each hold what the other wants would wait for ever.
    holds_another = any(it.in_store for outer in call.lineage() for it in outer.log.locks)
    seconds = call.limits.store_timeout if holds_another else call.limits.wait_timeout
    deadline, waits = trio.current_time() + seconds, pauses()
    while True:
        lock.in_store = True  # From here on it may be, whatever this raises.
        try:
            found = await plan.store.lock(log.lease, conversation, last, take_from)
        except errors.CommitUnknownError as error:
            raise errors.StoreError(str(error)) from None
        if not isinstance(found, Holder):
            return found
        lock.in_store, take_from = False, None
        if any(outer.log.lease.token == found.token for outer in call.lineage()):
            raise errors.ReentrantCallError(
                f"conversation {conversation!r} is held by a call that waits for this one"
            )
        if not found.live:
            # Its lock stays until then, so that no other worker gets ahead either.
            await recover_conversation(plan, conversation)
            take_from = found.token
        elif trio.current_time() < deadline:
            await trio.sleep(next(waits))
        else:
            raise errors.BusyError(
                f"another worker has held conversation {conversation!r} for {seconds:g} s"
                + (", and may be waiting for this one" if holds_another else "")
            )


def _pending_turn(call: CallEntry) -> Turn:
    details = {"ended": "failed" if call.dropped else "committed", "agent": call.agent}
    return Turn(call.began.token, turns.turn(call), {"open": True, **details})


def _with_this_trees_turns(call: Call[Any], history: History, conversation: str) -> History:
    """Without its own turn from when it was parked, and with those that are yet to be stored."""
    ledger, entry = call.log.ledger, call.entry
    if entry is None or (len(ledger.calls) == 1 and entry.turn_stored is None):
        return history
    earlier = [
        it
        for it in ledger.calls.values()
        if (it.began.store, it.began.conversation) == (entry.began.store, conversation)
        and it is not entry
        and (it.answered or it.dropped)
        and it.rounds
    ]
    earlier.sort(key=lambda it: it.rounds[0].asked_at)
    pending = [*map(_pending_turn, earlier)]
    stored: Sequence[Turn] = [it for it in history.turns if it.id != entry.began.token]
    added = sum(len(turn.messages) for turn in pending)
    return evolve(history, turns=[*stored, *pending], length=history.length + added)
