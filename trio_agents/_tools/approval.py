"""Asking someone before a tool runs."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from attrs import frozen

from .._vocabulary.messages import ToolCall
from .._vocabulary.results import Invocation


@frozen
class ApprovalRequest:
    """A tool call that waits for a decision. Its arguments have passed conversion."""

    call: ToolCall
    invocation: Invocation


@frozen
class Allow:
    """Run the tool as the model asked."""


@frozen
class Edit:
    """Run the tool with these JSON arguments instead. The model is told of the change."""

    arguments: dict[str, Any]


@frozen
class Deny:
    """Do not run the tool. The model is told `reason`."""

    reason: str = ""


Decision: TypeAlias = Allow | Edit | Deny
Approver: TypeAlias = Callable[[ApprovalRequest], Awaitable[Decision | bool]]
