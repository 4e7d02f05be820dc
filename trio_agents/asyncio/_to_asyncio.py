"""From a Trio task back to the asyncio loop that made the call."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any, ParamSpec, TypeVar

import trio
from attrs import evolve

from .._offload import name_of
from .._tools.context import ToolContext
from .._vocabulary.errors import ToolError, UsageError
from ._to_trio import callers_loop, run_in_trio

P = ParamSpec("P")
T = TypeVar("T")


class _SteadyTask(asyncio.Task[None]):
    """`asyncio.run` stops its loop and cancels every task. This one keeps its grace even then."""

    def cancel(self, msg: Any = None) -> bool:
        return self.get_loop().is_running() and super().cancel(msg)


async def _run_on_loop(function: Callable[[], Awaitable[T]], name: str, steady: bool) -> T:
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
        tasks[0].add_done_callback(lambda _: token.run_sync_soon(done.set))

    loop.call_soon_threadsafe(start)
    try:
        await done.wait()
    except trio.Cancelled:
        with suppress(RuntimeError), trio.CancelScope(shield=True):  # The loop may have closed.
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            await done.wait()
        if not (results or errors):  # A result that came anyway must be logged, to be undone.
            raise
    if results:
        return results[0]
    raise errors[0] if errors else ToolError(f"the asyncio task of {name} was cancelled")


def _for_asyncio(value: object) -> Any:
    if isinstance(value, ToolContext) and value.emit is not None:
        emit = value.emit
        return evolve(value, emit=lambda event: run_in_trio(emit, event))
    return value


def bridged(
    function: Callable[P, Awaitable[T]], *, steady: bool
) -> Callable[P, Coroutine[Any, Any, T]]:
    name = name_of(function)

    @functools.wraps(function, updated=())
    async def run(*args: Any, **kwargs: Any) -> T:
        keywords = {key: _for_asyncio(value) for key, value in kwargs.items()}
        return await _run_on_loop(functools.partial(function, *args, **keywords), name, steady)

    return run


def on_asyncio(function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Let Trio code await an asyncio function, which runs on the loop that made the call.

    It gets the call's context variables. Cancelling cancels its task, and waits for it to end.
    """
    return bridged(function, steady=False)
