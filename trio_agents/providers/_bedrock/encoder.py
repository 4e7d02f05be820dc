"""Requests in the Converse format."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from ..._http.body import Base64
from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.json import dumps
from ..._vocabulary.messages import (
    AssistantMessage,
    InputPart,
    Media,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    kind_of,
)
from ..._vocabulary.requests import ChatRequest, ModelSettings, ToolSpec
from .._caching import NO_MARKS, place_marks, wants_an_hour
from .._claude import BINDING_BETA, skip_stale_thinking, without_stale_thinking
from .._claude_schemas import native_schema
from .._cures import Cures
from .._encoding import (
    Json,
    media_type_of,
    quoted,
    refuse_serial_calls,
    system_and_turns,
    text_of,
    tool_choice,
    without_none,
)
from .._history import EMPTY, Rules, calls_as_text, files_after_results, not_blank, portable
from .models import MODEL_FIELDS, Family

_RULES = Rules(re.compile(r"[a-zA-Z0-9_-]{1,64}"))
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
_AUDIO_FORMATS = {
    "audio/mpeg": "mp3",
    "audio/mp4": "m4a",
    **{f"audio/{name}": name for name in ("wav", "aac", "flac", "ogg", "opus", "webm")},
}
_VIDEO_FORMATS = {
    "video/quicktime": "mov",
    "video/x-matroska": "mkv",
    "video/x-flv": "flv",
    "video/x-ms-wmv": "wmv",
    "video/3gpp": "three_gp",
    **{f"video/{name}": name for name in ("mp4", "webm", "mpeg")},
}
_MEDIA_FORMATS = {"image": _IMAGE_FORMATS, "audio": _AUDIO_FORMATS, "video": _VIDEO_FORMATS}


class _CachePoints:
    def __init__(self, family: Family, settings: ModelSettings, cures: Cures) -> None:
        self.places = () if cures.no_caching else family.cache_places(settings)
        ttl = "1h" if family.rules.cache_hour and wants_an_hour(settings) else None
        self._point = {"cachePoint": without_none({"type": "default", "ttl": ttl})}
        # No point may follow these. One may follow a PDF, but not on every model.
        self._never_after = {"document", "video", "reasoningContent", "cachePoint"}
        if "results" not in self.places:
            self._never_after |= {"toolUse", "toolResult"}

    def after(self, place: str, wanted: bool) -> list[Json]:
        return [self._point] if wanted and place in self.places else []

    def mark(self, blocks: list[Json]) -> None:
        """Put a point after the last block of a turn that can have one."""
        fit = [at for at, block in enumerate(blocks, 1) if not block.keys() & self._never_after]
        if fit and "messages" in self.places and blocks[fit[-1] :][:1] != [self._point]:
            blocks.insert(fit[-1], self._point)


def encode(
    request: ChatRequest, provider: str, family: Family, cures: Cures, *, citations: bool
) -> Json:
    refuse_serial_calls(request, "Bedrock")
    family.check(request.settings)
    request, schema = native_schema(request)
    if cures.stale_thinking:
        request = without_stale_thinking(request)
    settings = request.settings
    # Converse has no choice of "none", and refuses tool blocks unless there are tools.
    hides_tools = settings.tool_choice == "none"

    def repair(history: Sequence[Message]) -> list[Message]:
        repaired = portable(calls_as_text(history) if hides_tools else history, provider, _RULES)
        return files_after_results(repaired, family.rules.in_results, reply=True)

    messages, points = repair(request.messages), _CachePoints(family, settings, cures)
    marks = place_marks(request, messages, repair) if points.places else NO_MARKS
    blocks = _Blocks(
        family, cited=citations and not schema and "citations" not in family.rules.lacks
    )
    system, turns = system_and_turns(messages, blocks.of, marks=marks.messages, mark=points.mark)
    fields = family.reasoning(settings, messages)
    if cures.stale_thinking and skip_stale_thinking(fields):
        fields["anthropic_beta"] = [BINDING_BETA]
    inference = {
        "maxTokens": family.max_tokens(settings),
        "temperature": settings.temperature,
        "topP": settings.top_p,
        "stopSequences": settings.stop or None,
    }
    tools = None if hides_tools else _tools(request, family, fields, blocks.tool_names)
    if tools is not None:
        tools["tools"] += points.after("tools", marks.tools)
    body = {
        "system": [{"text": system}, *points.after("system", marks.system)] if system else None,
        "messages": turns,
        "inferenceConfig": without_none(inference) or None,
        "toolConfig": tools,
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
    else:
        cannot_force = "forced_tools" in family.rules.lacks
        choice = tool_choice(request, family.name if cannot_force else None)
    if choice in (None, "auto"):
        return {"tools": tools}
    forced = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
    return {"tools": tools, "toolChoice": forced}


class _Blocks:
    """Encodes the messages of one request, whose documents must have distinct names."""

    def __init__(self, family: Family, *, cited: bool) -> None:
        self.tool_names: dict[str, None] = {}
        self._family = family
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
        if self._family.rules.status:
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
        kind = kind_of(part)
        text = text_of(part) if kind == "document" else None
        if kind in self._family.rules.lacks:
            if text is None:
                raise UnsupportedFeatureError(f"{self._family.name} takes no {kind} files")
            return {"text": quoted(part, text)}
        if kind in _MEDIA_FORMATS:
            return {kind: _file(part, _MEDIA_FORMATS[kind])}
        if text is None:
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
    source = {"s3Location": {"uri": file.url}} if file.url else {"bytes": Base64(file.data)}
    return {"format": format, "source": source}
