"""What the model may write, in llguidance's dialect of Lark. So every call is well formed."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, cast

from ..._vocabulary.errors import DefinitionError
from ..._vocabulary.messages import Message, ToolResultMessage
from ..._vocabulary.requests import ChatRequest, ToolSpec
from .template import CLOSE_CALLS, OPEN_CALLS

# Free whitespace lets a small model pad for ever. `lenient` skips keywords that have no grammar.
_JSON_STYLE = {
    "lenient": True,
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


def _calls_succeeded(messages: Sequence[Message]) -> bool:
    latest = takewhile(lambda message: isinstance(message, ToolResultMessage), reversed(messages))
    return {cast(ToolResultMessage, result).status for result in latest} == {"ok"}


def offered_tools(request: ChatRequest) -> Sequence[ToolSpec]:
    """The tools that `tool_choice` leaves."""
    choice = request.settings.tool_choice
    if choice in (None, "auto") and request.output and _calls_succeeded(request.messages):
        # Left the choice between two kinds of JSON, the default model repeats its calls for ever.
        return ()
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
        # Earlier calls in the conversation tempt it to write another.
        return r"start: /[^<\s](?s:.*)/" if request.tools else None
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
            "TEXT: /(?s:.*)/",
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
