"""Keeps a model's callers within its quotas."""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from .._http.retry import MAX_RETRY_AFTER
from .._models.protocol import Begun, Model
from .._per_run import PerRun
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import ModelError, RateLimitError
from .._vocabulary.json import dumps
from .._vocabulary.messages import AssistantMessage, SystemMessage, ToolCall
from .._vocabulary.requests import ChatRequest, ChatResponse, Usage
from ._wrapper import Wrapper, begin, check_positive, supervised

_MINUTE = 60.0
_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_FILE = 1000
_PAUSE_WITHOUT_ADVICE = 1.0


def estimate_tokens(request: ChatRequest) -> int:
    """Roughly how many tokens the request holds."""
    characters, files = len(dumps(request.tools)), 0
    for message in request.messages:
        characters += len(message.text)
        if type(message) is AssistantMessage:
            calls = [part.arguments for part in message.parts if type(part) is ToolCall]
            characters += len(dumps(calls))
        elif not isinstance(message, SystemMessage):
            files += sum([not isinstance(part, str) for part in message.parts])
    return characters // _CHARACTERS_PER_TOKEN + files * _TOKENS_PER_FILE


class Limiter(Wrapper):
    """Lets requests through in the order that they came, within its limits.

    A request books `estimate(request)` tokens and its `max_tokens`, and its real usage replaces
    them. A 429 pauses every caller for the delay that it asks for, even if `model` retries it.
    """

    def __init__(
        self,
        model: Model,
        *,
        concurrency: int | None = None,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        estimate: Callable[[ChatRequest], int] = estimate_tokens,
    ) -> None:
        super().__init__(model)
        check_positive(
            concurrency=concurrency,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
        )
        self._estimate = estimate if tokens_per_minute else None
        self._gates = PerRun(lambda: _Gate(concurrency, requests_per_minute, tokens_per_minute))

    async def chat(self, request: ChatRequest) -> ChatResponse:
        async with self._ticket(request) as ticket:
            with supervised(ticket):
                response = await self.models[0].chat(request)
            ticket.usage = response.usage
            return response

    @asynccontextmanager
    async def stream(self, request: ChatRequest) -> AsyncIterator[AsyncIterator[ChatChunk]]:
        async with self._ticket(request) as ticket, AsyncExitStack() as stack:
            with supervised(ticket):
                chunks = await begin(self.models[0], request, stack)
            try:
                yield _Metered(chunks, ticket)
            finally:
                ticket.release()  # An error in the reader's own code is not the provider's.

    def _ticket(self, request: ChatRequest) -> "_Ticket":
        tokens = 0
        if self._estimate is not None:
            tokens = self._estimate(request) + ((self.settings | request.settings).max_tokens or 0)
        return _Ticket(self._gates.get(), tokens)


class _Booking:
    __slots__ = ("amount", "ends")

    def __init__(self, amount: int) -> None:
        self.amount = amount
        self.ends = trio.current_time() + _MINUTE


class _Window:
    """What the last minute has used of a limit."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._bookings: deque[_Booking] = deque()
        self._used = 0

    def book(self, amount: int) -> _Booking:
        booking = _Booking(amount)
        if self._limit is not None:
            self._bookings.append(booking)
            self._used += amount
        return booking

    def correct(self, booking: _Booking, amount: int) -> None:
        if amount > booking.amount:
            self.book(amount - booking.amount)
        elif self._limit is not None and booking.ends > trio.current_time():
            self._used -= booking.amount - amount
            booking.amount = amount

    def full_until(self, amount: int) -> float:
        """When to look again. More than the whole limit waits for an empty minute."""
        now, bookings = trio.current_time(), self._bookings
        while bookings and bookings[0].ends <= now:
            self._used -= bookings.popleft().amount
        fits = self._limit is None or not self._used or self._used + amount <= self._limit
        return -math.inf if fits else bookings[0].ends


class _Gate:
    """A request waits for a slot, then for the rates. So a retry never queues behind a slot."""

    def __init__(self, concurrency: int | None, requests: int | None, tokens: int | None) -> None:
        self.slots = trio.Semaphore(concurrency) if concurrency else None
        self._requests, self._tokens = _Window(requests), _Window(tokens)
        self._queue = trio.StrictFIFOLock()
        self._paused_until = -math.inf
        self._nap = trio.CancelScope()

    async def admit(self, tokens: int) -> _Booking:
        async with self._queue:
            while (due := self._due(tokens)) > trio.current_time():
                with trio.CancelScope() as self._nap:
                    await trio.sleep_until(due)
            self._requests.book(1)
            return self._tokens.book(tokens)

    def _due(self, tokens: int) -> float:
        rates = self._requests.full_until(1), self._tokens.full_until(tokens)
        return max(self._paused_until, *rates)

    def settle(self, booking: _Booking, tokens: int) -> None:
        self._tokens.correct(booking, tokens)
        self._nap.cancel()

    def pause_for(self, error: BaseException | None) -> None:
        if isinstance(error, RateLimitError):
            seconds = _PAUSE_WITHOUT_ADVICE if error.retry_after is None else error.retry_after
            until = trio.current_time() + min(seconds, MAX_RETRY_AFTER)
            self._paused_until = max(self._paused_until, until)


class _Ticket:
    """One request's passage through the gate."""

    def __init__(self, gate: _Gate, tokens: int) -> None:
        self.gate = gate
        self.tokens = tokens
        self.usage: Usage | None = None
        self._holds_slot = False
        self._booking: _Booking | None = None

    async def __aenter__(self) -> "_Ticket":
        if self.gate.slots is not None:
            await self.gate.slots.acquire()
            self._holds_slot = True
        try:
            self._booking = await self.gate.admit(self.tokens)
        except BaseException:
            self.release()
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._booking is not None:
            self.gate.pause_for(error)
            self.release(error)

    def release(self, error: BaseException | None = None) -> None:
        """A request that the provider refused used no tokens. One that was cut off did."""
        if self._booking is not None:
            if self.usage is not None and self.usage.total_tokens:
                self.gate.settle(self._booking, self.usage.total_tokens)
            elif isinstance(error, ModelError) and (error.status or 0) >= 400:
                self.gate.settle(self._booking, 0)
            self._booking = None
        if self._holds_slot and self.gate.slots is not None:
            self._holds_slot = False
            self.gate.slots.release()

    def allows_retry(self, error: ModelError, delay: float) -> bool:
        self.gate.pause_for(error)
        return True

    async def before_retry(self) -> None:
        if self._booking is not None:
            self.gate.settle(self._booking, 0)
            self._booking = await self.gate.admit(self.tokens)


class _Metered:
    """Frees the slot at the last chunk, so that the reader's block can make another request."""

    def __init__(self, chunks: Begun, ticket: _Ticket) -> None:
        self._chunks = chunks
        self._ticket = ticket
        self._usage: Usage | None = None

    def __aiter__(self) -> "_Metered":
        return self

    async def __anext__(self) -> ChatChunk:
        try:
            chunk = await self._chunks.__anext__()
        except RateLimitError as error:
            self._ticket.gate.pause_for(error)
            raise
        except StopAsyncIteration:
            self._ticket.usage = self._usage
            self._ticket.release()
            raise
        if self._ticket.tokens:
            for delta in chunk.deltas:
                if type(delta) is Usage:
                    self._usage = delta
        return chunk
