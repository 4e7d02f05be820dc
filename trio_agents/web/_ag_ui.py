"""The AG-UI protocol."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, Literal

import msgspec

from .._tools.approval import Allow, Answer, Decision, Deny
from .._vocabulary.json import dumps
from .._vocabulary.messages import InputPart, kind_of
from .._vocabulary.results import Rewound
from ._bodies import check
from ._conversations import Past
from ._failures import Refusal, bad_request
from ._ids import call_of, prompt_id, split_decision
from ._narrator import ProtocolNarrator, Told
from ._parts import UNFINISHED, VERDICTS, Part, Sources, Steering, Tool, Words, files_in, text_of
from ._questions import (
    NOT_FROM_USER,
    UNSUPPORTED_PART,
    Id,
    Question,
    Reply,
    attachment,
    user_message,
    without_context,
)
from ._status import Status
from ._transcript import Transcript

_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


def _part(part: object) -> InputPart:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {
            "type": "image" | "audio" | "video" | "document",
            "source": {"type": "data", "value": str(data), "mimeType": str(media_type)},
            **rest,
        }:
            about = rest.get("metadata")
            return attachment(data, media_type, isinstance(about, dict) and about.get("filename"))
    raise bad_request(UNSUPPORTED_PART)


def _parts(content: object) -> list[InputPart]:
    return [content] if isinstance(content, str) else [*map(_part, check(content, list))]


def _result_id(tool: str) -> str:
    return f"{tool}-result"


class _Approval(msgspec.Struct, forbid_unknown_fields=True):
    """A client that sends other arguments must not take the original ones for its own."""

    approved: bool
    reason: str = ""


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: Id
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    def decision(self) -> Decision:
        if self.status == "cancelled":
            return Deny()
        given = self.payload
        approval = check({"approved": given} if isinstance(given, bool) else given, _Approval)
        return Allow() if approval.approved else Deny(approval.reason)


class _ToolMessage(msgspec.Struct, rename="camel"):
    id: Id
    tool_call_id: Id
    content: Any = ""
    error: str | None = None

    def answer(self) -> Answer:
        if self.error:
            return Answer({"error": self.error})
        return Answer(self.content if isinstance(self.content, str) else _parts(self.content))


class AGUIBody(msgspec.Struct, rename="camel"):
    """Its `state` and `forwardedProps` are not read."""

    thread_id: Id
    run_id: Id
    messages: list[dict[str, Any]] = []
    resume: list[_Resume] | None = None
    tools: Any = None
    context: Any = None

    def question(self) -> Question | None:
        """Earlier messages come from the store, whatever the client says that they were."""
        if not self.messages or (last := self.messages[-1]).get("role") != "user":
            return None
        id = last.get("id")
        return Question(
            self.thread_id,
            user_message(_parts(last.get("content"))),
            id if isinstance(id, str) else "",
            self.run_id,
            "either" if id and isinstance(id, str) else "new",
            [it["id"] for it in self.messages[:-1] if isinstance(it.get("id"), str)],
            self.tools,
            self.context,
        )

    def _since_prompt(self) -> list[dict[str, Any]]:
        return [*takewhile(lambda it: it.get("role") != "user", reversed(self.messages))]

    def _results(self) -> list[_ToolMessage]:
        return [check(it, _ToolMessage) for it in self._since_prompt() if it.get("role") == "tool"]

    def reply(self) -> Reply:
        decisions: dict[str, tuple[str | None, Decision]] = {
            it.tool_call_id: (None, it.answer())
            for it in self._results()
            if it.id != _result_id(it.tool_call_id)
        }
        for entry in self.resume or ():
            tool, seal = split_decision(entry.interrupt_id)
            decisions[tool] = seal, entry.decision()
        if not decisions:
            raise bad_request(NOT_FROM_USER)
        return Reply(self.thread_id, call_of(next(reversed(decisions))), decisions)

    def narrator(self, reply: Reply | None = None) -> "AGUINarrator":
        if reply is None:
            return AGUINarrator(self, set(), {})
        known, results = {*reply.decisions}, {it.tool_call_id: it.id for it in self._results()}
        for message in self._since_prompt():
            calls = check(message.get("toolCalls") or [], list[dict[str, Any]])
            known.update(it["id"] for it in calls if isinstance(it.get("id"), str))
        return AGUINarrator(self, {it for it in known if call_of(it) == reply.call}, results)


def _content(parts: Sequence[InputPart]) -> str | list[dict[str, Any]]:
    return [*map(_content_part, parts)] if files_in(parts) else text_of(parts)


def _content_part(part: InputPart) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "url", "value": part.url}
    if part.data is not None:
        data = b64encode(part.data).decode()
        source = {"type": "data", "value": data, "mimeType": part.media_type}
    about = {"metadata": {"filename": part.name}} if part.name else {}
    return {"type": kind_of(part), "source": source, **about}


def _result(tool: Tool) -> dict[str, Any]:
    content = VERDICTS.get(tool.state) or _content(tool.result)
    status = "error" if tool.state == "denied" else tool.state
    return {
        "toolCallId": tool.id,
        "role": "tool",
        "content": content,
        "metadata": {"status": status},
    }


def _owner(tool: Tool) -> str:
    """The id of its round's first text, whether or not there is any."""
    return f"{call_of(tool.id)}-{tool.round}t0"


