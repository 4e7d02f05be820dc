"""The writes that end a tree of calls: its commit, its parking, or the record of its undoing.

Each is one transaction in the first journal's store, with all the turns that belong there. Turns
in other stores follow it.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

import trio
from attrs import evolve
from msgspec.structs import replace

from .._ledger import details, facts, history
from .._ledger.entries import CallEntry
from .._ledger.facts import Fact
from .._ledger.ledger import Ledger
from .._ledger.values import Failure
from .._vocabulary import errors
from .._vocabulary.messages import AssistantMessage
from ..stores._protocol import CallHeader, CallState, Change, DurableStore, StoredCall, Turn
from . import late
from .journal import Journal, as_stored
from .log import Log
from .plan import attach


def rewind_id(turn: str) -> str:
    """That of the record from which a turn can be taken back."""
    return f"turn:{turn}"


async def commit(log: Log, committed: facts.Committed) -> None:
    """The one write that decides. If it raises, see `Log.write`."""
    if not log.journals:
        return log.add(committed)
    journal = log.journals[0]
    waits = bool(log.ledger.to_act() or _turns_elsewhere(log))
    change, stored = _turns(log, journal.store, committed)
    change.holds = change.unlock
    if journal.store.persistent or journal.token or waits:
        _end_record(log, journal, change, "acting" if waits else "committed", committed, *stored)
    await _write(log, journal.store, change, journal, committed, *stored)


async def follow_commit(log: Log) -> list[str]:
    """Store the turns that belong to other stores. Gives what went wrong."""
    failures = []
    for _, error in await _write_elsewhere(log):
        failures.append(f"an inner call's turn was not stored: {error!r}")
    if unknown := [it for it in _turns_elsewhere(log) if it.began.store not in log.stores]:
        failures.append(f"the store of {unknown[0].began.agent!r} is not known here")
    return failures


async def end_commit(log: Log) -> None:
    """After the commit actions. If the store fails now, the call has committed all the same."""
    for journal in log.journals:
        if journal.token:
            change = Change()
            _end_record(log, journal, change, final_state(log), release=True)
            with suppress(Exception):
                await _write_or_retry(log, journal, change)


async def park(log: Log, parked: facts.Parked) -> None:
    """Leave the record for whoever resumes it, and show its turn so far in its conversation."""
    *others, journal = log.journals
    if not journal.store.persistent:
        in_memory = dict(log.stores), others, log.lease_of(others[0]) if others else None
        parked = replace(parked, in_memory=in_memory)
    if others:
        await log.flush()
    log.add(parked)
    attach(journal.store)[1].recover_by(parked.until)
    change, stored = _turns(log, journal.store, None)
    _end_record(log, journal, change, "parked", *stored, release=True)
    await _write(log, journal.store, change, journal, *stored)
    for other in others:
        other.tried = False  # It stays claimed, so that only this process's death undoes it.
    if inner := log.inner_bindings():
        attach(journal.store)[1].inner_bindings[journal.id] = inner


async def leave_waiting(log: Log, found: CallHeader) -> None:
    """Release a call that was claimed but not resumed, with its turn so far in its conversation."""
    *others, journal = log.journals
    change, stored = _turns(log, journal.store, None)
    _end_record(log, journal, change, found.state, *stored, release=True)
    assert change.call is not None
    if found.state != "parked":
        change.call = evolve(change.call, header=evolve(found, token=journal.token))
    await _write(log, journal.store, change, journal, *stored)
    for other in others:
        other.tried = False


def final_state(log: Log) -> CallState:
    """That of the record of a call that has committed or been undone, as far as it could be."""
    ledger = log.ledger
    if ledger.root.committed and not ledger.root.dropped:
        waits = ledger.to_act() or _turns_elsewhere(log)
        return "acting" if waits and not ledger.resolved else "committed"
    if ledger.resolved or not (left := ledger.to_undo()):
        return "undone"
    # What has not been tried at all is for the next recovery, and not yet for a person.
    untried = [not it.attempt.started if it.attempt else it.key in log.refused for it in left]
    return "undoing" if any(untried) else "unsettled"


async def close(log: Log) -> list[BaseException]:
    """After the undo. Gives the errors of the writes."""
    state, failures = final_state(log), list[BaseException]()
    for journal in log.journals:
        change, stored = _turns(log, journal.store, None)
        if journal.token or journal.tried or state != "undone":
            _end_record(log, journal, change, state, *stored, release=True)
        try:
            await _write_or_retry(log, journal, change, *stored)
        except BaseException as error:
            failures.append(error)
    failures += [error for _, error in await _write_elsewhere(log)]
    return [
        error.__cause__ or errors.StoreError(str(error))
        if isinstance(error, errors.CommitUnknownError)
        else error
        for error in failures
    ]


async def release(log: Log) -> None:
    """Let go of all that the last write has not. A record that is left is recovery's."""
    log.is_over = True
    for journal in log.journals:
        if journal.tried or log.refused:
            _, shared = attach(journal.store)
            shared.leaving.add(log.lease_of(journal).token)
            shared.recover_by(0)
        if journal.tried:
            with trio.CancelScope(shield=True), suppress(Exception):
                await journal.store.write_later(log.lease_of(journal), Change(release=journal.id))
    await unlock(log)


