"""Applies guardrails and moderation. Anything but a known verdict fails the call."""

from collections.abc import Sequence

import trio

from .._offload import name_of
from .._vocabulary.errors import InputRejectedError, OutputRejectedError, UsageError
from .._vocabulary.messages import UserMessage
from ..guardrails import (
    GuardrailContext,
    InputGuardrail,
    Moderator,
    OutputGuardrail,
    Reject,
    Reprompt,
    Retry,
    Rewrite,
)


def _no_verdict(component: object, value: object) -> UsageError:
    kind = type(value).__name__
    return UsageError(f"{name_of(component)} returned a {kind}, which is no verdict; None passes")


async def check_input(
    guardrails: Sequence[InputGuardrail], message: UserMessage, context: GuardrailContext
) -> UserMessage:
    for guardrail in guardrails:
        match await guardrail(message.text, context):
            case None:
                pass
            case Rewrite(text):
                message = UserMessage([text, *[p for p in message.parts if not isinstance(p, str)]])
            case Reject(reason):
                raise InputRejectedError(reason)
            case other:
                raise _no_verdict(guardrail, other)
    return message


async def check_output(
    guardrails: Sequence[OutputGuardrail], text: str, context: GuardrailContext
) -> str | Retry | Reprompt:
    """The text that passed, or how to ask again."""
    for guardrail in guardrails:
        match await guardrail(text, context):
            case None:
                pass
            case Rewrite(rewritten):
                text = rewritten
            case Reject(reason):
                raise OutputRejectedError(reason)
            case Retry() | Reprompt() as again:
                return again
            case other:
                raise _no_verdict(guardrail, other)
    return text


async def moderate(moderator: Moderator, message: UserMessage, cleared: trio.Event) -> None:
    match await moderator.moderate(message):
        case None:
            cleared.set()
        case Reject(reason):
            raise InputRejectedError(reason)
        case other:
            raise _no_verdict(moderator, other)
