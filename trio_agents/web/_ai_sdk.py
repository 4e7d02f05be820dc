"""The Vercel AI SDK's UI messages, and their stream."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec

from .._tools.approval import Allow, Answer, Decision, Deny
from .._vocabulary.json import loads
from .._vocabulary.messages import InputPart
from ._bodies import check
from ._conversations import Note, Past
from ._failures import Refusal, bad_request
from ._ids import call_of, prompt_id, split_decision
from ._narrator import ProtocolNarrator
from ._parts import RoundStart, Sources, Steering, Tool, Words, files_in, url_of
from ._questions import (
    NOT_FROM_USER,
    UNSUPPORTED_PART,
    Id,
    Question,
    Reply,
    from_data_url,
    user_message,
    without_context,
)
from ._status import Status
from ._transcript import Transcript

_BLOCKS = {"text": "text", "thinking": "reasoning"}
_FINISH_REASONS = {"stop": "stop", "length": "length", "content_filter": "content-filter"}


def _part(part: object) -> InputPart:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "file", "url": str(url), "mediaType": str(media_type), **rest}:
            return from_data_url(url, media_type, rest.get("filename"))
    raise bad_request(UNSUPPORTED_PART)


class _Approval(msgspec.Struct):
    id: Id
    approved: bool | None = None
    reason: str | None = None


class _ToolPart(msgspec.Struct, rename="camel"):
    """A tool call as the client has it. One that is not `provider_executed` is for it to run."""

    tool_call_id: Id
    state: str
    provider_executed: bool | None = None
    approval: _Approval | None = None
    output: Any = None
    error_text: str = ""

    @property
    def has_own_result(self) -> bool:
        return self.state in ("output-available", "output-error") and not self.provider_executed

    def decision(self) -> tuple[str | None, Decision] | None:
        if self.state == "approval-responded" and (it := self.approval):
            return split_decision(it.id)[1], Allow() if it.approved else Deny(it.reason or "")
        if self.has_own_result:
            has_failed = self.state == "output-error"
            return None, Answer({"error": self.error_text} if has_failed else self.output)
        return None


class AISDKBody(msgspec.Struct, rename="camel"):
    """`message` is how a client sends only the last one."""

    id: Id
    messages: list[dict[str, Any]] = []
    message: Any = None  # Beside `messages`, it is some field of the client's own.
    trigger: Any = None
    message_id: Any = None
    tools: Any = None
    context: Any = None

    def _last(self) -> dict[str, Any]:
        """Earlier messages come from the store, whatever the client says that they were."""
        alone = self.message if isinstance(self.message, dict) else {}
        return self.messages[-1] if self.messages else alone

    def question(self) -> Question | None:
        if (last := self._last()).get("role") != "user":
            return None
        message = user_message(map(_part, check(last.get("parts"), list)))
        id = last["id"] if isinstance(last.get("id"), str) else ""
        intent: Literal["new", "edit", "regenerate"] = "new"
        if self.trigger == "regenerate-message":
            intent = "regenerate"
        elif id and id == self.message_id:
            intent = "edit"
        return Question(self.id, message, id, "", intent, (), self.tools, self.context)

    def _parts(self) -> list[dict[str, Any]]:
        last = self._last()
        is_ours = last.get("role") == "assistant"
        return check(last.get("parts"), list[dict[str, Any]]) if is_ours else []

    def _tools(self) -> dict[str, _ToolPart]:
        tools = [check(it, _ToolPart) for it in self._parts() if "toolCallId" in it]
        return {it.tool_call_id: it for it in tools}

    def reply(self) -> Reply:
        decisions = {id: made for id, it in self._tools().items() if (made := it.decision())}
        if not decisions:
            raise bad_request(NOT_FROM_USER)
        return Reply(self.id, call_of(next(reversed(decisions))), decisions)

    def narrator(self, reply: Reply | None = None) -> "AISDKNarrator":
        if reply is None:
            return AISDKNarrator()
        sources = [it["sourceId"] for it in self._parts() if isinstance(it.get("sourceId"), str)]
        return AISDKNarrator(self._tools(), sources)


def _ui_parts(parts: Sequence[InputPart]) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": it}
        if isinstance(it, str)
        else {"type": "file", "mediaType": it.media_type, "url": url_of(it)}
        | ({"filename": it.name} if it.name else {})
        for it in parts
    ]


def _output(tool: Tool) -> object:
    """A result as the object or list that it was, for a component to render. Files are parts."""
    if files_in(tool.result):
        return _ui_parts(tool.result)
    text = tool.text
    try:
        return loads(text) if text.startswith(("{", "[")) else text
    except ValueError:
        return text


def _source_parts(part: Sources) -> Iterator[dict[str, Any]]:
    for number, it in enumerate(part.passages):
        about = it | ({"parent": part.parent.id} if part.parent else {})
        common = {
            "sourceId": f"{part.id}:{number}",
            "title": it["title"] or it["excerpt"][:100],
            "providerMetadata": {"trio_agents": about},
        }
        if it["url"]:
            yield {"type": "source-url", "url": it["url"], **common}
        else:
            yield {"type": "source-document", "mediaType": "text/plain", **common}


def _answer_parts(transcript: Transcript) -> Iterator[dict[str, Any]]:
    for part in transcript.parts:
        match part:
            case RoundStart():
                yield {"type": "step-start"}
            case Words():
                yield {"type": _BLOCKS[part.kind], "text": part.text, "state": "done"}
            case Steering():
                yield {"type": "data-steered", "data": {"parts": _ui_parts(part.message.parts)}}
            case Sources():
                yield from _source_parts(part)
            case Tool():
                end: dict[str, Any] = {"state": "output-error", "errorText": part.text}
                if part.state == "ok":
                    end = {"state": "output-available", "output": _output(part)}
                names = {"type": f"tool-{part.name}", "toolCallId": part.id}
                yield {**names, "input": part.arguments, "providerExecuted": True, **end}
    if failure := transcript.failure():
        name = failure.code if failure.code in ("stopped", "incomplete") else "failed"
        yield {"type": f"data-{name}", "id": name, "data": failure.as_json()}


def ui_messages(past: Past) -> list[dict[str, Any]]:
    """For a chat's `messages`. Of a call that is under way, resuming gives the answer."""
    messages: list[dict[str, Any]] = []
    replaced = {
        it.replaces for it in past.turns if isinstance(it, Transcript) and not it.status.is_final
    }
    for turn in past.turns:
        if isinstance(turn, Note):
            note = {"type": "data-rewound", "data": {"standing": turn.standing}}
            messages.append({"id": turn.id, "role": "assistant", "parts": [note]})
        elif not turn.replaces:
            if turn.prompt is not None:
                parts = _ui_parts(without_context(turn.prompt))
                messages.append({"id": prompt_id(turn.call), "role": "user", "parts": parts})
            if turn.status.is_final and turn.call not in replaced:
                parts = [*_answer_parts(turn)]
                messages.append({"id": turn.call, "role": "assistant", "parts": parts})
    return messages


