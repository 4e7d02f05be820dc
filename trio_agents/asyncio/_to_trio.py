"""From an asyncio task to the Trio thread."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, Generic, ParamSpec, Self, TypeVar

import trio

from .._calling.blocking import token_for_call
from .._vocabulary.errors import CallStoppedError, UsageError

P = ParamSpec("P")
T = TypeVar("T")

callers_loop: ContextVar[asyncio.AbstractEventLoop] = ContextVar("trio_agents.callers_loop")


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

    async def _run(self) -> None:
        try:
            with self._scope:
                self._value = await self._function()
        except trio.Cancelled:
            self._error = CallStoppedError("the Trio run that held this call has ended")
        except BaseException as error:
            self._error = error
        self._group.discard(self)
        self.done = True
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


async def run_in_trio(function: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Await a Trio function from asyncio. Cancelling cancels it, and waits until it has ended."""
    return await Job(partial(function, *args, **kwargs)).start().result()


class Held(Generic[T]):
    """A Trio context manager, held open by a Trio task while an asyncio block runs."""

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
        async with self._manager as self._value:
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
        return self._value

    async def __aexit__(self, kind: Any, raised: BaseException | None, traceback: Any) -> None:
        self._before_leaving()
        if isinstance(raised, asyncio.CancelledError):
            return await self.job.result(raised)
        self._raised = raised
        self.job.soon(self._leave.set)
        await self.job.result()


def enter_in_trio(manager: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
    """`async with`, from asyncio, for a model, a store or an MCP server."""
    return Held(manager)
