"""Requests in the Responses format."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.json import dumps
from ..._vocabulary.messages import (
    AssistantMessage,
    Audio,
    Image,
    InputPart,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Video,
)
from ..._vocabulary.requests import NOT_FORCED, ChatRequest
from .._encoding import Json, url_of, without_none
from .._history import portable
from .._openai_models import openai_rules
from .._profiles import Profile, as_text, history_rules, offered_choice

_SMALLEST_LIMIT = 16


def encode(request: ChatRequest, name: str, provider: str, profile: Profile) -> Json:
    settings = request.settings
    if settings.stop:
        raise UnsupportedFeatureError("Responses has no stop sequences; OpenAIChat has")
    if isinstance(settings.reasoning, int):
        raise UnsupportedFeatureError("Responses takes reasoning as an effort, not a budget")
    if profile.name == "openai" and (settings.max_tokens or _SMALLEST_LIMIT) < _SMALLEST_LIMIT:
        raise UnsupportedFeatureError(f"Responses takes no max_tokens under {_SMALLEST_LIMIT}")
    rules = history_rules(profile.call_id, profile.strict_roles, unique_ids=True)
    items: list[Json] = []
    for message in portable(request.messages, provider, rules):
        if isinstance(message, AssistantMessage):
            items += _assistant(message)
        elif isinstance(message, ToolResultMessage):
            output = _content(message.parts, profile)
            items.append(
                {"type": "function_call_output", "call_id": message.call_id, "output": output}
            )
        elif isinstance(message, SystemMessage):
            items.append({"role": "system", "content": message.text})
        else:
            items.append({"role": "user", "content": _content(message.parts, profile)})
    body: Json = {
        "model": name,
        "input": items,
        "store": False,
        # A model with no reasoning refuses a request for its encrypted form.
        "include": ["reasoning.encrypted_content"] if openai_rules(name).efforts else None,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "max_output_tokens": settings.max_tokens,
        **_tools(request, profile),
    }
    if effort := settings.reasoning:
        summary = None if effort == "none" else "auto"
        body["reasoning"] = without_none({"effort": effort, "summary": summary})
    if output_spec := request.output:
        schema = {"name": output_spec.name, "schema": output_spec.schema}
        body["text"] = {"format": {"type": "json_schema", **schema, "strict": output_spec.strict}}
        if profile.chat_schema_field:
            body["response_format"] = {"type": "json_schema", "json_schema": output_spec}
    return without_none(body)


def _tools(request: ChatRequest, profile: Profile) -> Json:
    choice: Any
    offered, choice = offered_choice(request, profile)
    tools: list[Any] = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": False,  # The default would make every optional argument required.
        }
        for tool in request.tools
    ]
    tools += request.settings.provider_tools or ()
    if not (tools and offered):
        return {}
    if choice not in (*NOT_FORCED, "required"):
        choice = {"type": "function", "name": choice}
    parallel = request.settings.parallel_tool_calls
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def _content(parts: Sequence[InputPart], profile: Profile) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [_part(part, profile) for part in parts] or ""


def _part(part: InputPart, profile: Profile) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if (text := as_text(part, profile)) is not None:
        return {"type": "input_text", "text": text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": url_of(part), "detail": "auto"}
    if isinstance(part, Video):
        raise UnsupportedFeatureError("Responses takes no video files")
    if isinstance(part, Audio):
        if part.url:
            raise UnsupportedFeatureError("Responses takes a recording's bytes, not its URL")
        return {"type": "input_audio", "audio_url": url_of(part)}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    name = part.name or "document.pdf"
    return {"type": "input_file", "filename": name, "file_data": url_of(part)}


def _assistant(message: AssistantMessage) -> list[Json]:
    items: list[Json] = []
    # An item's id is refused unless the reasoning that led to it comes too.
    reasoned = False
    for part in message.parts:
        if type(part) is Text:
            if part.text:
                items.append(_message(part, reasoned))
        elif type(part) is ToolCall:
            arguments = dumps(part.arguments or {}).decode()
            call = {"type": "function_call", "call_id": part.id, "name": part.name}
            items.append({**call, "arguments": arguments, **(part.extra or {})})
            if not reasoned:
                items[-1].pop("id", None)
        elif type(part) is Thinking:
            if part.signature and message.interrupted:
                continue  # It is refused without the item that it led to, which may be cut or gone.
            # With nothing stored, an id and a summary are not enough.
            if part.extra and (part.signature or part.extra.get("content")):
                reasoned = True
                secret = {"encrypted_content": part.signature} if part.signature else {}
                items.append({"type": "reasoning", **part.extra, **secret})
        else:
            items.append(dict(part.data))  # type: ignore[union-attr]
    # Some servers finish the reasoning last, but it must come before what it led to.
    while items[-1].get("type") == "reasoning":
        items.insert(0, items.pop())
    if any(_is_orphan(item, following) for item, following in pairwise(items)):
        for item in items:
            if item.get("type") in ("message", "function_call") or "encrypted_content" in item:
                item.pop("id", None)
    return items


def _is_orphan(item: Json, following: Json) -> bool:
    """With its id, reasoning is refused unless the item that it led to has its own.

    A guardrail's rewrite has none. With no ids at all, the encrypted reasoning is taken.
    """
    return item.get("type") == "reasoning" and "id" in item and "id" not in following


def _message(part: Text, reasoned: bool) -> Json:
    extra = part.extra or {}
    phase = {"phase": extra["phase"]} if "phase" in extra else {}
    if not (reasoned and "id" in extra):
        return {"type": "message", "role": "assistant", "content": part.text, **phase}
    content = [{"type": "output_text", "text": part.text, "annotations": []}]
    item = {"type": "message", "role": "assistant", "status": "completed"}
    return {**item, "id": extra["id"], "content": content, **phase}
