"""Background calls, from asyncio."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Generic, Self, TypeVar, Unpack

from .._background.handle import CallEvents, CallHandle
from .._background.runner import Runner
from .._calling.options import DEFAULT, CallOptions
from .._runtime.plan import Plan
from .._vocabulary.events import Event
from .._vocabulary.messages import Prompt
from .._vocabulary.results import Result
from ._options import on_callers_loop
from ._relay import Relay, relayed
from ._to_trio import enter_in_trio, run_in_trio

T = TypeVar("T", covariant=True)


class AsyncioCallEvents(Generic[T]):
    """What `AsyncioCallHandle.events` gives, for `async for`."""

    def __init__(self, events: CallEvents[T]) -> None:
        self._events = events
        self._ready: deque[tuple[int, Event[T]]] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Event[T]]:
        if not self._ready:
            self._ready += await run_in_trio(self._events.next_batch)
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()


class AsyncioCallHandle(Relay, Generic[T]):
    """A background call. It is what a `CallHandle` is on Trio."""

    def __init__(self, handle: CallHandle[T]) -> None:
        self._inner, self.id = handle, handle.id

    def __repr__(self) -> str:
        return f"<AsyncioCallHandle {self.id}>"

    async def result(self) -> Result[T]:
        """Wait, and give the call's result or raise its error. Cancelling stops only the wait."""
        result: Result[T] = await self._call("result")
        return result

    @asynccontextmanager
    async def events(self, after: int = 0) -> AsyncIterator[AsyncioCallEvents[T]]:
        """Pairs of a number and an event: those after the number `after`, and then live ones."""
        async with enter_in_trio(self._inner.events(after)) as events:
            yield AsyncioCallEvents(events)

    stop = relayed(CallHandle.stop)
    send = relayed(CallHandle.send)
    decide = relayed(CallHandle.decide)


class AsyncioRunner(Generic[T]):
    """Starts and finds background calls. It is what a `Runner` is on Trio."""

    def __init__(self, runner: Runner[T], plan: Plan) -> None:
        self._runner, self._plan = runner, plan

    @property
    def running(self) -> int:
        """How many calls this worker has now."""
        return self._runner.running

    async def start(
        self,
        prompt: Prompt | None = None,
        *,
        output: object = DEFAULT,
        attached: bool = False,
        **options: Unpack[CallOptions],
    ) -> AsyncioCallHandle[T]:
        """Start a call. It returns once the prompt has passed the checks on input and is stored."""
        return await self._handle("start", prompt, output=output, attached=attached, **options)

    async def regenerate(
        self,
        conversation: str,
        /,
        *,
        last: str | None = None,
        attached: bool = False,
        **options: Unpack[CallOptions],
    ) -> AsyncioCallHandle[T]:
        """Start a call that does what `Agent.regenerate` does."""
        return await self._handle(
            "regenerate", conversation, last=last, attached=attached, **options
        )

    async def attach(self, call_id: str, /) -> AsyncioCallHandle[T]:
        """A handle on one of this agent's calls, wherever it runs, or after its end."""
        return await self._handle("attach", call_id)

    async def _handle(self, name: str, subject: object, **options: Any) -> AsyncioCallHandle[T]:
        method, options = getattr(self._runner, name), on_callers_loop(options, self._plan)
        return AsyncioCallHandle(await run_in_trio(method, subject, **options))
