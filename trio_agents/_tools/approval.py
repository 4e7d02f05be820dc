"""What people and hooks can decide of a tool call, or of a call that has failed."""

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
class Answer:
    """The result of an `external` tool."""

    value: Any


@frozen
class Keep:
    """Commit what the failed call has done, and raise its error."""


@frozen
class Park:
    """The call cannot go on now. It raises `CallParkedError`, and waits in its store.

    Unless it is decided on or resumed within `expires_in` seconds, a week by default, it is undone.
    `approver` says who is to decide, for the programs that list such calls.
    """

    expires_in: float = field(default=7 * 86_400.0, kw_only=True, validator=validators.gt(0))
    approver: str | None = field(default=None, kw_only=True)


Decision: TypeAlias = Allow | Edit | Deny | Answer
# For each tool call of a parked call: one for all, or by the tool call's id.
Decisions: TypeAlias = Decision | bool | Mapping[str, Decision | bool] | None
Approver: TypeAlias = Callable[[ApprovalRequest], Awaitable[Allow | Edit | Deny | Park | bool]]
# It is asked what to do with a call that has failed. `None` undoes it.
FailureHandler: TypeAlias = Callable[
    [Exception], Keep | Park | Awaitable[Keep | Park | None] | None
]
