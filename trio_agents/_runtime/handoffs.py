"""Which agent has a call, and the tools by which the model hands it on."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from attrs import evolve

from .._tools.tool import AnyTool, Tool
from .._vocabulary.messages import ToolResultMessage
from .._vocabulary.results import Invocation
from ..guardrails import OutputValidator
from ..stores._protocol import Turn
from .plan import Plan, Question

_PREFIX = "transfer_to_"


def tool_name(agent: str | None) -> str:
    return _PREFIX + re.sub(r"[^a-zA-Z0-9_-]", "_", agent or "")


def is_transfer(tool: str) -> bool:
    return tool.startswith(_PREFIX)


def passed_over(result: ToolResultMessage) -> ToolResultMessage:
    """What history says of a transfer when another tool of its round has the last word."""
    text = "This handoff did not happen, as another tool call of that round took its place."
    return ToolResultMessage(result.call_id, result.name, text, "error")


@lru_cache(maxsize=1024)
def transfer_tool(agent: str) -> AnyTool:
    async def transfer() -> str:
        return f"{agent} has taken over. Go on as {agent}."

    description = f"Hand the conversation to the agent {agent}, who goes on from here."
    return Tool(transfer, tool_name(agent), description=description, read_only=True)


def last_in_charge(turns: Sequence[Turn], plans: Sequence[Plan]) -> Plan | None:
    """The agent that had the conversation's last finished turn, if it is one of these."""
    by_tool = {tool_name(plan.name): plan for plan in plans}
    for turn in reversed(turns):
        if turn.details.get("ended") in ("committed", "interrupted"):
            return next((it for it in plans if it.name == turn.details.get("agent", "")), None)
        # A history that is kept elsewhere has only its messages.
        for message in () if turn.details else reversed(turn.messages):
            match message:
                case ToolResultMessage(name=name, status="ok") if is_transfer(name):
                    return by_tool.get(name)
    return None


def taking_over(target: Plan, question: Question, first: Plan) -> Plan:
    """The target's plan for this call. The first agent's checks on output go on applying."""
    ours = question.plan
    if target is first:
        return ours
    changes: dict[str, Any] = {
        "output_guardrails": tuple(
            dict.fromkeys([*target.output_guardrails, *ours.output_guardrails])
        ),
        "accept_incomplete": ours.accept_incomplete or target.accept_incomplete,
        "is_durable": ours.is_durable,
    }
    if question.has_output or ours.output is not None:
        changes["output"] = ours.output
    # A validator knows only its own agent's type.
    output = changes.get("output", target.output)
    validators = [it.output_validator for it in (target, ours) if it.output is output]
    changes["output_validator"] = _all_of([*dict.fromkeys(filter(None, validators))])
    return evolve(target, **changes)


def _all_of(validators: Sequence[OutputValidator]) -> OutputValidator | None:
    async def validate(output: Any, invocation: Invocation) -> Any:
        for validator in validators:
            if (verdict := await validator(output, invocation)) is not None:
                return verdict
        return None

    return validate if validators else None