def _is_whole(part: Part) -> bool:
    return (
        part.is_whole if isinstance(part, Words) else not isinstance(part, Tool) or bool(part.call)
    )


def _messages(transcript: Transcript, parts: Iterable[Part]) -> Iterator[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    if transcript.prompt is not None:
        id = prompt_id(transcript.replaces or transcript.call)
        found[id] = {"role": "user", "content": _content(without_context(transcript.prompt))}
    for part in parts:
        match part:
            case Words():
                role = "assistant" if part.kind == "text" else "reasoning"
                found.setdefault(part.id, {}).update(role=role, content=part.text)
            case Steering():
                found[part.id] = {"role": "user", "content": _content(part.message.parts)}
            case Tool():
                function = {"name": part.name, "arguments": dumps(part.arguments or {}).decode()}
                calls = found.setdefault(_owner(part), {"role": "assistant"}).setdefault(
                    "toolCalls", []
                )
                calls.append({"id": part.id, "type": "function", "function": function})
                if part.state not in UNFINISHED:
                    found[_result_id(part.id)] = _result(part)
    return ({"id": id, **message} for id, message in found.items())


class AGUINarrator(ProtocolNarrator):
    """`results` has the ids of the client's messages for the tool calls that have one."""

    def __init__(self, body: AGUIBody, known: set[str], results: dict[str, str]) -> None:
        super().__init__(known, results.keys())
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._results = results
        self._is_out_of_date = False

    def begin(self, transcript: Transcript, rewound: Rewound | None, *, is_new: bool) -> None:
        self._is_out_of_date = not (is_new or self._known)
        super().begin(transcript, rewound, is_new=is_new)

    def _start(self) -> None:
        self._send({"type": "RUN_STARTED", **self._ids})

    # No event takes a message back, or says how much of one a client has, but a snapshot does.

    def needs_past(self) -> bool:
        if self.transcript.dropped and self._close_dropped():
            self._take_back()
        return self._is_out_of_date

    def _take_back(self) -> None:
        self._is_out_of_date = True

    def show_past(self, past: Past) -> None:
        live, self._is_out_of_date = self.transcript, False
        turns = [it for it in past.turns if isinstance(it, Transcript)]
        live.prompt = live.prompt or next((it.prompt for it in turns if it.call == live.call), None)
        earlier = [
            it
            for it in turns
            if it.call not in (live.call, live.replaces) and it.status.is_final and not it.replaces
        ]
        whole = [*filter(_is_whole, live.parts)]
        messages = [message for it in earlier for message in _messages(it, it.parts)]
        messages += _messages(live, whole)
        for part in whole:
            if isinstance(part, Words | Tool | Steering):
                if part in self._told:
                    self._close(part)
                has_result = isinstance(part, Tool) and part.state not in UNFINISHED
                state = part.state if isinstance(part, Tool) and has_result else None
                pieces = len(part.pieces) if isinstance(part, Words) else 0
                self._told[part] = Told(pieces, True, has_result, state)
        # A client keeps its own order, and its own reasoning if a snapshot has none. So first
        # it is left with one of these messages, or with none.
        reasoning = [it | {"id": "-"} for it in messages if it["role"] == "reasoning"][:1]
        self._send({"type": "MESSAGES_SNAPSHOT", "messages": reasoning})
        self._send({"type": "MESSAGES_SNAPSHOT", "messages": messages})

    def _round_edge(self, number: int, starts: bool) -> None:
        kind = "STEP_STARTED" if starts else "STEP_FINISHED"
        self._send({"type": kind, "stepName": f"round {number}"})

    def _words_edge(self, words: Words, starts: bool) -> None:
        id = words.id
        if words.kind == "text" and starts:
            self._send({"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"})
        elif words.kind == "text":
            self._send({"type": "TEXT_MESSAGE_END", "messageId": id})
        elif starts:
            self._send({"type": "REASONING_START", "messageId": id})
            self._send({"type": "REASONING_MESSAGE_START", "messageId": id, "role": "reasoning"})
        else:
            self._send({"type": "REASONING_MESSAGE_END", "messageId": id})
            self._send({"type": "REASONING_END", "messageId": id})

    def _words_text(self, words: Words, text: str) -> None:
        name = "TEXT_MESSAGE_CONTENT" if words.kind == "text" else "REASONING_MESSAGE_CONTENT"
        self._send({"type": name, "messageId": words.id, "delta": text})

    def _steering(self, part: Steering) -> None:
        self._send({"type": "TEXT_MESSAGE_START", "messageId": part.id, "role": "user"})
        if text := part.message.text:
            self._send({"type": "TEXT_MESSAGE_CONTENT", "messageId": part.id, "delta": text})
        self._send({"type": "TEXT_MESSAGE_END", "messageId": part.id})

    def _sources(self, part: Sources) -> None:
        parent = {"parent": part.parent.id} if part.parent else {}
        self._aside("sources", {"sources": part.passages, **parent})

    def _tool_start(self, tool: Tool) -> None:
        names = {"toolCallId": tool.id, "toolCallName": tool.name, "parentMessageId": _owner(tool)}
        self._send({"type": "TOOL_CALL_START", **names})

    def _tool_arguments(self, tool: Tool, text: str) -> None:
        self._send({"type": "TOOL_CALL_ARGS", "toolCallId": tool.id, "delta": text})

    def _tool_whole(self, tool: Tool) -> None:
        self._send({"type": "TOOL_CALL_END", "toolCallId": tool.id})

    def _tool_result(self, tool: Tool) -> None:
        """One with the same id takes the place of the last, so an undone call looks undone."""
        id = self._results.get(tool.id) or _result_id(tool.id)
        self._send({"type": "TOOL_CALL_RESULT", "messageId": id, **_result(tool)})

    def _aside(self, name: str, value: dict[str, Any], keep_as: str | None = None) -> None:
        self._send({"type": "CUSTOM", "name": name, "value": value})

    def _pause(self, waiting: list[Tool]) -> None:
        until = datetime.fromtimestamp(self.transcript.status.until or 0, UTC).isoformat()
        interrupts = [
            {
                "id": it.decision_id,
                "reason": "tool_call",
                "message": f"Allow {it.name}?",
                "toolCallId": it.id,
                "responseSchema": _APPROVAL_SCHEMA,
                **({"expiresAt": until} if self.transcript.status.until else {}),
            }
            for it in waiting
            if it.wait and it.wait.need == "approval"
        ]
        outcome: dict[str, Any] = {"type": "interrupt", "interrupts": interrupts}
        if not interrupts:
            outcome = {"type": "success", "pendingToolCallIds": [it.id for it in waiting]}
        self._send({"type": "RUN_FINISHED", **self._ids, "outcome": outcome})

    def _finish(self, outcome: Status | Refusal) -> None:
        if isinstance(outcome, Refusal):
            return self._send({"type": "RUN_ERROR", "message": str(outcome), "code": outcome.code})
        more: dict[str, Any] = {}
        if outcome.state == "stopped":
            more["outcome"] = {"type": "cancelled"}
        elif (result := self.transcript.result) and not isinstance(result.output, str | None):
            more["result"] = result.output
        self._send({"type": "RUN_FINISHED", **self._ids, **more})
