"""Mends replies before the SDK checks them, as it refuses a whole reply for one odd part."""

from collections.abc import Awaitable, Callable
from typing import Any

from .._vocabulary.json import dumps, mend_surrogates
from .._vocabulary.listening import logger
from ._waits import current_wait

_HINTS = ("readOnlyHint", "idempotentHint")
_BLOCKS = ("text", "image", "audio", "resource", "resource_link")


async def mend_reply(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> Any:
    """A middleware for the SDK's client."""
    reply = await send(message)
    if wait := current_wait.get():
        wait.replied = True
    if message.method == "tools/list" and isinstance(reply.get("tools"), list):
        return reply | {"tools": [tool for tool in map(_tool, reply["tools"]) if tool]}
    if message.method == "tools/call" and reply.get("resultType", "complete") == "complete":
        is_modern = message.context.discover_result is not None
        return _result(reply, is_modern)
    return reply


def _tool(listed: Any) -> dict[str, Any] | None:
    """Only what we use of it. Faults deeper in its schema are mended when the tool is made."""
    name = listed.get("name") if isinstance(listed, dict) else None
    schema = _object(listed.get("inputSchema")) if isinstance(name, str) else {}
    kinds = schema.get("type") or "object"
    if not isinstance(name, str) or "object" not in (kinds if type(kinds) is list else [kinds]):
        logger.warning("the MCP tool %.80r is left out: it has no name, or takes no object", name)
        return None
    properties = {key: _object(it) for key, it in _object(schema.get("properties")).items()}
    schema = schema | {"type": "object", "properties": properties}
    required = schema.get("required")
    if not (type(required) is list and all(type(key) is str for key in required)):
        schema.pop("required", None)
    if not isinstance(schema.get("$schema"), str):
        schema.pop("$schema", None)
    description, hints = listed.get("description"), _object(listed.get("annotations"))
    return {
        "name": name,
        "description": description if isinstance(description, str) else "",
        "inputSchema": schema,
        "annotations": {hint: hints.get(hint) is True for hint in _HINTS},
    }


def _object(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {"not": {}} if value is False else {}


def _result(reply: dict[str, Any], is_modern: bool) -> dict[str, Any]:
    content = reply.get("content") or []
    blocks: list[Any] = [
        block if _object(block).get("type") in _BLOCKS else _as_text(block)
        for block in (content if type(content) is list else [content])
    ]
    reply = reply | {"content": blocks}
    # Before 2026, it had to be an object.
    if not is_modern and not isinstance(reply.get("structuredContent", {}), dict):
        structured = reply.pop("structuredContent")
        texts = [block.get("text") for block in blocks]
        if structured is not None and (extra := _as_text(structured))["text"] not in texts:
            blocks.append(extra)
    return reply


def _as_text(value: Any) -> dict[str, str]:
    return {"type": "text", "text": value if type(value) is str else dumps(value).decode()}


def mend_arguments(value: Any) -> Any:
    """Half a surrogate pair, which models do send, would end the SDK's connection."""
    if type(value) is dict:
        return {mend_arguments(key): mend_arguments(item) for key, item in value.items()}
    if type(value) is list:
        return [mend_arguments(item) for item in value]
    return mend_surrogates(value) if type(value) is str and not value.isascii() else value
