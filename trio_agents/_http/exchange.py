"""One HTTP/1.1 request and its response, on one connection."""

import math
import re
from collections.abc import Callable
from typing import Any, Self

import httptools
import httpx
import trio

from .connection import Connection

MAX_HEAD_BYTES = 100 * 1024
# Under this key a response's extensions hold its `Exchange`, to be read with no generator between.
EXCHANGE = "trio_agents.exchange"

_COPY_BELOW = 64 * 1024  # A small request leaves in one packet, and a large body is not copied.
_TOKEN = rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]++"
_VALID_HEAD = re.compile(rb"%s [!-~]++ HTTP/1\.1\r\n(?:%s: [^\0\r\n]*+\r\n)*+" % (_TOKEN, _TOKEN))


def patience(request: httpx.Request, kind: str) -> float:
    """One of the request's httpx timeouts, in seconds."""
    seconds: float | None = request.extensions.get("timeout", {}).get(kind)
    return math.inf if seconds is None else seconds


def encode_head(request: httpx.Request) -> bytes:
    headers = request.headers.raw
    start = b"%s %s HTTP/1.1\r\n" % (request.method.encode(), request.url.raw_path)
    head = start + b"".join([b"%s: %s\r\n" % header for header in headers])
    if head.count(b"\n") != len(headers) + 1 or not _VALID_HEAD.fullmatch(head):
        # The value may be a key, so it is not shown.
        raise httpx.LocalProtocolError("a header has a line break or another illegal character")
    return head + b"\r\n"


class _ResponseParts:
    """What httptools has parsed. The method names are its callbacks."""

    def __init__(self) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self.body: list[bytes] = []
        self.on_body = self.body.append
        self.status = 0
        self.complete = self.reusable = False
        self.parser: Any = httptools.HttpResponseParser(self)

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second response")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise it is a trailer.
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            # llama-server offers to keep a connection, and then closes it after a stream.
            lies = (b"Server", b"llama.cpp") in self.headers
            self.reusable = self.parser.should_keep_alive() and not lies

    def ends_with_connection(self) -> bool:
        names = {name.lower() for name, _ in self.headers}
        return bool(self.status) and not names & {b"content-length", b"transfer-encoding"}


class Exchange(httpx.AsyncByteStream):
    """Owns the connection until it is closed, and then hands it to `release` if it is reusable."""

    def __init__(
        self, request: httpx.Request, connection: Connection, release: Callable[[Connection], None]
    ) -> None:
        self._request = request
        self._connection: Connection | None = connection
        self._release = release
        self._parts = _ResponseParts()
        self._patience = patience(request, "read")
        self._bytes_without_body = 0
        self._sent = False
        self.answered = False

    async def start(self, head: bytes) -> httpx.Response:
        """Send the request, and wait for the response's head."""
        try:
            await self._send(head)
            await self.read(head_only=True)
        except BaseException:
            await self.aclose()
            raise
        extensions = {EXCHANGE: self, "http_version": b"HTTP/1.1"}
        response = httpx.Response(
            self._parts.status, headers=self._parts.headers, stream=self, extensions=extensions
        )
        response.headers.encoding = "iso-8859-1"  # Or httpx decodes them all, to guess.
        return response

    async def _send(self, head: bytes) -> None:
        assert self._connection is not None
        assert isinstance(self._request.stream, httpx.ByteStream)
        pieces, seconds = [head, *self._request.stream], patience(self._request, "write")
        try:
            for data in [b"".join(pieces)] if sum(map(len, pieces)) < _COPY_BELOW else pieces:
                await self._connection.send(data, seconds)
        except TimeoutError as error:
            raise httpx.WriteTimeout("the server stopped reading the request") from error
        except OSError:
            # A server may answer 413 and hang up before it has read everything. Reading tells.
            return
        self._sent = True

    def use_nursery(self, nursery: trio.Nursery) -> None:
        """Let the stall timer run there. It stops when the exchange is closed."""
        if self._connection is not None:
            self._connection.nursery = nursery

    async def read(self, *, head_only: bool = False) -> bytes:
        """All of the body that has arrived, or `b""` at its end. Waits only if there is none."""
        parts = self._parts
        while not (parts.status if head_only else parts.body or parts.complete):
            if self._connection is None:
                raise httpx.StreamClosed
            try:
                data = await self._connection.receive(self._patience)
            except TimeoutError as error:
                raise httpx.ReadTimeout(f"nothing arrived for {self._patience:g} s") from error
            except OSError as error:
                raise httpx.ReadError(str(error)) from error
            self._parse(data)
        if head_only:
            return b""
        data = b"".join(parts.body)
        parts.body.clear()
        return data

    def _parse(self, data: bytes) -> None:
        parts = self._parts
        if not data:
            if not parts.ends_with_connection():
                raise httpx.RemoteProtocolError("the server hung up before the response's end")
            parts.complete = True
            return
        self.answered = True
        try:
            parts.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            parts.reusable = False
            if not parts.complete:
                raise httpx.RemoteProtocolError(f"the response is not HTTP: {error}") from error
        self._bytes_without_body = 0 if parts.body else self._bytes_without_body + len(data)
        if self._bytes_without_body > MAX_HEAD_BYTES:
            raise httpx.RemoteProtocolError(f"the response's headers pass {MAX_HEAD_BYTES} bytes")

    @property
    def exhausted(self) -> bool:
        return self._parts.complete and not self._parts.body

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if data := await self.read():
            return data
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Never raises `Cancelled`."""
        connection, self._connection = self._connection, None
        if connection is not None:
            self._parts.parser = None  # Ends a reference cycle.
            connection.end_response()
            if self._parts.reusable and self._sent:
                self._release(connection)
            else:
                connection.close()
