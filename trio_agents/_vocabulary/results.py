"""What a call is, and what came of it."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from attrs import field, frozen

from .messages import Message, ToolCall, ToolResultMessage
from .requests import FinishReason, Usage

T_co = TypeVar("T_co", covariant=True)


@frozen
class Invocation:
    """One call. `parent_id` is the id of the call that it runs inside, `name` the agent's."""

    id: str
    parent_id: str | None = None
    conversation: str | None = None
    dependencies: Any = field(default=None, repr=False, eq=False)
    name: str | None = None


@frozen
class Content:
    """A retrieved passage."""

    text: str
    source: str | None = field(default=None, kw_only=True)
    score: float | None = field(default=None, kw_only=True)
    metadata: Mapping[str, Any] = field(factory=dict, kw_only=True, hash=False)
    id: str | None = field(default=None, kw_only=True)


@frozen
class ToolExecution:
    """A tool call, what the model was told of it, and the value returned or the error raised."""

    call: ToolCall
    message: ToolResultMessage
    result: Any = None
    error: BaseException | None = None

    @property
    def name(self) -> str:
        return self.call.name


@frozen
class UnsettledEffect:
    """An effect that is left `"standing"` because its undo failed, or is `"in_doubt"`."""

    call: ToolCall
    state: Literal["standing", "in_doubt"]
    idempotency_key: str
    result: Any = None
    error: BaseException | None = None

    def __str__(self) -> str:
        state = "is in doubt" if self.state == "in_doubt" else "was not undone"
        reason = "it was cut off" if self.error is None else repr(self.error)
        return f"{self.call.name} (call {self.call.id}) {state}: {reason}"


@frozen
class Result(Generic[T_co]):
    """A committed call. `messages` is its turn, from the user's message on."""

    output: T_co
    usage: Usage
    messages: Sequence[Message]
    finish_reason: FinishReason
    tool_executions: Sequence[ToolExecution] = ()
    sources: Sequence[Content] = ()
