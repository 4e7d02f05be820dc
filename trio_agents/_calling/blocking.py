"""Lets ordinary code make calls, on one background Trio thread."""

import os
import queue
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from typing import TypeVar

import trio

from .._runtime.control import current_frame
from .._runtime.outcome import COMMITTED_NOTE, note
from .._vocabulary.errors import CallStoppedError, ReentrantCallError

T = TypeVar("T")


class _Background:
    """Starts on first use, and again in a forked child, which inherits no thread."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        current_frame.set(None)  # A child that a tool has forked is no part of its call.
        self._lock = threading.Lock()
        self._token: trio.lowlevel.TrioToken | None = None

    def token(self) -> trio.lowlevel.TrioToken:
        with self._lock:
            if self._token is None:
                tokens: queue.SimpleQueue[trio.lowlevel.TrioToken] = queue.SimpleQueue()

                async def serve() -> None:
                    tokens.put(trio.lowlevel.current_trio_token())
                    await trio.sleep_forever()

                threading.Thread(
                    target=trio.run, args=[serve], name="trio_agents", daemon=True
                ).start()
                self._token = tokens.get()
            return self._token


_background = _Background()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background.forget)


def in_trio() -> bool:
    try:
        trio.lowlevel.current_trio_token()
    except RuntimeError:
        return False
    return True


def token_for_call() -> trio.lowlevel.TrioToken:
    """The Trio thread for a call from outside Trio. In a tool, the call belongs to the tool's."""
    frame = current_frame.get()
    is_inside = frame is not None and frame.state in ("open", "stopped")
    return frame.call.token if frame is not None and is_inside else _background.token()


def run_blocking(function: Callable[[], Awaitable[T]], context: Context | None = None) -> T:
    """Wait for `function` on a Trio thread. Ctrl-C cancels it, and waits for the undo."""
    if in_trio():
        raise ReentrantCallError(
            "a blocking call inside Trio would stop the loop; use `await agent.run(...)` or an "
            "`async def` method"
        )
    token = token_for_call()
    context = copy_context() if context is None else context
    scope, done = trio.CancelScope(), threading.Event()
    results: list[T] = []
    errors: list[BaseException] = []

    async def run() -> None:
        try:
            with scope:
                results.append(await function())
        except trio.Cancelled:
            errors.append(CallStoppedError("the Trio run that held this call has ended"))
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    claim = threading.Lock()

    def start() -> None:
        if claim.acquire(blocking=False):
            trio.lowlevel.spawn_system_task(run, context=context)

    try:
        token.run_sync_soon(start)
        done.wait()
    except BaseException as interrupt:
        if claim.acquire(blocking=False):  # It had not started, and now never will.
            raise
        _cancel_and_wait(token, scope, done)
        if results or errors:
            note(
                interrupt, COMMITTED_NOTE if results else f"{type(errors[0]).__name__}: {errors[0]}"
            )
        raise
    if errors:
        raise errors[0]
    return results[0]


def _cancel_and_wait(
    token: trio.lowlevel.TrioToken, scope: trio.CancelScope, done: threading.Event
) -> None:
    while not done.is_set():
        try:
            token.run_sync_soon(scope.cancel)
            done.wait()
        except KeyboardInterrupt:
            continue  # Undoing is bounded by its own timeouts, and must not be cut short.
