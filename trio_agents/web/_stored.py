"""Transcripts from what a store has: turns, and the records of calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .._ledger.records import CallRecord, ToolRecord
from .._ledger.storing import converter_for
from .._vocabulary.messages import (
    AssistantMessage,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from .._vocabulary.results import Content
from ..stores._protocol import Turn
from . import _status
from ._approvals import waits
from ._parts import UNFINISHED, UNSETTLED, Tool
from ._status import Status
from ._transcript import Transcript


def call_of_turn(turn: Turn) -> str:
    """A turn that came from outside goes by its own id."""
    return str(turn.details.get("call", turn.id))


def from_turn(turn: Turn) -> Transcript:
    transcript, details = _replayed(call_of_turn(turn), turn.messages, turn.details), turn.details
    transcript.status, transcript.is_stored = _status.of_details(details), True
    tools = transcript.tools
    if "ended" not in details:  # Only its messages tell.
        is_cut = any(isinstance(it, AssistantMessage) and it.interrupted for it in turn.messages)
        if is_cut or any(it.state in ("undone", "interrupted", *UNSETTLED) for it in tools):
            transcript.status = Status("stopped", _status.STOPPED)
    elif not any(it.stands and it.state in UNSETTLED for it in tools):
        _mark_resolved(transcript)
    return transcript


def before_answer(turn: Turn, call: str) -> Transcript:
    """What stays of a turn whose answer `call` asks for again."""
    messages = list(turn.messages)
    while messages and isinstance(last := messages[-1], AssistantMessage) and not last.tool_calls:
        messages.pop()
    transcript = _replayed(call, messages, turn.details)
    transcript.replaces = call_of_turn(turn)
    if transcript.tools:
        transcript.next_round()
    return transcript


def _replayed(call: str, messages: Sequence[Message], details: Mapping[str, Any]) -> Transcript:
    transcript, round_is_used = Transcript(call), False
    transcript.at = details.get("at")
    inner, sources = defaultdict(list), dict(details.get("sources", {}))
    for it in details.get("inner", ()):
        inner[it["in"]].append(it)

    def add_sources(id: str, parent: Tool | None) -> None:
        transcript.add_sources(
            [converter_for(Content).load(it) for it in sources.pop(id, ())], parent
        )

    def add_tool(request: ToolCall, parent: Tool | None) -> Tool:
        tool = transcript.complete(request, parent)
        tool.stands = request.id in details.get("stands", ())
        add_sources(request.id, tool)
        for it in inner.pop(request.id, ()):
            result = ToolResultMessage(it["id"], it["name"], it["text"].split("\n\n"), it["status"])
            add_tool(ToolCall(it["id"], it["name"], it["arguments"]), tool).answer(result)
        return tool

    add_sources("", None)
    asked: dict[str, Tool] = {}
    for message in messages:
        if round_is_used and not isinstance(message, ToolResultMessage):
            transcript.next_round()
            round_is_used = False
        match message:
            case UserMessage() if transcript.prompt is None and transcript.round == 1:
                transcript.prompt = message
            case UserMessage():
                transcript.steer(message)
            case AssistantMessage(parts):
                for part in parts:
                    if isinstance(part, Text | Thinking):
                        transcript.write("text" if type(part) is Text else "thinking", part.text)
                    elif isinstance(part, ToolCall):
                        asked[part.id] = add_tool(part, None)
                transcript.end_words(is_cut=message.interrupted)
                transcript.cite(message)
                round_is_used = True
            case ToolResultMessage(id) if id in asked:
                asked[id].answer(message)
    return transcript


def _mark_resolved(transcript: Transcript) -> None:
    for tool in transcript.tools:
        if tool.state in UNSETTLED:
            tool.state, tool.stands = "resolved", False


def adopt(transcript: Transcript, record: CallRecord) -> None:
    """Correct a transcript by its call's record, which knows what no event tells."""
    transcript.status = status = _status.of_record(record)
    transcript.queued = () if status.is_final else record.queued
    if transcript.replaces is None:
        transcript.prompt = transcript.prompt or record.message
        transcript.at = transcript.at or next((it.at for it in record.timeline), None)
    waiting = {id(wait.tool): wait for wait in waits(record)}
    for known, tool in zip(record.tools, _counterparts(transcript, record.tools), strict=True):
        assert known.message is not None
        tool.call, tool.stands, tool.wait = known.call, known.stands, waiting.get(id(known))
        tool.is_incomplete = known.state == "action_failed"
        if tool.wait is not None:
            tool.state = "waiting"
        elif status.is_final or known.message.status not in ("interrupted", "in_doubt"):
            tool.answer(known.message)
            if record.stopped == "expired" and known.state == "not_run" and not known.decision:
                tool.state = "unanswered" if tool.state == "interrupted" else tool.state
        else:
            tool.state = "requested" if known.state == "not_run" else "running"
        transcript.changed[tool] = None
    if record.state == "undone":
        _mark_resolved(transcript)
    if status.is_final:
        cut_off(transcript)


def cut_off(transcript: Transcript) -> None:
    """Its call is over, so nothing more will come of any tool."""
    for tool in transcript.tools:
        if tool.state in UNFINISHED:
            tool.state, tool.wait = "interrupted", None
            transcript.changed[tool] = None


def _counterparts(transcript: Transcript, records: Sequence[ToolRecord]) -> list[Tool]:
    """The nth record with a model's id is of the nth tool with it. Missing tools are added."""
    shown = defaultdict(list)
    for tool in reversed(transcript.tools):
        shown[tool.call and tool.call.id].append(tool)
    found = [shown[it.call.id].pop() if shown[it.call.id] else None for it in records]

    def counterpart(at: int) -> Tool:
        if (tool := found[at]) is None:
            # A record comes after those of the tools within it.
            outer = (n for n in range(at, len(records)) if records[n].call.id == records[at].inside)
            parent = next(map(counterpart, outer), None) if records[at].inside else None
            tool = found[at] = transcript.complete(records[at].call, parent)
        return tool

    return [counterpart(at) for at in range(len(records))]
