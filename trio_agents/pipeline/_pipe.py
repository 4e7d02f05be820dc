"""Where a step puts its chunks, and the bounded buffer before a step that has a task."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from trio import lowlevel
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._runtime.call import Call
from ._chunks import weight

CAPACITY = 256
# However fast the other side is, a task passes through the scheduler after so many chunks.
TURN = 256


def _nothing() -> None:
    pass


class Waiters(list[lowlevel.Task]):
    """Sleeping tasks. A `ParkingLot` would cost a lone chunk as much as all its steps do."""

    @enable_ki_protection
    async def wait(self) -> None:
        def abort(_: object) -> lowlevel.Abort:
            self.remove(task)
            return lowlevel.Abort.SUCCEEDED

        self.append(task := lowlevel.current_task())
        await lowlevel.wait_task_rescheduled(abort)

    @enable_ki_protection
    def wake(self) -> None:
        while self:
            lowlevel.reschedule(self.pop())


class Sink(ABC):
    """A writer puts first and waits afterwards, so cancelling its wait loses no chunk."""

    only_summed = False  # Nobody looks at a chunk until all have come, or leaves before.

    def __init__(self) -> None:
        self.abandoned = False
        self._on_abandon: Callable[[], object] = _nothing

    @abstractmethod
    def put(self, chunk: Any) -> bool:
        """Add a chunk. If this returns true, await `room` before the next."""

    @abstractmethod
    async def room(self) -> None: ...

    def close(self) -> None:
        """There are no more chunks. If the call has an error by now, some may be missing."""
        self._on_abandon = _nothing

    def when_abandoned(self, callback: Callable[[], object]) -> None:
        """Say how to stop the writer, in place of any earlier way."""
        self._on_abandon = callback
        if self.abandoned:
            callback()

    def abandon(self) -> None:
        """The reader wants no more."""
        if not self.abandoned:
            self.abandoned = True
            self._on_abandon()


class Pipe(Sink):
    """Holds chunks for a reader, who takes a whole burst in one task switch.

    `on_failure` is called when the reader gets to the end after a step has failed, lest it take
    half an input for a whole one.
    """

    def __init__(self, call: Call[Any], on_failure: Callable[[], object] = _nothing) -> None:
        super().__init__()
        self._call = call
        self._on_failure = on_failure
        self._capacity = min(CAPACITY, call.limits.buffer)
        self._max_weight = call.limits.buffer_bytes
        self._waiting: deque[Any] = deque()
        self._weights: deque[int] = deque()
        self._weight = self._puts = 0
        self.left_in_batch = 0  # The reader's batch is what waited when it last looked.
        self._readers, self._writers = Waiters(), Waiters()
        self._closed = False

    # For the writer.

    def put(self, chunk: Any) -> bool:
        if self.abandoned:
            return True
        self._waiting.append(chunk)
        self._weights.append(size := len(chunk) if type(chunk) is str else weight(chunk))
        self._weight += size
        self._puts += 1
        if self._readers:
            self._readers.wake()
        elif self._puts == 1:
            self._on_first_chunk()
        return (
            len(self._waiting) >= self._capacity
            or self._weight >= self._max_weight
            or not self._puts % TURN
        )

    def _on_first_chunk(self) -> None:
        pass

    async def room(self) -> None:
        await checkpoint()
        # The newest chunk does not count: it stands for the one in the writer's hand.
        while len(self._waiting) > 1 and (
            len(self._waiting) > self._capacity
            or self._weight - self._weights[-1] >= self._max_weight
        ):
            await self._wait_for_reader()

    async def _wait_for_reader(self) -> None:
        await self._writers.wait()

    def close(self) -> None:
        super().close()
        self._closed = True
        self._readers.wake()

    # For the reader.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self.left_in_batch % TURN or await self.refill():
            return self.take()
        if self._call.errors:
            self._on_failure()
        await checkpoint_if_cancelled()
        raise StopAsyncIteration

    async def refill(self) -> bool:
        """Wait for a chunk to `take`, or for the end. Only the end may ignore a cancellation."""
        if self.left_in_batch:
            await checkpoint()
        elif self._waiting:
            await checkpoint_if_cancelled()
        while not self._waiting:
            if self._closed:
                return False
            await self._readers.wait()
        return True

    def take(self) -> Any:
        self.left_in_batch = (self.left_in_batch or len(self._waiting)) - 1
        self._weight -= self._weights.popleft()
        if self._writers:
            self._writers.wake()
        return self._waiting.popleft()

    def let_go(self) -> None:
        """Once all steps have ended. A cycle would keep their inputs until the collector ran."""
        del self._call

    def abandon(self) -> None:
        super().abandon()
        self._waiting.clear()
        self.left_in_batch = 0
        self._writers.wake()
