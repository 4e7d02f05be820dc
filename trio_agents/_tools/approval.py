"""Asking someone before a tool runs."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from attrs import field, frozen, validators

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


@frozen
class Park:
    """Nobody can decide now. The call raises `CallParkedError`, and waits in a durable store.

    Unless it is resumed within `expires_in` seconds, a week by default, it is undone.
    """

    expires_in: float = field(default=7 * 86_400.0, kw_only=True, validator=validators.gt(0))


Decision: TypeAlias = Allow | Edit | Deny
# For each tool call of a parked call: one for all, or by the tool call's id.
Decisions: TypeAlias = Decision | bool | Mapping[str, Decision | bool] | None
Approver: TypeAlias = Callable[[ApprovalRequest], Awaitable[Decision | Park | bool]]
