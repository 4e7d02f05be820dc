"""The parts of a turn, as every client is shown them."""

from base64 import b64encode
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from attrs import define, field

from .._vocabulary.messages import (
    Citation,
    InputPart,
    Media,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from .._vocabulary.results import Content
from ._approvals import Wait
from ._ids import decision_id

ToolState: TypeAlias = Literal[
    "requested",
    "waiting",
    "running",
    "ok",
    "error",
    "denied",
    "unanswered",
    "interrupted",
    "undone",
    "undo_failed",
    "in_doubt",
    "resolved",
]
UNFINISHED: tuple[ToolState, ...] = ("requested", "waiting", "running")
UNSETTLED: tuple[ToolState, ...] = ("undo_failed", "in_doubt")

# What takes the place of a result that no longer holds, or that never came.
VERDICTS: dict[ToolState, str] = {
    "unanswered": "Nobody answered in time, so this call did not run.",
    "interrupted": "This call was interrupted.",
    "undone": "This call was undone.",
    "undo_failed": "Undoing this call failed, so it still stands.",
    "in_doubt": "This call was interrupted, and may have taken effect.",
    "resolved": "This call could not be undone, and an operator has since settled it.",
}
# The runtime's own words, in what the model is told.
_DENIED = "The user denied this call"
_BEFORE_OLD_RESULT = "It had answered:"


@define(eq=False)
class Part:
    id: str
    round: int


class RoundStart(Part):
    __slots__ = ()


class ModelDone(Part):
    """The model has finished a round that is not the last."""

    __slots__ = ()


@define(eq=False)
class Words(Part):
    kind: Literal["text", "thinking"]
    pieces: list[str] = field(factory=list)
    is_whole: bool = False
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@define(eq=False)
class Steering(Part):
    """A message that was sent into the call."""

    message: UserMessage


@define(eq=False)
class Tool(Part):
    """`pieces` are those of its arguments, until `call` is whole. `parent` runs a sub-agent."""

    name: str
    models_id: str
    parent: "Tool | None" = None
    pieces: list[str] = field(factory=list)
    call: ToolCall | None = None
    state: ToolState = "requested"
    has_started: bool = False
    progress: list[Any] = field(factory=list)
    result: tuple[InputPart, ...] = ()
    wait: Wait | None = None
    stands: bool = False
    is_incomplete: bool = False  # Its commit action has failed.
    inner: int = 0

    @property
    def arguments(self) -> dict[str, Any] | None:
        return self.call.arguments if self.call else None

    @property
    def text(self) -> str:
        """What is true of it now."""
        return VERDICTS.get(self.state) or text_of(self.result)

    @property
    def decision_id(self) -> str | None:
        """What its user quotes to decide on it."""
        wait = self.wait
        return decision_id(self.id, wait.seal) if wait and wait.need != "operator" else None

    def answer(self, message: ToolResultMessage) -> None:
        self.state, self.wait, parts = message.status, None, message.parts
        if message.status == "error" and message.text.startswith(_DENIED):
            self.state = "denied"
        if message.status in ("ok", "error"):
            self.result = parts
        elif parts[1:2] == (_BEFORE_OLD_RESULT,):
            self.result = parts[2:]


@define(eq=False)
class Sources(Part):
    """Passages that `parent`'s sub-agent, or else the call, was given, or that a provider cites."""

    passages: list[dict[str, Any]]
    parent: Tool | None = None


def passage(content: Content | Citation) -> dict[str, Any]:
    """Of a passage's metadata, only what the model is shown reaches a client."""
    if isinstance(content, Citation):
        source, title, text, place = content.url, content.title, content.quote or "", {}
    else:
        source, title, text = content.source, None, content.text
        place = {
            it: str(content.metadata[it])
            for it in ("heading", "page", "slide")
            if content.metadata.get(it)
        }
    url = source if source and source.lower().startswith(("https://", "http://")) else None
    return {"title": title or source or "", "url": url, "excerpt": text, **place}


def text_of(parts: Iterable[InputPart]) -> str:
    return "\n\n".join([part for part in parts if isinstance(part, str)])


def files_in(parts: Iterable[InputPart]) -> list[Media]:
    return [part for part in parts if not isinstance(part, str)]


def url_of(file: Media) -> str:
    return file.url or f"data:{file.media_type};base64,{b64encode(file.data or b'').decode()}"
