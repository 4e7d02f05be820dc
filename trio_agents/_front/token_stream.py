"""A call that is read through callbacks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import trio

from .._calling.blocking import run_blocking
from .._calling.streams import EventStream
from .._offload import is_async, maybe_await
from .._vocabulary import events
from .._vocabulary.errors import CompensationError
from .._vocabulary.messages import ToolCall
from .._vocabulary.requests import ChatResponse
from .._vocabulary.results import Content, Result, ToolExecution

_OF_TOOLS = (
    events.BeforeToolExecution,
    events.AfterToolExecution,
    events.ToolProgress,
    events.SubAgentEvent,
)


class _ToolsLast:
    """Holds back what tools do until their round has ended."""

    def __init__(self) -> None:
        self._held: list[object] = []
        self._round_is_open = False

    def due(self, event: object) -> list[object]:
        if isinstance(event, events.CompleteToolCall):
            self._round_is_open = True
        elif isinstance(event, _OF_TOOLS) and self._round_is_open:
            self._held.append(event)
            return []
        elif isinstance(event, events.IntermediateResponse):
            self._round_is_open = False
            return [event, *self.release()]
        elif isinstance(event, events.ToolCompensated | events.FinalResponse):
            return [*self.release(), event]
        return [event]

    def release(self) -> list[object]:
        held, self._held = self._held, []
        return held


class TokenStream:
    """Register callbacks, plain or async, and then `run`. One that raises undoes the call.

    A round's intermediate response comes before its tool callbacks, even if a tool started early.
    """

    def __init__(self, stream: EventStream[Any]) -> None:
        self._stream = stream
        self._callbacks: dict[type, list[tuple[Callable[[Any], object], str | None]]] = {}
        self._cancel: Callable[[], None] | None = None
        self._cancelled = self._in_threads = False

    def _on(self, kind: type, callback: Callable[[Any], object], field: str | None) -> Self:
        self._callbacks.setdefault(kind, []).append((callback, field))
        return self

    def on_partial_response(self, callback: Callable[[str], object]) -> Self:
        return self._on(events.PartialResponse, callback, "text")

    def on_partial_thinking(self, callback: Callable[[str], object]) -> Self:
        return self._on(events.PartialThinking, callback, "text")

    def on_partial_tool_call(self, callback: Callable[[events.PartialToolCall], object]) -> Self:
        return self._on(events.PartialToolCall, callback, None)

    def on_complete_tool_call(self, callback: Callable[[ToolCall], object]) -> Self:
        return self._on(events.CompleteToolCall, callback, "call")

    def on_retrieved(self, callback: Callable[[Sequence[Content]], object]) -> Self:
        return self._on(events.RetrievedContents, callback, "contents")

    def on_intermediate_response(self, callback: Callable[[ChatResponse], object]) -> Self:
        return self._on(events.IntermediateResponse, callback, "response")

    def before_tool_execution(self, callback: Callable[[ToolCall], object]) -> Self:
        return self._on(events.BeforeToolExecution, callback, "call")

    def on_tool_progress(self, callback: Callable[[events.ToolProgress], object]) -> Self:
        return self._on(events.ToolProgress, callback, None)

    def on_tool_executed(self, callback: Callable[[ToolExecution], object]) -> Self:
        return self._on(events.AfterToolExecution, callback, "execution")

    def on_tool_compensated(self, callback: Callable[[ToolCall], object]) -> Self:
        return self._on(events.ToolCompensated, callback, "call")

    def on_raw_event(self, callback: Callable[[events.RawEvent], object]) -> Self:
        return self._on(events.RawEvent, callback, None)

    def on_complete_response(self, callback: Callable[[Result[Any]], object]) -> Self:
        """The call has committed by then, so this callback is shielded from cancellation."""
        return self._on(Result, callback, None)

    def on_error(self, callback: Callable[[Exception], object]) -> Self:
        """Take the call's error in place of `run`, which still raises a `CompensationError`."""
        return self._on(Exception, callback, None)

    def cancel(self) -> None:
        """Stop and undo the call, from a callback or any thread. `run` then returns `None`."""
        self._cancelled = True
        if self._cancel is not None:
            self._cancel()

    async def run(self) -> Result[Any] | None:
        """Make the call. It gives `None` if it was undone by `cancel`, or by a handled error."""
        order = _ToolsLast()
        try:
            await self._read(order)
        except Exception as error:
            fatal = isinstance(error, CompensationError)
            try:
                with trio.CancelScope(shield=fatal):
                    for held in order.release():
                        await self._call_back(type(held), held)
                    await self._call_back(Exception, error)
            finally:
                if fatal:  # Whatever a callback made of it.
                    raise error
            if Exception not in self._callbacks:
                raise
        finally:
            self._cancel = None
        if not self._stream.committed:
            return None
        with trio.CancelScope(shield=True):
            await self._call_back(Result, self._stream.result)
        return self._stream.result

    def run_sync(self) -> Result[Any] | None:
        """`run`, for code outside Trio. Plain callbacks run in order in a thread, and may block."""
        self._in_threads = True
        return run_blocking(self.run)

    async def _read(self, order: _ToolsLast) -> None:
        stream, token = self._stream, trio.lowlevel.current_trio_token()
        with trio.CancelScope() as entering:
            self._cancel = partial(token.run_sync_soon, entering.cancel)
            if self._cancelled:
                entering.cancel()
            async with stream:
                self._cancel = partial(token.run_sync_soon, stream.cancel)
                async for event in stream:
                    if stream.committed:
                        entering.shield = True
                    for due in order.due(event):
                        await self._call_back(type(due), due)
                    if self._cancelled:
                        stream.cancel()

    async def _call_back(self, kind: type, subject: object) -> None:
        for callback, field in self._callbacks.get(kind, ()):
            value = subject if field is None else getattr(subject, field)
            if self._in_threads and not is_async(callback):
                await trio.to_thread.run_sync(callback, value, limiter=trio.CapacityLimiter(1))
            else:
                await maybe_await(callback(value))
