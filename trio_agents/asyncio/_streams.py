"""A streamed call, read from asyncio."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextvars import Context
from typing import Any, Generic, Literal, Self, TypeVar, cast, overload

import trio

from .._calling.streams import EventStream, PartialValues, TextStream
from .._runtime.limits import Limits
from .._runtime.reader import Reader
from .._vocabulary.errors import UsageError
from .._vocabulary.events import PartialResponse, ToolCompensated
from .._vocabulary.messages import Message, Prompt
from .._vocabulary.results import Result
from ._to_trio import Held, Job, context_with_loop, run_in_trio

Item = TypeVar("Item", covariant=True)
T = TypeVar("T", covariant=True)

_READ_AHEAD = 256
_END, _REOPENED = object(), object()


class _Pump(Held[Reader[Any]]):
    """Moves events to `ahead`, as far as the stream's end mark. It never commits.

    The reader sets `text_read` and takes from `ahead`; the public methods run on Trio.
    """

    def __init__(
        self, stream: EventStream[Any] | TextStream, context: Context, group: set[Job[Any]]
    ) -> None:
        super().__init__(stream, context, group)
        self.ahead: deque[Any] = deque()
        self.text_read = self._text_taken = 0
        self.room: trio.Event | None = None
        self.halted = False
        self._stream = stream
        self._scope = trio.CancelScope()

    async def _inside(self) -> None:
        self.job.notify()
        with self._scope:
            while True:
                await self._read_ahead()
                self.halted, self._reopened = True, trio.Event()
                self.job.notify()
                await self._reopened.wait()
        self.halted = True
        self.job.notify()

    async def _read_ahead(self) -> None:
        limits = self._stream.limits
        most = min(_READ_AHEAD, limits.buffer)
        while batch := await self._stream.read_ahead():
            self._text_taken += sum([len(item) for item in batch if type(item) is str])
            if self.halted:
                return self._stream.set_delivered(self.text_read)
            unread, room = self._text_taken - self.text_read, None
            if len(self.ahead) + len(batch) >= most or unread >= limits.buffer_bytes:
                self.room = room = trio.Event()
            self.ahead += batch
            self.job.notify()
            if room is not None:
                await room.wait()

    async def send(self, prompt: Prompt) -> None:
        await self._stream.send(prompt)
        if self.halted and not self._scope.cancel_called:  # There is more to come after all.
            self.halted = False
            self._reopened.set()

    def halt(self) -> None:
        """Stop reading ahead. History is to hold only the text that reached the reader."""
        self.halted = True
        self._scope.cancel()
        if self._entered:
            self._stream.set_delivered(self.text_read)

    def _before_leaving(self) -> None:
        if not (self._entered and self._stream.committed):
            self.job.soon(self.halt)

    def cancel(self) -> None:
        self.halt()
        self._stream.cancel()

    async def read(self) -> Any:
        if self.ahead or not self.halted:
            return _REOPENED
        self.halt()
        item = await anext(self._stream, _END)
        if self._stream.committed:
            self._leave.set()  # Now, so that leaving the block need not cross the threads again.
        return item.text if type(item) is PartialResponse else item

    async def finish(self) -> Result[Any]:
        self.halt()
        return await self._stream.finish()


class AsyncioStream(Generic[Item, T]):
    """What `EventStream` and `TextStream` are on Trio. It commits in the same read.

    Leaving the block before the commit, by cancellation too, waits until the call is undone.
    """

    def __init__(
        self, make: Callable[[], EventStream[T] | TextStream], group: set[Job[Any]]
    ) -> None:
        self._group = group
        self._context = context_with_loop()
        self._stream = self._context.run(make)
        self._of_events = isinstance(self._stream, EventStream)
        self._pump: _Pump | None = None
        self._cancelled = False
        self._reads = 0

    @property
    def committed(self) -> bool:
        """Whether the call's effects and turn stand."""
        return self._stream.committed

    @property
    def result(self) -> Result[T]:
        """The result, once the call has committed."""
        result: Result[Any] = self._stream.result
        return result

    @property
    def output(self) -> T:
        """The last round's answer, once the call has committed."""
        return self.result.output

    @property
    def messages(self) -> list[Message]:
        """The turn as history has it once the call is over, whether or not it committed."""
        return self._stream.messages

    @property
    def limits(self) -> Limits:
        """Those of the call, once the stream has been entered."""
        return self._stream.limits

    @overload
    def partial_values(self, *, typed: Literal[True]) -> AsyncIterator[T]: ...
    @overload
    def partial_values(self, *, typed: bool = False) -> AsyncIterator[Any]: ...
    def partial_values(self, *, typed: bool = False) -> AsyncIterator[Any]:
        """Read the stream as the growing JSON of its answer, as on an `EventStream`."""
        self._entered()
        output = self._stream.output_type if isinstance(self._stream, EventStream) else None
        return PartialValues(cast(EventStream[Any], self), output, typed)

    async def send(self, prompt: Prompt) -> None:
        """Queue a message for the model's next request, as on an `EventStream`."""
        await run_in_trio(self._entered().send, prompt)

    def cancel(self) -> None:
        """Stop the call and undo it. After the commit this does nothing."""
        pump = self._entered()
        self._cancelled = True
        pump.job.soon(pump.cancel)

    async def finish(self) -> Result[T | str]:
        """Stop the call and keep what was done. The output is the text that has been read."""
        pump = self._entered()
        if not self.committed:
            await asyncio.sleep(0)  # A cancellation that is due must win over the commit.
        result = await run_in_trio(pump.finish)
        pump.ahead.clear()
        return result

    def _entered(self) -> _Pump:
        if self._pump is None:
            raise UsageError("a stream does nothing until it is entered: use `async with`")
        return self._pump

    async def __aenter__(self) -> Self:
        if self._pump is not None and not self._pump.job.done:
            raise UsageError("this stream is open already; ask for another")
        self._cancelled, pump = False, _Pump(self._stream, self._context, self._group)
        await pump.__aenter__()
        self._pump = pump
        return self

    async def __aexit__(self, kind: Any, raised: BaseException | None, traceback: Any) -> None:
        pump = self._entered()
        try:
            await pump.__aexit__(kind, raised, traceback)
        finally:
            pump.ahead.clear()

    def __aiter__(self) -> Self:
        self._entered()
        return self

    async def __anext__(self) -> Item:
        pump = self._entered()
        self._reads += 1
        if self._reads % _READ_AHEAD == 0 and not self.committed:
            await asyncio.sleep(0)  # Or a fast model would keep the loop from every other task.
        while True:
            item: Any = pump.ahead.popleft() if pump.ahead else await self._wait(pump)
            if item is _REOPENED:
                continue
            if self._cancelled and not self.committed and type(item) is not ToolCompensated:
                continue
            if type(item) is str:
                pump.text_read += len(item)
                item = PartialResponse(item) if self._of_events else item
            return item  # type: ignore[no-any-return]

    async def _wait(self, pump: _Pump) -> Any:
        if (room := pump.room) is not None:
            pump.room = None
            pump.job.soon(room.set)
        await pump.job.until(lambda: pump.ahead or pump.halted)
        if pump.ahead:
            return pump.ahead.popleft()
        if self.committed:
            raise StopAsyncIteration
        await asyncio.sleep(0)  # A cancellation that is due must win over the commit.
        if (item := await run_in_trio(pump.read)) is _END:
            raise StopAsyncIteration
        return item
