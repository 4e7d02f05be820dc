"""What the model may write, in llguidance's dialect of Lark. So every call is well formed."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ..._vocabulary.errors import DefinitionError
from ..._vocabulary.messages import Message, ToolResultMessage
from ..._vocabulary.requests import ChatRequest, ToolSpec
from .._history import open_turn
from .template import CLOSE_CALLS, OPEN_CALLS

_FAILED_ROUNDS = 2
# An answer that began with a tag would be a call, or a result that the model made up.
_PROSE = r"\s?[^<\s](?s:.*)"
# Free whitespace lets a small model pad for ever. `lenient` skips keywords that have no grammar.
_JSON_STYLE = {
    "lenient": True,
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


def has_had_its_rounds(messages: Sequence[Message], tool_rounds: int) -> bool:
    """Whether the model must answer now. Left to choose, a small one books the same trip again."""
    worked = [
        any(isinstance(result, ToolResultMessage) and result.status == "ok" for result in results)
        for kind, results in groupby(open_turn(messages), type)
        if kind is ToolResultMessage
    ]
    return worked.count(True) >= tool_rounds or worked.count(False) >= _FAILED_ROUNDS


def offered_tools(request: ChatRequest) -> Sequence[ToolSpec]:
    """The tools that `tool_choice` leaves."""
    choice = request.settings.tool_choice
    if choice in (None, "auto", "required"):
        return request.tools
    named = [tool for tool in request.tools if tool.name == choice]
    if not named and choice != "none":
        raise DefinitionError(f"tool_choice names {choice!r}, which is not one of the tools")
    return named


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps(
        {"type": "object", **schema, "x-guidance": _JSON_STYLE}, default=dict
    )


def grammar_for(request: ChatRequest) -> str | None:
    tools, settings = offered_tools(request), request.settings
    if not tools and request.output:
        return f"start: {_json_rule(request.output.schema)}"
    if not tools:
        return f"start: /{_PROSE}/" if request.tools else None
    if settings.tool_choice not in (None, "auto"):
        rules = [f'start: "{OPEN_CALLS}" calls']
    elif request.output:
        rules = [
            f'start: answer | "{OPEN_CALLS}" calls',
            f"answer: {_json_rule(request.output.schema)}",
        ]
    else:
        rules = [
            "start: TEXT | opening calls",
            f'opening[lazy]: TEXT "{OPEN_CALLS}"',
            f"TEXT: /({_PROSE})?/",
        ]
    more = "" if settings.parallel_tool_calls is False else '(", " call)*'
    rules.append(f'calls: "[" call {more} "]{CLOSE_CALLS}"')
    rules.append("call: " + " | ".join([f"call_{n}" for n in range(len(tools))]))
    for n, tool in enumerate(tools):
        head = json.dumps(f'{{"name": {json.dumps(tool.name)}, "arguments": ')
        rules += (
            f'call_{n}: {head} arguments_{n} "}}"',
            f"arguments_{n}: {_json_rule(tool.parameters)}",
        )
    return "\n".join(rules)
