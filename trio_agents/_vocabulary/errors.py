"""The error tree.

TrioAgentsError
    ModelError
        AuthenticationError
        RateLimitError
        ContextLengthError
        ModelTimeoutError
        ModelConnectionError
            IncompleteResponseError
    AnswerError
        IncompleteAnswerError
        OutputError
    GuardrailError
        InputRejectedError
        OutputRejectedError
    ToolError
        VisibleToolError
            ToolDeniedError
        ToolArgumentsError
            UnknownToolError
        ToolTimeoutError
    LimitError
        RoundLimitError
        SlowConsumerError
    CompensationError
    OnCommitError
    CannotRewindError
    CallStoppedError
    CallParkedError
    StoreError
        BusyError
        ClaimLostError
        CommitUnknownError
        FormatError
    UsageError
        DefinitionError
        ReentrantCallError
        UnsupportedFeatureError
            BlockingComponentError
            MissingExtraError
"""

import copyreg
from collections.abc import Sequence
from typing import Any

from .messages import ToolCall
from .requests import FinishReason
from .results import Result, ToolExecution, UnsettledEffect


class TrioAgentsError(Exception):
    """The root of every error that this library defines."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than `args`, so a copy must not call `__init__`.
        return copyreg.__newobj__, (type(self), *self.args), self.__dict__  # type: ignore[attr-defined]


class ModelError(TrioAgentsError):
    """A provider failed, or its reply was not the protocol.

    `message` is the provider's own, and `status` the HTTP status: 200 for an error in
    mid-stream, `None` if there was no reply. `retry_after` is in seconds.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.retryable = retryable
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message if self.status in (None, 200) else f"HTTP {self.status}: {self.message}"


class AuthenticationError(ModelError):
    """The key is missing, wrong or not allowed to do this."""


class RateLimitError(ModelError):
    """The provider throttled the request."""


class ContextLengthError(ModelError):
    """The request is too long for the model."""


class ModelTimeoutError(ModelError):
    """The provider did not connect, or fell silent, for longer than the timeout."""


class ModelConnectionError(ModelError):
    """The provider could not be reached, or the connection broke."""


class IncompleteResponseError(ModelConnectionError):
    """The reply ended with neither a finish reason nor its end marker."""


class AnswerError(TrioAgentsError):
    """The model answered with `text`, which cannot be used."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message)
        self.text = text


class IncompleteAnswerError(AnswerError):
    """The token limit, a filter or a refusal ended the answer."""

    def __init__(self, text: str, finish_reason: FinishReason) -> None:
        super().__init__(
            f"the answer was cut off ({finish_reason}); its text is in .text, "
            "and accept_incomplete=True returns it",
            text,
        )
        self.finish_reason = finish_reason


class OutputError(AnswerError):
    """The answer did not fit the output type, even after the model was told why."""


class GuardrailError(TrioAgentsError):
    """A guardrail or moderation refused some text."""


class InputRejectedError(GuardrailError):
    """The user's message was refused. It was not stored, and no tool ran."""


class OutputRejectedError(GuardrailError):
    """The model's answer was refused. It reached neither the reader nor history."""


class ToolError(TrioAgentsError):
    """A tool call went wrong."""


class VisibleToolError(ToolError):
    """Raise it in a tool to say "I did nothing", and to tell the model why."""


class ToolDeniedError(VisibleToolError):
    """The tool call was not approved. Middleware sees this, and the model is told its text."""


class ToolArgumentsError(ToolError):
    """The model's arguments do not fit the tool."""


class UnknownToolError(ToolArgumentsError):
    """The model called a tool that it was not given."""


class ToolTimeoutError(ToolError):
    """A tool or a compensator ran out of time."""


class LimitError(TrioAgentsError):
    """The call passed one of its `Limits`."""


class RoundLimitError(LimitError):
    """The model had not answered after `Limits.rounds` rounds."""


class SlowConsumerError(LimitError):
    """The reader left the stream's buffer full for too long."""


class CompensationError(TrioAgentsError):
    """The call was stopped, but `effects` stand or are in doubt. The cause is what stopped it.

    `call_id` names its record, as `Agent.retry` and `Calls` take it.
    """

    call_id: str | None = None

    def __init__(self, effects: Sequence[UnsettledEffect]) -> None:
        super().__init__("not everything was undone: " + "; ".join(map(str, effects)))
        self.effects = tuple(effects)


class OnCommitError(TrioAgentsError):
    """The call has committed, with `result`, but something that was to follow has failed.

    `effects` names the commit actions that did not succeed.
    """

    def __init__(
        self, result: Result[Any], effects: Sequence[UnsettledEffect], *other: str
    ) -> None:
        super().__init__("the call committed, but " + "; ".join([*map(str, effects), *other]))
        self.result, self.call_id = result, result.call_id
        self.effects = tuple(effects)


class CannotRewindError(TrioAgentsError):
    """No turn was taken back, and nothing changed. `standing` is what `force` would leave."""

    def __init__(self, message: str, standing: Sequence[ToolExecution] = ()) -> None:
        super().__init__(message)
        self.standing = tuple(standing)


class CallStoppedError(TrioAgentsError):
    """A result was asked of a call that was stopped, by `.cancel()` or with its outer call."""


class CallParkedError(TrioAgentsError):
    """The call waits in the store for a decision on `tool_calls`. What it has done still stands.

    With no `tool_calls`, it was parked on the error that is this one's cause. `Agent.resume` goes
    on with it. At the Unix time `expires` it is undone instead.
    """

    def __init__(self, call_id: str, tool_calls: Sequence[ToolCall], expires: float) -> None:
        names = ", ".join(dict.fromkeys(call.name for call in tool_calls))
        until = f"there is a decision on {names}" if names else "it is resumed"
        super().__init__(f"call {call_id!r} is parked, with its effects standing, until {until}")
        self.call_id = call_id
        self.tool_calls = tuple(tool_calls)
        self.expires = expires


class StoreError(TrioAgentsError):
    """A store could not be read or written."""


class BusyError(StoreError):
    """Another worker held the conversation or the call for longer than this call could wait."""


class ClaimLostError(StoreError):
    """Another process took this one for dead, and has taken over the call."""


class CommitUnknownError(StoreError):
    """The commit may or may not have been stored, so nothing was undone."""


class FormatError(StoreError):
    """Stored data is damaged, foreign or from a newer release."""


class UsageError(TrioAgentsError):
    """The program uses the library wrongly."""


class DefinitionError(UsageError, TypeError, ValueError):
    """A tool, an agent, a model or a service cannot work as it is declared."""


class ReentrantCallError(UsageError, RuntimeError):
    """A call would wait for ever on the call, or the Trio thread, that made it."""


class UnsupportedFeatureError(UsageError):
    """A component cannot do what was asked."""


class BlockingComponentError(UnsupportedFeatureError):
    """A plain `def` was given where it would block the loop."""


class MissingExtraError(UnsupportedFeatureError, ImportError):
    """An optional dependency is not installed."""
