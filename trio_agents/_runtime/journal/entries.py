"""A call's journal as JSON. Stored data depends on every key that is written here.

The journal maps keys to fields, and each step adds or replaces some fields:

    "0"      A call: the outermost one that is journaled, and then those inside it.
    "0/2"    Its second round. The fields named by numbers are the parts of the response.
    "0/2.1"  The tool call at position 1 of that round.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from attrs import astuple, frozen

from ..._tools.approval import Allow, Decision, Deny, Edit
from ..._vocabulary.errors import FormatError, UsageError
from ..._vocabulary.json import dumps, loads
from ..._vocabulary.messages import AssistantMessage, AssistantPart, ToolCall, UserMessage
from ..._vocabulary.results import Result
from ..._vocabulary.serialise import message_from_data, message_to_data
from ...stores._database import Entries
from ...stores._tables import CallRow

_EMPTY = message_to_data(AssistantMessage(()))


@contextmanager
def reading(call_id: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the journal of call {call_id!r} is damaged: {error!r}") from error


def part_to_data(part: AssistantPart) -> Any:
    return message_to_data(AssistantMessage([part]))["parts"][0]


def part_from_data(data: Any) -> Any:
    message: Any = message_from_data({**_EMPTY, "parts": [data]})
    if type(part := message.parts[0]) is ToolCall and (
        not isinstance(part.name, str) or isinstance(part.id, dict | list)
    ):
        raise TypeError("a tool call's name or id is not text")
    return part


def as_json(value: object) -> dict[str, Any]:
    """The field `result`, or no field for a value that JSON cannot hold."""
    try:
        return {"result": value if type(value) is str else loads(dumps(value))}
    except Exception:
        return {}


def fingerprint(prompt: UserMessage, conversation: str | None) -> str:
    return hashlib.sha256(dumps([message_to_data(prompt), conversation])).hexdigest()


def decision_to_data(decision: Decision | bool) -> dict[str, Any]:
    match decision:
        case Allow() | True:
            return {"allow": True}
        case Edit(arguments):
            return {"allow": True, "arguments": arguments}
        case Deny() | False:
            return {"allow": False, "reason": decision.reason if decision else ""}
    raise UsageError(f"a decision is Allow, Edit or Deny, not {decision!r}")


def decision_from_data(data: dict[str, Any]) -> Decision:
    if not data["allow"]:
        return Deny(data["reason"])
    return Edit(data["arguments"]) if "arguments" in data else Allow()


def last_decisions(entries: Entries) -> dict[str, Any]:
    """Those of the latest round that has any, by the tool call's id."""
    rounds: dict[int, dict[str, Any]] = {}
    for key, entry in tool_entries(entries):
        if "decision" in entry:
            number = int(key.partition("/")[2].partition(".")[0])
            rounds.setdefault(number, {})[entry["call"]["id"]] = entry["decision"]
    return rounds[max(rounds)] if rounds else {}


def result_to_json(result: Result[Any], decisions: dict[str, Any]) -> str:
    messages = [message_to_data(message) for message in result.messages]
    executions = [
        {
            "call": part_to_data(it.call),
            "message": message_to_data(it.message),
            **as_json(it.result),
        }
        for it in result.tool_executions
    ]
    sources = [[it.text, it.source, it.score, it.metadata, it.id] for it in result.sources]
    return dumps(
        {
            "text": result.output if result.finish_reason == "interrupted" else None,
            "usage": astuple(result.usage),
            "messages": messages,
            "finish_reason": result.finish_reason,
            "executions": executions,
            "sources": sources,
            "decisions": decisions,
        }
    ).decode()


def tool_entries(entries: Entries) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((key, entry) for key, entry in entries.items() if "." in key)


ToolState = Literal[
    "awaiting_approval",
    "not_run",
    "started",
    "ran",
    "standing",
    "in_doubt",
    "undone",
    "undo_failed",
]


@frozen
class ToolRecord:
    """A tool call as the journal has it. `result` is plain JSON.

    Only a tool with a compensator is `standing`, `in_doubt`, `undone` or `undo_failed`. While
    its call is live, `in_doubt` means that it is still running.
    """

    call: ToolCall
    state: ToolState
    idempotency_key: str | None = None
    compensator: str | None = None
    result: Any = None
    error: str | None = None


@frozen
class CallRecord:
    """A call as the journal has it. Times are Unix times.

    `state` is one of these:

    - `running`: a live process works on it.
    - `dead`: its process has gone, and the next recovery undoes it.
    - `resumable`: its process has gone, and it may be resumed until it `expires`.
    - `parked`: it awaits approval until it `expires`.
    - `unsettled`: something of it is in doubt or failed to undo, and someone must resolve it.
    - `committed`, `undone`: it is over.
    """

    id: str
    state: Literal["running", "dead", "resumable", "parked", "unsettled", "committed", "undone"]
    agent: str | None
    conversation: str | None
    attempt: int
    updated: float
    expires: float | None
    tools: Sequence[ToolRecord]

    @property
    def unsettled(self) -> list[ToolRecord]:
        """The effects that have not been undone."""
        return [it for it in self.tools if it.state in ("standing", "in_doubt", "undo_failed")]


def awaits_approval(entry: dict[str, Any]) -> bool:
    return "parked_until" in entry and not entry.get("started") and "message" not in entry


def _tool_record(entry: dict[str, Any]) -> ToolRecord:
    state: ToolState = "not_run"
    if entry.get("effect"):
        state = entry["effect"]
    elif entry.get("started"):
        state = "ran" if "message" in entry or entry.get("returned") else "started"
    elif awaits_approval(entry) and "decision" not in entry:
        state = "awaiting_approval"
    details = [entry.get(name) for name in ("key", "compensator", "result", "error")]
    if type(call := part_from_data(entry["call"])) is not ToolCall:
        raise TypeError("a tool's entry holds no tool call")
    return ToolRecord(call, state, *details)


def state_of(row: CallRow, live: bool, now: float) -> Any:
    if live:
        return "running"
    if row.state in ("unsettled", "committed", "undone"):
        return row.state
    if row.state == "undoing" or row.expires <= now:
        return "dead"
    return "parked" if row.state == "parked" else "resumable"


def call_record(row: CallRow, state: Any, entries: Entries) -> CallRecord:
    tools = [_tool_record(entry) for _, entry in tool_entries(entries)]
    expires = row.expires if state in ("parked", "resumable") else None
    return CallRecord(
        row.id, state, row.agent, row.conversation, row.attempt, row.updated, expires, tools
    )
