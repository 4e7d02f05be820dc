"""The two ways to read a call."""

from typing import TypeVar

from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._runtime.reader import Reader
from .._vocabulary.events import Event, FinalResponse, PartialResponse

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
