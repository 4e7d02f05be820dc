"""Pieces of a streamed answer, which add up to the whole."""

from collections.abc import Sequence
from typing import Literal, Self, final

from .assembly import ResponseBuilder
from .deltas import Delta, Finish, Origin, TextEnd, ThinkingEnd, ToolCallDelta
from .events import PartialThinking
from .json import dumps
from .messages import Text, Thinking, ToolCall
from .requests import ChatResponse, Usage

# A reader is to get plain text, and not a member of a `StrEnum`.
_plain = str.__str__


@final
class ChatChunk:
    """The deltas that arrived together. A string stands for one piece of text.

    Chunks are immutable. `+` takes constant time, and `sum(chunks)` works.
    """

    __slots__ = ("_deltas", "_halves")

    def __init__(self, deltas: str | Sequence[Delta] = ()) -> None:
        self._deltas: Sequence[Delta] = (_plain(deltas),) if isinstance(deltas, str) else deltas
        self._halves: tuple[ChatChunk, ChatChunk] | None = None

    @property
    def deltas(self) -> Sequence[Delta]:
        if self._halves is not None:
            # A sum is a tree as deep as it is long, so it is walked without recursion.
            flat: list[Delta] = []
            pending = [self]
            while pending:
                chunk = pending.pop()
                if chunk._halves is None:
                    flat += chunk._deltas
                else:
                    pending += reversed(chunk._halves)
            self._deltas, self._halves = flat, None
        return self._deltas

    @property
    def text(self) -> str:
        return "".join([delta for delta in self.deltas if isinstance(delta, str)])

    @property
    def thinking(self) -> str:
        return "".join([delta.text for delta in self.deltas if type(delta) is PartialThinking])

    @property
    def has_content(self) -> bool:
        """False if it only tells who answers and at what cost, so the request can start again."""
        return any(type(delta) not in (Origin, Usage) for delta in self.deltas)

    def __add__(self, other: "ChatChunk") -> "ChatChunk":
        if not isinstance(other, ChatChunk):
            return NotImplemented
        total = ChatChunk()
        total._halves = (self, other)
        return total

    def __radd__(self, other: Literal[0]) -> Self:
        return self if other == 0 else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChatChunk) and list(self.deltas) == list(other.deltas)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"ChatChunk({list(self.deltas)!r})"

    def to_response(self) -> ChatResponse:
        """The answer that these deltas make."""
        builder = ResponseBuilder()
        builder.extend(self.deltas)
        return builder.response()

    @classmethod
    def from_response(cls, response: ChatResponse) -> "ChatChunk":
        """A whole answer as one chunk."""
        message = response.message
        origin = Origin(message.provider, response.model, response.max_tokens, response.id)
        deltas: list[Delta] = [origin]
        for index, part in enumerate(message.parts):
            match part:
                case Text(text, citations, extra):
                    deltas += _plain(text), TextEnd(citations, extra)
                case Thinking(text, signature, extra):
                    deltas += PartialThinking(text), ThinkingEnd(signature, extra)
                case ToolCall(id, name, arguments, raw, extra):
                    text = raw if arguments is None else dumps(arguments).decode()
                    deltas.append(ToolCallDelta(index, text, id, name, extra))
                case _:
                    deltas.append(part)
        finish = Finish(response.finish_reason, response.raw_finish_reason, response.refusal)
        return cls([*deltas, response.usage, finish])
