"""What stands of a call, and what is kept with its turn beside the messages.

Stored data depends on these keys of a turn's details. Each is left out where it would be empty.

    call      The call's id.
    at        When it began.
    ended     "committed", "interrupted", "parked", or the reason why it was stopped.
    open      Whether the call is not over, so that this turn will be replaced.
    error     The class of the error that ended it, and that error's HTTP status.
    agent     The agent that had the call at its end, if there was a handoff.
    stands    The ids of the tool calls that still have effect.
    inner     The tool calls of inner calls, each with its result and the id of the one around it.
    sources   The passages that it retrieved or cited, under the id of that tool call or under "".
    summary   The id of a turn, and a summary of the conversation up to its end.
"""

from collections.abc import Iterator
from typing import Any

from .._vocabulary.citations import cited_numbers
from .._vocabulary.messages import ToolCall, ToolResultMessage
from .._vocabulary.passages import passages_in
from .._vocabulary.results import NO_PASSAGE, Content, ToolExecution
from .entries import CallEntry, RunEntry
from .history import opening, true_result
from .values import Failure


def is_undone(run: RunEntry) -> bool:
    return not run.is_replaced and (
        run.effect == "undone" or (run.effect is None and run.action == "dropped")
    )


def stands(run: RunEntry) -> bool:
    """Whether it may have changed something, and that has not been taken back."""
    started = run.started
    if started is None or started.read_only or run.is_replaced:
        return False
    if started.compensator is not None and run.effect is not None:
        return run.effect != "undone"
    if run.ended is not None and run.ended.outcome in ("not_started", "did_nothing"):
        return False
    if started.commit_action is not None:
        return run.returned and run.action != "dropped"
    return not started.delegates or (started.compensator is not None and run.returned)


def standing(call: CallEntry) -> Iterator[RunEntry]:
    """All that stands within a call. A `read_only` tool's inner calls count all the same."""
    return filter(stands, call.runs_within())


def turn_details(call: CallEntry, ended: str, error: Failure | None, *, settled: bool) -> Any:
    """If it is `settled`, someone has seen to what could not be undone."""
    details: dict[str, Any] = dict(call.reopened.details) if call.reopened else {}
    details.pop("error", None)
    inner, sources = [], {"": _own_sources(call)} if call.sources else {}
    for outer in call.runs_within():
        for inside in outer.calls:
            if inside.sources:
                sources[outer.request.id] = _own_sources(inside)
            inner += [_inner(run, outer, inside) for run in inside.own_runs()]
    found = {
        "call": details.get("call", call.began.id),
        "at": details.get("at", call.began.at),
        "ended": ended,
        "open": ended == "parked",
        "error": error and [error.kind, error.status],
        "agent": call.agent if call.agent != call.began.agent else None,
        "stands": [it.request.id for it in standing(call) if not (settled and it.is_unsettled)],
        "inner": inner,
        "sources": details.get("sources", {})
        | {id: [*map(_source, it)] for id, it in sources.items()},
        "summary": call.summary and [call.summary.turn, call.summary.text],
    }
    return details | {key: value for key, value in found.items() if value}


def _own_sources(call: CallEntry) -> list[Content]:
    """Earlier turns' passages are left out unless it cites them, or each turn would store all."""
    if call.augmented is not None:
        return list(call.sources)
    found = passages_in([*opening(call), *[it.message for it in call.own_runs() if it.message]])
    said = "\n".join([round.message().text for round in call.rounds])
    own = {n for n, it in enumerate(found, 1) if it != NO_PASSAGE}
    own.update(cited_numbers(said, len(call.sources)))
    return [it if n in own else NO_PASSAGE for n, it in enumerate(call.sources, 1)]


def _inner(run: RunEntry, outer: RunEntry, call: CallEntry) -> dict[str, Any]:
    result = true_result(run)
    return {
        "in": outer.request.id,
        "agent": call.agent,
        "id": run.request.id,
        "name": run.ran_as.name,
        "arguments": run.ran_as.arguments,
        "status": "waiting" if run.awaits_decision and not call.dropped else result.status,
        "text": result.text,
    }


def _source(content: Content) -> Any:
    from .storing import converter_for

    return converter_for(Content).dump(content)


def inner_executions(details: Any) -> list[ToolExecution]:
    return [
        ToolExecution(
            ToolCall(it["id"], it["name"], it["arguments"]),
            ToolResultMessage(it["id"], it["name"], it["text"], it["status"]),
        )
        for it in details.get("inner", ())
    ]
