"""What the encoders share."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, cast

import msgspec

from .._models.output_modes import ANSWER_TOOL
from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.json import dumps
from .._vocabulary.messages import AssistantMessage, Media, Message, SystemMessage
from .._vocabulary.requests import NOT_FORCED, ChatRequest

Json: TypeAlias = dict[str, Any]

_GAP = b"\0"  # JSON never holds it.
_LARGE_FILE = 16 * 1024  # A smaller one costs less to encode again than to send by itself.
_TEXT_TYPES = ("application/json", "application/xml", "application/yaml")


def without_none(fields: Mapping[str, Any]) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def media_type_of(media: Media) -> str:
    """The type in the one spelling that every vendor takes."""
    bare = media.media_type.partition(";")[0].strip().lower()
    return "image/jpeg" if bare == "image/jpg" else bare


def url_of(media: Media) -> "str | Base64":
    return media.url or Base64(media, f"data:{media_type_of(media)};base64,")


class Base64:
    """A file that becomes a string only as the body is written."""

    __slots__ = ("data", "prefix")

    def __init__(self, media: Media, prefix: str = "") -> None:
        self.data = media.data or b""
        self.prefix = prefix

    def __str__(self) -> str:
        return self.prefix + b64encode(self.data).decode()


def body_pieces(fields: Json, memo: dict[int, tuple[bytes, bytes]] | None = None) -> list[bytes]:
    """JSON, in pieces so that no large file is copied. `memo` keeps those for the next request."""
    files: list[bytes] = []

    def leave_gap(value: object) -> msgspec.Raw:
        if type(value) is not Base64 or len(value.data) < _LARGE_FILE:
            return msgspec.Raw(dumps(value))
        files.append(value.data)
        return msgspec.Raw(dumps(value.prefix)[:-1] + _GAP + b'"')

    try:
        text = msgspec.json.encode(fields, enc_hook=leave_gap)
    except UnicodeEncodeError:
        return [dumps(fields)]
    if not files:
        return [text]
    # An entry holds its file, so that no other can come to have the same id.
    memo = {} if memo is None else memo
    for gone in memo.keys() - map(id, files):
        del memo[gone]
    first, *afters = text.split(_GAP)
    pieces = [first]
    for file, after in zip(files, afters, strict=True):
        if id(file) not in memo:
            memo[id(file)] = file, _as_base64(file)
        pieces += memo[id(file)][1], after
    return pieces


def _as_base64(file: bytes) -> bytes:
    # `b64encode` reserves too much for malloc to reuse, and then takes twice as long.
    return cast(bytes, memoryview(msgspec.json.encode(file))[1:-1])


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> Json:
    """Lay one body over another, at every depth."""
    body = dict(under)
    for key, value in over.items():
        nested = isinstance(value, Mapping) and isinstance(body.get(key), Mapping)
        body[key] = merged(body[key], value) if nested else value
    return body


def text_of(document: Media) -> str | None:
    """The text of a document that is given as the bytes of a text format."""
    kind, data = media_type_of(document), document.data
    if data is None or not (kind.startswith("text/") or kind in _TEXT_TYPES):
        return None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise UnsupportedFeatureError(
            f"{document.name or 'a text document'} is not Unicode text; save it as UTF-8"
        ) from None


def quoted(document: Media, text: str) -> str:
    """A text document, for a protocol that takes only PDF files."""
    return f"Document {document.name}:\n{text}" if document.name else f"Document:\n{text}"


def tool_choice(request: ChatRequest, cannot_force: str | None = None) -> str | None:
    """The request's choice. `cannot_force` names the model if it cannot be made to call a tool."""
    choice = request.settings.tool_choice
    if cannot_force is None or choice in NOT_FORCED:
        return choice
    if choice == "required" and request.tools and request.tools[-1].name == ANSWER_TOOL:
        return None  # The prompt asks for that tool too.
    raise UnsupportedFeatureError(f"{cannot_force} cannot be made to call a tool (tool_choice)")


def refuse_serial_calls(request: ChatRequest, vendor: str) -> None:
    if request.tools and request.settings.parallel_tool_calls is False:
        raise UnsupportedFeatureError(
            f"{vendor} has no parallel_tool_calls=False; "
            "Limits(tool_concurrency=1) runs the calls in order"
        )


def system_and_turns(
    messages: Iterable[Message],
    blocks_of: Callable[[Any], list[Json]],
    *,
    assistant: str = "assistant",
    field: str = "content",
) -> tuple[str, list[Json]]:
    """Strict history in a protocol that has two roles, and counts tool results as the user's."""
    system, last_role = "", ""
    turns: list[Json] = []
    for message in messages:
        if type(message) is SystemMessage:
            system = message.text
            continue
        role = assistant if type(message) is AssistantMessage else "user"
        if role == last_role:
            turns[-1][field] += blocks_of(message)
        else:
            turns.append({"role": role, field: blocks_of(message)})
            last_role = role
    return system, turns
