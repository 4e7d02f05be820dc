"""Messages as versioned JSON. Stored data depends on every key that is written here."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import Any

from .errors import FormatError
from .json import dumps
from .messages import (
    MEDIA_KINDS,
    AssistantMessage,
    AssistantPart,
    Citation,
    InputPart,
    Media,
    Message,
    ProviderPart,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    kind_of,
)

FORMAT_VERSION = 1


def _present(**fields: object) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _part_to_data(part: InputPart | AssistantPart) -> Any:
    match part:
        case str():
            return part
        case Text(text, citations, extra):
            cited = [_present(url=c.url, title=c.title, quote=c.quote) for c in citations]
            return _present(type="text", text=text, citations=cited or None, extra=extra)
        case Thinking(text, signature, extra):
            return _present(type="thinking", text=text, signature=signature, extra=extra)
        case ToolCall(id, name, arguments, raw, extra):
            return _present(
                type="tool_call",
                id=id,
                name=name,
                arguments=arguments,
                raw=raw or None,
                extra=extra,
            )
        case ProviderPart(data):
            return {"type": "provider", "data": data}
        case Media(content, media_type):
            return _present(
                type=kind_of(part),
                base64=None if content is None else b64encode(content).decode(),
                media_type=media_type,
                url=part.url,
                name=part.name,
            )


def _part_from_data(data: Any) -> Any:
    if isinstance(data, str):
        return data
    match data["type"]:
        case "text":
            citations = tuple([Citation(**cited) for cited in data.get("citations", ())])
            return Text(data["text"], citations, data.get("extra"))
        case "thinking":
            return Thinking(data["text"], data.get("signature"), data.get("extra"))
        case "tool_call":
            arguments, raw = data.get("arguments"), data.get("raw", "")
            return ToolCall(data["id"], data["name"], arguments, raw, data.get("extra"))
        case "provider":
            return ProviderPart(data["data"])
        case kind if kind in MEDIA_KINDS:
            content = b64decode(data["base64"], validate=True) if "base64" in data else None
            media = MEDIA_KINDS[kind]
            return media(content, data["media_type"], url=data.get("url"), name=data.get("name"))
    raise ValueError(f"unknown part type {data['type']!r}")


def message_to_data(message: Message) -> dict[str, Any]:
    """One message as plain values, in the format of `FORMAT_VERSION`."""
    if isinstance(message, SystemMessage):
        return {"role": "system", "text": message.text}
    data: dict[str, Any] = {"role": "user", "parts": [_part_to_data(p) for p in message.parts]}
    if isinstance(message, AssistantMessage):
        data.update(role="assistant", provider=message.provider, interrupted=message.interrupted)
    elif isinstance(message, ToolResultMessage):
        data.update(role="tool", call_id=message.call_id, name=message.name, status=message.status)
    return data


def message_from_data(data: Any) -> Message:
    """The reverse of `message_to_data`. Raises `FormatError` for anything else."""
    try:
        if (role := data["role"]) == "system":
            return SystemMessage(data["text"])
        parts = [_part_from_data(part) for part in data["parts"]]
        match role:
            case "user":
                return UserMessage(parts)
            case "assistant":
                provider, interrupted = data["provider"], data["interrupted"]
                return AssistantMessage(parts, provider=provider, interrupted=interrupted)
            case "tool":
                return ToolResultMessage(data["call_id"], data["name"], parts, data["status"])
        raise ValueError(f"unknown role {role!r}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"not a stored message: {error!r}") from error


def messages_to_json(messages: Iterable[Message]) -> str:
    """Serialise messages, with a format version that later releases will still read."""
    data = [message_to_data(message) for message in messages]
    return dumps({"version": FORMAT_VERSION, "messages": data}).decode()


def messages_from_json(text: str | bytes) -> list[Message]:
    """Read what `messages_to_json` wrote, or raise `FormatError`."""
    try:
        document = json.loads(text.encode() if isinstance(text, str) else text)
        version, messages = document["version"], list(document["messages"])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"not a stored conversation: {error!r}") from error
    if version != FORMAT_VERSION:
        raise FormatError(
            f"the conversation has format version {version!r}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade trio_agents"
        )
    return [message_from_data(message) for message in messages]
