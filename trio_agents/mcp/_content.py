"""A remote tool's result as a local tool would return it."""

from typing import Any

from .._vocabulary.extras import needs_extra
from .._vocabulary.messages import Document, Image, InputPart

with needs_extra("mcp"):
    import pybase64
    from mcp import types

# What every provider accepts. Any other file would fail the next request.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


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
    if kind.startswith("text/") or kind == "application/json":
        return data.decode(errors="replace")
    return f"[a file of type {kind} and {len(data)} bytes, which cannot be shown]"


def _part(block: types.ContentBlock) -> InputPart:
    match block:
        case types.TextContent(text=text):
            return text
        case types.ImageContent() | types.AudioContent():
            return _file(block.data, block.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _file(resource.blob, resource.mime_type)
        case types.ResourceLink():
            return f"[resource {block.name}: {block.uri}] {block.description or ''}".strip()
    return f"[content of type {block.type}, which cannot be shown]"


def text_of(result: types.CallToolResult) -> str:
    return "\n\n".join([part for part in map(_part, result.content) if isinstance(part, str)])


def value_of(result: types.CallToolResult) -> Any:
    """The structured result, or else the text. With files, a list of that and the files."""
    parts = [_part(block) for block in result.content]
    files = [part for part in parts if not isinstance(part, str)]
    if result.structured_content is not None:
        return [result.structured_content, *files] if files else result.structured_content
    return parts if files else text_of(result)
