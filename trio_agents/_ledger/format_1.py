"""Reads a call as releases up to 0.2.0 stored it, into facts.

Its journal maps keys to fields, and each of its steps adds or replaces some:

    "0"      A call: the outermost one that was journaled, and then those inside it.
    "0/2"    Its second round. The fields named by numbers are the parts of the response.
    "0/2.1"  The tool call at position 1 of that round.

A call that had committed has no journal, but its result.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from .._vocabulary.errors import FormatError
from .._vocabulary.json import loads
from .._vocabulary.messages import (
    AssistantMessage,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
)
from .._vocabulary.requests import Usage
from .._vocabulary.results import Content
from .._vocabulary.serialise import message_from_data, message_to_data
from . import facts
from .entries import EffectState
from .facts import Fact, Key
from .ledger import Ledger
from .values import Failure, Returned, Value

Entry = dict[str, Any]


class CallRow(NamedTuple):
    id: str
    agent: str | None
    conversation: str | None
    fingerprint: str
    attempt: int
    state: str
    owner: int | None
    claim: int
    updated: float
    expires: float
    result: str | None


def convert(row: CallRow, steps: Sequence[str]) -> Ledger:
    """Raises `FormatError` if it is damaged."""
    try:
        entries: dict[str, Entry] = {}
        for step in steps:
            for key, fields in loads(step).items():
                entries.setdefault(key, {}).update(fields)
        found = _Journal(row, entries).facts() if entries else _without_journal(row)
        return Ledger.replay([replace(fact, at=row.updated) for fact in found])
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the journal of call {row.id!r} is damaged: {error!r}") from error


def _token(id: str, attempt: int) -> str:
    return hashlib.sha256(f"{id}:{attempt}".encode()).hexdigest()[:24]


def _began(row: CallRow, key: Key = ()) -> facts.Began:
    return facts.Began(
        *(key, row.id, _token(row.id, row.attempt), f"{row.id}:{row.attempt}", row.agent),
        conversation=row.conversation,
        store=0,
        lasting=True,
        has_id=True,
        attempt=row.attempt,
        fingerprint=row.fingerprint,
    )


def _message(data: Any) -> Any:
    return message_from_data(data)


def _part(data: Any) -> Any:
    part = _message({**message_to_data(AssistantMessage(())), "parts": [data]}).parts[0]
    if type(part) is ToolCall and not (isinstance(part.id, str) and isinstance(part.name, str)):
        raise TypeError("a tool call's name or id is not text")
    return part


def _decided(key: Key, data: Entry) -> facts.Decided:
    if not data["allow"]:
        return facts.Decided(key, "deny", reason=data["reason"])
    return facts.Decided(key, "edit" if "arguments" in data else "allow", data.get("arguments"))


def _without_journal(row: CallRow) -> Iterator[Fact]:
    if row.state == "committed" and row.result is None:
        return  # It was deleted with its conversation.
    yield _began(row)
    yield facts.JournaledIn((), 0)
    result = loads(row.result) if row.result else {}
    if row.state == "committed":
        yield from _of_result(result)
        yield facts.Committed(())
    elif "inside" in result:
        yield facts.Inside((), result["inside"], _token(row.id, row.attempt))
    elif row.state != "running":
        yield facts.Stopped(())


def _of_result(result: Entry) -> Iterator[Fact]:
    prompt, *messages = map(_message, result["messages"])
    executions = [(_message(it["message"]), it) for it in result["executions"]]
    yield facts.Prompted((), prompt)
    number = position = 0
    for message in messages:
        if type(message) is AssistantMessage:
            number, position, calls = number + 1, 0, message.tool_calls
            yield from _whole_round((number,), message)
            continue
        assert type(message) is ToolResultMessage
        key, request, position = (number, position), calls[position], position + 1
        if (decision := result.get("decisions", {}).get(request.id)) is not None:
            yield from (facts.Waiting(key, request, 0), _decided(key, decision))
        if executions and executions[0][0].call_id == message.call_id:
            execution = executions.pop(0)[1]
            yield facts.ToolStarted(
                key, "", _part(execution["call"]), read_only=message.status != "ok"
            )
            value = Returned.from_stored({"plain": execution.get("result")})
            yield facts.ToolEnded(key, "returned", value)
            yield facts.ToolAnswered(key, message)
    sources = [
        Content(text, source=source, score=score, metadata=metadata, id=id)
        for text, source, score, metadata, id in result["sources"]
    ]
    yield facts.Retrieved((), tuple(sources))
    yield facts.Spent((), Usage(*result["usage"]))
    yield facts.Answered((), result["finish_reason"])


def _whole_round(key: Key, message: AssistantMessage) -> Iterator[Fact]:
    yield facts.Asked(key)
    yield facts.Responded(key, message, "tool_calls" if message.tool_calls else "stop")
    yield facts.Delivered(key, len(message.text))
    yield facts.RoundEnded(key)


class _Journal:
    """First what each call asked for and started, then the tools' ends in order, then undos."""

    def __init__(self, row: CallRow, entries: dict[str, Entry]) -> None:
        self._row, self._entries = row, entries
        self._runs: list[tuple[Key, Entry]] = []
        self._inside: dict[str | None, list[str]] = {}
        self._rounds: dict[str, list[int]] = {}
        for name, entry in entries.items():
            page, _, rest = name.partition("/")
            if not rest:
                self._inside.setdefault(entry["inside"], []).append(page)
            elif "." not in rest:
                self._rounds.setdefault(page, []).append(int(rest))

    def facts(self) -> Iterator[Fact]:
        row, outermost = self._row, self._inside[None]
        if self._entries["0"]["id"] == row.id:
            yield from self._call("0", ())
            outermost = outermost[1:]
        else:  # A pipeline, or a call on another store.
            yield facts.Began((), row.id, _token(row.id, row.attempt))
        for position, page in enumerate(outermost):
            yield from self._call(page, (0, 0, position))
        yield facts.JournaledIn((), 0)
        started = [(key, entry) for key, entry in self._runs if entry.get("started")]
        for key, entry in sorted(started, key=lambda it: it[1].get("order", 0)):
            yield from _ended(key, entry)
        for key, entry in self._runs:
            if "message" in entry:
                yield facts.ToolAnswered(key, _message(entry["message"]))
        for key, entry in started:
            yield from self._undone(key, entry)
        if row.state == "parked":
            yield facts.Parked((), row.expires)
        elif row.state != "running":
            yield facts.Stopped((), "failed")

    def _call(self, page: str, key: Key, *, is_kept: bool = True) -> Iterator[Fact]:
        entry = self._entries[page]
        record = CallRow(*entry["record"]) if "record" in entry else None
        began = _began(record or self._row._replace(id=entry["id"]), key)
        is_lost = entry["conversation"] is not None and not entry["stores_turn"]
        yield replace(
            began,
            agent=entry["name"],
            parent_id=entry["parent_id"],
            conversation=entry["conversation"],
            store=None if is_lost else 0,
            has_id=bool(record) if key else entry["resumable"],
            fingerprint=began.fingerprint if record or not key else "",
            history=entry["history"],
            dependencies="call" if entry["has_dependencies"] else "none",
        )
        yield facts.Prompted(key, entry["prompt"] and _message(entry["prompt"]))
        last, known = max(self._rounds.get(page, [0])), len(self._runs)
        for number in range(1, last + 1):
            yield from self._round(page, (*key, number))
            if number < last or key:
                yield facts.RoundEnded((*key, number), f"{page}/{number}" not in self._entries)
        yield facts.Spent(key, Usage(*entry.get("usage", ())))
        if self._row.state == "unsettled":
            yield facts.TurnStored(key, True)
        if key:
            was_undone = any(
                it.get("dropped") and it["effect"] == "undone" for _, it in self._runs[known:]
            )
            turn = loads(record.result or "")["messages"] if record else entry.get("turn")
            yield from _end_of_inner(key, last, turn, is_kept and not was_undone)

    def _round(self, page: str, key: Key) -> Iterator[Fact]:
        yield facts.Asked(key)
        if (entry := self._entries.get(name := f"{page}/{key[-1]}")) is None:
            return
        parts = [(data := entry[str(at)]) and _part(data) for at in range(entry["parts"])]
        calls = [part for part in parts if part is None or type(part) is ToolCall]
        if entry["whole"]:
            message = AssistantMessage(parts, provider=entry["provider"])
            yield facts.Responded(key, message, "tool_calls" if calls else "paused")
        else:
            kept = [
                it
                for it in parts
                if type(it) is Text or (type(it) is Thinking and (it.signature or it.extra))
            ]
            yield facts.Responding(key, 0, AssistantMessage(kept, provider=entry["provider"]))
        yield facts.Delivered(key, max(entry.get("received", 0), 0))
        for position, request in enumerate(calls):
            if request is not None and (tool := self._entries.get(f"{name}.{position}")):
                if not entry["whole"]:
                    yield facts.ToolRequested((*key, position), request)
                yield from self._tool(f"{name}.{position}", (*key, position), request, tool)

    def _tool(self, name: str, key: Key, request: ToolCall, entry: Entry) -> Iterator[Fact]:
        page = self._entries[name.partition("/")[0]]
        self._runs.append((key, entry))
        if entry.get("effect") not in (None, *get_args(EffectState)):
            raise ValueError(f"an effect is {entry['effect']!r}")
        if "parked_until" in entry:
            yield facts.Waiting(key, request, entry["parked_until"], page["name"])
        if "decision" in entry:
            yield _decided(key, entry["decision"])
        if entry.get("started") or entry.get("effect"):
            entry["started"], ran_as = True, _part(entry["call"])
            yield facts.ToolStarted(
                *(key, entry["key"], None if ran_as.arguments == request.arguments else ran_as),
                agent=page["name"],
                dependencies="call" if page["has_dependencies"] else "none",
                arguments=Value.from_stored({"plain": ran_as.arguments}),
                compensator=entry["compensator"],
            )
        for position, inner in enumerate(self._inside.get(name, ())):
            yield from self._call(inner, (*key, position), is_kept=entry.get("returned", False))

    def _undone(self, key: Key, entry: Entry) -> Iterator[Fact]:
        if "message" in entry and not entry.get("returned"):
            yield facts.Stopped(key, "failed")
        if (effect := entry.get("effect")) == "undone":
            yield facts.UndoEnded(key)
        elif effect == "undo_failed" or (effect and self._row.state == "unsettled"):
            yield facts.UndoEnded(key, Failure("Exception", entry.get("error") or "it was cut off"))


def _ended(key: Key, entry: Entry) -> Iterator[Fact]:
    if entry.get("returned"):
        form = (
            {"plain": entry["result"]} if "result" in entry else {"lost": "JSON could not hold it"}
        )
        yield facts.ToolEnded(key, "returned", Returned.from_stored(form))
    elif "order" in entry:
        did_nothing = entry["compensator"] and not entry.get("effect")
        error = Failure("Exception", entry.get("error", ""))
        is_cut = error.text.startswith(("Cancelled", "CallStoppedError"))
        outcome: Any = "did_nothing" if did_nothing else "interrupted" if is_cut else "failed"
        yield facts.ToolEnded(key, outcome, None, error)


def _end_of_inner(key: Key, last: int, turn: list[Any] | None, is_kept: bool) -> Iterator[Fact]:
    answer: Message | None = _message(turn[-1]) if turn else None
    if is_kept and type(answer) is AssistantMessage:
        yield from _whole_round((*key, last + 1), answer)
        yield facts.Answered(key, "interrupted" if answer.interrupted else "stop")
    else:
        yield facts.Answered(key, "interrupted") if is_kept else facts.Stopped(key, "failed")
