"""A call's numbered events, kept for any number of readers, and as workers post them to others."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import trio
from attrs import frozen

from .._ledger.storing import converter_for
from .._runtime.channel import size_of
from .._runtime.limits import Limits
from .._vocabulary import events

_KINDS = {name: kind for name, kind in vars(events).items() if isinstance(kind, type)}
_PASSING = (events.PartialThinking, events.PartialToolCall, events.RawEvent, events.ToolProgress)


@frozen
class LifeBegan:
    """A worker has taken the call. `attempt` is the token of that attempt at its id."""

    attempt: str


@frozen
class LifeEnded:
    """That worker has let go of it. Its record tells how."""


class _Joined:
    """Pieces of text with consecutive numbers. A reader may have had only the first of them."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self.text, self.ends = "".join(pieces), array("L", accumulate(map(len, pieces)))

    def last(self, count: int) -> str:
        return self.text if count >= len(self.ends) else self.text[self.ends[-count - 1] :]


def is_passing(item: object) -> bool:
    """Whether a later event, or history, says all that it does."""
    if type(item) is events.SubAgentEvent:
        return type(item.event) is events.PartialResponse or is_passing(item.event)
    return isinstance(item, _PASSING)


def _passing_bytes(items: Sequence[Any]) -> int:
    return sum([size_of(it) for it in items if type(it) is not str and is_passing(it)])


class Feed:
    """Text is plain strings. Beyond the buffer's limits, text is joined and passing events go."""

    def __init__(self, limits: Limits) -> None:
        self.last = 0
        self.attempt: str | None = None
        self.is_between_lives = False
        self._limits = limits
        self._passing_bytes = 0
        self._numbers: list[int] = []
        self._items: list[Any] = []
        self._compact = 0  # How many of them are as few as they can be.
        self._grown: trio.Event | None = None

    def add(self, first: int, items: Sequence[Any]) -> None:
        """`first` is the number of the first item. Those that it has already are passed over."""
        if (known := self.last + 1 - first) > 0:
            first, items = first + known, items[known:]
        if not items:
            return
        if type(began := items[0]) is LifeBegan:
            if self.attempt not in (None, began.attempt):
                self._numbers, self._items, self._compact, self._passing_bytes = [], [], 0, 0
            self.attempt = began.attempt
        self.last = first + len(items) - 1
        self.is_between_lives = type(items[-1]) is LifeEnded
        self._numbers += range(first, self.last + 1)
        self._items += items
        self._passing_bytes += _passing_bytes(items)
        loose = len(self._items) - self._compact
        if loose > 2 * self._limits.buffer:
            self._join_oldest(len(self._items) - self._limits.buffer)
        elif self._passing_bytes > 2 * self._limits.buffer_bytes:
            self._join_oldest(len(self._items) - (loose + 1) // 2)
        self.wake()

    def wake(self) -> None:
        if self._grown is not None:
            self._grown.set()
            self._grown = None

    async def wait(self) -> None:
        if self._grown is None:
            self._grown = trio.Event()
        await self._grown.wait()

    def after(self, number: int, most: int) -> list[tuple[int, Any]]:
        start = bisect_right(self._numbers, number)
        found = list(
            zip(self._numbers[start : start + most], self._items[start : start + most], strict=True)
        )
        if start < self._compact:
            return [(at, it.last(at - number) if type(it) is _Joined else it) for at, it in found]
        return found

    def undone_ids(self) -> set[str]:
        return {it.call.id for it in self._items if type(it) is events.ToolCompensated}

    def _join_oldest(self, end: int) -> None:
        start = self._compact
        self._passing_bytes -= _passing_bytes(self._items[start:end])
        kept: list[tuple[int, Any]] = []
        for number, item in zip(self._numbers[start:end], self._items[start:end], strict=True):
            if not isinstance(item, str):
                kept += [] if is_passing(item) else [(number, item)]
            elif kept and kept[-1][0] == number - 1 and type(kept[-1][1]) is list:
                kept[-1][1].append(item)
                kept[-1] = number, kept[-1][1]
            else:
                kept.append((number, [item]))
        self._numbers[start:end] = [number for number, _ in kept]
        self._items[start:end] = [_Joined(it) if type(it) is list else it for _, it in kept]
        self._compact = start + len(kept)


def to_data(items: Iterable[Any]) -> list[Any]:
    return [item if type(item) is str else _event_to_data(item) for item in items]


def from_data(data: Iterable[Any]) -> list[Any]:
    return [item if type(item) is str else _event_from_data(item) for item in data]


def _event_to_data(event: Any) -> Any:
    kind = type(event)
    if event is None:
        return None
    if kind is events.SubAgentEvent:
        call = converter_for(events.CompleteToolCall).dump(events.CompleteToolCall(event.call))
        return {"event": kind.__name__, **call, "inner": _event_to_data(event.event)}
    return {"event": kind.__name__, **converter_for(kind).dump(event)}


def _event_from_data(data: Any) -> Any:
    """One that was left out, or is from a newer release, is `None`."""
    fields = dict(data or {})
    name = fields.pop("event", None)
    kind = {"LifeBegan": LifeBegan, "LifeEnded": LifeEnded, **_KINDS}.get(name)
    try:
        if kind is events.SubAgentEvent:
            inner = _event_from_data(fields.pop("inner"))
            return inner and kind(converter_for(events.CompleteToolCall).load(fields).call, inner)
        return kind and converter_for(kind).load(fields)
    except (LookupError, TypeError, ValueError):
        return None
