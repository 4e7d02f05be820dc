"""The options of a tool, and of its compensator."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypedDict

from .context import ToolContext

Approval: TypeAlias = (
    bool
    | Callable[[dict[str, Any]], bool | Awaitable[bool]]
    | Callable[[dict[str, Any], ToolContext[Any]], bool | Awaitable[bool]]
)


class ToolOptions(TypedDict, total=False):
    """The options of a tool.

    Attributes:
        description: In place of the docstring's.
        read_only: It changes nothing, so it may start while the model streams.
        idempotent: Running it twice with one idempotency key has the effect of running it once.
        timeout: Seconds from its start.
        approval: `True`, or a predicate on the dict of converted arguments, which may also take
            a `ToolContext`.
        sequential: It waits for the earlier tools of its round, and later ones run one at a time.
        ends_call: Its result is the call's output.
        external: Its body never runs. The call parks until it is given the result.
    """

    description: str | None
    read_only: bool
    idempotent: bool
    timeout: float | None
    approval: Approval
    sequential: bool
    ends_call: bool
    external: bool


class UndoOptions(TypedDict, total=False):
    """The options of a compensator, beside `when_unknown`."""

    idempotent: bool
    rewind_for: float | None
