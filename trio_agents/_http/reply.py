"""Reads and closes a response's body, whichever transport it came by."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import cast

import httpx
import trio

from .._vocabulary.errors import ModelError
from .exchange import EXCHANGE, Exchange
from .failures import error_from_transport

MAX_BODY_BYTES = 64 * 1024 * 1024
_CLOSE_SECONDS = 1.0
_MAX_BUFFERED_PIECES = 65536


class Reply:
    """A response whose body has not been read. It must be closed."""

    __slots__ = ("_exchange", "_on_close", "_pieces", "response")

    def __init__(
        self, response: httpx.Response, on_close: Callable[[], None] | None = None
    ) -> None:
        self._on_close = on_close
        self.response = response
        self._exchange: Exchange | None = response.extensions.get(EXCHANGE)
        self._pieces: AsyncGenerator[bytes] | None = None
        if self._exchange is None or response.is_closed or "content-encoding" in response.headers:
            self._exchange = None
            self._pieces = cast("AsyncGenerator[bytes]", response.aiter_bytes())

    def use_nursery(self, nursery: trio.Nursery) -> None:
        """Lend a nursery until the reply is closed, which makes each wait for a token cheaper."""
        if self._exchange is not None:
            self._exchange.use_nursery(nursery)

    async def read(self) -> bytes:
        """The next bytes, or `b""` at the end."""
        try:
            if self._exchange is not None:
                return await self._exchange.read()
            assert self._pieces is not None
            if "," in self.response.headers.get("content-encoding", ""):
                # Each layer multiplies a read by a thousand, before any limit could count it.
                await self._pieces.aclose()  # Or closing the reply would unpack it.
                status = self.response.status_code
                raise ModelError("the reply is compressed more than once", status=status)
            await trio.lowlevel.checkpoint()
            return await anext(self._pieces, b"")
        except httpx.RequestError as error:
            response = self.response
            host = response.request.url.host
            raise error_from_transport(error, host, response.status_code) from error

    async def read_all(self, limit: int = MAX_BODY_BYTES) -> bytes:
        pieces, size = [], 0
        while data := await self.read():
            pieces.append(data)
            if (size := size + len(data)) > limit:
                raise ModelError(
                    f"the reply passes {limit} bytes", status=self.response.status_code
                )
        return b"".join(pieces)

    async def drain(self) -> None:
        """Wait a moment for the body's formal end, so that the connection can be used again."""
        if self._exchange is None or not self._exchange.exhausted:
            with trio.move_on_after(_CLOSE_SECONDS), suppress(ModelError):
                await self.read_all(65536)

    async def aclose(self) -> None:
        """Never raises `Cancelled`."""
        try:
            await self._close()
        finally:
            if self._on_close is not None:
                self._on_close()

    async def _close(self) -> None:
        if self._exchange is not None:
            await self._exchange.aclose()
            self.response.stream = self._exchange  # httpx's wrapper is in a cycle with it.
            return
        assert self._pieces is not None
        with trio.move_on_after(_CLOSE_SECONDS, shield=True):
            # Closing httpx's outer generator would leave its inner ones suspended. A
            # cancellation raised by the innermost unwinds them all.
            with trio.CancelScope() as scope, suppress(httpx.HTTPError, httpx.StreamError):
                scope.cancel()
                for _ in range(_MAX_BUFFERED_PIECES):
                    if await anext(self._pieces, None) is None:
                        break
            await self._pieces.aclose()
            await self.response.aclose()
