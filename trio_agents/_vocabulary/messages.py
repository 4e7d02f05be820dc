"""The messages of a conversation, and their parts."""

import mimetypes
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from attrs import field, frozen


@frozen
class Media:
    """A file given by its bytes or by a URL that the provider fetches."""

    data: bytes | None = field(default=None, repr=lambda data: f"<{len(data or b'')} bytes>")
    media_type: str = ""
    url: str | None = field(default=None, kw_only=True)
    name: str | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        kind = type(self).__name__
        if (self.data is None) == (self.url is None):
            raise ValueError(f"{kind} takes either data or url=")
        if self.data is not None and not isinstance(self.data, bytes):
            raise TypeError(f"{kind} data must be bytes; use url= or {kind}.from_path()")
        if self.data is not None and not self.media_type:
            raise ValueError(f"{kind} data needs its media_type, such as 'image/png'")

    @classmethod
    def from_path(cls, path: str | PathLike[str], media_type: str | None = None) -> Self:
        """Read a file, blocking. Its extension gives the media type."""
        file = Path(path)
        media_type = media_type or mimetypes.guess_type(file.name.lower())[0]
        if media_type is None:
            raise ValueError(f"cannot tell the type of {file.name} from its name; pass media_type")
        return cls(file.read_bytes(), media_type, name=file.name)


class Image(Media):
    """A picture, in a user's message or a tool's result."""

    __slots__ = ()


class Document(Media):
    """A file such as a PDF, in a user's message or a tool's result."""

    __slots__ = ()


class Audio(Media):
    """A sound recording, in a user's message or a tool's result."""

    __slots__ = ()


class Video(Media):
    """A film, in a user's message or a tool's result."""

    __slots__ = ()


# What each kind of file is called in stored data, traces and errors.
MEDIA_KINDS: Mapping[str, type[Media]] = {
    "image": Image,
    "audio": Audio,
    "video": Video,
    "document": Document,
}


def kind_of(file: Media) -> str:
    return next((name for name, kind in MEDIA_KINDS.items() if isinstance(file, kind)), "document")


@frozen
class Citation:
    """A source that the provider names for some text."""

    url: str | None = None
    title: str | None = None
    quote: str | None = None


@frozen
class Text:
    """Answer text. On every part, `extra` is opaque data that its provider wants back."""

    text: str
    citations: tuple[Citation, ...] = ()
    extra: Mapping[str, Any] | None = field(default=None, hash=False)


@frozen
class Thinking:
    """Reasoning, with the signature that lets its provider accept it again."""

    text: str
    signature: str | None = None
    extra: Mapping[str, Any] | None = field(default=None, hash=False)


@frozen
class ToolCall:
    """A request to run a tool.

    If the model did not write a JSON object, `arguments` is `None` and `raw_arguments` has
    what it wrote.
    """

    id: str
    name: str
    arguments: dict[str, Any] | None = field(factory=dict, hash=False)
    raw_arguments: str = ""
    extra: Mapping[str, Any] | None = field(default=None, hash=False)


@frozen
class ProviderPart:
    """A block that only its provider understands, such as a provider-side tool's use."""

    data: Mapping[str, Any] = field(hash=False)


InputPart: TypeAlias = str | Image | Document | Audio | Video
AssistantPart: TypeAlias = Text | Thinking | ToolCall | ProviderPart
ToolStatus: TypeAlias = Literal[
    "ok", "error", "interrupted", "undone", "undo_failed", "in_doubt", "waiting"
]


def _input_parts(content: InputPart | Iterable[InputPart]) -> tuple[InputPart, ...]:
    if isinstance(content, InputPart):
        return (content,)
    # A dict would pass for a list of its keys.
    many = isinstance(content, Iterable) and not isinstance(content, dict)
    parts: tuple[Any, ...] = tuple(content) if many else (content,)
    for part in parts:
        if not isinstance(part, InputPart):
            raise TypeError(
                f"content must be str, Image, Document, Audio or Video, not {type(part).__name__}"
            )
    return parts


def _assistant_parts(content: str | Iterable[AssistantPart]) -> tuple[AssistantPart, ...]:
    return (Text(content),) if isinstance(content, str) else tuple(content)


def _text_of(parts: tuple[InputPart, ...]) -> str:
    return "\n\n".join([part for part in parts if isinstance(part, str)])


@frozen
class SystemMessage:
    """Instructions for the model."""

    text: str


@frozen
class UserMessage:
    """What the user said: a string, or a list of strings and files."""

    parts: tuple[InputPart, ...] = field(converter=_input_parts)

    @property
    def text(self) -> str:
        return _text_of(self.parts)


@frozen
class AssistantMessage:
    """What the model said. Signatures and opaque data go back only to the same `provider`."""

    parts: tuple[AssistantPart, ...] = field(converter=_assistant_parts)
    provider: str = field(default="", kw_only=True)
    interrupted: bool = field(default=False, kw_only=True)

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def thinking(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Thinking])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if type(part) is ToolCall]


@frozen
class ToolResultMessage:
    """The one result of a tool call. Its text tells the model what `status` tells programs."""

    call_id: str
    name: str
    parts: tuple[InputPart, ...] = field(converter=_input_parts)
    status: ToolStatus = "ok"

    @property
    def text(self) -> str:
        return _text_of(self.parts)


Message: TypeAlias = SystemMessage | UserMessage | AssistantMessage | ToolResultMessage
Prompt: TypeAlias = InputPart | Iterable[InputPart] | UserMessage

# Ends interrupted text when a model reads it again.
INTERRUPTED_MARK = " [interrupted]"
