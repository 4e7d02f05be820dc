"""Requests in the Chat Completions format."""

import re
from collections.abc import Sequence
from typing import Any

from ..._http.body import Base64
from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.json import dumps
from ..._vocabulary.messages import (
    AssistantMessage,
    Audio,
    Image,
    InputPart,
    Media,
    Message,
    ProviderPart,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    Video,
)
from ..._vocabulary.requests import NOT_FORCED, ChatRequest, ModelSettings
from .._caching import Marks, place_marks, wants_an_hour
from .._encoding import Json, media_type_of, tool_choice, url_of, without_none
from .._history import files_after_results, portable
from .._profiles import Profile, as_text, history_rules, offered_choice


def encode(
    request: ChatRequest, name: str, provider: str, profile: Profile, *, marks: bool
) -> Json:
    settings = request.settings
    rules = history_rules(profile.call_id, profile.strict_roles, False)

    def repair(history: Sequence[Message]) -> list[Message]:
        repaired = portable(history, provider, rules)
        return files_after_results(repaired, (), reply=profile.strict_roles)

    repaired = repair(request.messages)
    messages = [_message(message, profile) for message in repaired]
    if marks:
        _mark(messages, place_marks(request, repaired, repair), settings)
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


def _mark(messages: list[Json], marks: Marks, settings: ModelSettings) -> None:
    # Only a block can hold a mark. All text goes in blocks, so that the next request's is the same.
    for message in messages:
        if message["content"] and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
    control = {"type": "ephemeral", "ttl": "1h" if wants_an_hour(settings) else None}
    for count in [*marks.messages, *[1] * marks.system]:
        if content := next(filter(None, [it["content"] for it in messages[:count]][::-1]), None):
            content[-1]["cache_control"] = without_none(control)


def _message(message: Message, profile: Profile) -> Json:
    if isinstance(message, UserMessage):
        return _user(message.parts, profile)
    if isinstance(message, AssistantMessage):
        return _assistant(message, profile)
    if isinstance(message, ToolResultMessage):
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    return {"role": "system", "content": message.text}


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
    if isinstance(part, Video):
        return {"type": "video_url", "video_url": {"url": url_of(part)}}
    if isinstance(part, Audio):
        return {"type": "input_audio", "input_audio": _audio(part, profile)}
    if profile.file_parts == "mistral":
        document = {"document_url": url_of(part), "document_name": part.name}
        return {"type": "document_url", **without_none(document)}
    if part.url:
        raise UnsupportedFeatureError("Chat Completions takes a document's bytes, not its URL")
    if profile.name == "openai" and (kind := media_type_of(part)) != "application/pdf":
        raise UnsupportedFeatureError(f"OpenAIChat takes no {kind} files; OpenAIResponses may")
    file = {"filename": part.name or "document.pdf", "file_data": url_of(part)}
    return {"type": "file", "file": file}


def _audio(audio: Media, profile: Profile) -> object:
    if profile.file_parts == "mistral":
        return audio.url or Base64(audio.data)
    if audio.url:
        raise UnsupportedFeatureError("Chat Completions takes a recording's bytes, not its URL")
    kind = media_type_of(audio).rpartition("/")[2]
    kind = {"mpeg": "mp3", "mp4": "m4a"}.get(kind, kind)
    if profile.name in ("openai", "azure") and kind not in ("wav", "mp3"):
        raise UnsupportedFeatureError(f"OpenAIChat takes WAV and MP3 audio, but not {kind}")
    return {"data": Base64(audio.data), "format": kind}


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
