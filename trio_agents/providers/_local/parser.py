"""Splits what the model writes into text and tool calls, as it arrives."""

import re
import secrets

from ..._vocabulary.assembly import CallDraft
from ..._vocabulary.deltas import Delta, ToolCallDelta
from .template import OPEN_CALLS

_HEAD = re.compile(r'\{"name": "([^"]*)", "arguments": ')
_UP_TO_BRACE = re.compile(r"[^}]*\}|[^}]+")


class CallParser:
    """Relies on the grammar: after the opening tag come calls in one fixed form, and no text.

    With `json_answer` the tag counts only at the very start, as a string may hold it.
    """

    def __init__(self, *, has_tools: bool, json_answer: bool) -> None:
        self._watching, self._json_answer = has_tools, json_answer
        self._in_calls = False
        self._held = ""
        self._index = -1
        self._draft: CallDraft | None = None

    def feed(self, piece: str) -> list[Delta]:
        deltas: list[Delta] = []
        if not self._in_calls:
            text, piece = self._split(piece)
            deltas += [text] if text else []
        for fragment in _UP_TO_BRACE.findall(piece):
            deltas += self._call_deltas(fragment)
        return deltas

    def end(self) -> list[Delta]:
        """Text that was held back as the possible start of a tag."""
        return [self._held] if self._held and not self._in_calls else []

    def _split(self, piece: str) -> tuple[str, str]:
        """The text that is safe to show, and what follows the opening tag."""
        text, self._held = self._held + piece, ""
        if not self._watching or (self._json_answer and text.startswith("{")):
            self._watching = False
            return text, ""
        before, tag, after = text.partition(OPEN_CALLS)
        self._in_calls = bool(tag)
        if not tag and (at := text.rfind("<")) >= 0 and OPEN_CALLS.startswith(text[at:]):
            before, self._held = text[:at], text[at:]
        return before, after

    def _call_deltas(self, fragment: str) -> list[Delta]:
        if self._draft is not None:
            delta = ToolCallDelta(self._index, fragment)
        else:
            self._held += fragment
            if not (head := _HEAD.search(self._held)):
                if fragment.endswith("}"):  # No head holds one, so this need not be read again.
                    self._held = ""
                return []
            self._index += 1
            arguments, self._held = self._held[head.end() :], ""
            delta = ToolCallDelta(self._index, arguments, f"call_{secrets.token_hex(8)}", head[1])
            self._draft = CallDraft()
        self._draft.add(delta)
        if self._draft.is_whole():
            self._draft = None
        return [delta]
