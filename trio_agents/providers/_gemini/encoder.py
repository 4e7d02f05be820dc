"""Requests in Gemini's generateContent format."""

import mimetypes
import re
from typing import Any
from urllib.parse import urlsplit

from ..._http.body import Base64
from ..._models.output_modes import without_output_schema
from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.messages import (
    AssistantMessage,
    InputPart,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from ..._vocabulary.requests import ChatRequest
from .._encoding import (
    Json,
    media_type_of,
    quoted,
    refuse_serial_calls,
    system_and_turns,
    text_of,
    without_none,
)
from .._history import Rules, portable
from .models import GeminiRules

SIGNATURE = "thoughtSignature"

_RULES = Rules(re.compile(".+"))
# Google's word for a call that no Gemini model signed.
_UNSIGNED = "skip_thought_signature_validator"
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_BUDGETS = {"minimal": 512, "low": 2048, "medium": 8192, "high": 24576, "xhigh": 24576}
_TYPES_IN_RESULTS = ("image/png", "image/jpeg", "image/webp", "application/pdf")


def encode(request: ChatRequest, name: str, provider: str, rules: GeminiRules) -> Json:
    refuse_serial_calls(request, "Gemini")
    settings, before_3 = request.settings, not rules.modern_tools
    if before_3 and (request.tools or settings.provider_tools):
        request = without_output_schema(request, "prompt")  # They refuse JSON mode beside tools.
    system, contents = system_and_turns(
        portable(request.messages, provider, _RULES),
        _Parts(before_3).of,
        assistant="model",
        field="parts",
    )
    generation = {
        "temperature": settings.temperature,
        "topP": settings.top_p,
        "maxOutputTokens": settings.max_tokens,
        "stopSequences": settings.stop or None,
        "thinkingConfig": _thinking(settings.reasoning, name, rules),
        "responseMimeType": request.output and "application/json",
        "responseJsonSchema": request.output and request.output.schema,
    }
    for content in contents:
        # Files that came with results go after all of them.
        if len(content["parts"]) > 1 and "functionResponse" in content["parts"][0]:
            content["parts"].sort(key=lambda part: "functionResponse" not in part)
    return without_none(
        {
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "contents": contents,
            "generationConfig": without_none(generation) or None,
            **_tools(request, before_3),
        }
    )


def _thinking(reasoning: Any, name: str, rules: GeminiRules) -> Json | None:
    is_off = reasoning in ("none", 0)
    if reasoning is None or (is_off and not rules.thinks):
        return None
    if not rules.thinks:
        raise UnsupportedFeatureError(f"{name} has no reasoning")
    if is_off:
        if rules.levels:
            return {"thinkingLevel": rules.levels[0].upper()}
        if rules.least_budget is None:
            raise UnsupportedFeatureError(f"{name} cannot turn its reasoning off")
        return {"thinkingBudget": rules.least_budget}
    if isinstance(reasoning, int) or not rules.levels:
        return {"includeThoughts": True, "thinkingBudget": _BUDGETS.get(reasoning, reasoning)}
    if reasoning not in _BUDGETS:
        raise UnsupportedFeatureError(f"reasoning must be one of {', '.join(_BUDGETS)}")
    efforts = list(_BUDGETS)
    enough = [it for it in efforts[efforts.index(reasoning) :] if it in rules.levels]
    return {"includeThoughts": True, "thinkingLevel": (enough or rules.levels[-1:])[0].upper()}


def _tools(request: ChatRequest, before_3: bool) -> Json:
    theirs = list(request.settings.provider_tools or ())
    if not request.tools:
        return {"tools": theirs or None}
    declarations = [
        {"name": it.name, "description": it.description, "parametersJsonSchema": it.parameters}
        for it in request.tools
    ]
    config: Json = {}
    if (choice := request.settings.tool_choice) in _MODES:
        config["functionCallingConfig"] = {"mode": _MODES[choice]}
    elif choice is not None:
        config["functionCallingConfig"] = {"mode": "ANY", "allowedFunctionNames": [choice]}
    if theirs and before_3:
        raise UnsupportedFeatureError("before Gemini 3, provider_tools exclude all other tools")
    if theirs:
        config["includeServerSideToolInvocations"] = True
    return {
        "tools": [{"functionDeclarations": declarations}, *theirs],
        "toolConfig": config or None,
    }


class _Parts:
    """Encodes messages in order. A call's id is sent only if Gemini made it."""

    def __init__(self, before_3: bool) -> None:
        self._before_3 = before_3
        self._their_ids: dict[str, str] = {}

    def of(self, message: UserMessage | AssistantMessage | ToolResultMessage) -> list[Json]:
        if isinstance(message, AssistantMessage):
            return self._assistant(message)
        if isinstance(message, UserMessage):
            return [_input(part) for part in message.parts]
        parts = [_input(part) for part in message.parts]
        text = "\n\n".join([part["text"] for part in parts if "text" in part])
        result: Json = {
            "name": message.name,
            "response": {"output" if message.status == "ok" else "error": text},
        }
        if id := self._their_ids.get(message.call_id):
            result["id"] = id
        files = [part for part in parts if "text" not in part]
        if inside := [it for it in files if not self._before_3 and _fits_in_a_result(it)]:
            result["parts"] = inside
        return [{"functionResponse": result}, *[it for it in files if it not in inside]]

    def _assistant(self, message: AssistantMessage) -> list[Json]:
        parts: list[Json] = []
        needs_signature = not self._before_3
        for part in message.parts:
            if type(part) is Text:
                parts.append({"text": part.text, **(part.extra or {})})
            elif type(part) is ToolCall:
                extra = part.extra or {}
                call: Json = {"name": part.name, "args": part.arguments or {}}
                if "id" in extra:
                    call["id"] = self._their_ids[part.id] = extra["id"]
                parts.append({"functionCall": call})
                if SIGNATURE in extra or needs_signature:
                    parts[-1][SIGNATURE] = extra.get(SIGNATURE, _UNSIGNED)
                needs_signature = False  # Of parallel calls, only the first has one.
            elif type(part) is Thinking:
                if part.signature:
                    parts.append({"text": part.text, "thought": True, SIGNATURE: part.signature})
            else:
                parts.append(dict(part.data))  # type: ignore[union-attr]
        return parts


def _fits_in_a_result(part: Json) -> bool:
    [file] = part.values()
    return file.get("mimeType") in _TYPES_IN_RESULTS


def _input(part: InputPart) -> Json:
    if isinstance(part, str):
        return {"text": part}
    if part.url:
        kind = media_type_of(part) or mimetypes.guess_type(urlsplit(part.url).path.lower())[0]
        return {"fileData": without_none({"fileUri": part.url, "mimeType": kind})}
    if (text := text_of(part)) is not None:
        return {"text": quoted(part, text)}
    return {"inlineData": {"mimeType": media_type_of(part), "data": Base64(part.data)}}
