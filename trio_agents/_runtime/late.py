"""Results that a worker gets after another has taken it for dead.

It may no longer write to the call's record, so it leaves them in a record of their own. Recovery
holds that against the call's, and undoes each effect for which the call does not answer.
"""

from contextlib import suppress

import trio

from .._ledger import facts
from .._ledger.entries import RunEntry
from .._ledger.ledger import Ledger
from .._ledger.records import RecordState
from .._vocabulary.errors import ClaimLostError
from ..stores._protocol import Change, Lease, StoredCall
from .journal import Journal, as_stored
from .log import Log

MARK = "/late-"  # In the id of such a record, after that of its call.
_OF_A_RUN = (facts.ToolStarted, facts.Remembered, facts.ToolEnded)


async def leave_results(log: Log) -> None:
    journal, ledger = log.journals[0], log.ledger
    unwritten = {it.key for it in ledger.facts[journal.written :] if type(it) is facts.ToolEnded}
    runs = [run for run in ledger.runs_under(()) if run.key in unwritten]
    if not (late := {run.key for run in runs if run.is_unsettled}):
        return
    kept = Ledger()
    for fact in ledger.facts:
        if type(fact) in _OF_A_RUN and fact.key not in late:
            continue
        if type(fact) in (
            *_OF_A_RUN,
            facts.Began,
            facts.JournaledIn,
            facts.Asked,
            facts.Responded,
            facts.ToolRequested,
        ):
            kept.apply(fact)
    kept.apply(facts.CameLate((), journal.id))
    kept.apply(facts.Stopped((), "crashed"))
    record = Journal(
        journal.store, f"{journal.id}{MARK}{log.lease.token[:12]}", journal.agent, None
    )
    call = StoredCall(record.header("undoing", kept), as_stored(journal.store, kept.facts))
    change, lease = Change(call=call, then="release"), Lease()
    with trio.CancelScope(shield=True), suppress(ClaimLostError):
        try:
            await journal.store.write(lease, change, log.seconds)
        except Exception:
            await journal.store.write_later(lease, change)


def twin_of(run: RunEntry, original: Ledger) -> RunEntry | None:
    """The run of the call's own record that has the same idempotency key."""
    key = run.started and run.started.idempotency_key
    runs = original.runs_under(()) if original.calls else ()
    return next((it for it in runs if it.started and it.started.idempotency_key == key), None)


def must_wait(late: Ledger, state: RecordState, original: Ledger) -> bool:
    """Whether the call may yet run one of these tools again, and so take its effect as its own."""
    twins = [(run, twin_of(run, original)) for run in late.to_undo()]
    # A run with no result tells a call that nobody works on nothing that it does not know.
    return any(
        state == "running" or (run.returned and state in ("parked", "resumable"))
        for run, twin in twins
        if twin and twin.effect == "in_doubt"
    )
