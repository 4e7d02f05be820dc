"""The bounded buffer between two steps."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

from trio.lowlevel import ParkingLot, checkpoint, checkpoint_if_cancelled

from .._runtime.call import Call
from ._chunks import Sum, weight

CAPACITY = 256


def nothing() -> None:
    """The default for a pipe's callbacks."""


class Pipe:
    """Chunks go in one by one and come out in batches, so a burst costs one task switch.

    A writer puts first and waits afterwards, so cancelling its wait loses no chunk.
    `on_abandon` is called when the reader wants no more, and `on_failure` when the reader gets
    to the end after a step has failed, lest it take half an input for a whole one.
    """

    def __init__(self, call: Call[Any]) -> None:
        self.on_abandon: Callable[[], object] = nothing
        self.on_failure: Callable[[], object] = nothing
        self.watched_as: list[str] = []
        self.abandoned = False
        self.batch_weight = 0  # Of what `take` gave last, so that it need not be weighed again.
        self._call = call
        self._capacity = min(CAPACITY, call.limits.buffer)
        self._max_weight = call.limits.buffer_bytes
        self._waiting: deque[Any] = deque()
        self._taken: deque[Any] = deque()
        self._weight = 0
        self._readers, self._writers = ParkingLot(), ParkingLot()
        self._reader_waits = self._closed = False

    # For the writer.

    def put(self, chunk: Any) -> bool:
        """Add a chunk. If this returns true, await `room` before the next."""
        self._waiting.append(chunk)
        self._weight += len(chunk) if type(chunk) is str else weight(chunk)
        if self.watched_as:
            self._tell_listeners([chunk])
        if self._reader_waits:
            self._wake_reader()
        return len(self._waiting) >= self._capacity or self._weight >= self._max_weight

    async def send(self, chunks: Sequence[Any]) -> None:
        """Add a batch, and wait if that has filled the pipe."""
        if self.put_all(chunks, sum(map(weight, chunks))):
            await self.room()

    def put_all(self, chunks: Sequence[Any], their_weight: int) -> bool:
        self._waiting += chunks
        self._weight += their_weight
        if self.watched_as:
            self._tell_listeners(chunks)
        if self._reader_waits and chunks:
            self._wake_reader()
        return self._is_full()

    async def room(self) -> None:
        while self._is_full() and not self.abandoned:
            await self._writers.park()
        if self.abandoned:
            self._waiting.clear()
            await checkpoint()

    def close(self) -> None:
        self._closed = True
        self._wake_reader()

    def _is_full(self) -> bool:
        return len(self._waiting) >= self._capacity or self._weight >= self._max_weight

    def _tell_listeners(self, chunks: Sequence[Any]) -> None:
        for chunk in chunks:
            for name in self.watched_as:
                self._call.observer.notify("on_step_chunk", name, chunk)

    def _wake_reader(self) -> None:
        self._reader_waits = False
        self._readers.unpark_all()

    # For the reader.

    async def take(self) -> deque[Any]:
        """All that waits. It is empty only at the end."""
        while not self._waiting and not self._closed:
            self._reader_waits = True
            await self._readers.park()
        if not self._waiting and self._call.errors:
            self.on_failure()
        await checkpoint_if_cancelled()
        batch, self.batch_weight = self._waiting, self._weight
        self._waiting, self._weight = deque(), 0
        if self._writers:
            self._writers.unpark_all()
        return batch

    async def gather(self) -> Any:
        """The sum of all the chunks."""
        so_far = Sum()
        while batch := await self.take():
            for chunk in batch:
                so_far.add(chunk)
        return so_far.value()

    def abandon(self) -> None:
        if not self.abandoned:
            self.abandoned, self._capacity = True, 0
            self._waiting.clear()
            self.on_abandon()
            self._writers.unpark_all()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if not self._taken:
            batch = await self.take()
            self._taken += batch  # Another task of the same step may have been reading too.
            if not self._taken:
                raise StopAsyncIteration
        return self._taken.popleft()