async def unlock(log: Log) -> None:
    """Let other calls have the conversations."""
    for lock in log.locks:
        if lock.in_store:
            with trio.CancelScope(shield=True), suppress(Exception):
                await lock.store.write_later(log.lease, Change(unlock=[lock.conversation]))
        lock.release()
    log.locks = []


# Making a change.


async def _write(
    log: Log, store: DurableStore, change: Change, journal: Journal | None, *last: Fact
) -> None:
    """`last` are the facts that hold once it has landed."""
    if change.call or change.append or change.rewrite or change.drop or change.others:
        await log.write(store, change, journal)
        for lock in log.locks:
            lock.in_store &= lock.store is not store or lock.conversation not in change.unlock
    for fact in last:
        log.add(fact)


async def _write_or_retry(log: Log, journal: Journal, change: Change, *last: Fact) -> None:
    """What has been done must reach the record, even if the store is failing now."""
    try:
        await _write(log, journal.store, change, journal, *last)
    except Exception as error:
        if journal.store.persistent and not isinstance(error, errors.ClaimLostError):
            with trio.CancelScope(shield=True):
                if journal.store.leases_expire:
                    await late.leave_results_in_case(log, change)
                change.drop = [*change.drop, *[(id, turn.id) for id, turn in change.append]]
                await journal.store.write_later(log.lease_of(journal), change)
        elif not journal.store.persistent and change.call is not None:
            await journal.store.write_later(log.lease_of(journal), evolve(change, append=()))
        raise


async def _write_elsewhere(log: Log) -> list[tuple[DurableStore, Exception]]:
    failures = []
    done = log.journals[:1] if log.ledger.root.committed else log.journals
    for store in log.stores.values():
        if all(journal.store is not store for journal in done):
            change, stored = _turns(log, store, log.ledger.root.committed)
            if log.ledger.lives > 1 or not log.locks:  # An earlier try may have landed.
                change.drop = [*change.drop, *[(id, turn.id) for id, turn in change.append]]
            try:
                await _write(log, store, change, None, *stored)
            except Exception as error:
                failures.append((store, error))
    return failures


def _end_record(
    log: Log, journal: Journal, change: Change, state: CallState, *last: Fact, release: bool = False
) -> None:
    ledger, update = log.ledger, log.change(journal, state, *last)
    change.call, change.start = update.call, update.start
    change.then = "release" if release or state == "committed" else "keep"
    if state not in ("committed", "undone"):
        return
    if ledger.has_parked:
        attach(journal.store)[1].inner_bindings.pop(journal.id, None)
    assert change.call is not None
    if not journal.can_resume(ledger):
        change.then = "delete"
        if not journal.token:  # A write whose outcome is unknown may have made it, or may not.
            change.call = change.call if journal.tried else None
            change.then = "release"
            if change.call is not None:
                change.call = StoredCall(evolve(change.call.header, expires=0))
    elif ledger.has_acted and any(type(fact) is facts.Remembered for fact in ledger.facts):
        kept = [fact for fact in (*ledger.facts, *last) if type(fact) is not facts.Remembered]
        change.call = StoredCall(change.call.header, as_stored(journal.store, kept))
        change.start = 0


def _has_turn_to_store(log: Log, call: CallEntry) -> bool:
    began = call.began
    if began.conversation is None or began.store is None:
        return False
    home = log.journals[-1]
    is_deleted = not call.key and home.id == began.id and home.conversation is None
    return not is_deleted


def _turns_elsewhere(log: Log) -> list[CallEntry]:
    """The calls whose turns a crash after the commit would lose."""
    if len(log.ledger.calls) == 1 or not log.journals:
        return []
    here = log.number_of(log.journals[0].store)
    return [
        call
        for call in log.ledger.calls.values()
        if _has_turn_to_store(log, call)
        and call.began.lasting
        and call.began.store != here
        and not (call.turn_stored and call.turn_stored.final)
        and history.turn(call)
    ]


