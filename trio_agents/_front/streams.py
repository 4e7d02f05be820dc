"""The two ways to read a call."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Self, TypeVar

from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._runtime.call import Call
from .._runtime.reader import Reader
from .._typing.output import WRAPPER_KEY, OutputType
from .._typing.partial import PartialJSON
from .._vocabulary.errors import UsageError
from .._vocabulary.events import Event, FinalResponse, IntermediateResponse, PartialResponse

T = TypeVar("T")


class TextStream(Reader[str]):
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


class EventStream(Reader[T]):
    """A call, read as events. It commits in the read that yields `FinalResponse`.

    Nothing happens before `async with`, and each entry starts a new call. Leaving the block
    before the commit undoes the call.
    """

    def __init__(self, make_call: Callable[[], Call[T]], output: OutputType[T] | None) -> None:
        super().__init__(make_call)
        self._output = output

    def partial_values(self) -> AsyncIterator[Any]:
        """Read the stream as the growing JSON of its answer, in place of its events.

        The values are dicts, lists and scalars that have not been checked. Each round starts
        over. The call commits in the read that ends the iteration, and then has its `output`.
        """
        self._entered()
        return _PartialValues(self, self._output)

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


class _PartialValues:
    """Not a generator, so a reader who leaves early leaves nothing suspended."""

    def __init__(self, events: EventStream[Any], output: OutputType[Any] | None) -> None:
        if output is None:
            raise UsageError("partial values need a type: agent.stream(prompt, output=SomeType)")
        self._events = events
        self._wrapped = output.wrapped
        self._parser = PartialJSON(arrays=output.wrapped)

    def __aiter__(self) -> Self:
        return self

    @enable_ki_protection
    async def __anext__(self) -> Any:
        while True:
            event = await self._events.__anext__()
            if type(event) is IntermediateResponse:
                self._parser = PartialJSON(arrays=self._wrapped)
            elif type(event) is PartialResponse:
                value = self._parser.feed(event.text)
                if value is None:
                    continue
                # A model may leave the wrapper out, and the answer is accepted all the same.
                if self._wrapped and type(value) is dict and value.keys() == {WRAPPER_KEY}:
                    return value[WRAPPER_KEY]
                return value
