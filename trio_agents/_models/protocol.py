"""The interface of a model, and what is filled in for one that has only `chat` or `stream`."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import Any, Protocol, Self, TypeAlias, cast

import trio
from attrs import evolve

from .._offload import require_async
from .._vocabulary.assembly import ResponseBuilder
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import BlockingComponentError, DefinitionError, IncompleteResponseError
from .._vocabulary.listening import current_observer
from .._vocabulary.requests import NO_SETTINGS, ChatRequest, ChatResponse, ModelSettings, Usage
from .output_modes import OutputMode, without_output_schema
from .prices import priced

ChunkStream = AbstractAsyncContextManager[AsyncIterator[ChatChunk]]

# While a call enters a model's stream: its nursery, where the stream may run its stall timer.
lent_nursery: ContextVar[trio.Nursery | None] = ContextVar("trio_agents.nursery", default=None)


class ChatModel(Protocol):
    """A model that gives whole answers."""

    async def chat(self, request: ChatRequest, /) -> ChatResponse: ...


class StreamingModel(Protocol):
    """A model that streams, from a context manager or an async generator, up to a `Finish`."""

    def stream(self, request: ChatRequest, /) -> ChunkStream | AsyncIterator[ChatChunk]: ...


#: All that an agent needs. It uses whichever parts of `FullModel` a model also has.
Model: TypeAlias = ChatModel | StreamingModel


class FullModel(ChatModel, Protocol):
    """A model that streams, and answers in the shape of `ChatRequest.output` by itself."""

    @property
    def settings(self) -> ModelSettings: ...

    @property
    def output_mode(self) -> OutputMode: ...

    def stream(self, request: ChatRequest, /) -> ChunkStream:
        """Entry waits for the first chunk, and the last one holds a `Finish`."""


class Begun:
    """A stream whose `first` chunk is at hand. With no `rest`, that is all of it."""

    def __init__(self, first: ChatChunk, rest: AsyncIterator[ChatChunk] | None = None) -> None:
        self._first: ChatChunk | None = first
        self._rest = rest

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        if (chunk := self._first) is not None:
            self._first = None
            return chunk
        if self._rest is None:
            raise StopAsyncIteration
        return await self._rest.__anext__()


@asynccontextmanager
async def stream_one_chunk(model: ChatModel, request: ChatRequest) -> AsyncIterator[Begun]:
    """`stream`, for a model that gives only whole answers."""
    yield Begun(ChatChunk.from_response(await model.chat(request)))


async def whole_answer(stream: ChunkStream) -> ChatResponse:
    """`chat`, for a model that only streams."""
    builder = ResponseBuilder()
    async with stream as chunks:
        async for chunk in chunks:
            builder.extend(chunk.deltas)
    if builder.finish is None:
        raise IncompleteResponseError("the model's stream ended with no Finish")
    return builder.response()


class _Completed:
    output_mode: OutputMode = "prompt"

    def __init__(self, model: Model) -> None:
        self.__wrapped__: Any = model
        settings = getattr(model, "settings", None)
        self.settings = settings if isinstance(settings, ModelSettings) else NO_SETTINGS

    def _adapt(self, request: ChatRequest) -> ChatRequest:
        if hasattr(self.__wrapped__, "output_mode"):
            return request
        return without_output_schema(request, "prompt")

    async def chat(self, request: ChatRequest) -> ChatResponse:
        if not hasattr(self.__wrapped__, "chat"):
            return await whole_answer(self.stream(request))
        response = await self.__wrapped__.chat(self._adapt(request))
        if not isinstance(response, ChatResponse):
            name, given = type(self.__wrapped__).__name__, type(response).__name__
            raise DefinitionError(f"{name}.chat must return a ChatResponse, not {given}")
        return response

    def stream(self, request: ChatRequest) -> ChunkStream:
        if stream := getattr(self.__wrapped__, "stream", None):
            chunks = stream(self._adapt(request))
            return cast(ChunkStream, aclosing(chunks) if inspect.isasyncgen(chunks) else chunks)
        return stream_one_chunk(self, request)


def full_model(model: Model) -> FullModel:
    """Check a model, and supply the parts of `FullModel` that it lacks."""
    name, stream = type(model).__name__, getattr(model, "stream", None)
    if isinstance(model, str):
        raise DefinitionError("a model is an object; for a name, use providers.open_model(name)")
    if hasattr(model, "chat"):
        require_async("model", model, "chat")
    elif stream is None:
        raise DefinitionError(f"a model needs a chat method or a stream method; {name} has neither")
    if inspect.isgeneratorfunction(stream):
        raise BlockingComponentError(
            f"the model {name}.stream is a plain generator, which would block the loop; "
            "make it async def"
        )
    is_full = all(hasattr(model, part) for part in ("chat", "stream", "settings", "output_mode"))
    if is_full and not inspect.isasyncgenfunction(stream):
        return cast(FullModel, model)
    return _Completed(model)


async def ask(
    model: Model,
    request: ChatRequest,
    how: Callable[[ChatRequest], Awaitable[ChatResponse]] | None = None,
) -> ChatResponse:
    """`model.chat`, or `how`, seen by the current call's listeners and counted in its usage."""
    how = how or getattr(model, "chat", None) or full_model(model).chat
    if (observer := current_observer.get()) is None:
        return await how(request)
    observer.requested(model, request)
    try:
        response = await how(request)
    except BaseException as error:
        observer.notify("on_request_failed", error)
        raise
    usage = await count(model, request, response.usage, response.message.provider, response.model)
    response = response if usage is response.usage else evolve(response, usage=usage)
    observer.notify("on_response", response)
    return response


async def count(
    model: Model, request: ChatRequest, usage: Usage, provider: str, name: str
) -> Usage:
    """Price what a request has used, and add that to the current call. It is not cancelled."""
    if (observer := current_observer.get()) is not None:
        ttl = request.settings.cache_ttl
        observer.count(usage := await priced(usage, observer.prices, model, provider, name, ttl))
    return usage
