"""Checks on what the user says and what the model answers."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeAlias

from attrs import field, frozen

from ._models.protocol import Model, ask
from ._vocabulary.messages import Message, UserMessage
from ._vocabulary.requests import ChatRequest
from ._vocabulary.results import Invocation

__all__ = [
    "GuardrailContext",
    "InputGuardrail",
    "Moderator",
    "OutputGuardrail",
    "OutputValidator",
    "Reject",
    "Reprompt",
    "Retry",
    "Rewrite",
]


@frozen
class Rewrite:
    """Use this text instead. The original goes nowhere."""

    text: str


@frozen
class Reject:
    """Fail the call with `InputRejectedError` or `OutputRejectedError`."""

    reason: str


@frozen
class Retry:
    """Drop the answer, and send the same request again."""

    reason: str = "a guardrail asked for another answer"


@frozen
class Reprompt:
    """Tell the model `feedback` about its answer, and ask again."""

    feedback: str


@frozen
class GuardrailContext:
    """What a guardrail can see. `messages` is the conversation before the text."""

    invocation: Invocation
    messages: Sequence[Message]
    model: Model = field(repr=False)

    async def ask(self, prompt: str) -> str:
        """Put one question to the agent's model. Its tokens count towards the call's."""
        return (await ask(self.model, ChatRequest([UserMessage(prompt)]))).text


# A guardrail returns `None` to pass the text.
InputGuardrail: TypeAlias = Callable[[str, GuardrailContext], Awaitable[Rewrite | Reject | None]]
OutputGuardrail: TypeAlias = Callable[
    [str, GuardrailContext], Awaitable[Rewrite | Reject | Retry | Reprompt | None]
]
# It gets the typed output, and returns `None` to pass it.
OutputValidator: TypeAlias = Callable[[Any, Invocation], Awaitable[Reprompt | Reject | None]]


class Moderator(Protocol):
    """Judges the user's message while the first round is already under way."""

    async def moderate(self, message: UserMessage, /) -> Reject | None: ...
