"""The HTTP, retries and clean-up that all providers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack, get_args

import httpx
from attrs import evolve

from .._http.body import Body
from .._http.keys import ApiKey, parse_url
from .._http.reply import Reply
from .._http.retry import announce_retry, wait_to_retry
from .._http.service import HTTPService, ServiceOptions
from .._models.output_modes import (
    OutputMode,
    json_instruction,
    with_instruction,
    without_output_schema,
)
from .._models.protocol import ChunkStream, stream_one_chunk, whole_answer
from .._models.two_steps import chat_in_two_steps, stream_in_two_steps
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.deltas import Origin
from .._vocabulary.errors import DefinitionError, ModelError
from .._vocabulary.json import dumps
from .._vocabulary.messages import UserMessage
from .._vocabulary.requests import NO_SETTINGS, ChatRequest, ChatResponse, ModelSettings
from ._answer import Answer
from ._cures import Cures
from ._decoder import Decoder
from ._encoding import merged
from ._stream import Stream
from ._wire_tools import wire_output, with_wire_tools

# More may take ten minutes, by the reckoning of Anthropic's SDK, and gateways do not wait so long.
_LONG_ANSWER_TOKENS = 21_333


class ModelOptions(ServiceOptions, total=False):
    """The options that every provider takes. With `streaming=False` no request is streamed."""

    settings: ModelSettings | None
    streaming: bool
    output_mode: OutputMode | None


class HTTPRequest(NamedTuple):
    """What an encoder makes: a path under the base URL, a JSON body, and any further headers."""

    path: str
    body: dict[str, Any]
    headers: Mapping[str, str] | None = None


class HTTPModel(HTTPService, ABC):
    """A model behind HTTP. A provider adds `protocol`, `encode` and `decoder`.

    `api_key` goes in `key_header`: as a bearer token in `authorization`, and bare in any other.
    """

    #: A name for the wire format.
    protocol: str
    output_mode: OutputMode = "native"
    #: Whether a leading `<think>` block in the text is thinking.
    think_tags = True
    #: Whether the server makes an output schema a grammar, which the model does not get to read
    #: and which admits no tool call.
    schema_is_grammar = False
    #: Whether the server drops a part of a prompt that is too long, and reports no error.
    cuts_prompts = False

    def __init__(
        self,
        name: str,
        *,
        base_url: str | httpx.URL,
        api_key: ApiKey = "",
        key_header: str = "authorization",
        headers: Mapping[str, str] | None = None,
        settings: ModelSettings | None = None,
        streaming: bool = True,
        output_mode: OutputMode | None = None,
        **options: Unpack[ServiceOptions],
    ) -> None:
        if not isinstance(settings, ModelSettings | None):
            raise DefinitionError(f"settings must be ModelSettings, not {type(settings).__name__}")
        if output_mode not in (None, *get_args(OutputMode)):
            modes = ", ".join(get_args(OutputMode))
            raise DefinitionError(f"no output_mode {output_mode!r}; there are {modes}")
        url = parse_url(base_url)
        super().__init__(url, headers or {}, api_key, key_header=key_header, **options)
        self.name = name
        self.settings = settings or NO_SETTINGS
        self.streaming = streaming
        self.output_mode = output_mode or self.output_mode
        # Signatures are good only where they were made.
        self.provider = f"{self.protocol}@{url.host}"
        self.port = url.port or (443 if url.scheme == "https" else 80)
        self._cures = Cures()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, host={self._base_url.host!r})"

    @abstractmethod
    def encode(self, request: ChatRequest, stream: bool) -> HTTPRequest:
        """Write a request, with no I/O. It holds the model's own settings too.

        Its tools have names and schemas that vendors take, and it has an `output` only in the
        native output mode. Raise `UnsupportedFeatureError` for what the model cannot do.
        """

    @abstractmethod
    def decoder(self) -> Decoder:
        """A new decoder, for one reply."""

    async def chat(self, request: ChatRequest) -> ChatResponse:
        """Ask for a whole answer. Cancelling aborts the HTTP request."""
        request = self._with_settings(request)
        if self._needs_two_steps(request):
            return await chat_in_two_steps(self._chat, request)
        return await self._chat(request)

    def stream(self, request: ChatRequest) -> ChunkStream:
        """Ask for a stream. Entry waits for the first chunk, and leaving aborts the request."""
        if not self.streaming:
            return stream_one_chunk(self, request)
        request = self._with_settings(request)
        if self._needs_two_steps(request):
            return stream_in_two_steps(self._stream, request)
        return self._stream(request)

    def _with_settings(self, request: ChatRequest) -> ChatRequest:
        settings = self.settings | request.settings
        return request if settings is request.settings else evolve(request, settings=settings)

    def _needs_two_steps(self, request: ChatRequest) -> bool:
        if request.output is None or not request.tools or self.output_mode != "native":
            return False
        return request.settings.tool_choice != "none" and self._schema_excludes_tools(request)

    def _schema_excludes_tools(self, request: ChatRequest) -> bool:
        return self.schema_is_grammar

    def _token_limit(self, settings: ModelSettings) -> int | None:
        """The limit that the request will name."""
        return settings.max_tokens

    def _may_take_long(self, settings: ModelSettings) -> bool:
        if (limit := self._token_limit(settings)) is not None:
            return limit > _LONG_ANSWER_TOKENS
        if isinstance(settings.reasoning, int):
            return settings.reasoning > _LONG_ANSWER_TOKENS // 2
        return settings.reasoning in ("high", "xhigh")

    def _stream(self, request: ChatRequest) -> ChunkStream:
        return Stream(_Attempts(self, request, stream=True))

    async def _chat(self, request: ChatRequest) -> ChatResponse:
        streams = self.streaming and self._may_take_long(request.settings)
        attempts = _Attempts(self, request, stream=streams)
        while True:
            try:
                return await attempts.whole_answer()
            except ModelError as error:
                if not await attempts.recover(error):
                    raise


class _Attempts:
    """One request, encoded, through all its attempts."""

    def __init__(self, model: HTTPModel, request: ChatRequest, *, stream: bool) -> None:
        self._model = model
        self._stream = stream
        self._retries_made = 0
        self._by_tool = request.output is not None and model.output_mode == "tool"
        request = _with_wire_output(model, request)
        is_claude = "claude" in model.name.lower()
        self._request, self._real_names = with_wire_tools(request, claude=is_claude)
        self._encode()

    def _encode(self) -> None:
        model, settings = self._model, self._request.settings
        self._path, fields, headers = model.encode(model._cures.apply(self._request), self._stream)
        self._container = fields.get("container")
        self._body = Body.from_json(merged(fields, settings.extra_body))
        self._headers = {**(settings.extra_headers or {}), **(headers or {})}

    def _answer(self, *, labelled_json: bool) -> Answer:
        model = self._model
        decoder = model.decoder()
        counted = self._request.messages if model.cuts_prompts else ()
        decoder.begin(Origin(model.provider, model.name, self._request.settings.max_tokens))
        return Answer(
            decoder,
            real_names=self._real_names,
            by_tool=self._by_tool,
            think_tags=model.think_tags,
            labelled_json=labelled_json,
            prompt_words=sum([len(message.text.split()) for message in counted]),
        )

    async def open(self) -> tuple[Reply, Answer]:
        reply = await self._model._open(self._path, self._body, self._headers)
        label = reply.response.headers.get("content-type", "")
        return reply, self._answer(labelled_json="json" in label)

    async def whole_answer(self) -> ChatResponse:
        """One attempt. Nobody reads it as it comes, so it can be repeated wherever it fails."""
        if self._stream:
            return await whole_answer(Stream(self, retries=False))
        return await self._model._post_once(self._path, self._body, self._decode, self._headers)

    def _decode(self, body: bytes) -> ChatResponse:
        answer = self._answer(labelled_json=True)
        answer.whole(body)
        return ChatChunk(answer.take()).to_response()

    def redact(self, error: ModelError, reply: Reply) -> None:
        self._model._redact(error, reply.response.request)

    async def recover(self, error: ModelError) -> bool:
        """A cure makes it another request, so it uses up no retry."""
        if self._model._cures.learn(error, self._request, self._container):
            refused = self._body.pieces
            self._encode()
            if self._body.pieces != refused:
                await announce_retry(error, 0.0)
                return True
        self._retries_made += 1
        return await wait_to_retry(error, self._retries_made - 1, self._model._retries)


def _with_wire_output(model: HTTPModel, request: ChatRequest) -> ChatRequest:
    if (output := request.output) is None or model.output_mode != "native":
        return without_output_schema(request, model.output_mode)
    if not model.schema_is_grammar:
        return evolve(request, output=wire_output(output))
    instruction = json_instruction(output)
    if b'"description"' not in dumps(output.schema) or UserMessage(instruction) in request.messages:
        return request
    return with_instruction(request, instruction)
