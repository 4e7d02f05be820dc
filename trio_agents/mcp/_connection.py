"""One connection to an MCP server, held by a task of its own.

The SDK's client opens nurseries, which would tie it to the task that entered it and to the order
of entry. Here it lives in a system task, so connections close in any order, from any task.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import copy_context
from typing import Any, TypeAlias, TypeVar

import trio
from attrs import frozen

from .._front.blocking import in_trio
from .._runtime.outcome import leaves
from .._vocabulary.errors import ToolError, UsageError
from .._vocabulary.extras import needs_extra
from ._lines import TooLarge

with needs_extra("mcp"):
    from mcp import Client
    from mcp.shared import exceptions as sdk
    from mcp.shared.dispatcher import ProgressFnT

T = TypeVar("T")

Transport: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]

# Later reports are dropped while this many wait for the reader.
_WAITING_REPORTS = 256
_LOST = (sdk.ConnectionClosedError, sdk.RequestTimeoutError, sdk.SessionNotFoundError)


class MCPServerError(ToolError):
    """A server could not be reached, died, fell silent or refused a request.

    `code` is that of its JSON-RPC error, or `None` if it sent none.
    """

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


@frozen
class Progress:
    """How far a remote tool has got, as the `progress` of a `ToolProgress` event."""

    done: float
    total: float | None = None
    message: str | None = None

    def __str__(self) -> str:
        count = f"{self.done:g}" if self.total is None else f"{self.done:g}/{self.total:g}"
        return f"{count} {self.message}" if self.message else count


class Connection:
    """`timeout` is how long the server may be silent. `label` must hold no secret."""

    def __init__(self, label: str, transport: Transport, timeout: float) -> None:
        self.label = label
        self._transport, self._timeout = transport, timeout
        self._life: trio.CancelScope | None = None
        self._live: tuple[Client, trio.Nursery] | None = None
        self._failure: BaseException | None = None
        self._waiting: set[Callable[[Exception], None]] = set()

    async def open(self) -> None:
        if not in_trio():
            raise UsageError("from asyncio, use `async with enter_in_trio(MCPTools...)`")
        if self._life is not None:
            raise UsageError(f"the connection to the MCP server {self.label} is open already")
        await trio.lowlevel.checkpoint_if_cancelled()
        self._life, self._ended, self._failure = trio.CancelScope(), trio.Event(), None
        settled = trio.Event()
        trio.lowlevel.spawn_system_task(self._hold, self._life, settled, name=f"MCP {self.label}")
        try:
            with trio.move_on_after(self._timeout):
                await settled.wait()
            if self._live is None:
                raise self._explain(self._failure) if self._failure else self._silent()
        except BaseException:
            await self.close()
            raise

    async def _hold(self, life: trio.CancelScope, settled: trio.Event) -> None:
        try:
            with life:
                client = Client(
                    self._transport(), validate_tool_results=False, message_handler=self._notice
                )
                async with client, trio.open_nursery() as requests:
                    self._live = client, requests
                    settled.set()
                    try:
                        await trio.sleep_forever()
                    finally:
                        self._live = None
        except BaseException as error:  # What leaves a system task ends the whole program.
            self._failure = next((e for e in leaves(error) if isinstance(e, Exception)), None)
        settled.set()
        self._ended.set()

    async def _notice(self, message: object) -> None:
        if not isinstance(message, TooLarge):
            return
        for give_up in self._waiting:  # It was not read, so it may be any request's reply.
            give_up(message)
        if self._live is None and self._life is not None:  # Or the reply to the handshake.
            self._failure = message
            self._life.cancel()

    async def close(self) -> None:
        """Wait until the server's process has ended, even under cancellation."""
        if self._life is not None:
            self._life.cancel()
            with trio.CancelScope(shield=True):
                await self._ended.wait()
            self._life = None

    async def request(
        self,
        send: Callable[[Client, ProgressFnT], Awaitable[T]],
        on_progress: Callable[[Progress], Awaitable[None]] | None = None,
    ) -> T:
        """Cancelling returns at once, even if the server is too stuck to take the notification."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._life is None:
            raise UsageError(f"the MCP server {self.label} is not connected: use `async with`")
        if self._live is None:
            raise self._explain(self._failure)
        client, requests = self._live
        reports, received = trio.open_memory_channel[Progress](_WAITING_REPORTS)
        scope = trio.move_on_after(self._timeout)
        results: list[T] = []
        failure: BaseException | None = None

        async def report(progress: float, total: float | None, message: str | None) -> None:
            scope.deadline = trio.current_time() + self._timeout
            with suppress(trio.WouldBlock, trio.ClosedResourceError, trio.BrokenResourceError):
                reports.send_nowait(Progress(progress, total, message))

        async def ask() -> None:
            nonlocal failure
            with reports, scope:
                try:
                    results.append(await send(client, report))
                except Exception as error:
                    failure = error

        def give_up(error: Exception) -> None:
            nonlocal failure
            failure = error
            scope.cancel()

        copy_context().run(lambda: requests.start_soon(ask))
        self._waiting.add(give_up)
        try:
            with received:
                async for progress in received:
                    if on_progress is not None:
                        await on_progress(progress)
        finally:
            self._waiting.remove(give_up)
            scope.cancel()
        if results:
            return results[0]
        if failure is None and scope.cancelled_caught:
            raise self._silent()
        raise self._explain(failure or self._failure)

    def _silent(self) -> MCPServerError:
        return MCPServerError(f"the MCP server {self.label} was silent for {self._timeout:g} s")

    def _explain(self, error: BaseException | None) -> MCPServerError:
        server = f"the MCP server {self.label}"
        if isinstance(error, sdk.MCPError) and error.message.startswith("SSE stream failed"):
            # The SDK's own report of an event past the cap, though it looks like the server's.
            return MCPServerError(f"{server} failed: {error.message}")
        if isinstance(error, sdk.MCPError) and not isinstance(error, _LOST):
            return MCPServerError(f"{server} answered: {error.message}", error.code)
        if error is None or (isinstance(error, sdk.ConnectionClosedError) and not error.__cause__):
            return MCPServerError(f"{server} has exited, or closed the connection")
        cause = (error.__cause__ or error) if isinstance(error, _LOST) else error
        return MCPServerError(f"{server} failed: {str(cause) or type(cause).__name__}")
