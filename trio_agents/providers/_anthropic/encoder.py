"""Requests in the Messages format."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from ..._http.body import Base64
from ..._vocabulary.errors import UnsupportedFeatureError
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
    kind_of,
)
from ..._vocabulary.requests import ChatRequest, ModelSettings
from .._caching import MAX_MARKS, place_marks, wants_an_hour
from .._claude import Claude, skip_stale_thinking, without_stale_thinking
from .._claude_schemas import native_schema
from .._cures import Cures
from .._encoding import Json, media_type_of, system_and_turns, text_of, without_none
from .._history import EMPTY, Rules, not_blank, open_turn, portable

_RULES = Rules(re.compile(r"[a-zA-Z0-9_-]{1,64}"), reply_to_results=False)
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
# The type of a part that is no block: the sandbox in which the answer's code ran.
CONTAINER = "container"
_RUNS_CODE = re.compile(r"code_execution_|web_(search|fetch)_(?!2025)")
_THINKING = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_PLAIN = (*_THINKING, "text", "tool_use")


def encode(
    request: ChatRequest, provider: str, claude: Claude, cures: Cures, *, citations: bool
) -> Json:
    request, schema = native_schema(request)
    if cures.stale_thinking:
        request = without_stale_thinking(request)
    settings = request.settings
    repair = partial(portable, provider=provider, rules=_RULES)
    messages = repair(request.messages)
    allowed = 0 if cures.no_caching else MAX_MARKS - _callers_marks(settings)
    marks = place_marks(request, messages, repair, allowed)
    mark = partial(_mark, hour=wants_an_hour(settings))
    # Citations and a schema exclude each other.
    blocks_of = partial(_blocks, cited=citations and not schema)
    system, turns = system_and_turns(messages, blocks_of, marks=marks.messages, mark=mark)
    container = _server_state(turns, messages)
    last = turns[-1]["content"]
    if turns[-1]["role"] == "assistant" and last[-1]["type"] == "text":
        last[-1]["text"] = last[-1]["text"].rstrip()  # A prefill may not end in white space.
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
        for tool in request.tools
    ]
    instructions: list[Json] = [{"type": "text", "text": system}] if system else []
    if marks.tools:
        mark(tools)
    if marks.system:
        mark(instructions)
    fields = claude.thinking(settings, messages)
    if cures.stale_thinking:
        skip_stale_thinking(fields)
    if container and _runs_code(settings) and not cures.was_refused(container):
        fields["container"] = container
    if schema:
        fields.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
    if offered := [*tools, *(settings.provider_tools or ())]:
        choice = _choice(claude.tool_choice(request, fields), settings.parallel_tool_calls)
        fields.update(tools=offered, tool_choice=choice)
    return without_none(
        {
            "model": claude.name,
            "max_tokens": claude.max_tokens(settings),
            "system": instructions or None,
            "messages": turns,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop_sequences": settings.stop or None,
            **fields,
        }
    )


def _mark(blocks: list[Json], *, hour: bool) -> None:
    """Mark the last block that can be. Each is the request's own copy."""
    if block := next((it for it in reversed(blocks) if it.get("type") not in _THINKING), None):
        block["cache_control"] = without_none({"type": "ephemeral", "ttl": "1h" if hour else None})


def _callers_marks(settings: ModelSettings) -> int:
    return sum(
        [
            "cache_control" in it
            for it in (*(settings.provider_tools or ()), settings.extra_body or ())
        ]
    )


def _runs_code(settings: ModelSettings) -> bool:
    """A container is refused unless some tool may use it."""
    return any(
        _RUNS_CODE.match(str(tool.get("type"))) and tool.get("allowed_callers") != ["direct"]
        for tool in settings.provider_tools or ()
    )


def _choice(choice: str | None, parallel: bool | None) -> Json | None:
    if choice is None and parallel is not False:
        return None
    kind = {None: "auto", "auto": "auto", "none": "none", "required": "any"}.get(choice)
    encoded: Json = {"type": kind} if kind else {"type": "tool", "name": choice}
    if parallel is False and kind != "none":
        encoded["disable_parallel_tool_use"] = True
    return encoded


