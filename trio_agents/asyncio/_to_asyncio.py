"""From a Trio task back to the asyncio loop that made the call."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any, ParamSpec, Self, TypeVar

import trio
from attrs import evolve

from .._offload import name_of
from .._tools.context import Notes, ToolContext
from .._vocabulary.errors import CallStoppedError, ToolError, UsageError
from ..guardrails import GuardrailContext
from ._to_trio import Job, callers_loop, on_trio

P = ParamSpec("P")
T = TypeVar("T")

_UNSET = object()


class _SteadyTask(asyncio.Task[None]):
    """`asyncio.run` stops its loop and cancels every task. This one keeps its grace even then."""

    def cancel(self, msg: Any = None) -> bool:
        return self.get_loop().is_running() and super().cancel(msg)


async def run_on_loop(
    function: Callable[[], Awaitable[T]],
    name: str,
    *,
    steady: bool = False,
    inbox: "_Inbox | None" = None,
) -> T:
    """Cancelling cancels its asyncio task, and waits for that to end."""
    if (loop := callers_loop.get(None)) is None:
        raise UsageError(f"{name} runs on asyncio, so the call must be made from asyncio")
    await trio.lowlevel.checkpoint_if_cancelled()
    token, done, context = trio.lowlevel.current_trio_token(), trio.Event(), copy_context()
    tasks: list[asyncio.Task[None]] = []
    results: list[T] = []
    errors: list[BaseException] = []

    async def run() -> None:
        try:
            results.append(await function())
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # Ctrl-C too: it reaches the caller after the undo.
            errors.append(error)

    def start() -> None:
        make = _SteadyTask if steady else asyncio.Task
        tasks.append(make(run(), loop=loop, name=name, context=context))
        tasks[0].add_done_callback(lambda _: token.run_sync_soon(end))

    def end() -> None:
        done.set()
        if inbox is not None:
            inbox.close()

    loop.call_soon_threadsafe(start)
    try:
        await (done.wait() if inbox is None else inbox.serve())
    except trio.Cancelled:
        with suppress(RuntimeError), trio.CancelScope(shield=True):  # The loop may have closed.
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            await done.wait()
        if not (results or errors):  # A result that came anyway must be logged, to be undone.
            raise
    if results:
        return results[0]
    raise errors[0] if errors else ToolError(f"the asyncio task of {name} was cancelled")


class _Inbox:
    """Takes jobs from an asyncio function, for the Trio task that waits for it to run."""

    def __init__(self) -> None:
        self._send, self._receive = trio.open_memory_channel["_HandedBack"](math.inf)
        self.close = self._send.close

    def accept(self, job: "_HandedBack") -> None:
        try:
            self._send.send_nowait(job)
        except trio.ClosedResourceError:
            job.end(CallStoppedError("it is too late to proceed"))

    async def serve(self) -> None:
        try:
            async for job in self._receive:
                await job.run_here()
        finally:
            self.close()
            with suppress(trio.EndOfChannel):
                while True:
                    self._receive.receive_nowait().end(asyncio.CancelledError())


class _HandedBack(Job[Any]):
    """As on Trio, `proceed` must run in the task and the cancel scopes of its middleware."""

    def __init__(self, function: Callable[[], Awaitable[Any]], inbox: _Inbox) -> None:
        super().__init__(function)
        self._inbox = inbox

    def start(self) -> Self:
        self.soon(self._inbox.accept, self)
        return self

    async def run_here(self) -> None:
        """With the context variables that the middleware has set."""
        news = [(var, it) for var, it in self._context.items() if var.get(_UNSET) is not it]
        tokens = [var.set(value) for var, value in news]
        await self._run(if_cancelled=asyncio.CancelledError)
        for token in tokens:
            token.var.reset(token)


class _NotesOnTrio(Notes):
    def __init__(self, context: ToolContext) -> None:
        super().__init__(context.remembered)
        self._context = context

    async def keep(self, value: Any) -> None:
        await on_trio(self._context.remember, value)
        self.value = value


class _GuardrailContext(GuardrailContext):
    async def ask(self, prompt: str) -> str:
        return await on_trio(super().ask, prompt)


def _for_asyncio(value: object) -> Any:
    """A context whose methods can be awaited there."""
    if isinstance(value, ToolContext):
        emit = value.emit and functools.partial(on_trio, value.emit)
        return evolve(value, emit=emit, notes=_NotesOnTrio(value))
    if isinstance(value, GuardrailContext):
        return _GuardrailContext(value.invocation, value.messages, value.model)
    return value


def bound_for_asyncio(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Callable[[], T]:
    keywords = {key: _for_asyncio(value) for key, value in kwargs.items()}
    return functools.partial(function, *map(_for_asyncio, args), **keywords)


def bridged(
    function: Callable[P, Awaitable[T]], *, steady: bool = False
) -> Callable[P, Coroutine[Any, Any, T]]:
    """It wraps `function`, so recovery knows it by the same qualified name."""
    name = name_of(function)

    @functools.wraps(function, updated=())
    async def run(*args: Any, **kwargs: Any) -> T:
        return await run_on_loop(bound_for_asyncio(function, *args, **kwargs), name, steady=steady)

    return run


def bridged_middleware(around: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    name = name_of(around)

    async def run(subject: object, context: object, inner: Callable[[Any], Awaitable[Any]]) -> T:
        inbox = _Inbox()

        async def proceed(changed: object) -> Any:
            return await _HandedBack(functools.partial(inner, changed), inbox).start().result()

        call = bound_for_asyncio(around, subject, context, proceed)
        return await run_on_loop(call, name, inbox=inbox)

    return run


def on_asyncio(function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Let Trio code await an asyncio function, which runs on the loop that made the call.

    It gets the call's context variables. Cancelling cancels its task, and waits for it to end.
    """
    return bridged(function)
