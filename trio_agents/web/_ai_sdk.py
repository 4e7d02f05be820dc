"""The Vercel AI SDK's UI message stream."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from .._vocabulary.json import loads
from .._vocabulary.messages import InputPart, ToolResultMessage
from .._vocabulary.results import Result
from ._failures import Refusal
from ._narrator import Block, Narrator, Shown
from ._questions import (
    Id,
    Question,
    attachment,
    check,
    last_from_user,
    unsupported_part,
    user_message,
)

_BLOCKS = {"text": "text", "thinking": "reasoning"}
_FINISH_REASONS = {"stop": "stop", "length": "length", "content_filter": "content-filter"}


def _part(part: object) -> InputPart:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "file", "url": str(url), "mediaType": str(media_type)}:
            head, _, data = url.partition(",")
            if head.startswith("data:") and head.endswith(";base64"):
                return attachment(data, media_type)
    raise unsupported_part()


class AISDKBody(msgspec.Struct):
    """`message` is how a client sends only the last one."""

    id: Id
    messages: list[dict[str, Any]] = []
    message: Any = None  # Beside `messages`, it is some field of the client's own.

    def question(self) -> Question:
        alone = [self.message] if isinstance(self.message, dict) else []
        last = last_from_user(self.messages or alone)
        parts = check(last.get("parts"), list)
        return Question(user_message([_part(part) for part in parts]), self.id)


class AISDKNarrator(Narrator):
    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def begin(self) -> None:
        self._send({"type": "start", "messageId": self.id})
        self._round_edge(True)

    def _round_edge(self, starts: bool) -> None:
        self._send({"type": "start-step" if starts else "finish-step"})

    def _block_edge(self, kind: Block, id: str, starts: bool) -> None:
        self._send({"type": f"{_BLOCKS[kind]}-{'start' if starts else 'end'}", "id": id})

    def _block_text(self, kind: Block, id: str, text: str) -> None:
        self._send({"type": f"{_BLOCKS[kind]}-delta", "id": id, "delta": text})

    def _of_tool(self, kind: str, tool: Shown, **fields: object) -> None:
        # Without the flag, the client would take the tool for one that it is to run.
        self._send({"type": kind, "toolCallId": tool.id, "providerExecuted": True, **fields})

    def _tool_start(self, tool: Shown) -> None:
        self._of_tool("tool-input-start", tool, toolName=tool.name)

    def _tool_arguments(self, tool: Shown, text: str) -> None:
        self._send({"type": "tool-input-delta", "toolCallId": tool.id, "inputTextDelta": text})

    def _tool_whole(self, tool: Shown) -> None:
        if tool.call is None:
            self._cut_off(tool)
        else:
            arguments = tool.call.arguments
            self._of_tool("tool-input-available", tool, toolName=tool.name, input=arguments)

    def _tool_result(self, tool: Shown, message: ToolResultMessage) -> None:
        if message.status == "ok":
            self._of_tool("tool-output-available", tool, output=_as_data(message.text))
        else:
            self._of_tool("tool-output-error", tool, errorText=message.text)

    def _approval(self, tool: Shown, id: str) -> None:
        self._send({"type": "tool-approval-request", "toolCallId": tool.id, "approvalId": id})
        super()._approval(tool, id)

    def _undone(self, tool: Shown) -> None:
        # Or a page that knows nothing of undoing would go on showing the booking.
        tool.answered = True
        self._of_tool("tool-output-error", tool, errorText="This call was undone.")
        super()._undone(tool)

    def _cut_off(self, tool: Shown) -> None:
        self._of_tool("tool-output-error", tool, errorText="This call was interrupted.")

    def _sources(self, sources: list[dict[str, Any]]) -> None:
        for source in sources:
            part = {"sourceId": self._new_id(), "title": source["title"] or source["excerpt"]}
            if source["url"]:
                self._send({"type": "source-url", "url": source["url"], **part})
            else:
                self._send({"type": "source-document", "mediaType": "text/plain", **part})

    def _aside(self, name: str, value: dict[str, Any]) -> None:
        kept = name in ("tool-undone", "failed")
        self._send({"type": f"data-{name}", "data": value, "transient": not kept})

    def _finish(self, outcome: Result[Any] | Refusal | None) -> None:
        if outcome is None:
            self._send({"type": "abort"})
        elif isinstance(outcome, Refusal):
            self._send({"type": "error", "errorText": str(outcome)})
        else:
            reason = _FINISH_REASONS.get(outcome.finish_reason, "other")
            self._send({"type": "finish", "finishReason": reason})
        self._write(b"[DONE]")


def _as_data(text: str) -> object:
    """A tool's result as the object or list that it was, for a component to render."""
    try:
        return loads(text) if text.startswith(("{", "[")) else text
    except ValueError:
        return text