def _turns(
    log: Log, store: DurableStore, committed: facts.Committed | None
) -> tuple[Change, list[Fact]]:
    """All that the tree has for one store beside its own record, and the facts that say so."""
    ledger, number = log.ledger, log.number_of(store)
    locked = [it.conversation for it in log.locks if it.store is store and it.in_store]
    drop, rewrite, append, others, stored = [], [], [], [], list[Fact]()
    is_final = committed is not None or ledger.root.dropped
    calls = ledger.calls.values() if is_final else [ledger.root]
    last_with_id = {it.began.id: it for it in calls if it.began.store == number}
    for call in sorted(calls, key=_place_in_history) if len(calls) > 1 else calls:
        began = call.began
        if began.store != number:
            continue
        if began.has_id and call.key and is_final and last_with_id[began.id] is call:
            others.append(_record_of_inner(log, store, call, committed))
        if not _has_turn_to_store(log, call) or (ledger.rewinding and not call.key):
            continue
        assert began.conversation is not None
        if committed and call.turn_stored and call.turn_stored.final:
            continue
        id = call.reopened.turn if call.reopened else began.token
        turn = Turn(id, history.turn(call), _details(ledger, call, committed))
        is_rewound = ledger.rewinding and began.conversation == ledger.root.began.conversation
        if is_rewound and not ledger.to_undo(call.key):
            drop.append((began.conversation, id))
        elif call.reopened and not call.turn_stored:
            rewrite += [(began.conversation, turn)] if committed else []
        elif (
            call.turn_stored and turn.messages and began.conversation not in locked
        ) or ledger.rewinding:
            rewrite.append((began.conversation, turn))
        else:
            drop += [(began.conversation, id)] if call.turn_stored else []
            append += [(began.conversation, turn)] if turn.messages else []
            if turn.messages and not (call.turn_stored and call.turn_stored.final == is_final):
                stored.append(facts.TurnStored(call.key, is_final))
        if committed and not call.dropped and ledger.has_acted:
            others += _rewind_record(log, store, call, committed)
    if ledger.rewinding and ledger.root.began.store == number:
        _finish_rewind(ledger, drop, append, stored)
    change = Change(others=others, drop=drop, rewrite=rewrite, append=append, unlock=locked)
    return change, stored


def _place_in_history(call: CallEntry) -> float:
    """Calls on one conversation took turns, so their order is that of their first requests."""
    return call.rounds[0].asked_at if call.rounds else float("inf")


def _details(ledger: Ledger, call: CallEntry, committed: facts.Committed | None) -> dict[str, str]:
    error: Failure | None
    ended: str
    if call.dropped:
        stopped = call.stopped or ledger.root.stopped
        ended, error = (stopped.reason, stopped.error) if stopped else ("failed", None)
    elif committed is not None:
        is_cut = call.answered is not None and call.answered.finish_reason == "interrupted"
        ended, error = "interrupted" if is_cut else "committed", committed.error
    else:
        ended, error = "parked", ledger.parked and ledger.parked.error
    found: dict[str, str] = details.turn_details(call, ended, error, settled=bool(ledger.resolved))
    return found


def _finish_rewind(
    ledger: Ledger, drop: list[tuple[str, str]], append: list[tuple[str, Turn]], stored: list[Fact]
) -> None:
    """Drop the turns that had nothing to undo, and leave the note of what stands."""
    root, rewinding = ledger.root, ledger.rewinding
    assert rewinding is not None and root.began.conversation is not None
    with_effects = {call.began.token for call in root.calls}
    drop += [(root.began.conversation, id) for id in rewinding.turns if id not in with_effects]
    if rewinding.note is not None and root.turn_stored is None:
        note = Turn(root.began.token, [rewinding.note, AssistantMessage("Noted.")], {"note": True})
        append.append((root.began.conversation, note))
        stored.append(facts.TurnStored((), True))


def _record_of_inner(
    log: Log, store: DurableStore, call: CallEntry, committed: facts.Committed | None
) -> StoredCall:
    """What a later call with an inner call's id is to find."""
    began, now = call.began, time.time()
    own = [
        it
        for it in log.ledger.facts_within(call.key, ())
        if type(it) not in (facts.Remembered, facts.TurnStored)
    ]
    state: CallState = "committed" if committed and not call.dropped else "undone"
    stopped = facts.Stopped((), "rewound") if log.ledger.rewinding else facts.Stopped(())
    own.append(facts.Committed(()) if state == "committed" else stopped)
    if not log.ledger.resolved and log.ledger.to_undo(call.key):
        state, own = "nested", [own[0], facts.Inside((), log.journals[0].id, began.token)]
    header = CallHeader(
        id=began.id,
        agent=began.agent,
        conversation=began.conversation,
        state=state,
        updated=now,
        expires=now + store.keep_results_for,
    )
    return StoredCall(header, as_stored(store, own))


def _rewind_record(
    log: Log, store: DurableStore, call: CallEntry, committed: facts.Committed
) -> Iterator[StoredCall]:
    """Only the outermost of the calls that store a turn gets one, so no effect is in two."""
    calls, key = log.ledger.calls, call.key
    around = [calls[key[:size]].began for size in range(0, len(key), 3)]
    if any(began.conversation is not None and began.store is not None for began in around):
        return
    times = [it.started.rewind_for for it in details.standing(call) if it.started]
    if seconds := max(filter(None, times), default=0):
        header = CallHeader(
            id=rewind_id(call.began.token),
            agent=call.began.agent,
            conversation=call.began.conversation,
            state="rewindable",
            updated=committed.at,
            expires=committed.at + seconds,
        )
        own = [*log.ledger.facts_within(key, ()), facts.Committed((), at=committed.at)]
        yield StoredCall(header, as_stored(store, own))
