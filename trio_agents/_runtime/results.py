"""What callers are given of a call, read from its ledger."""

from typing import Any

from .._ledger import details, history
from .._ledger.entries import CallEntry
from .._vocabulary.listening import Observer
from .._vocabulary.requests import Usage
from .._vocabulary.results import Outcome, Result
from .log import Log


def result(log: Log, call: CallEntry, output: Any, usage: Usage) -> Result[Any]:
    """Of a call that has its answer."""
    assert call.answered is not None
    return Result(
        output,
        usage,
        tuple(history.turn(call)),
        call.answered.finish_reason,
        tuple([log.execution(run) for run in call.own_runs() if run.started or run.message]),
        call.sources,
        agent=call.agent,
        call_id=call.began.id,
    )


def result_so_far(log: Log, call: CallEntry, observer: Observer) -> Result[Any]:
    """Of a call that is kept before its end. The output is the text that was delivered."""
    return result(log, call, history.text_delivered(call), observer.usage)


def nothing(observer: Observer) -> Result[Any]:
    """Of work that has no output or turn of its own."""
    return Result(None, observer.usage, (), "stop", call_id=observer.invocation.id)


def outcome(log: Log, call: CallEntry | None, usage: Usage, committed: bool = False) -> Outcome:
    if call is None:
        return Outcome((), usage, (), (), committed)
    runs = list(call.runs_within())
    return Outcome(
        tuple(history.turn(call)),
        usage,
        tuple([log.execution(run) for run in runs if details.is_undone(run)]),
        tuple([log.execution(run) for run in runs if details.stands(run)]),
        committed,
    )
