"""What the encoders share."""

import json
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeAlias

from .._http.body import Base64
from .._models.output_modes import ANSWER_TOOL
from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.messages import AssistantMessage, Media, Message, SystemMessage
from .._vocabulary.requests import NOT_FORCED, ChatRequest

Json: TypeAlias = dict[str, Any]

_TEXT_TYPES = ("application/json", "application/xml", "application/yaml")
_USUAL_TYPES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/x-m4a": "audio/mp4",
    "audio/x-flac": "audio/flac",
    **dict.fromkeys(("audio/x-wav", "audio/wave", "audio/vnd.wave"), "audio/wav"),
}


def without_none(fields: Mapping[str, Any]) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def media_type_of(media: Media) -> str:
    """The type in the one spelling that every vendor takes."""
    bare = media.media_type.partition(";")[0].strip().lower()
    return _USUAL_TYPES.get(bare, bare)


def url_of(media: Media) -> str | Base64:
    return media.url or Base64(media.data, f"data:{media_type_of(media)};base64,")


def merged(under: Mapping[str, Any], over: Mapping[str, Any] | None) -> Json:
    """Lay one body over another, at every depth."""
    body = dict(under)
    for key, value in (over or {}).items():
        nested = isinstance(value, Mapping) and isinstance(body.get(key), Mapping)
        if key == "anthropic_beta":  # Ours must stay beside the caller's.
            value = [*body.get(key, ()), *value]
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
    marks: Container[int] = (),
    mark: Callable[[list[Json]], object] = len,
) -> tuple[str, list[Json]]:
    """Strict history in a protocol that has two roles, and counts tool results as the user's.

    After as many messages as each of `marks` counts, `mark` is given the blocks of the last turn.
    """
    system, last_role = "", ""
    turns: list[Json] = []
    for count, message in enumerate(messages, 1):
        if type(message) is SystemMessage:
            system = message.text
            continue
        role = assistant if type(message) is AssistantMessage else "user"
        if role == last_role:
            turns[-1][field] += blocks_of(message)
        else:
            turns.append({"role": role, field: blocks_of(message)})
            last_role = role
        if count in marks:
            mark(turns[-1][field])
    return system, turns
