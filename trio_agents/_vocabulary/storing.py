"""Messages as the data that stores keep: JSON, except that a large file stays bytes."""

from base64 import b64decode
from typing import Any

from attrs import evolve

from .errors import FormatError
from .messages import AssistantMessage, Media, Message, ToolCall, ToolResultMessage
from .serialise import message_from_data, message_to_data

LARGE = 16_384


def _is_large(part: object) -> bool:
    return isinstance(part, Media) and len(part.data or b"") >= LARGE


def message_to_stored(message: Message) -> dict[str, Any]:
    parts: Any = getattr(message, "parts", ())
    files = {at: part.data for at, part in enumerate(parts) if _is_large(part)}
    if not files:
        return message_to_data(message)
    light: Any = [evolve(it, data=b"") if at in files else it for at, it in enumerate(parts)]
    return message_to_data(evolve(message, parts=light)) | {"files": [*map(list, files.items())]}


def message_from_stored(data: Any) -> Any:
    """The reverse of `message_to_stored`, also through JSON. Else it raises `FormatError`."""
    message: Any = message_from_data(data)
    texts = [message.call_id, message.name] if type(message) is ToolResultMessage else []
    for part in message.parts if type(message) is AssistantMessage else ():
        texts += (part.id, part.name) if type(part) is ToolCall else (getattr(part, "text", ""),)
    if not all(isinstance(it, str) for it in texts):
        raise FormatError("not a stored message: a name, an id or a text is not a string")
    if "files" not in data:
        return message
    try:
        parts = list(message.parts)
        for at, content in data["files"]:
            parts[at] = evolve(
                parts[at], data=b64decode(content) if type(content) is str else content
            )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"not a stored message: {error!r}") from error
    return evolve(message, parts=parts)
