"""Requests in the Converse format."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from ..._models.output_modes import OutputMode
from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.json import dumps
from ..._vocabulary.messages import (
    AssistantMessage,
    Image,
    InputPart,
    Media,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from ..._vocabulary.requests import ChatRequest, ModelSettings, ToolSpec
from .._claude import Claude, native_schema
from .._encoding import (
    Base64,
    Json,
    media_type_of,
    refuse_serial_calls,
    system_and_turns,
    text_of,
    tool_choice,
    without_none,
)
from .._history import EMPTY, Rules, calls_as_text, not_blank, portable

MODEL_FIELDS = "additionalModelRequestFields"

_RULES = Rules(re.compile(r"[a-zA-Z0-9_-]{1,64}"))
_CACHE_POINT = {"cachePoint": {"type": "default"}}
_OFFICE = "application/vnd.openxmlformats-officedocument"
_IMAGE_FORMATS = {f"image/{name}": name for name in ("png", "jpeg", "gif", "webp")}
_DOCUMENT_FORMATS = {
    "application/pdf": "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    f"{_OFFICE}.wordprocessingml.document": "docx",
    f"{_OFFICE}.spreadsheetml.sheet": "xlsx",
    "text/csv": "csv",
    "text/html": "html",
    "text/markdown": "md",
    "text/plain": "txt",
}


class Family:
    """What a model's id tells of it. An ARN may tell nothing."""

    def __init__(self, name: str) -> None:
        makers = re.findall(r"([a-z][a-z0-9]*)\.(?=[a-z])", name)  # After any region.
        self.name = name
        self.maker: str = makers[-1] if makers else ""
        self.claude = Claude(name) if "claude" in name else None
        self.is_nova = "amazon.nova" in name
        self.output_mode: OutputMode = "tool" if self.claude or self.is_nova else "prompt"
        if self.claude and self.claude.has_schema_mode:
            self.output_mode = "native"

    def reasoning(self, settings: ModelSettings, messages: Sequence[Message]) -> Json:
        """The fields that ask this maker's models to reason."""
        reasoning = settings.reasoning
        if self.claude or (not self.maker and isinstance(reasoning, int)):
            return (self.claude or Claude(self.name)).thinking(settings, messages)
        if reasoning in (None, "none", 0):
            return {}
        if isinstance(reasoning, str):
            effort = {"minimal": "low", "xhigh": "high"}.get(reasoning, reasoning)
            if "amazon.nova-2" in self.name:
                sampling = {settings.temperature, settings.top_p, settings.max_tokens}
                if effort == "high" and sampling != {None}:
                    raise UnsupportedFeatureError(
                        f"at a high effort, {self.name} takes no temperature, top_p or max_tokens"
                    )
                return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}
            if "openai.gpt-oss" in self.name:
                return {"reasoning_effort": effort}
        raise UnsupportedFeatureError(
            f"reasoning={reasoning!r} has no known form for {self.name}; "
            f"put the model's own fields in extra_body, under {MODEL_FIELDS}"
        )


