"""The AG-UI protocol."""

from typing import Any

import msgspec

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


def _part(part: object) -> InputPart:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {
            "type": "image" | "document",
            "source": {"type": "data", "value": str(data), "mimeType": str(media_type)},
        }:
            return attachment(data, media_type)
    raise unsupported_part()


class AGUIBody(msgspec.Struct, rename="camel"):
    """Its `tools`, `context`, `state` and `forwardedProps` are not read."""

    thread_id: Id
    run_id: Id
    messages: list[dict[str, Any]]

    def question(self) -> Question:
        content = last_from_user(self.messages).get("content")
        parts = [content] if isinstance(content, str) else map(_part, check(content, list))
        return Question(user_message(list(parts)), self.thread_id, self.run_id)


class AGUINarrator(Narrator):
    _message = ""  # The id of the assistant's message that the next tool call belongs to.

    def _run(self, kind: str, **fields: object) -> None:
        ids = {"threadId": self.question.conversation, "runId": self.question.run_id}
        self._send({"type": kind, **ids, **fields})

    def begin(self) -> None:
        self._run("RUN_STARTED")
        self._round_edge(True)

    def _round_edge(self, starts: bool) -> None:
        self._message = ""
        kind = "STEP_STARTED" if starts else "STEP_FINISHED"
        self._send({"type": kind, "stepName": f"round {self.round}"})

    def _block_edge(self, kind: Block, id: str, starts: bool) -> None:
        if kind == "text" and starts:
            self._message = id
            self._send({"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"})
        elif kind == "text":
            self._send({"type": "TEXT_MESSAGE_END", "messageId": id})
        elif starts:
            self._send({"type": "REASONING_START", "messageId": id})
            self._send({"type": "REASONING_MESSAGE_START", "messageId": id, "role": "reasoning"})
        else:
            self._send({"type": "REASONING_MESSAGE_END", "messageId": id})
            self._send({"type": "REASONING_END", "messageId": id})

    def _block_text(self, kind: Block, id: str, text: str) -> None:
        name = "TEXT_MESSAGE_CONTENT" if kind == "text" else "REASONING_MESSAGE_CONTENT"
        self._send({"type": name, "messageId": id, "delta": text})

    def _tool_start(self, tool: Shown) -> None:
        self._message = self._message or self._new_id()
        self._send(
            {
                "type": "TOOL_CALL_START",
                "toolCallId": tool.id,
                "toolCallName": tool.name,
                "parentMessageId": self._message,
            }
        )

    def _tool_arguments(self, tool: Shown, text: str) -> None:
        self._send({"type": "TOOL_CALL_ARGS", "toolCallId": tool.id, "delta": text})

    def _tool_whole(self, tool: Shown) -> None:
        self._send({"type": "TOOL_CALL_END", "toolCallId": tool.id})

    def _tool_result(self, tool: Shown, message: ToolResultMessage) -> None:
        self._send(
            {
                "type": "TOOL_CALL_RESULT",
                "messageId": self._new_id(),
                "toolCallId": tool.id,
                "role": "tool",
                "content": message.text,
                "metadata": {"status": message.status},
            }
        )

    def _aside(self, name: str, value: dict[str, Any]) -> None:
        self._send({"type": "CUSTOM", "name": name, "value": value})

    def _finish(self, outcome: Result[Any] | Refusal | None) -> None:
        if outcome is None:
            self._run("RUN_FINISHED", outcome={"type": "cancelled"})
        elif isinstance(outcome, Refusal):
            self._send({"type": "RUN_ERROR", "message": str(outcome), "code": outcome.code})
        elif outcome.output is None or isinstance(outcome.output, str):
            self._run("RUN_FINISHED")
        else:
            self._run("RUN_FINISHED", result=outcome.output)
