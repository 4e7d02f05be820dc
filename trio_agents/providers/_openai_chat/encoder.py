"""Requests in the Chat Completions format."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.json import dumps
from ..._vocabulary.messages import (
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
from ..._vocabulary.requests import NOT_FORCED, ChatRequest, ModelSettings
from .._encoding import Json, media_type_of, tool_choice, url_of, without_none
from .._history import portable
from .._profiles import Profile, as_text, history_rules, offered_choice


def encode(request: ChatRequest, name: str, provider: str, profile: Profile) -> Json:
    settings = request.settings
    rules = history_rules(profile.call_id, profile.strict_roles, False)
    messages = _messages(portable(request.messages, provider, rules), profile)
    if settings.cache and profile.cache_control:
        _mark_for_caching(messages)
    body: Json = {
        "messages": messages,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        profile.limit_field: settings.max_tokens,
        "stop": settings.stop or None,
    }
    if settings.reasoning is not None:
        body.update(_reasoning(settings.reasoning, profile))
    tools: list[Any] = [{"type": "function", "function": tool} for tool in request.tools]
    if tools := [*tools, *(settings.provider_tools or ())]:
        choice: Any
        offered, choice = offered_choice(request, profile)
        if choice not in NOT_FORCED and _reasons_unforceably(name, settings, profile):
            choice = tool_choice(request, f'without reasoning="none", {name}')
        if choice not in NOT_FORCED and choice != "required":
            choice = {"type": "function", "function": {"name": choice}}
        if offered:
            body.update(
                tools=tools, tool_choice=choice, parallel_tool_calls=settings.parallel_tool_calls
            )
    if request.output is not None:
        body["response_format"] = {"type": "json_schema", "json_schema": request.output}
    return without_none(body)


def _reasons_unforceably(name: str, settings: ModelSettings, profile: Profile) -> bool:
    if not profile.unforceable_reasoners or "thinking" in (settings.extra_body or ()):
        return False  # With a switch of the caller's own, the vendor judges.
    if settings.reasoning is None:
        return bool(re.match(profile.unforceable_reasoners, name))
    return settings.reasoning != "none"


def _reasoning(reasoning: str | int, profile: Profile) -> Json:
    if profile.reasoning == "object":
        return {"reasoning": {"max_tokens" if isinstance(reasoning, int) else "effort": reasoning}}
    if isinstance(reasoning, int):
        raise UnsupportedFeatureError("Chat Completions takes reasoning as an effort, not a budget")
    if profile.reasoning == "effort":
        return {"reasoning_effort": reasoning}
    if reasoning == "none":
        return {"thinking": {"type": "disabled"}}
    return {"thinking": {"type": "enabled"}, "reasoning_effort": reasoning}


def _mark_for_caching(messages: list[Json]) -> None:
    for message in messages[:1] + messages[1:][-1:]:
        if content := message["content"]:
            if isinstance(content, str):
                message["content"] = [{"type": "text", "text": content}]
            message["content"][-1]["cache_control"] = {"type": "ephemeral"}


def _messages(messages: Iterable[Message], profile: Profile) -> list[Json]:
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
            encoded += _files(files, profile)
            files = []
        if isinstance(message, UserMessage):
            encoded.append(_user(message.parts, profile))
        elif isinstance(message, AssistantMessage):
            encoded.append(_assistant(message, profile))
        else:
            encoded.append({"role": "system", "content": message.text})
    return encoded + _files(files, profile) if files else encoded


def _files(files: Sequence[InputPart], profile: Profile) -> list[Json]:
    waiting = [{"role": "assistant", "content": "(Waiting for the files.)"}]
    return [*waiting * profile.strict_roles, _user(files, profile)]


def _user(parts: Sequence[InputPart], profile: Profile) -> Json:
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": "user", "content": parts[0]}
    return {"role": "user", "content": [_part(part, profile) for part in parts] or ""}


def _part(part: InputPart, profile: Profile) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if (text := as_text(part, profile)) is not None:
        return {"type": "text", "text": text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": url_of(part)}}
    if part.url:
        raise UnsupportedFeatureError("Chat Completions takes a document's bytes, not its URL")
    if profile.name == "openai" and (kind := media_type_of(part)) != "application/pdf":
        raise UnsupportedFeatureError(f"OpenAIChat takes no {kind} files; OpenAIResponses may")
    file = {"filename": part.name or "document.pdf", "file_data": url_of(part)}
    return {"type": "file", "file": file}


def _assistant(message: AssistantMessage, profile: Profile) -> Json:
    encoded: Json = {"role": "assistant"}
    text, calls = "", []
    for part in message.parts:
        if isinstance(part, Text):
            text += part.text
        elif isinstance(part, ToolCall):
            # Servers that parse history refuse arguments that are not JSON.
            function = {"name": part.name, "arguments": dumps(part.arguments or {}).decode()}
            extra = part.extra or {}
            calls.append({"id": part.id, "type": "function", "function": function, **extra})
        elif isinstance(part, ProviderPart):
            encoded.update(part.data)
        elif isinstance(part, Thinking) and part.extra:
            # Reasoning goes back in the field that it came in.
            field = part.extra["field"]
            encoded[field] = encoded.get(field, "") + part.text
    encoded["content"] = text or (None if calls else "")
    if calls:
        encoded["tool_calls"] = calls
        if profile.thinking == "with_calls":
            encoded.setdefault("reasoning_content", "")
    if profile.thinking == "content" and (thinking := message.thinking):
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
        encoded["content"] = [thought, {"type": "text", "text": text}] if text else [thought]
    return encoded
