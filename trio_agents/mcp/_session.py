"""One life of a connection, from its handshake to its end, held by a task of its own.

The SDK's client opens nurseries, which would tie it to the task that entered it and to the order
of entry. Here it lives in a system task, so connections close in any order, from any task.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeAlias, TypeVar

import trio
from attrs import frozen

from .._runtime.outcome import leaves
from .._vocabulary.extras import needs_extra
from ._elicitation import ElicitationHandler, answer
from ._errors import MCPServerError, explain, silent
from ._lines import Exited, TooLarge
from ._mending import mend_reply
from ._waits import Wait, current_wait, waits_of_session

with needs_extra("mcp"):
    from mcp import Client
    from mcp.client.caching import CacheConfig
    from mcp.shared import exceptions as sdk
    from mcp.shared.dispatcher import ProgressFnT

T = TypeVar("T")

Transport: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]
Send: TypeAlias = Callable[[Client, ProgressFnT], Awaitable[T]]

# Later reports are dropped while this many wait for the reader.
_WAITING_REPORTS = 256


@frozen
class Progress:
    """How far a remote tool has got, as the `progress` of a `ToolProgress` event."""

    done: float
    total: float | None = None
    message: str | None = None

    def __str__(self) -> str:
        count = f"{self.done:g}" if self.total is None else f"{self.done:g}/{self.total:g}"
        return f"{count} {self.message}" if self.message else count


OnProgress: TypeAlias = Callable[[Progress], Awaitable[None]] | None


@frozen
class Server:
    """How to reach a server. `timeout` is how long it may be silent. `label` holds no secret."""

    label: str
    transport: Transport
    timeout: float
    on_elicitation: ElicitationHandler | None
    is_process: bool


class Session:
    """It connects at once, after `before`. Once `retired`, it ends when its last request has."""

    def __init__(self, server: Server, before: Callable[[], Awaitable[object]] | None) -> None:
        self._server = server
        self.settled, self.ended = trio.Event(), trio.Event()
        self.connected = self.retired = False
        self.instructions = ""
        self._life = trio.CancelScope()
        self._live: tuple[Client, trio.Nursery] | None = None
        self._failure: BaseException | None = None
        self._waiting: set[Wait] = set()
        trio.lowlevel.spawn_system_task(self._hold, before, name=f"MCP {server.label}")

    async def _hold(self, before: Callable[[], Awaitable[object]] | None) -> None:
        waits_of_session.set(self._waiting)
        try:
            with self._life:
                if before is not None:
                    await before()
                await self._serve()
        except BaseException as error:  # What leaves a system task ends the whole program.
            self._failure = next((e for e in leaves(error) if isinstance(e, Exception)), None)
        self.retired = True
        self.settled.set()
        self.ended.set()

    async def _serve(self) -> None:
        server, handler = self._server, self._server.on_elicitation
        client = Client(
            server.transport(),
            validate_tool_results=False,
            message_handler=self._notice,
            elicitation_callback=handler and partial(self._elicit, handler),
            middleware=[mend_reply],
            cache=CacheConfig(),
        )
        self._waiting.add(handshake := Wait(server.timeout))
        with handshake.scope:
            async with client, trio.open_nursery() as requests:
                self._waiting.remove(handshake)
                handshake.pause()  # For good: its scope lasts as long as the client.
                self._live, self.connected = (client, requests), True
                self.instructions = client.instructions or ""
                self.settled.set()
                try:
                    await trio.sleep_forever()
                finally:
                    self._live, self.retired = None, True
        self._failure = handshake.failure or silent(server.label, server.timeout)

    async def _elicit(self, handler: ElicitationHandler, context: Any, params: Any) -> Any:
        return await answer(handler, self._waiting, params)

    async def _notice(self, message: object) -> None:
        if isinstance(message, TooLarge):
            for wait in self._waiting:  # It was not read, so it may be any request's reply.
                wait.give_up(message)
        elif isinstance(message, Exited) and self.connected:
            self.retire()

    def retire(self) -> None:
        self.retired = True
        if not self._waiting:
            self._life.cancel()

    def cancel(self) -> None:
        self.retired = True
        self._life.cancel()

    def why_unusable(self) -> MCPServerError:
        error = explain(self._server.label, self._failure)
        error.sent = False
        return error

    async def request(self, send: Send[T], wait: Wait, on_progress: OnProgress) -> T:
        """Cancelling returns at once, even if the server is too stuck to take the notification."""
        if self._live is None:
            raise self.why_unusable()
        client, requests = self._live
        reports, received = trio.open_memory_channel[Progress](_WAITING_REPORTS)
        results: list[T] = []

        async def report(progress: float, total: float | None, message: str | None) -> None:
            wait.heard()
            with suppress(trio.WouldBlock, trio.ClosedResourceError, trio.BrokenResourceError):
                reports.send_nowait(Progress(progress, total, message))

        async def ask() -> None:
            current_wait.set(wait)
            waits_of_session.set(self._waiting)
            with reports, wait.scope:
                try:
                    results.append(await send(client, report))
                except Exception as error:
                    wait.failure = error

        copy_context().run(lambda: requests.start_soon(ask))
        self._waiting.add(wait)
        try:
            with received:
                async for progress in received:
                    if on_progress is not None:
                        await on_progress(progress)
        finally:
            self._waiting.remove(wait)
            wait.scope.cancel()
            wait.ended.set()
            if self.retired or self._is_lost(wait.failure):
                self.retire()
        if results:
            return results[0]
        if wait.handler_error is not None:
            raise wait.handler_error
        if wait.failure is None and wait.scope.cancelled_caught:
            raise silent(self._server.label, wait.seconds)
        error = explain(self._server.label, wait.failure or self._failure)
        error.sent |= wait.replied
        raise error

    def _is_lost(self, error: Exception | None) -> bool:
        """Over HTTP, a closed connection loses only its own request."""
        is_closed = isinstance(error, sdk.ConnectionClosedError) and self._server.is_process
        return is_closed or isinstance(error, sdk.SessionNotFoundError)
