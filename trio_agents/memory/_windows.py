"""Windows that leave out the oldest turns."""

from collections.abc import Sequence
from typing import Any

from .._vocabulary.errors import DefinitionError
from .._vocabulary.messages import Message, UserMessage
from .._vocabulary.results import Invocation
from ._compaction import compact, keep_newest
from ._tokens import Cost, estimate_tokens
from ._transcript import Transcript, transcript_of

_FIRST_READ = 16  # Turns.


def one_each(message: Message) -> int:
    return 1


def positive(name: str, value: int) -> int:
    if type(value) is not int or value < 1:
        raise DefinitionError(f"{name} must be a whole number above zero, not {value!r}")
    return value


def first_that_fits(past: Sequence[Message], room: int, cost: Cost) -> int:
    """Where the newest whole turns that fit in `room` begin.

    A turn begins with a user's message, so no cut comes between a tool call and its result.
    """
    start = len(past)
    for at in range(len(past) - 1, -1, -1):
        room -= cost(past[at])
        if room < 0:
            return start
        if isinstance(past[at], UserMessage):
            start = at
    return 0


def fit_turn(turn: Sequence[Message], room: int, cost: Cost) -> Sequence[Message]:
    """The current turn, with stand-ins for its oldest results if it has outgrown the window."""
    if cost is one_each:
        return keep_newest(turn, room) if len(turn) > room else turn
    return compact(turn, room, cost)


class _Window:
    def __init__(self, size: int, cost: Cost, exact: bool) -> None:
        self._size, self._cost, self._exact = size, cost, exact
        # In a smaller window, a stride would be hardly more than one turn.
        self._stride = size * 9 // 20 if cost is one_each and size >= 20 else 0

    def turns_wanted(self, read: Sequence[Any] | None) -> int | None:
        """How many turns to read from the store first, and then whether those are too few."""
        if read is None:
            return self._size // 2 + 1 if self._cost is one_each else _FIRST_READ
        size = sum(self._cost(message) for turn in read for message in turn.messages)
        return None if size > self._size else len(read) + 1

    async def shape(
        self, messages: Sequence[Message], invocation: Invocation, /
    ) -> Sequence[Message]:
        """The system messages, the newest earlier turns that fit, and the current turn."""
        given, cost = transcript_of(messages), self._cost
        room = self._size - sum(map(cost, given.system))
        left = room - sum(map(cost, given.turn))
        start = first_that_fits(given.past, left, cost)
        if not start and left >= 0:
            return messages
        if not self._exact:
            start = self._stable_start(given, start, left)
        return [*given.system, *given.past[start:], *fit_turn(given.turn, room, cost)]

    def _stable_start(self, given: Transcript, earliest: int, left: int) -> int:
        """A start that stays where it is for many turns, so that the provider's cache serves.

        Of the places that keep at least half the window, it takes the one whose number in the
        whole conversation is a multiple of the stride, which is just under half a window of
        messages, or else of the highest power of two. Any worker finds the same.
        """
        past, spare = given.past, left - sum(map(self._cost, given.past[earliest:]))
        starts = [earliest]
        for at in range(earliest, len(past)):
            spare += self._cost(past[at])
            if spare > self._size // 2:
                break
            if at + 1 == len(past) or isinstance(past[at + 1], UserMessage):
                starts.append(at + 1)
        # Any number after the start of the turn before the earliest leads to the earliest.
        before = next(
            (at for at in range(earliest - 1, -1, -1) if isinstance(past[at], UserMessage)),
            earliest - 1,
        )
        low, high = given.skipped + before, given.skipped + starts[-1]
        roundest = high - high % self._stride if self._stride else low
        if roundest <= low:
            unit = (max(low, 0) ^ high).bit_length() - 1
            roundest = (high >> unit << unit) if unit > 0 else high
        return next(start for start in starts if given.skipped + start >= roundest)


class MessageWindow(_Window):
    """Sends at most `max_messages`, unless the system messages and the current turn are more.

    It drops turns in steps, and keeps at least half. With `exact`, it keeps all that fit.
    """

    def __init__(self, max_messages: int, *, exact: bool = False) -> None:
        super().__init__(positive("max_messages", max_messages), one_each, exact)


class TokenWindow(_Window):
    """Sends at most `max_tokens`, unless the system messages and the model's own words are more.

    It drops turns in steps, and keeps at least half. With `exact`, it keeps all that fit.
    `count` gives a message's tokens, on the loop. Tool schemas and the answer are not counted.
    """

    def __init__(
        self, max_tokens: int, *, count: Cost = estimate_tokens, exact: bool = False
    ) -> None:
        super().__init__(positive("max_tokens", max_tokens), count, exact)
        self.max_tokens = max_tokens