class AISDKNarrator(ProtocolNarrator):
    """`tools` and `sources` are those in the message that the client goes on with."""

    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self, tools: Mapping[str, _ToolPart] = {}, sources: Sequence[str] = ()) -> None:
        ended = [id for id, it in tools.items() if it.state.startswith("output-")]
        known = {*tools, *[id.rpartition(":")[0] for id in sources]}
        super().__init__(known, {id for id in ended if not tools[id].has_own_result})
        self._theirs = tools

    def _start(self) -> None:
        self._send({"type": "start", "messageId": self.transcript.call})

    def _round_edge(self, number: int, starts: bool) -> None:
        self._send({"type": "start-step" if starts else "finish-step"})

    def _take_back(self) -> None:
        """That takes the whole step, so what is left of it is told again."""
        self._send({"type": "reset-step"})
        transcript = self.transcript
        kept = [it for it in transcript.parts if it.round == self._round and it in self._told]
        for part in kept[1:]:
            del self._told[part]
        transcript.changed = dict.fromkeys([*kept, *transcript.changed])

    def _words_edge(self, words: Words, starts: bool) -> None:
        kind = f"{_BLOCKS[words.kind]}-{'start' if starts else 'end'}"
        self._send({"type": kind, "id": words.id})

    def _words_text(self, words: Words, text: str) -> None:
        self._send({"type": f"{_BLOCKS[words.kind]}-delta", "id": words.id, "delta": text})

    def _steering(self, part: Steering) -> None:
        self._aside("steered", {"parts": _ui_parts(part.message.parts)}, part.id)

    def _sources(self, part: Sources) -> None:
        for source in _source_parts(part):
            self._send(source)

    def _of_tool(self, kind: str, tool: Tool, **fields: object) -> None:
        # Without the flag, the client would take the tool for one that it is to run.
        self._send({"type": kind, "toolCallId": tool.id, "providerExecuted": True, **fields})

    def _tool_start(self, tool: Tool) -> None:
        self._of_tool("tool-input-start", tool, toolName=tool.name)

    def _tool_arguments(self, tool: Tool, text: str) -> None:
        self._send({"type": "tool-input-delta", "toolCallId": tool.id, "inputTextDelta": text})

    def _tool_whole(self, tool: Tool) -> None:
        if tool.call is not None:
            self._of_tool("tool-input-available", tool, toolName=tool.name, input=tool.arguments)

    def _tool_result(self, tool: Tool) -> None:
        """A part that has an approval is valid only with the result that goes with that."""
        theirs = self._theirs.get(tool.id)
        if theirs is not None and (approval := theirs.approval) and not approval.approved:
            has_run = tool.has_started or tool.state in ("ok", "undone")
            if has_run or approval.approved is None:  # It was decided elsewhere.
                approval.approved = has_run
                response = {"approvalId": approval.id, "approved": has_run}
                reason = {} if has_run else {"reason": tool.text}
                self._send({"type": "tool-approval-response", **response, **reason})
            if not has_run:
                return self._send({"type": "tool-output-denied", "toolCallId": tool.id})
        if tool.state == "ok":
            self._of_tool("tool-output-available", tool, output=_output(tool))
        else:
            self._of_tool("tool-output-error", tool, errorText=tool.text)

    def _aside(self, name: str, value: dict[str, Any], keep_as: str | None = None) -> None:
        how = {"transient": True} if keep_as is None else {"id": keep_as}
        self._send({"type": f"data-{name}", "data": value, **how})

    def _pause(self, waiting: list[Tool]) -> None:
        for tool in self.transcript.tools:
            theirs = self._theirs.get(tool.id)
            if tool not in waiting:
                if theirs and theirs.has_own_result and self._told[tool].state is None:
                    self._acknowledge(tool, theirs)
            elif tool.wait and tool.wait.need == "approval":
                ids = {"toolCallId": tool.id, "approvalId": tool.decision_id}
                self._send({"type": "tool-approval-request", **ids})
            elif theirs is None or theirs.provider_executed:  # Or the client would run it twice.
                call = {"toolName": tool.name, "input": tool.arguments, "providerExecuted": False}
                self._of_tool("tool-input-available", tool, **call)
        self._send({"type": "finish", "finishReason": "tool-calls"})
        self._frames.append(b"data: [DONE]\n\n")

    def _acknowledge(self, tool: Tool, theirs: _ToolPart) -> None:
        """Or a client that sends its results automatically would go on sending this one."""
        if theirs.state == "output-error":
            self._of_tool("tool-output-error", tool, errorText=theirs.error_text)
        else:
            self._of_tool("tool-output-available", tool, output=theirs.output)

    def _finish(self, outcome: Status | Refusal) -> None:
        if isinstance(outcome, Refusal):
            self._send({"type": "error", "errorText": str(outcome)})
        elif outcome.state == "stopped":
            self._send({"type": "abort"})
        else:
            reason = result.finish_reason if (result := self.transcript.result) else "stop"
            self._send({"type": "finish", "finishReason": _FINISH_REASONS.get(reason, "other")})
        self._frames.append(b"data: [DONE]\n\n")
