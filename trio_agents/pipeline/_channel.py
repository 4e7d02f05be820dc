"""The memory channels between steps, and the one to a stream's reader."""

from collections.abc import Callable
from typing import Any, Self

import trio
from trio.lowlevel import checkpoint

from .._runtime.channel import EventChannel
from .._runtime.limits import DEFAULT_LIMITS, Limits
from .._vocabulary.errors import SlowConsumerError
from ._chunks import size_of

# A task that never has to wait still passes through the scheduler after so many chunks.
BURST = 256


def _nothing() -> None:
    pass


class ChunkChannel:
    """Bounded by count and by bytes. Neither side switches tasks unless it has to wait.

    Attributes:
        is_whole: Whether it was closed after the last chunk, and not because its writer stopped.
        abandoned: Whether its reader wants no more.
    """

    is_whole = abandoned = False

    def __init__(self, count: int, size: int, *, spare: int = 0) -> None:
        self._send, self._receive = trio.open_memory_channel[tuple[Any, int]](count + spare)
        self._count_left, self._size_left = count, size
        self._writers = trio.lowlevel.ParkingLot()
        self._on_abandon: Callable[[], object] = _nothing

    # For the writer.

    @property
    def is_full(self) -> bool:
        return (self._count_left <= 0 or self._size_left <= 0) and not self.abandoned

    async def wait_for_room(self) -> None:
        while self.is_full:
            await self._writers.park()

    def put(self, chunk: Any) -> None:
        """There must be room, or else a `spare` place."""
        if not self.abandoned:
            size = len(chunk) if type(chunk) is str else size_of(chunk)
            self._enqueue(chunk, size)
            self._count_left -= 1
            self._size_left -= size

    def _enqueue(self, chunk: Any, size: int) -> None:
        self._send.send_nowait((chunk, size))

    def close(self, *, whole: bool) -> None:
        self.is_whole, self._on_abandon = whole, _nothing
        self._send.close()

    def when_abandoned(self, callback: Callable[[], object]) -> None:
        """Say how to stop the writer, in place of any earlier way."""
        self._on_abandon = callback
        if self.abandoned:
            callback()

    # For the reader.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """It ends once the channel is closed and empty, or abandoned."""
        try:
            try:
                item = self._receive.receive_nowait()
            except trio.WouldBlock:
                item = None
            chunk, size = item or await self._receive.receive()
        except (trio.EndOfChannel, trio.ClosedResourceError):
            raise StopAsyncIteration from None
        self._count_left += 1
        self._size_left += size
        if self._writers:
            self._writers.unpark_all()
        return chunk

    def abandon(self) -> None:
        if not self.abandoned:
            self.abandoned = True
            self._receive.close()
            self._writers.unpark_all()
            self._on_abandon()


class Outlet(ChunkChannel):
    """The channel to a stream's reader, who may leave it full only for so long.

    Once the reader is at its end, it reads `ending`, where the call commits or raises.
    """

    on_overflow: Callable[[BaseException], None]
    _bypassed = False

    def __init__(self, limits: Limits, ending: EventChannel, spare: int) -> None:
        super().__init__(limits.buffer, limits.buffer_bytes, spare=spare)
        self._ending, self._patience = ending, limits.slow_consumer_timeout

    async def wait_for_room(self) -> None:
        await checkpoint()  # A reader who keeps up gets its turn, however short the timeout.
        while self.is_full:
            with trio.move_on_after(self._patience) as patience:
                await self._writers.park()
            if patience.cancelled_caught and self.is_full:
                message = f"the reader left the stream's buffer full for {self._patience:g} s"
                self.on_overflow(SlowConsumerError(message))

    def put(self, chunk: Any) -> None:
        if not self._ending.began:
            self._ending.begin()
        super().put(chunk)

    def _enqueue(self, chunk: Any, size: int) -> None:
        if self._bypassed:
            self._ending.send_past_limit(chunk)
        else:
            super()._enqueue(chunk, size)

    def bypass(self) -> None:
        """After a failure: the chunks still on their way wait outside, so that undoing need not."""
        self._bypassed, self._patience = True, 0
        self._count_left += DEFAULT_LIMITS.buffer
        self._size_left += DEFAULT_LIMITS.buffer_bytes
        self._send.close()
        self._writers.unpark_all()
