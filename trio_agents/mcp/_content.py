"""A server's content as our values and messages, and ours as a server's."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec

from .._tools.results import render
from .._typing.shown import ShownAs
from .._vocabulary.extras import needs_extra
from .._vocabulary.json import dumps, loads, mend_surrogates
from .._vocabulary.messages import (
    AssistantMessage,
    Document,
    Image,
    InputPart,
    Message,
    UserMessage,
)

with needs_extra("mcp"):
    import pybase64
    from mcp import types

# What every provider accepts. Any other file would fail the next request.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
# A shorter text that comes twice costs less than a note in its place would confuse.
_LONG = 200
# After so many searches of the whole text for a string, the rest are kept unsearched.
_MAX_MISSES = 64
_Contents = types.TextResourceContents | types.BlobResourceContents


def _file(encoded: str, media_type: str | None) -> InputPart:
    kind = (media_type or "unknown").partition(";")[0].strip().lower()
    try:
        data = pybase64.b64decode(encoded)
    except ValueError:
        return f"[a damaged file of type {kind}]"
    if not data:
        return f"[an empty file of type {kind}]"
    if kind in _IMAGE_TYPES:
        return Image(data, kind)
    if kind == "application/pdf":
        return Document(data, kind)
    if kind.startswith("text/") or kind.endswith(("json", "xml", "yaml")):
        return data.decode(errors="replace")
    return f"[a file of type {kind} and {len(data)} bytes, which cannot be shown]"


def part_of(block: types.ContentBlock | _Contents) -> InputPart:
    match block:
        case types.TextContent(text=text) | types.TextResourceContents(text=text):
            return text
        case types.ImageContent() | types.AudioContent():
            return _file(block.data, block.mime_type)
        case types.BlobResourceContents():
            return _file(block.blob, block.mime_type)
        case types.EmbeddedResource():
            return part_of(block.resource)
    return f"[resource {block.name}: {block.uri}] {block.description or ''}".strip()


def value_of(result: types.CallToolResult) -> Any:
    """The structured result, or else the text. With files, a list of that and the files.

    The model is shown all of the text and of the structured result, and nothing twice.
    """
    encoded = [data for data in map(_base64_in, result.content) if len(data) > _LONG]
    parts = [part_of(block) for block in result.content]
    files = [part for part in parts if not isinstance(part, str)]
    texts = [part for part in parts if isinstance(part, str)]
    if (structured := result.structured_content) is None:
        return _Repeats(encoded, []).drop(parts) if files else "\n\n".join(texts)
    texts = _Repeats(encoded, []).drop(_not_in(structured, texts))
    shown = _Repeats(encoded, texts).drop(structured) if encoded or texts else structured
    if isinstance(structured, dict):
        value = ShownAs(structured, [shown, *texts]) if texts or encoded else structured
        return [value, *files] if files else value
    return [shown, *texts, *files] if texts or files else structured


def text_of(result: types.CallToolResult) -> str:
    """All that an error result says."""
    parts = render(value_of(result))
    return "\n\n".join(
        part if isinstance(part, str) else f"[a file of type {part.media_type}]"
        for part in (parts if isinstance(parts, list) else [parts])
    )


def _base64_in(block: Any) -> str:
    return getattr(block, "data", None) or getattr(getattr(block, "resource", None), "blob", "")


def _not_in(structured: Any, texts: list[str]) -> list[str]:
    """Servers repeat the structured result as text: whole, or a field or an item in each block."""
    values = list(map(_decoded, texts))
    if all(value == structured for value in values):
        return []
    inside = _inside(structured)
    known = {_key(it) for it in (structured, *inside, *[x for it in inside for x in _inside(it)])}
    return [
        text
        for text, value in zip(texts, values, strict=True)
        if text and _key(text) not in known and _key(value) not in known
    ]


def _decoded(text: str) -> Any:
    with suppress(ValueError):
        return loads(text)
    return text


def _inside(value: Any) -> list[Any]:
    return list(value.values()) if type(value) is dict else value if type(value) is list else []


def _key(value: Any) -> bytes:
    with suppress(UnicodeEncodeError):
        return msgspec.json.encode(value, order="sorted")
    return dumps(value)


class _Repeats:
    """Puts a note in place of each file's base64, and of each long string that a text has too."""

    def __init__(self, encoded: list[str], texts: list[str]) -> None:
        self._encoded, self._text = encoded, "\n\n".join(texts)
        self._at = self._misses = 0

    def drop(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self.drop(item) for key, item in value.items()}
        if type(value) is list:
            return [self.drop(item) for item in value]
        if type(value) is not str or len(value) <= _LONG:
            return value
        for data in self._encoded:
            value = value.replace(data, "[the attached file]")
        return "[as in the text below]" if len(value) > _LONG and self._in_text(value) else value

    def _in_text(self, value: str) -> bool:
        """Strings mostly come in the text's order, which keeps the search linear."""
        if self._misses >= _MAX_MISSES:
            return False
        if (at := self._text.find(value, self._at)) < 0:
            self._misses += 1
            at = self._text.find(value)
        self._at = max(at, 0) or self._at
        return at >= 0


def messages_of(prompt: types.GetPromptResult) -> list[Message]:
    """A prompt has one block in each message, so those of one role are joined."""
    turns: list[tuple[str, list[InputPart]]] = []
    for message in prompt.messages:
        if not turns or turns[-1][0] != message.role:
            turns.append((message.role, []))
        turns[-1][1].append(part_of(message.content))
    return [
        UserMessage(parts)
        if role == "user"
        else AssistantMessage(
            "\n\n".join(it if isinstance(it, str) else "[a file]" for it in parts)
        )
        for role, parts in turns
    ]


def result_of(output: object) -> types.CallToolResult:
    """What our own server answers. Raises `EncodingError`."""
    rendered = render("Done." if output is None else output)
    parts = rendered if isinstance(rendered, list) else [rendered]
    structured = None
    if not isinstance(output, str | list | tuple | None) and isinstance(parts[0], str):
        plain = loads(parts[0])
        structured = plain if isinstance(plain, dict) else None
        parts[0] = plain if isinstance(plain, str) else parts[0]
    blocks = [_block(part, at) for at, part in enumerate(parts)]
    if structured is None:
        return types.CallToolResult(content=blocks)
    return types.CallToolResult(content=blocks, structured_content=structured)


def _block(part: InputPart, at: int) -> types.ContentBlock:
    if isinstance(part, str):
        return types.TextContent(text=part if part.isascii() else mend_surrogates(part))
    name = part.name or f"file-{at}"
    if part.data is None:
        return types.ResourceLink(name=name, uri=part.url or "", mime_type=part.media_type or None)
    data = pybase64.b64encode_as_string(part.data)
    if isinstance(part, Image):
        return types.ImageContent(data=data, mime_type=part.media_type)
    uri = f"attachment:{quote(name, errors='replace')}"
    resource = types.BlobResourceContents(uri=uri, blob=data, mime_type=part.media_type)
    return types.EmbeddedResource(resource=resource)
