"""Applies guardrails and moderation. Anything but a known verdict fails the call."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

import trio

from .._offload import name_of
from .._vocabulary.chunks import ChatChunk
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

Take = Callable[[ChatChunk], Awaitable[None]]


def no_verdict(component: object, value: object) -> UsageError:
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
                raise no_verdict(guardrail, other)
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
                raise no_verdict(guardrail, other)
    return text


async def moderate(moderator: Moderator, message: UserMessage) -> None:
    match await moderator.moderate(message):
        case None:
            pass
        case Reject(reason):
            raise InputRejectedError(reason)
        case other:
            raise no_verdict(moderator, other)


class HeldForModeration:
    """Passes a stream's chunks, and then its end or its error, to `take` once `cleared` is set.

    The stream is read on meanwhile, as the moderator may wait for the `Limiter` slot that it holds.
    `release` is to run in a task of its own.
    """

    def __init__(self, cleared: trio.Event, take: Take, room: int) -> None:
        self._cleared, self._take = cleared, take
        self._held: deque[ChatChunk] = deque()
        self._room = room
        self._released = trio.Event()

    async def release(self) -> None:
        await self._cleared.wait()
        while self._held:
            await self._take(self._held.popleft())
            await trio.lowlevel.checkpoint()
        self._released.set()

    async def take(self, chunk: ChatChunk) -> None:
        if self._released.is_set():
            return await self._take(chunk)
        self._held.append(chunk)
        self._room -= len(chunk.deltas)
        if self._room <= 0:
            await self._released.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            await self._released.wait()
