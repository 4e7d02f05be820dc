"""From an asyncio task to the Trio thread."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial
from typing import Any, Generic, ParamSpec, Self, TypeVar

import trio

from .._calling.blocking import in_trio, run_blocking, token_for_call
from .._runtime.control import current_frame
from .._vocabulary.errors import CallStoppedError, ReentrantCallError, UsageError

P = ParamSpec("P")
T = TypeVar("T")

callers_loop: ContextVar[asyncio.AbstractEventLoop] = ContextVar("trio_agents.callers_loop")

_TRIO_HAS_ENDED = partial(CallStoppedError, "the Trio run that held this call has ended")


def context_with_loop() -> Context:
    """The caller's context variables, and its loop for the tools that run there."""
    context = copy_context()
    try:
        context.run(callers_loop.set, asyncio.get_running_loop())
    except RuntimeError:
        raise UsageError("this needs a running asyncio loop; in Trio, use Agent") from None
    return context


class Job(Generic[T]):
    """A Trio task, started from asyncio and seen from there. It is in `group` while it runs."""

    _value: T

    def __init__(
        self,
        function: Callable[[], Awaitable[T]],
        context: Context | None = None,
        group: "set[Job[Any]] | None" = None,
    ) -> None:
        self._group = set() if group is None else group
        self._context = context = context_with_loop() if context is None else context.copy()
        self.loop = asyncio.get_running_loop()
        self.done = False
        self._function = function
        self._error: BaseException | None = None
        self._scope = trio.CancelScope()
        self._waiters: list[asyncio.Future[None]] = []
        self._waking = False
        self.soon = context.run(token_for_call).run_sync_soon

    def start(self) -> Self:
        self._group.add(self)
        self.soon(partial(trio.lowlevel.spawn_system_task, self._run, context=self._context))
        return self

    async def _run(self, if_cancelled: Callable[[], BaseException] = _TRIO_HAS_ENDED) -> None:
        error = None
        try:
            with self._scope:
                self._value = await self._function()
        except trio.Cancelled:
            error = if_cancelled()
        except BaseException as raised:
            error = raised
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        self._error, self.done = error, True
        self._group.discard(self)
        self.notify()

    def notify(self) -> None:
        """From Trio: have `until` look again. Several in a row cross the threads once."""
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._waking = False
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object] = bool) -> None:
        """Wait for the condition or the task's end. Cancelling this leaves the task running."""
        while not (self.done or condition()):
            self._waiters.append(waiter := self.loop.create_future())
            await waiter

    async def result(self, cancellation: asyncio.CancelledError | None = None) -> T:
        """Wait for the task. A cancellation is passed on to it, and still waits for its end."""
        if cancellation is None:
            try:
                await self.until()
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation is not None:
            self.soon(self._scope.cancel)
            # anyio, under Starlette, would cancel again on every turn of the loop.
            anyio = sys.modules.get("anyio")
            with anyio.CancelScope(shield=True) if anyio else nullcontext():
                while not self.done:
                    with suppress(asyncio.CancelledError):
                        await self.until()
            if self._scope.cancelled_caught:
                raise cancellation
            _cancel_again_later()
        if self._error is not None:
            raise self._error
        return self._value


def _cancel_again_later() -> None:
    """The caller must hear of a commit or a failed undo, so its next wait is cancelled instead."""
    task = asyncio.current_task()
    assert task is not None
    requests = task.cancelling()

    def cancel() -> None:
        # An `asyncio.timeout` that has ended by now has taken its request back.
        if requests and task.cancelling() >= requests:
            task.uncancel()
            task.cancel()

    task.get_loop().call_soon(cancel)


async def run_job(function: Callable[[], Awaitable[T]], group: set[Job[Any]] | None = None) -> T:
    """Within a call from asyncio it may be awaited on Trio too, as when a service is a tool."""
    if callers_loop.get(None) is not None and in_trio():
        return await function()
    return await Job(function, group=group).start().result()


async def run_in_trio(
    function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Await a Trio function from asyncio. Cancelling cancels it, and waits until it has ended."""
    return await run_job(partial(function, *args, **kwargs))


async def on_trio(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """Await a Trio function from either kind of loop."""
    return await (function(*args) if in_trio() else run_in_trio(function, *args))


@cache
def _loop_for_blocking_callers(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, so that the connections of their async tools are reused."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="trio_agents asyncio", daemon=True).start()
    return loop


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def context_with_any_loop() -> Context:
    """For a caller that may have no loop. A tool's thread has that of its call."""
    context, loop = copy_context(), _running_loop()
    if loop is not None or current_frame.get() is None or callers_loop not in context:
        context.run(callers_loop.set, loop or _loop_for_blocking_callers(os.getpid()))
    return context


def run_without_loop(function: Callable[[], Awaitable[T]]) -> T:
    """Wait for a Trio function from plain code. Ctrl-C cancels it, and waits for the undo."""
    if _running_loop() is not None:
        raise ReentrantCallError(
            "a blocking call inside asyncio would stop the loop; use `await agent.run(...)` or an "
            "`async def` method"
        )
    return run_blocking(function, context_with_any_loop())


class Held(Generic[T]):
    """A Trio context manager, held open by a Trio task while an asyncio block runs.

    If it is a transaction, the calls in that block join it.
    """

    job: Job[None]
    _value: T

    def __init__(
        self,
        manager: AbstractAsyncContextManager[T],
        context: Context | None = None,
        group: set[Job[Any]] | None = None,
    ) -> None:
        self._group = group
        self._manager = manager
        self._context = context
        self._entered = False
        self._leave = trio.Event()
        self._raised: BaseException | None = None

    async def _hold(self) -> None:
        outer = current_frame.get()
        async with self._manager as self._value:
            self._frame = None if (frame := current_frame.get()) is outer else frame
            self._entered = True
            await self._inside()
            await self._leave.wait()
            if self._raised is not None:
                raise self._raised

    async def _inside(self) -> None:
        self.job.notify()

    def _before_leaving(self) -> None:
        """Runs on asyncio, ahead of anything that ends the Trio block."""

    async def __aenter__(self) -> T:
        self.job = job = Job(self._hold, self._context, self._group)
        job.start()
        try:
            await job.until(lambda: self._entered)
        except asyncio.CancelledError as cancellation:
            self._before_leaving()
            await job.result(cancellation)
            raise
        if not self._entered:
            await job.result()
        self._joined = None if self._frame is None else current_frame.set(self._frame)
        return self._value

    async def __aexit__(self, kind: Any, raised: BaseException | None, traceback: Any) -> None:
        if self._joined is not None:
            current_frame.reset(self._joined)
        self._before_leaving()
        if isinstance(raised, asyncio.CancelledError):
            return await self.job.result(raised)
        self._raised = raised
        self.job.soon(self._leave.set)
        await self.job.result()


def enter_in_trio(manager: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
    """`async with`, from asyncio, for a model, a store or an MCP server."""
    return Held(manager)
