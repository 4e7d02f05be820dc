"""Requests in the Chat Completions format."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from typing import Any

from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.json import dumps
from ..._vocabulary.messages import (
    INTERRUPTED_MARK,
    AssistantMessage,
    Image,
    InputPart,
    Message,
    ProviderPart,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from ..._vocabulary.requests import ChatRequest

Json = dict[str, Any]


def encode(request: ChatRequest, provider: str, limit_field: str) -> Json:
    settings = request.settings
    if isinstance(settings.reasoning, int):
        raise UnsupportedFeatureError("Chat Completions takes reasoning as an effort, not a budget")
    body: Json = {
        "messages": _messages(request.messages, provider),
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        limit_field: settings.max_tokens,
        "stop": settings.stop or None,
        "reasoning_effort": settings.reasoning,
    }
    tools: list[Any] = [{"type": "function", "function": tool} for tool in request.tools]
    if tools := [*tools, *(settings.provider_tools or ())]:
        choice: Any = settings.tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        body.update(
            tools=tools, tool_choice=choice, parallel_tool_calls=settings.parallel_tool_calls
        )
    if request.output is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": request.output}
    return {key: value for key, value in body.items() if value is not None}


def _messages(messages: Iterable[Message], provider: str) -> list[Json]:
    encoded: list[Json] = []
    # A tool message holds only text, so files follow the round's results as the user's.
    files: list[InputPart] = []
    for message in messages:
        if isinstance(message, ToolResultMessage):
            if attached := [part for part in message.parts if not isinstance(part, str)]:
                files += [f"Files from tool call {message.call_id}:", *attached]
            text = message.text or ("The files follow." if attached else "")
            encoded.append({"role": "tool", "tool_call_id": message.call_id, "content": text})
            continue
        if files:
            encoded.append(_user(files))
            files = []
        if isinstance(message, UserMessage):
            encoded.append(_user(message.parts))
        elif isinstance(message, AssistantMessage):
            encoded.append(_assistant(message, own=message.provider == provider))
        else:
            encoded.append({"role": "system", "content": message.text})
    return [*encoded, _user(files)] if files else encoded


def _user(parts: Sequence[InputPart]) -> Json:
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": "user", "content": parts[0]}
    return {"role": "user", "content": [_part(part) for part in parts]}


def _part(part: InputPart) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = part.url or f"data:{part.media_type};base64,{b64encode(part.data or b'').decode()}"
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": url}}
    if part.url:
        raise UnsupportedFeatureError("Chat Completions takes a document's bytes, not its URL")
    return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": url}}


def _assistant(message: AssistantMessage, *, own: bool) -> Json:
    encoded: Json = {"role": "assistant"}
    text, calls = "", []
    for part in message.parts:
        if isinstance(part, Text):
            text += part.text
        elif isinstance(part, ToolCall):
            # Servers that parse history refuse arguments that are not JSON.
            function = {"name": part.name, "arguments": dumps(part.arguments or {}).decode()}
            extra = part.extra if own and part.extra else {}
            calls.append({"id": part.id, "type": "function", "function": function, **extra})
        elif own and isinstance(part, ProviderPart):
            encoded.update(part.data)
        elif own and isinstance(part, Thinking) and part.extra:
            # Reasoning goes back in the field that it came in.
            field = part.extra["field"]
            encoded[field] = encoded.get(field, "") + part.text
    if message.interrupted and text:
        text += INTERRUPTED_MARK
    encoded["content"] = text or (None if calls else "")
    if calls:
        encoded["tool_calls"] = calls
    return encoded