def encode(request: ChatRequest, provider: str, family: Family, *, citations: bool) -> Json:
    refuse_serial_calls(request, "Bedrock")
    request, schema = native_schema(request)
    settings, claude = request.settings, family.claude
    # Converse has no choice of "none", and refuses tool blocks unless there are tools.
    hides_tools = settings.tool_choice == "none"
    history = calls_as_text(request.messages) if hides_tools else request.messages
    messages = portable(history, provider, _RULES)
    blocks = _Blocks(family, cited=citations and not schema)
    system, turns = system_and_turns(messages, blocks.of)
    fields = family.reasoning(settings, messages)
    instructions: list[Json] = [{"text": system}] if system else []
    if settings.cache and (claude or family.is_nova or not family.maker):
        instructions += [_CACHE_POINT] * len(instructions)
        if "document" not in turns[-1]["content"][-1]:  # No cache point may follow one.
            turns[-1]["content"].append(_CACHE_POINT)
    inference = {
        "maxTokens": claude.max_tokens(settings, fields) if claude else settings.max_tokens,
        "temperature": settings.temperature,
        "topP": settings.top_p,
        "stopSequences": settings.stop or None,
    }
    body = {
        "system": instructions or None,
        "messages": turns,
        "inferenceConfig": without_none(inference) or None,
        "toolConfig": None if hides_tools else _tools(request, family, fields, blocks.tool_names),
        MODEL_FIELDS: fields or None,
    }
    if schema and request.output:
        structure = {"jsonSchema": {"name": request.output.name, "schema": dumps(schema).decode()}}
        body["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
    return without_none(body)


def _tools(request: ChatRequest, family: Family, fields: Json, used: Iterable[str]) -> Json | None:
    specs, theirs = request.tools, request.settings.provider_tools or ()
    if not (specs or theirs):
        specs = [ToolSpec(name, "No longer available.", {"type": "object"}) for name in used]
    tools: list[Any] = [
        {
            "toolSpec": {
                "name": spec.name,
                "description": spec.description or spec.name,
                "inputSchema": {"json": spec.parameters},
            }
        }
        for spec in specs
    ]
    if not (tools := [*tools, *theirs]):
        return None
    if family.claude:
        choice = family.claude.tool_choice(request, fields)
        tools += [_CACHE_POINT] * bool(request.settings.cache)
    else:
        cannot_force = family.maker in ("meta", "cohere", "ai21", "writer")
        choice = tool_choice(request, family.name if cannot_force else None)
    if choice in (None, "auto"):
        return {"tools": tools}
    forced = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
    return {"tools": tools, "toolChoice": forced}


class _Blocks:
    """Encodes the messages of one request, whose documents must have distinct names."""

    def __init__(self, family: Family, *, cited: bool) -> None:
        self.tool_names: dict[str, None] = {}
        self._takes_status = family.maker in ("anthropic", "amazon", "")
        self._cited = cited
        self._document_names: set[str] = set()

    def of(self, message: UserMessage | AssistantMessage | ToolResultMessage) -> list[Json]:
        if isinstance(message, AssistantMessage):
            return self._assistant(message)
        blocks = [self._input(part) for part in not_blank(message.parts)]
        if isinstance(message, UserMessage):
            if "text" not in blocks[0] and not message.text:  # A document may not come alone.
                blocks.append({"text": "(See the attachment.)"})
            return blocks
        result = {"toolUseId": message.call_id, "content": blocks or [{"text": EMPTY}]}
        if self._takes_status:
            result["status"] = "success" if message.status == "ok" else "error"
        return [{"toolResult": result}]

    def _assistant(self, message: AssistantMessage) -> list[Json]:
        blocks: list[Json] = []
        for part in message.parts:
            if type(part) is Text:
                blocks.append({"text": part.text})
            elif type(part) is ToolCall:
                self.tool_names[part.name] = None
                call = {"toolUseId": part.id, "name": part.name, "input": part.arguments or {}}
                blocks.append({"toolUse": call})
            elif type(part) is Thinking:
                if part.extra:
                    blocks.append({"reasoningContent": part.extra})
                elif part.signature:
                    signed = {"text": part.text, "signature": part.signature}
                    blocks.append({"reasoningContent": {"reasoningText": signed}})
            else:
                blocks.append(block := dict(part.data))  # type: ignore[union-attr]
                if block.get("toolUse"):
                    self.tool_names[block["toolUse"]["name"]] = None
        while "reasoningContent" in blocks[-1]:  # A message may not end in thinking.
            blocks.pop()
        return blocks

    def _input(self, part: InputPart) -> Json:
        if isinstance(part, str):
            return {"text": part}
        if isinstance(part, Image):
            return {"image": _file(part, _IMAGE_FORMATS)}
        if (text := text_of(part)) is None:
            document = _file(part, _DOCUMENT_FORMATS)
        elif self._cited:
            document = {"format": "txt", "source": {"text": text}}
        else:
            kind = media_type_of(part)
            as_utf8 = Media(text.encode(), kind if kind in _DOCUMENT_FORMATS else "text/plain")
            document = _file(as_utf8, _DOCUMENT_FORMATS)
        if self._cited:
            document["citations"] = {"enabled": True}
        return {"document": {**document, "name": self._name(part)}}

    def _name(self, document: Media) -> str:
        words = re.findall(r"[a-zA-Z0-9()\[\]-]+", PurePath(document.name or "").stem)
        name = " ".join(words)[:100].strip() or "Document"
        while name in self._document_names:
            name += f" ({len(self._document_names) + 1})"
        self._document_names.add(name)
        return name


def _file(file: Media, formats: dict[str, str]) -> Json:
    if file.url and not file.url.startswith("s3://"):
        raise UnsupportedFeatureError("Bedrock takes a file's bytes or an s3:// URL")
    kind = media_type_of(file)
    suffix = PurePath(file.url or "").suffix.lower()[1:].replace("jpg", "jpeg")
    if (format := formats.get(kind, suffix)) not in formats.values():
        raise UnsupportedFeatureError(
            f"Bedrock takes {', '.join(formats.values())}, but not {kind or 'this type of file'}"
        )
    source = {"s3Location": {"uri": file.url}} if file.url else {"bytes": Base64(file)}
    return {"format": format, "source": source}
