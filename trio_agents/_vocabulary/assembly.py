"""Builds a response from deltas, in time linear in their size."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .deltas import Delta, Finish, Origin, TextEnd, ThinkingEnd, ToolCallDelta
from .events import PartialThinking
from .json import MAX_DEPTH, is_too_deep, loads
from .messages import AssistantMessage, AssistantPart, ProviderPart, Text, Thinking, ToolCall
from .requests import NO_USAGE, ChatResponse, Usage

_UNKNOWN_ORIGIN = Origin("")
_STRING_REST = re.compile(r'[^"\\]*+(?:\\.[^"\\]*+)*+"', re.DOTALL)
_QUOTE_OR_BRACE = re.compile(r'["{}]')


class CallDraft:
    """A tool call whose arguments may still be arriving."""

    __slots__ = ("_call", "_depth", "_in_string", "_pieces", "_scanned", "extra", "id", "name")

    def __init__(self) -> None:
        self.id = self.name = ""
        self.extra: Mapping[str, Any] | None = None
        self._pieces: list[str] = []
        self._call: ToolCall | None = None
        self._scanned = self._depth = 0
        self._in_string = False

    def add(self, delta: ToolCallDelta) -> None:
        self.id = self.id or delta.id
        self.name = self.name or delta.name
        self.extra = delta.extra or self.extra
        self._call = None
        if delta.arguments:
            self._pieces.append(delta.arguments)

    def is_whole(self) -> bool:
        """Whether the arguments have closed their outermost brace. Each piece is read once."""
        if not self._pieces or not self._pieces[-1].rstrip().endswith("}"):
            return False
        if not self._scanned and self.call().arguments is not None:
            return True  # Parsing is several times quicker than scanning, and is needed anyway.
        # The text never ends inside an escape here, so no escape spans two scans.
        text, position = "".join(self._pieces[self._scanned :]), 0
        self._scanned = len(self._pieces)
        while found := (_STRING_REST.match if self._in_string else _QUOTE_OR_BRACE.search)(
            text, position
        ):
            position = found.end()
            if (mark := text[position - 1]) == '"':
                self._in_string = not self._in_string
            else:
                self._depth += 1 if mark == "{" else -1
        return self._depth == 0 and not self._in_string

    def call(self) -> ToolCall:
        if self._call is None:
            text = "".join(self._pieces)
            try:
                arguments = {} if text.strip() in ("", "null") else loads(text)
            except ValueError:
                arguments = None
            if type(arguments) is dict and not (
                len(text) > 2 * MAX_DEPTH and is_too_deep(arguments)
            ):
                self._call = ToolCall(self.id, self.name, arguments, "", self.extra)
            else:
                self._call = ToolCall(self.id, self.name, None, text, self.extra)
        return self._call


class ResponseBuilder:
    """Takes deltas in order, and can give the answer so far at any point."""

    __slots__ = ("_open_kind", "_parts", "_pieces", "drafts", "finish", "origin", "usage")

    def __init__(self) -> None:
        self._parts: list[AssistantPart | CallDraft] = []
        self._open_kind: type[Text | Thinking] = Text
        self._pieces: list[str] = []
        self.drafts: dict[int, CallDraft] = {}
        self.origin = _UNKNOWN_ORIGIN
        self.usage = NO_USAGE
        self.finish: Finish | None = None

    def extend(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self.add(delta)

    def add(self, delta: Delta) -> None:
        # Ordered by how often each kind comes.
        if type(delta) is str:
            if delta:
                if self._open_kind is not Text:
                    self._open(Text)
                self._pieces.append(delta)
        elif type(delta) is ToolCallDelta:
            if (draft := self.drafts.get(delta.index)) is None:
                draft = self.drafts[delta.index] = CallDraft()
                self._append(draft)
            draft.add(delta)
        elif type(delta) is PartialThinking:
            if delta.text:
                self._open(Thinking)
                self._pieces.append(delta.text)
        elif type(delta) is Usage:
            self.usage = delta
        elif type(delta) is Finish:
            self.finish = delta
        elif type(delta) is Origin:
            self.origin = delta
        elif type(delta) is TextEnd:
            text = self._take(Text)
            if text or delta.citations or delta.extra:
                self._parts.append(Text(text, delta.citations, delta.extra))
        elif type(delta) is ThinkingEnd:
            text = self._take(Thinking)
            if text or delta.signature or delta.extra:
                self._parts.append(Thinking(text, delta.signature, delta.extra))
        elif type(delta) is ProviderPart:
            self._append(delta)
        elif isinstance(delta, str):
            self.add(str.__str__(delta))

    def _open(self, kind: type[Text | Thinking]) -> None:
        if kind is not self._open_kind:
            self._close()
            self._open_kind = kind

    def _take(self, kind: type[Text | Thinking]) -> str:
        self._open(kind)
        text, self._pieces = "".join(self._pieces), []
        return text

    def _close(self) -> None:
        if self._pieces:
            self._parts.append(self._open_kind(self._take(self._open_kind)))

    def _append(self, part: ProviderPart | CallDraft) -> None:
        self._close()
        self._parts.append(part)

    def message(self) -> AssistantMessage:
        parts = [part.call() if isinstance(part, CallDraft) else part for part in self._parts]
        if self._pieces:
            parts.append(self._open_kind("".join(self._pieces)))
        return AssistantMessage(parts, provider=self.origin.provider)

    def response(self) -> ChatResponse:
        """The answer. Its reason is `"interrupted"` if no `Finish` has come."""
        finish = self.finish or Finish("interrupted")
        reason = finish.reason
        if reason in (None, "stop", "tool_calls"):
            reason = "refusal" if finish.refusal else "tool_calls" if self.drafts else "stop"
        return ChatResponse(
            self.message(),
            reason,
            self.usage,
            finish.refusal,
            finish.raw_reason,
            self.origin.model,
            self.origin.max_tokens,
            self.origin.id,
        )
