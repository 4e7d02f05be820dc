"""Asks the next model when one fails."""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import trio

from .._http.retry import MAX_RETRY_AFTER
from .._models.protocol import Begun, FullModel, Model
from .._per_run import PerRun
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import AuthenticationError, ModelError, UnsupportedFeatureError
from .._vocabulary.listening import logger, notify
from .._vocabulary.requests import ChatRequest, ChatResponse
from ._wrapper import Wrapper, begin, check_positive, label, supervised


def _is_the_models_failure(error: Exception) -> bool:
    return isinstance(error, ModelError | UnsupportedFeatureError)


class Fallback(Wrapper):
    """Asks its models in order, until one begins to answer. From then on it never switches.

    `when` tells which errors lead to the next model. While there is a next one, a model makes no
    retry that would wait more than `max_retry_wait` seconds, and one that asks for a longer delay
    goes to the back for that long. A model that is down `failures` times running goes to the back
    for `cooldown` seconds; then one request tries it again.
    If all fail, the first error is raised, with the others as notes.
    """

    def __init__(
        self,
        *models: Model,
        when: Callable[[Exception], bool] = _is_the_models_failure,
        failures: int = 3,
        cooldown: float = 30.0,
        max_retry_wait: float = 2.0,
    ) -> None:
        super().__init__(*models)
        check_positive(failures=failures, cooldown=cooldown)
        self._when = when
        self._impatience = _Impatience(max_retry_wait)
        self._breakers = PerRun(
            lambda: [_Breaker(failures, cooldown, max_retry_wait) for _ in models]
        )

    async def chat(self, request: ChatRequest) -> ChatResponse:
        for attempt in self._attempts():
            with attempt.watch(), supervised(attempt.supervisor):
                return await attempt.model.chat(request)
        raise AssertionError("unreachable")

    @asynccontextmanager
    async def stream(self, request: ChatRequest) -> AsyncIterator[AsyncIterator[ChatChunk]]:
        for attempt in self._attempts():
            with attempt.watch():
                async with AsyncExitStack() as stack:
                    with supervised(attempt.supervisor):
                        chunks = await begin(attempt.model, request, stack)
                    attempt.begun = True
                    yield _Watched(chunks, attempt.breaker)
                    return

    def _attempts(self) -> Iterator["_Attempt"]:
        """The models that are up, then as a last resort the others. Raises when none is left."""
        breakers, errors = self._breakers.get(), list[tuple[str, Exception]]()
        left = list(range(len(breakers)))
        while left:
            at = next((at for at in left if breakers[at].is_up), left[0])
            left.remove(at)
            has_next = any(breakers[other].is_up for other in left)
            supervisor = self._impatience if has_next else None
            yield (attempt := _Attempt(self.models[at], breakers[at], self._when, supervisor))
            assert attempt.error is not None
            name = label(self._given[at])
            errors.append((name, attempt.error))
            if left:
                logger.info("%s failed, so the next model is asked: %r", name, attempt.error)
                if isinstance(attempt.error, ModelError):
                    notify("on_retry", attempt.error, 0.0)
        first = errors[0][1]
        for name, error in errors[1:]:
            first.add_note(f"The fallback {name} failed too: {type(error).__name__}: {error}")
        raise first


class _Impatience:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def allows_retry(self, error: ModelError, delay: float) -> bool:
        return delay <= self._seconds

    async def before_retry(self) -> None:
        """There is nothing more to wait for."""


class _Breaker:
    def __init__(self, threshold: int, cooldown: float, patience: float) -> None:
        self._threshold = threshold
        self._cooldown = cooldown
        self._patience = patience
        self._failures = 0
        self._down_until = -math.inf
        self._paused_until = -math.inf  # The answer to an earlier request does not lift this.

    @property
    def is_up(self) -> bool:
        return trio.current_time() >= max(self._down_until, self._paused_until)

    def asked(self) -> None:
        """While one request probes a model that was down, the others go on avoiding it."""
        if self._failures >= self._threshold and self.is_up:
            self._down_until = trio.current_time() + self._cooldown

    def answered(self) -> None:
        self._failures, self._down_until = 0, -math.inf

    def failed(self, error: Exception) -> None:
        """A request that is at fault says nothing of the model's health."""
        if isinstance(error, ModelError):
            if (pause := min(error.retry_after or 0, MAX_RETRY_AFTER)) > self._patience:
                self._paused_until = max(self._paused_until, trio.current_time() + pause)
            down = error.retryable or error.status in (None, 402, 404) or error.status >= 429
            if not (down or isinstance(error, AuthenticationError)):
                return
        elif isinstance(error, UnsupportedFeatureError):
            return
        self._failures += 1
        if self._failures >= self._threshold:
            self._down_until = trio.current_time() + self._cooldown


class _Attempt:
    """One model's turn. `watch` keeps the `error` that leads on to the next model."""

    def __init__(
        self,
        model: FullModel,
        breaker: _Breaker,
        when: Callable[[Exception], bool],
        supervisor: _Impatience | None,
    ) -> None:
        self.model = model
        self.breaker = breaker
        self.supervisor = supervisor
        self.begun = False
        self.error: Exception | None = None
        self._when = when

    @contextmanager
    def watch(self) -> Iterator[None]:
        self.breaker.asked()
        try:
            yield
        except Exception as error:
            if self.begun or not self._when(error):
                raise
            self.breaker.failed(error)
            self.error = error
        else:
            if not self.begun:
                self.breaker.answered()


class _Watched:
    """Tells the breaker how a stream ends. An error in the reader's own code is not seen here."""

    def __init__(self, chunks: Begun, breaker: _Breaker) -> None:
        self._chunks = chunks
        self._breaker = breaker

    def __aiter__(self) -> "_Watched":
        return self

    async def __anext__(self) -> ChatChunk:
        try:
            return await self._chunks.__anext__()
        except StopAsyncIteration:
            self._breaker.answered()
            raise
        except ModelError as error:
            self._breaker.failed(error)
            raise
