"""Gives tools, on the wire, names and schemas that every vendor takes."""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from typing import Any, Generic, TypeVar

from attrs import evolve

from .._vocabulary.deltas import Delta, ToolCallDelta
from .._vocabulary.json import dumps, loads
from .._vocabulary.messages import AssistantMessage, Message, ToolCall
from .._vocabulary.requests import ChatRequest, OutputSpec, ToolSpec
from ._schemas import any_object, output_schema, tool_schema

Spec = TypeVar("Spec", ToolSpec, OutputSpec)

_MAX_NAME = 64
_is_valid_name = re.compile(rf"[a-zA-Z_][a-zA-Z0-9_-]{{0,{_MAX_NAME - 1}}}").fullmatch


class _Rewritten(Generic[Spec]):
    """Rewrites each spec once for as long as it lives, so no request pays for it again."""

    def __init__(self, rewrite: Callable[[Spec], Spec | None]) -> None:
        self._rewrite: Callable[[Spec], Spec | None] = rewrite
        self._known: dict[int, Spec | None] = {}

    def __call__(self, spec: Spec) -> Spec:
        if (key := id(spec)) not in self._known:
            self._known[key] = self._rewrite(spec)
            weakref.finalize(spec, self._known.pop, key, None).atexit = False
        return self._known[key] or spec


def _tool(spec: ToolSpec, plain_keys: bool) -> ToolSpec | None:
    given = loads(dumps(spec.parameters))
    try:
        schema = tool_schema(given, plain_keys=plain_keys)
    except RecursionError:
        schema = any_object(given)
    return None if schema == given else evolve(spec, parameters=schema)


def _output(spec: OutputSpec) -> OutputSpec | None:
    schema = output_schema(given := loads(dumps(spec.schema)))
    return None if schema == given else evolve(spec, schema=schema)


_for_claude = _Rewritten[ToolSpec](lambda spec: _tool(spec, plain_keys=True))
_for_others = _Rewritten[ToolSpec](lambda spec: _tool(spec, plain_keys=False))
wire_output = _Rewritten[OutputSpec](_output)


def with_wire_tools(request: ChatRequest, *, claude: bool) -> tuple[ChatRequest, dict[str, str]]:
    """The request as it is sent, and the real name of each tool that it renames."""
    tools = list(map(_for_claude if claude else _for_others, request.tools))
    if all(it is tool and _is_valid_name(it.name) for it, tool in zip(tools, request.tools)):  # noqa: B905
        return request, {}
    names = _wire_names([tool.name for tool in tools])
    if not names:
        return evolve(request, tools=tools), {}
    choice = request.settings.tool_choice
    renamed = evolve(
        request,
        tools=[evolve(tool, name=names.get(tool.name, tool.name)) for tool in tools],
        messages=[_renamed(message, names) for message in request.messages],
        settings=evolve(request.settings, tool_choice=choice and names.get(choice, choice)),
    )
    return renamed, {wire: real for real, wire in names.items()}


def _wire_names(names: list[str]) -> dict[str, str]:
    """A stand-in for each name that needs one. It does not depend on the tools' order."""
    plain = {name: re.sub(r"[^a-zA-Z0-9_-]|^(?![a-zA-Z_])", "_", name) for name in names}
    uses = Counter(plain.values())
    wire = {}
    for name, text in plain.items():
        if uses[text] > 1 or not _is_valid_name(text) or not text.strip("_"):
            digest = sha256(ascii(name).encode()).hexdigest()[:8]
            text = f"{text[: _MAX_NAME - 9]}_{digest}"
        if not _is_valid_name(name):
            wire[name] = text
    return wire


def _renamed(message: Message, names: Mapping[str, str]) -> Message:
    """A result takes its call's name as the history is repaired."""

    def renamed(part: Any) -> Any:
        is_renamed = type(part) is ToolCall and part.name in names
        return evolve(part, name=names[part.name]) if is_renamed else part

    if type(message) is AssistantMessage and any(it.name in names for it in message.tool_calls):
        return evolve(message, parts=map(renamed, message.parts))
    return message


def with_real_names(deltas: Iterable[Delta], names: Mapping[str, str]) -> list[Delta]:
    return [
        evolve(it, name=names[it.name]) if type(it) is ToolCallDelta and it.name in names else it
        for it in deltas
    ]
