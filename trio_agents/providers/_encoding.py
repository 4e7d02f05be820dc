"""What the encoders share."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from io import BytesIO
from typing import Any, TypeAlias

import msgspec

from .._models.output_modes import ANSWER_TOOL
from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.json import dumps
from .._vocabulary.messages import AssistantMessage, Media, Message, SystemMessage
from .._vocabulary.requests import ChatRequest

Json: TypeAlias = dict[str, Any]

NOT_FORCED = (None, "auto", "none")
_GAP = b"\0"  # JSON never holds it.
_SLICE = 3 * 16384  # Base64 pads any length but a multiple of three.
_TEXT_TYPES = ("application/json", "application/xml", "application/yaml")


def without_none(fields: Mapping[str, Any]) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def media_type_of(media: Media) -> str:
    """The type in the one spelling that every vendor takes."""
    bare = media.media_type.partition(";")[0].strip().lower()
    return "image/jpeg" if bare == "image/jpg" else bare


def url_of(media: Media) -> "str | DataURL":
    return media.url or DataURL(media)


class DataURL:
    """A file that becomes a URL only as the body is written, so that it is copied once."""

    def __init__(self, media: Media) -> None:
        self._prefix = f"data:{media_type_of(media)};base64,"
        self._data = memoryview(media.data or b"")

    def write(self, body: BytesIO) -> None:
        body.write(dumps(self._prefix)[:-1])
        for at in range(0, len(self._data), _SLICE):
            body.write(msgspec.json.encode(self._data[at : at + _SLICE])[1:-1])
        body.write(b'"')

    def __str__(self) -> str:
        return self._prefix + b64encode(self._data).decode()


def encode_body(fields: Json) -> bytes:
    """`dumps`, but quicker for a `DataURL`. Both write `bytes` as base64."""
    files: list[DataURL] = []

    def leave_gap(value: object) -> msgspec.Raw:
        if type(value) is not DataURL:
            return msgspec.Raw(dumps(value))
        files.append(value)
        return msgspec.Raw(_GAP)

    try:
        text = msgspec.json.encode(fields, enc_hook=leave_gap)
    except UnicodeEncodeError:
        return dumps(fields)
    if not files:
        return text
    body, (*befores, end) = BytesIO(), text.split(_GAP)
    for before, file in zip(befores, files, strict=True):
        body.write(before)
        file.write(body)
    body.write(end)
    return body.getvalue()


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
