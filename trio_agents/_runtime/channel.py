"""Carries a call's events to its reader: in batches, but bounded by single events."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import trio

from .._vocabulary import events
from .._vocabulary.errors import SlowConsumerError
from .._vocabulary.json import dumps
from .._vocabulary.messages import InputPart
from .limits import Limits

# A reader passes through the scheduler once for each batch, where deadlines are noticed.
_MAX_BATCH = 256


def _size_of_parts(parts: Sequence[InputPart]) -> int:
    return sum([len(part if isinstance(part, str) else part.data or b"") for part in parts])


def size_of(item: object) -> int:
    """Roughly the bytes that an event keeps alive, apart from what the call holds anyway."""
    match item:
        case str() | bytes():
            return len(item)
        case events.PartialToolCall():
            return len(item.arguments)
        case events.PartialThinking() | events.PartialResponse():
            return len(item.text)
        case events.AfterToolExecution():
            return _size_of_parts(item.execution.message.parts)
        case events.RawEvent(_, data) | events.ToolProgress(_, data):
            with suppress(TypeError, ValueError, RecursionError):
                return len(data) if isinstance(data, str | bytes) else len(dumps(data))
        case events.SubAgentEvent():
            return size_of(item.event)
    return 0


class EventChannel:
    """Text travels as plain strings. With `text_only`, producers send nothing else.

    `ready` is the batch that the reader is working through; it takes from it with `take`.
    Once the call is `at_end`, the reader sets `reader_done` when it has had everything. An empty
    batch only wakes it to look.
    """

    def __init__(self, limits: Limits, *, text_only: bool) -> None:
        self.limits = limits
        self.text_only = text_only
        self.began = self.at_end = False
        self.began_or_closed, self.reader_done = trio.Event(), trio.Event()
        self.ready: deque[Any] = deque()
        self.text_sent = self.text_received = 0
        self.on_overflow: Callable[[BaseException], None]
        self._send, self._receive = trio.open_memory_channel[Sequence[Any]](limits.buffer)
        self._outside: list[Any] = []  # What did not fit, and may not wait.
        self._queued = 0
        self._taken = 0  # Counts reads while producers wait, to tell slow from stuck.
        self._sizes: deque[int] = deque()  # Of the waiting events that are not text.
        self._other_bytes = 0
        self._producers = trio.lowlevel.ParkingLot()
        self._producer_waits = self._sealed = self._dismissed = False

    def _room(self) -> int:
        waiting = self.text_sent - self.text_received + self._other_bytes
        if waiting >= self.limits.buffer_bytes or self._outside:
            return 0
        return self.limits.buffer - self._queued - len(self.ready)

    def begin(self) -> None:
        """Let the reader into its block. From here, errors come out of its reads."""
        self.began = True
        self.began_or_closed.set()

    def offer_text(self, pieces: Sequence[Any], size: int) -> bool:
        """Send pieces of text at once if they all fit. This is the path of nearly every token."""
        count, waiting = len(pieces), self.text_sent - self.text_received + self._other_bytes
        if self._sealed or self._outside or waiting + size > self.limits.buffer_bytes:
            return False
        if not 0 < count <= min(self.limits.buffer - self._queued - len(self.ready), _MAX_BATCH):
            return False
        self.text_sent += size
        self._queued += count
        self._send.send_nowait(pieces)
        return True

    async def send(self, items: Sequence[Any]) -> None:
        """Send in order, waiting for room. It is a checkpoint only if it waits."""
        sent = 0
        while sent < len(items):
            if self._room() <= 0:
                await self._wait_for_room()
            if self._sealed:
                return
            sent += self._send_some(items[sent : sent + min(self._room(), _MAX_BATCH)])
        if self._producer_waits and self._room() > 0:
            self._wake_one()

    def _send_some(self, batch: Sequence[Any]) -> int:
        """Send it up to the item that uses up `buffer_bytes`, and say how many that is."""
        if {*map(type, batch)} == {str} and self.offer_text(batch, sum(map(len, batch))):
            return len(batch)
        for count, item in enumerate(batch, 1):
            self._account(item)
            if self._room() <= 0:
                batch = batch[:count]
                break
        self._put(batch)
        return len(batch)

    def send_past_limit(self, item: object) -> None:
        """For what must reach the reader, and must never wait for it."""
        has_room = not self._outside and self._queued < self.limits.buffer
        self._account(item)
        if has_room:
            self._put([item])
        else:
            self._outside.append(item)

    def _account(self, item: object) -> None:
        if isinstance(item, str):
            self.text_sent += len(item)
        else:
            self._sizes.append(size := size_of(item))
            self._other_bytes += size

    def _put(self, batch: Sequence[Any]) -> None:
        self._queued += len(batch)
        self._send.send_nowait(batch)

    async def _wait_for_room(self) -> None:
        seconds = self.limits.slow_consumer_timeout
        while self._room() <= 0 and not self._sealed:
            self._producer_waits, taken = True, self._taken
            with trio.move_on_after(seconds) as patience:
                await self._producers.park()
            if patience.cancelled_caught and taken == self._taken and not self._sealed:
                self.on_overflow(
                    SlowConsumerError(f"the reader left the stream's buffer full for {seconds:g} s")
                )
        await trio.lowlevel.checkpoint_if_cancelled()

    def take(self) -> Any:
        item = self.ready.popleft()
        if isinstance(item, str):
            self.text_received += len(item)
        else:
            self._other_bytes -= self._sizes.popleft()
        if self._producer_waits:
            self._wake_one()
        return item

    def _wake_one(self) -> None:
        self._taken += 1
        self._producers.unpark()
        self._producer_waits = bool(self._producers)

    @property
    def is_drained(self) -> bool:
        """Whether the reader has had all that there will be before the call ends."""
        return self.at_end and not (self._queued or self.ready or self._outside)

    async def refill(self) -> None:
        """Move the next batch to `ready`. Raises `trio.EndOfChannel` once the call is over."""
        if self._outside and not self._queued:
            self.ready += self._outside
            self._outside = []
            return
        batch = await self._receive.receive()
        self._queued -= len(batch)
        self.ready += batch
        if self._dismissed:  # The batch may have been on its way already.
            self.dismiss_reader()

    async def wait_for_reader(self) -> None:
        """Until it has read everything and asks for more, or is dismissed, or `reopen`."""
        self.begin()
        self.at_end = True
        if self._send.statistics().tasks_waiting_receive:
            self._send.send_nowait(())
        await self.reader_done.wait()

    def reopen(self) -> None:
        """There is more to come after all."""
        self.at_end, done, self.reader_done = False, self.reader_done, trio.Event()
        done.set()

    def seal(self) -> None:
        """Take no more events, other than those that pass the limit."""
        self._sealed = True
        self._producers.unpark_all()

    def dismiss_reader(self) -> None:
        """It gets nothing more but news of undoing, so history need not wait for it."""
        self._dismissed = True
        self.reader_done.set()
        waiting = list(self.ready)
        with suppress(trio.WouldBlock, trio.EndOfChannel):
            while True:
                waiting += (batch := self._receive.receive_nowait())
                self._queued -= len(batch)
        waiting += self._outside
        self._outside = []
        self.ready.clear()
        self.ready += [item for item in waiting if type(item) is events.ToolCompensated]

    def close(self) -> None:
        self.seal()
        self._send.close()
        self.began_or_closed.set()
