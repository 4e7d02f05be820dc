"""The two ways to read a call."""

from collections.abc import AsyncIterator
from typing import Any, Literal, Self, TypeVar, overload

from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._runtime.loop import AgentLoop
from .._runtime.reader import Reader
from .._typing.output import OutputType
from .._typing.partial_output import PartialOutput
from .._vocabulary.errors import UsageError
from .._vocabulary.events import (
    Event,
    FinalResponse,
    IntermediateResponse,
    PartialResponse,
    RoundRestarted,
)
from .._vocabulary.messages import Prompt, UserMessage

T = TypeVar("T")


class _AgentStream(Reader[T]):
    async def send(self, prompt: Prompt) -> None:
        """Queue a message, which the model sees in its next request, and history keeps.

        It passes input guardrails and moderation first, and their refusal is raised here and
        stops nothing. If the call has ended, or is ending, this raises `CallStoppedError`.
        """
        call = self._entered()
        assert isinstance(call.work, AgentLoop)
        await checkpoint_if_cancelled()
        await call.work.steer(
            call, prompt if isinstance(prompt, UserMessage) else UserMessage(prompt)
        )


class TextStream(_AgentStream[str]):
    """A call, read as the pieces of its text. It commits in the read that ends the iteration.

    Nothing happens before `async with`, and each entry starts a new call. Leaving the block
    before the commit undoes the call.
    """

    @enable_ki_protection
    async def __anext__(self) -> str:
        channel = self._channel
        if channel.ready:
            await checkpoint_if_cancelled()
        elif not await self._refill():
            raise StopAsyncIteration
        piece: str = channel.take()
        return piece


class EventStream(_AgentStream[T]):
    """A call, read as events. It commits in the read that yields `FinalResponse`.

    Nothing happens before `async with`, and each entry starts a new call. Leaving the block
    before the commit undoes the call.
    """

    @overload
    def partial_values(self, *, typed: Literal[True]) -> AsyncIterator[T]: ...
    @overload
    def partial_values(self, *, typed: bool = False) -> AsyncIterator[Any]: ...
    def partial_values(self, *, typed: bool = False) -> AsyncIterator[Any]:
        """Read the stream as the growing JSON of its answer, in place of its events.

        The values are dicts, lists and scalars that have not been checked. With `typed`, they
        are of the output type, as far as they validate. Each round starts over.
        The call commits in the read that ends the iteration, and then has its `output`.
        """
        return PartialValues(self, self.output_type, typed)

    @property
    def output_type(self) -> OutputType[Any] | None:
        """That of the call, or `None` for text, once the stream has been entered."""
        work = self._entered().work
        assert isinstance(work, AgentLoop)
        return work.output_type

    @enable_ki_protection
    async def __anext__(self) -> Event[T]:
        channel = self._channel
        if channel.ready:
            await checkpoint_if_cancelled()
        elif self._ended:
            raise StopAsyncIteration
        elif not await self._refill():
            if not self.committed:
                raise StopAsyncIteration
            return FinalResponse(self.result)
        event: Event[T] | str = channel.take()
        return PartialResponse(event) if isinstance(event, str) else event


class PartialValues:
    """Not a generator, so a reader who leaves early leaves nothing suspended."""

    def __init__(
        self, events: EventStream[Any], output: OutputType[Any] | None, typed: bool
    ) -> None:
        if output is None:
            raise UsageError("partial values need a type: agent.stream(prompt, output=SomeType)")
        self._events = events
        self._reader = PartialOutput(output, typed=typed)

    def __aiter__(self) -> Self:
        return self

    @enable_ki_protection
    async def __anext__(self) -> Any:
        while True:
            event = await self._events.__anext__()
            if type(event) in (IntermediateResponse, RoundRestarted):
                self._reader.restart()
            elif type(event) is PartialResponse:
                for value in self._reader.feed(event.text):
                    return value
