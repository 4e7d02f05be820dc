"""The messages that a window is given, and what the runtime knows of them."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

from .._vocabulary.messages import Message, SystemMessage, UserMessage


class _Turn(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def messages(self) -> Sequence[Message]: ...
    @property
    def details(self) -> Any: ...


def stored_summary(turns: Sequence[_Turn]) -> Sequence[str] | None:
    """The id of the last turn that the newest summary covers, and its text."""
    return next((it.details["summary"] for it in reversed(turns) if "summary" in it.details), None)


class Transcript(list[Message]):
    """A list of messages. Its parts are `system`, `past` and the current `turn`.

    Attributes:
        skipped: How many messages of the conversation come before `past`, and were not read.
        turn_ends: The id of each stored turn that is over, by where it ends in `past`.
        summary: How much of `past` a stored summary covers, and its text.
        new_summary: For a window to set: a turn's id and a summary, to be stored.
    """

    def __init__(self, messages: Sequence[Message], turn_start: int | None = None) -> None:
        super().__init__(messages)
        if turn_start is None:
            asked = [at for at, message in enumerate(self) if type(message) is UserMessage]
            turn_start = asked[-1] if asked else 0
        earlier = self[:turn_start]
        self.system: list[Message] = [it for it in earlier if type(it) is SystemMessage]
        self.past: list[Message] = [it for it in earlier if type(it) is not SystemMessage]
        self.turn = self[turn_start:]
        self.skipped = 0
        self.turn_ends: dict[int, str] = {}
        self.summary: tuple[int, str] | None = None
        self.new_summary: tuple[str, str] | None = None

    @classmethod
    def of(cls, messages: Sequence[Message], history: Any, before: int, summary: Any) -> Self:
        """`before` messages come before the turns of `history`. `summary` is this call's own."""
        start = before + sum(len(turn.messages) for turn in history.turns)
        has_prompt = start < len(messages) and type(messages[start]) is UserMessage
        self = cls(messages, start if has_prompt else None)
        self.skipped, end = max(history.length - (start - before), 0), 0
        for turn in history.turns:
            if turn.details.get("open"):
                break  # It will change, so no stored summary may cover it.
            end += sum(type(message) is not SystemMessage for message in turn.messages)
            if turn.id and end <= len(self.past):
                self.turn_ends[end] = turn.id
        if found := (summary.turn, summary.text) if summary else stored_summary(history.turns):
            ends = [end for end, id in self.turn_ends.items() if id == found[0]]
            self.summary = (ends[0], found[1]) if ends else None
        return self


def transcript_of(messages: Sequence[Message]) -> Transcript:
    """A window of the user's own may hand on a plain list."""
    return messages if isinstance(messages, Transcript) else Transcript(messages)