def _blocks(message: UserMessage | AssistantMessage | ToolResultMessage, cited: bool) -> list[Json]:
    if isinstance(message, AssistantMessage):
        return _assistant(message)
    if isinstance(message, UserMessage):
        return _inputs(message.parts, cited)
    result: Json = {"type": "tool_result", "tool_use_id": message.call_id}
    parts = not_blank(message.parts)
    if len(parts) == 1 and isinstance(parts[0], str):
        result["content"] = parts[0]
    elif parts:
        result["content"] = _inputs(parts, cited)
    if message.status != "ok":
        result["is_error"] = True
        result.setdefault("content", message.status)  # An error may not be empty.
    return [result]


def _inputs(parts: Iterable[InputPart], cited: bool) -> list[Json]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else _file(part, cited)
        for part in parts
    ]


def _file(file: Any, cited: bool) -> Json:
    kind, is_image = media_type_of(file), isinstance(file, Image)
    if kind_of(file) in ("audio", "video"):
        raise UnsupportedFeatureError(f"Anthropic takes no {kind_of(file)}")
    if file.url:
        source: Json = {"type": "url", "url": file.url}
    elif kind in (_IMAGE_TYPES if is_image else ("application/pdf",)):
        source = {"type": "base64", "media_type": kind, "data": Base64(file.data)}
    elif not is_image and (text := text_of(file)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text}
    else:
        raise UnsupportedFeatureError(
            f"Anthropic takes JPEG, PNG, GIF and WebP images, PDF and text, but not {kind}"
        )
    if is_image:
        return {"type": "image", "source": source}
    citations = {"enabled": True} if cited else None
    return without_none(
        {"type": "document", "source": source, "title": file.name, "citations": citations}
    )


def _assistant(message: AssistantMessage) -> list[Json]:
    blocks: list[Json] = []
    searched = False  # A citation is refused without the search that it comes from.
    for part in message.parts:
        if type(part) is Text:
            if part.text.strip():
                blocks.append({"type": "text", "text": part.text})
                if searched and part.extra:
                    blocks[-1].update(part.extra)
        elif type(part) is ToolCall:
            call = {"type": "tool_use", "id": part.id, "name": part.name}
            blocks.append({**call, "input": part.arguments or {}, **(part.extra or {})})
        elif type(part) is Thinking:
            if part.extra:
                blocks.append({"type": "redacted_thinking", **part.extra})
            elif signature := part.signature:
                blocks.append({"type": "thinking", "thinking": part.text, "signature": signature})
        elif type(part) is ProviderPart and part.data.get("type") != CONTAINER:
            searched = True
            blocks.append(dict(part.data))
    while blocks and blocks[-1].get("type") in _THINKING:  # A message may not end in thinking.
        blocks.pop()
    return blocks or [{"type": "text", "text": EMPTY}]


def _server_state(turns: Sequence[Json], messages: Sequence[Message]) -> str | None:
    """Mend the turns' provider-side calls, and give the container that was last used."""
    answers = [it for it in messages if type(it) is AssistantMessage]
    theirs = [part.data for it in answers for part in it.parts if type(part) is ProviderPart]
    if theirs:
        _drop_unanswered_server_calls(turns, messages)
    return next((it["id"] for it in reversed(theirs) if it.get("type") == CONTAINER), None)


def _drop_unanswered_server_calls(turns: Sequence[Json], messages: Sequence[Message]) -> None:
    """A provider-side call that was cut off is refused once the user has spoken again."""
    open_rounds = sum([type(it) is AssistantMessage for it in open_turn(messages)])
    answered: set[str] = set()
    for age, turn in enumerate([it for it in reversed(turns) if it["role"] == "assistant"]):
        blocks = turn["content"]
        answered.update([str(block["tool_use_id"]) for block in blocks if "tool_use_id" in block])
        calls = {str(block.get("id")) for block in blocks if block.get("type") in _SERVER_CALLS}
        if age >= open_rounds and not calls <= answered:
            turn["content"] = [
                {key: value for key, value in block.items() if key != "citations"}
                for block in blocks
                if block.get("type") in _PLAIN
            ]
            if not turn["content"] or turn["content"][-1]["type"] in _THINKING:
                turn["content"].append({"type": "text", "text": INTERRUPTED_MARK.strip()})
