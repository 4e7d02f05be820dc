"""Structured output from models with no JSON Schema mode. The answer always arrives as text."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from attrs import evolve

from .._vocabulary.deltas import Delta, Finish, ToolCallDelta
from .._vocabulary.json import dumps
from .._vocabulary.messages import SystemMessage
from .._vocabulary.requests import ChatRequest, OutputSpec, ToolSpec

OutputMode: TypeAlias = Literal["native", "tool", "prompt"]

ANSWER_TOOL = "final_answer"


def json_instruction(output: OutputSpec) -> str:
    return (
        "Give your final answer as one JSON object, with no other text. "
        f"It must fit this JSON Schema: {dumps(output.schema).decode()}"
    )


def with_instruction(request: ChatRequest, instruction: str) -> ChatRequest:
    """Add to the system message, or add one."""
    messages, reuse = list(request.messages), request.reuse
    if messages and isinstance(messages[0], SystemMessage):
        instruction = f"{messages.pop(0).text}\n\n{instruction}"
    elif reuse is not None:
        reuse = evolve(reuse, prefixes=tuple([count + 1 for count in reuse.prefixes]))
    return evolve(request, messages=[SystemMessage(instruction), *messages], reuse=reuse)


def without_output_schema(request: ChatRequest, mode: OutputMode) -> ChatRequest:
    """Ask for `request.output` through a tool or the prompt, unless the mode is native."""
    if (output := request.output) is None or mode == "native":
        return request
    if mode == "tool" and request.settings.tool_choice != "none":
        instruction = f"Give your final answer by calling {ANSWER_TOOL}, and write no other text."
        tools = [*request.tools, ToolSpec(ANSWER_TOOL, "Give the final answer.", output.schema)]
        settings = request.settings
        # Vendors refuse a forced tool beside reasoning.
        if settings.tool_choice in (None, "auto") and settings.reasoning in (None, "none", 0):
            settings = evolve(settings, tool_choice="required")
        request = evolve(request, tools=tools, settings=settings)
    else:
        instruction = json_instruction(output)
    return evolve(with_instruction(request, instruction), output=None)


def _ends_cleanly(delta: Delta) -> bool:
    return isinstance(delta, Finish) and delta.reason is None


class AnswerToolAsText:
    """Turns the first call of the answer tool into text, and drops any other text."""

    def __init__(self) -> None:
        self._answers: list[int] = []
        self._prose: list[str] = []
        self._has_text = False

    def __call__(self, deltas: Iterable[Delta], *, last: bool) -> list[Delta]:
        kept: list[Delta] = []
        for delta in deltas:
            if isinstance(delta, str):
                self._prose.append(delta)
                continue
            if isinstance(delta, ToolCallDelta):
                if delta.name == ANSWER_TOOL and delta.index not in self._answers:
                    self._answers.append(delta.index)
                if delta.index in self._answers:
                    if delta.arguments and delta.index == self._answers[0]:
                        self._has_text = True
                        kept.append(delta.arguments)
                    continue
            elif self._answers and not self._has_text and _ends_cleanly(delta):
                kept.append("{}")  # An empty object may come as no arguments at all.
            kept.append(delta)
        # A model that ignored the tool may still have written the answer.
        return [*self._prose, *kept] if last and not self._answers else kept
