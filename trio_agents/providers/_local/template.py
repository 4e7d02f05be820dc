"""The chat template: ChatML, with tools, which the default model's own template drops."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence

from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.messages import (
    INTERRUPTED_MARK,
    AssistantMessage,
    Message,
    SystemMessage,
    ToolResultMessage,
    UserMessage,
)
from ..._vocabulary.requests import ToolSpec

OPEN_CALLS, CLOSE_CALLS = "<tool_call>", "</tool_call>"

# The wording and its order matter: with others, the default model answers a greeting with a call.
_TOOLS = """\
Functions:
<tools>{tools}</tools>
Call format: <tool_call>[{{"name": "first_function", "arguments": {{"parameter": "value"}}}}, \
{{"name": "second_function", "arguments": {{"parameter": "value"}}}}]</tool_call>

You are a friendly assistant in a chat. Most messages need no function: just answer them. \
Call a function only when the user asks for exactly what it does."""
_AFTER_RESULTS = "Those calls are done. Now tell me the outcome in plain words."
_AFTER_RESULTS_IN_JSON = "Those calls are done. Now give your final answer as one JSON object."
_AFTER_ERRORS = "A call failed. Correct it if you can, or tell me in plain words what went wrong."
_MARKUP = re.compile(r"<(?=\|\w+\|>|/?tool(?:s|_call|_response)>)")


def _plain(text: str) -> str:
    """Breaks up the template's own markers, so that no text can end its turn or forge another."""
    return _MARKUP.sub("< ", text)


def _json(value: object) -> str:
    # The model was trained on JSON with spaces in it.
    return _plain(json.dumps(value, ensure_ascii=False, default=dict))


def _tool_list(tools: Sequence[ToolSpec]) -> str:
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in tools
    ]
    return _TOOLS.format(tools=_json([{"type": "function", "function": f} for f in functions]))


def _user(message: UserMessage) -> str:
    if not all(isinstance(part, str) for part in message.parts):
        raise UnsupportedFeatureError("LocalModel reads only text, not images or documents")
    return _plain(message.text)


def _assistant(message: AssistantMessage) -> str:
    text = _plain(message.text)
    if calls := [{"name": c.name, "arguments": c.arguments or {}} for c in message.tool_calls]:
        return f"{text}{OPEN_CALLS}{_json(calls)}{CLOSE_CALLS}"
    return text + INTERRUPTED_MARK if message.interrupted else text


def _result(message: ToolResultMessage) -> str:
    parts = [p if isinstance(p, str) else "[a file that you cannot read]" for p in message.parts]
    return f"<tool_response>{_plain(' '.join(parts))}</tool_response>"


def _turns(messages: Sequence[Message], wants_json: bool) -> Iterable[tuple[str, str]]:
    for _, same_kind in itertools.groupby(messages, type):
        group = list(same_kind)
        if results := [message for message in group if isinstance(message, ToolResultMessage)]:
            lines = [_result(result) for result in results]
            if results[-1] is messages[-1]:
                done = _AFTER_RESULTS_IN_JSON if wants_json else _AFTER_RESULTS
                lines.append(done if all(r.status == "ok" for r in results) else _AFTER_ERRORS)
            yield "user", "\n".join(lines)
        for message in group:
            if isinstance(message, UserMessage):
                yield "user", _user(message)
            elif isinstance(message, AssistantMessage):
                yield "assistant", _assistant(message)


def render(messages: Sequence[Message], tools: Sequence[ToolSpec], *, wants_json: bool) -> str:
    """The whole prompt, up to where the model's answer begins."""
    system = [_plain(message.text) for message in messages if isinstance(message, SystemMessage)]
    if tools:
        system.append(_tool_list(tools))
    turns = [("system", "\n\n".join(system) or "You are a helpful assistant.")]
    turns += _turns(messages, wants_json)
    written = [f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns]
    return "".join([*written, "<|im_start|>assistant\n"])
