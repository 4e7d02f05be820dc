"""Thinking that a server leaves in the text, as a leading `<think>` block."""

from collections.abc import Iterable

from .._vocabulary.deltas import Delta, Finish, TextEnd, ThinkingEnd, ToolCallDelta
from .._vocabulary.events import PartialThinking

OPEN, CLOSE = "<think>", "</think>"
# The `extra` of such thinking, by which it goes back in its tags.
TAGGED = {"tags": "think"}

_ENDS_TEXT = (TextEnd, ToolCallDelta, Finish)
_MAX_LEADING_PIECES = 64


class ThinkTags:
    """Turns that block into thinking, however it is split. Any other text passes as it came."""

    def __init__(self) -> None:
        self._state = "before"  # Then "inside" and "after", if there is a block, and "text".
        self._held: list[str] = []

    @property
    def is_done(self) -> bool:
        """Whether all further deltas would pass unchanged."""
        return self._state == "text"

    def __call__(self, deltas: list[Delta]) -> list[Delta]:
        kept: list[Delta] = []
        for at, delta in enumerate(deltas):
            if self.is_done:
                return kept + deltas[at:]
            if type(delta) is str:
                kept += self._text(delta)
                continue
            if isinstance(delta, _ENDS_TEXT):
                kept += self._end()
            kept.append(delta)
        return kept

    def _text(self, piece: str) -> Iterable[Delta]:
        if self._state == "after":
            if piece := piece.lstrip():
                self._state = "text"
            return [piece] if piece else []
        self._held.append(piece)
        text = "".join(self._held)
        if self._state == "inside":
            return self._thinking(text)
        if (text := text.lstrip()).startswith(OPEN):
            self._state = "inside"
            return self._thinking(text.removeprefix(OPEN))
        if self._held == [""]:
            return [self._held.pop()]
        may_open = OPEN.startswith(text) and len(self._held) < _MAX_LEADING_PIECES
        return [] if may_open else self._end()

    def _thinking(self, text: str) -> list[Delta]:
        thought, closed, rest = text.partition(CLOSE)
        self._held = []
        if not closed and (at := text.rfind("<")) >= 0 and CLOSE.startswith(text[at:]):
            thought, self._held = text[:at], [text[at:]]
        deltas: list[Delta] = [PartialThinking(thought)] if thought else []
        if closed:
            self._state = "after"
            deltas += [ThinkingEnd(extra=TAGGED), *self._text(rest)]
        return deltas

    def _end(self) -> list[Delta]:
        """Release what was held in case it was a tag."""
        held, self._held = self._held, []
        was_inside, self._state = self._state == "inside", "text"
        return [*map(PartialThinking, held), ThinkingEnd(extra=TAGGED)] if was_inside else [*held]
