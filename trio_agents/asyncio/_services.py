"""The return types of a service's methods that differ on asyncio."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, get_args

import trio

from .._front.services import Adapter, ServiceCall
from .._front.token_stream import TokenStream
from .._offload import is_async, maybe_await, name_of
from .._vocabulary.results import Result
from ._streams import AsyncioStream
from ._to_asyncio import run_on_loop
from ._to_trio import Job, context_with_any_loop, run_job, run_without_loop


class _TokenStream(TokenStream):
    """It reads its stream on Trio, and calls back on the caller's loop."""

    group: set[Job[Any]]

    def _on(self, kind: type, callback: Callable[[Any], object], field: str | None) -> Self:
        async def call_back(value: object) -> None:
            if self._in_threads and not is_async(callback):
                await trio.to_thread.run_sync(callback, value, limiter=trio.CapacityLimiter(1))
            else:
                await run_on_loop(lambda: maybe_await(callback(value)), name_of(callback))

        return super()._on(kind, call_back, field)

    async def run(self) -> Result[Any] | None:
        return await run_job(super().run, self.group)

    def run_sync(self) -> Result[Any] | None:
        self._in_threads = True
        return run_without_loop(super().run)


def adapters_for(stream_on_trio: Callable[..., Any], group: set[Job[Any]]) -> dict[Any, Adapter]:
    def tokens(call: ServiceCall) -> TokenStream:
        make = partial(stream_on_trio, call.message, output=call.output, **call.options)
        stream = _TokenStream(context_with_any_loop().run(make))
        stream.group = group
        return stream

    def stream(call: ServiceCall) -> object:
        return call.stream_text() if get_args(call.returns)[:1] == (str,) else call.stream()

    return {TokenStream: tokens, AsyncioStream: stream}
