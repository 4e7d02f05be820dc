"""The HTTP, retries and clean-up that all providers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self, Unpack

import httpx
from attrs import evolve

from .._http.failures import not_the_protocol
from .._http.reply import Reply
from .._http.retry import wait_to_retry
from .._http.service import SHAPE_ERRORS, HTTPService, ServiceOptions
from .._models.output_modes import AnswerToolAsText, OutputMode, without_output_schema
from .._models.protocol import ChunkStream, stream_one_chunk
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.deltas import Delta, Origin
from .._vocabulary.errors import ModelConnectionError, ModelError, ModelTimeoutError
from .._vocabulary.json import dumps
from .._vocabulary.requests import NO_SETTINGS, ChatRequest, ChatResponse, ModelSettings
from ._decoder import Decoder

MAX_STREAM_BYTES = 256 * 1024 * 1024


class ModelOptions(ServiceOptions, total=False):
    """The options that every provider takes. With `streaming=False` a stream has one chunk."""

    settings: ModelSettings | None
    streaming: bool
    output_mode: OutputMode | None


class HTTPModel(HTTPService, ABC):
    """A model behind HTTP. A provider adds an encoder and a decoder."""

    protocol: str
    output_mode: OutputMode = "native"

    def __init__(
        self,
        name: str,
        base_url: httpx.URL,
        headers: Mapping[str, str],
        api_key: str,
        *,
        settings: ModelSettings | None = None,
        streaming: bool = True,
        output_mode: OutputMode | None = None,
        **options: Unpack[ServiceOptions],
    ) -> None:
        super().__init__(base_url, headers, api_key, **options)
        self.name = name
        self.settings = settings or NO_SETTINGS
        self.streaming = streaming
        self.output_mode = output_mode or self.output_mode
        # Signatures are good only where they were made.
        self.provider = f"{self.protocol}@{base_url.host}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, host={self._base_url.host!r})"

    @abstractmethod
    def _encode(self, request: ChatRequest, stream: bool) -> tuple[str, dict[str, Any]]:
        """The path and the JSON body. The request holds the model's own settings too."""

    @abstractmethod
    def _decoder(self) -> Decoder: ...

    async def chat(self, request: ChatRequest) -> ChatResponse:
        """Ask for a whole answer. Cancelling aborts the HTTP request."""
        ask = _Ask(self, request, stream=False)
        return await self._post(ask.path, ask.body, ask.decode_whole, ask.headers)

    def stream(self, request: ChatRequest) -> ChunkStream:
        """Ask for a stream. Entry waits for the first chunk, and leaving aborts the request."""
        if not self.streaming:
            return stream_one_chunk(self, request)
        return _Stream(self, _Ask(self, request, stream=True))


class _Ask:
    """An encoded request, and the decoding of its current attempt."""

    __slots__ = ("_as_text", "_by_tool", "_model", "_origin", "body", "decoder", "headers", "path")

    def __init__(self, model: HTTPModel, request: ChatRequest, *, stream: bool) -> None:
        settings = model.settings | request.settings
        if settings is not request.settings:
            request = evolve(request, settings=settings)
        self._model = model
        self._by_tool = request.output is not None and model.output_mode == "tool"
        self.path, body = model._encode(without_output_schema(request, model.output_mode), stream)
        self.body = dumps({**body, **settings.extra_body} if settings.extra_body else body)
        self.headers = settings.extra_headers
        self._origin = Origin(model.provider, model.name, settings.max_tokens)

    def start_attempt(self) -> None:
        self.decoder = self._model._decoder()
        self.decoder.out.append(self._origin)
        self._as_text = AnswerToolAsText() if self._by_tool else None

    def take(self, *, last: bool) -> list[Delta]:
        deltas = self.decoder.take()
        return deltas if self._as_text is None else self._as_text(deltas, last=last)

    def feed_whole(self, body: bytes) -> None:
        self.decoder.whole(body)
        self.decoder.started = self.decoder.ended = True

    def decode_whole(self, body: bytes) -> ChatResponse:
        self.start_attempt()
        self.feed_whole(body)
        self.decoder.close()
        return ChatChunk(self.take(last=True)).to_response()


class _Stream:
    """One chunk for each network read. It retries until a chunk with content has been given."""

    def __init__(self, model: HTTPModel, ask: _Ask) -> None:
        self._model = model
        self._ask = ask
        self._reply: Reply | None = None
        self._first: ChatChunk | None = None
        self._error: ModelError | None = None
        self._retries_made = self._size = 0
        self._start = b""
        self._gave_content = self._over = False

    async def __aenter__(self) -> Self:
        try:
            self._first = await self.__anext__()
        except BaseException:
            await self._close_reply()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None and self._over and self._reply is not None:
                await self._reply.drain()
        finally:
            self._over = True
            await self._close_reply()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        if (chunk := self._first) is not None:
            self._first = None
            return chunk
        while not self._over:
            if self._error is not None:
                await self._retry_or_raise(self._error)
            try:
                await self._decode_more()
            except ModelError as error:
                self._error = error
                if self._reply is None or (error.retryable and self._may_retry()):
                    continue
            # What came before an error goes first.
            if self._ask.decoder.started and (deltas := self._ask.take(last=self._over)):
                chunk = ChatChunk(deltas)
                self._gave_content = self._gave_content or chunk.has_content
                if self._gave_content or self._error is None:
                    return chunk
        raise StopAsyncIteration

    async def _decode_more(self) -> None:
        ask, data = self._ask, b""
        try:
            if self._reply is None:
                self._reply = await self._model._open(ask.path, ask.body, ask.headers)
                self._size, self._start = 0, b""
                ask.start_attempt()
                if "json" in self._reply.response.headers.get("content-type", "") and not (
                    data := await self._skip_to_stream(self._reply)
                ):
                    return
            try:
                data = data or await self._reply.read()
            except (ModelConnectionError, ModelTimeoutError):
                if ask.decoder.finish is None:  # Otherwise the answer is whole.
                    raise
            if not self._gave_content:
                self._start = (self._start + data[:256])[:256]
            self._size += len(data)
            if self._size > MAX_STREAM_BYTES:
                raise ModelError(f"the stream passes {MAX_STREAM_BYTES} bytes", status=200)
            ask.decoder.feed(data)
            if not data and self._start.lstrip().startswith(b"<"):
                raise not_the_protocol(self._start)
            if not data or ask.decoder.ended:
                ask.decoder.close()
                self._over = True
        except SHAPE_ERRORS as error:
            if self._reply is None:
                raise
            raise not_the_protocol(data, error) from None

    async def _skip_to_stream(self, reply: Reply) -> bytes:
        """Some servers answer a stream's request in one piece, and some mislabel a stream."""
        data = await reply.read()
        if data.lstrip()[:1] not in b"{[":
            return data
        data += await reply.read_all()
        try:
            self._ask.feed_whole(data)
        except SHAPE_ERRORS as error:
            raise not_the_protocol(data, error) from None
        self._ask.decoder.close()
        self._over = True
        return b""

    def _may_retry(self) -> bool:
        return not self._gave_content and self._retries_made < self._model._retries

    async def _retry_or_raise(self, error: ModelError) -> None:
        await self._close_reply()
        self._model._redact(error, self._ask.headers)
        if self._gave_content or not await wait_to_retry(
            error, self._retries_made, self._model._retries
        ):
            raise error
        self._retries_made += 1
        self._error = None

    async def _close_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            await reply.aclose()
