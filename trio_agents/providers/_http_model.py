"""The HTTP, retries and clean-up that all providers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self, Unpack

import httpx
from attrs import evolve

from .._http.failures import not_the_protocol
from .._http.reply import MAX_BODY_BYTES, Reply
from .._http.service import SHAPE_ERRORS, Body, HTTPService, ServiceOptions
from .._models.output_modes import AnswerToolAsText, OutputMode, without_output_schema
from .._models.protocol import ChunkStream, stream_one_chunk
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.deltas import Delta, Origin
from .._vocabulary.errors import ModelConnectionError, ModelError, ModelTimeoutError
from .._vocabulary.listening import current_observer
from .._vocabulary.requests import NO_SETTINGS, ChatRequest, ChatResponse, ModelSettings
from ._decoder import Decoder
from ._encoding import body_pieces, merged

MAX_STREAM_BYTES = 256 * 1024 * 1024
_START_BYTES = 256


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
        return _Stream(_Ask(self, request, stream=True))


class _Ask:
    """An encoded request."""

    __slots__ = ("body", "by_tool", "headers", "model", "origin", "path")

    def __init__(self, model: HTTPModel, request: ChatRequest, *, stream: bool) -> None:
        settings = model.settings | request.settings
        if settings is not request.settings:
            request = evolve(request, settings=settings)
        self.model = model
        self.by_tool = request.output is not None and model.output_mode == "tool"
        self.path, body = model._encode(without_output_schema(request, model.output_mode), stream)
        body = merged(body, settings.extra_body) if settings.extra_body else body
        observer = current_observer.get()
        self.body = Body(*body_pieces(body, observer.memo if observer else None))
        self.headers = settings.extra_headers
        self.origin = Origin(model.provider, model.name, settings.max_tokens)

    def decode_whole(self, body: bytes) -> ChatResponse:
        answer = _Answer(self, labelled_json=True)
        answer.whole(body)
        return ChatChunk(answer.take()).to_response()


class _Answer:
    """The decoding of one attempt's reply, with no I/O. It is `over` once it has its `Finish`."""

    __slots__ = ("_as_text", "_held", "_size", "_start", "decoder", "over")

    def __init__(self, ask: _Ask, *, labelled_json: bool) -> None:
        self.decoder = ask.model._decoder()
        self.decoder.out.append(ask.origin)
        self.over = False
        self._as_text = AnswerToolAsText() if ask.by_tool else None
        self._held: list[bytes] | None = [] if labelled_json else None
        self._size = 0
        self._start = b""

    def feed(self, data: bytes) -> None:
        """Take the next bytes of the reply to a stream's request, and `b""` at its end."""
        if self._size < _START_BYTES:
            self._start += data[:_START_BYTES]
            # Some servers answer a stream's request in one piece, and some mislabel a stream.
            if self._start.lstrip()[:1] not in b"{[":
                self._held = None
        self._size += len(data)
        limit = MAX_STREAM_BYTES if self._held is None else MAX_BODY_BYTES
        if self._size > limit:
            raise ModelError(f"the stream passes {limit} bytes", status=200)
        if not data and self._start.lstrip().startswith(b"<"):
            raise not_the_protocol(self._start)
        try:
            if self._held is None:
                self.decoder.feed(data)
                if not data or self.decoder.ended:
                    self._close()
            elif data:
                self._held.append(data)
            else:
                self.whole(data := b"".join(self._held))
        except SHAPE_ERRORS as error:
            raise not_the_protocol(data, error) from None

    def whole(self, body: bytes) -> None:
        self.decoder.whole(body)
        self.decoder.started = self.decoder.answered = self.decoder.ended = True
        self._close()

    def _close(self) -> None:
        self.decoder.close()
        self.over = True

    def take(self) -> list[Delta]:
        deltas = self.decoder.take() if self.decoder.started else []
        return deltas if self._as_text is None else self._as_text(deltas, last=self.over)


class _Stream:
    """One chunk for each network read. It retries until a chunk with content has been given."""

    _answer: _Answer

    def __init__(self, ask: _Ask) -> None:
        self._ask = ask
        self._reply: Reply | None = None
        self._first: ChatChunk | None = None
        self._error: ModelError | None = None
        self._retries_made = 0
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
                reply = self._reply or await self._open()
                try:
                    data = await reply.read()
                except (ModelConnectionError, ModelTimeoutError):
                    if self._answer.decoder.finish is None:
                        raise
                    data = b""  # The answer is whole.
                self._answer.feed(data)
                self._over = self._answer.over
            except ModelError as error:
                self._error = error
                if self._reply is None or (error.retryable and self._may_retry()):
                    continue
            # What came before an error goes first.
            if deltas := self._answer.take():
                chunk = ChatChunk(deltas)
                self._gave_content = self._gave_content or chunk.has_content
                if self._gave_content or self._error is None:
                    return chunk
        raise StopAsyncIteration

    async def _open(self) -> Reply:
        ask = self._ask
        self._reply = reply = await ask.model._open(ask.path, ask.body, ask.headers)
        label = reply.response.headers.get("content-type", "")
        self._answer = _Answer(ask, labelled_json="json" in label)
        return reply

    def _may_retry(self) -> bool:
        return not self._gave_content and self._retries_made < self._ask.model._retries

    async def _retry_or_raise(self, error: ModelError) -> None:
        await self._close_reply()
        made = None if self._gave_content else self._retries_made
        await self._ask.model._pause_or_raise(error, made, self._ask.headers)
        self._retries_made += 1
        self._error = None

    async def _close_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            await reply.aclose()
