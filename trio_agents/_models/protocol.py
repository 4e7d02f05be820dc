"""The interface of a model, and what is filled in for one that has only `chat`."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol, cast

from .._offload import require_async
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import DefinitionError
from .._vocabulary.listening import current_observer
from .._vocabulary.requests import NO_SETTINGS, ChatRequest, ChatResponse, ModelSettings
from .output_modes import OutputMode, without_output_schema

ChunkStream = AbstractAsyncContextManager[AsyncIterator[ChatChunk]]


class Model(Protocol):
    """All that an agent needs. It uses whichever parts of `FullModel` a model also has."""

    async def chat(self, request: ChatRequest, /) -> ChatResponse: ...


class FullModel(Model, Protocol):
    """A model that streams, and answers in the shape of `ChatRequest.output` by itself."""

    @property
    def settings(self) -> ModelSettings: ...

    @property
    def output_mode(self) -> OutputMode: ...

    def stream(self, request: ChatRequest, /) -> ChunkStream:
        """Entry waits for the first chunk, and the last one holds a `Finish`."""


class OneChunk:
    """A whole answer as a stream."""

    def __init__(self, response: ChatResponse) -> None:
        self._chunks = [ChatChunk.from_response(response)]

    def __aiter__(self) -> "OneChunk":
        return self

    async def __anext__(self) -> ChatChunk:
        if self._chunks:
            return self._chunks.pop()
        raise StopAsyncIteration


@asynccontextmanager
async def stream_one_chunk(model: Model, request: ChatRequest) -> AsyncIterator[OneChunk]:
    yield OneChunk(await model.chat(request))


class _Completed:
    output_mode: OutputMode = "prompt"

    def __init__(self, model: Model) -> None:
        self._model = model
        settings = getattr(model, "settings", None)
        self.settings = settings if isinstance(settings, ModelSettings) else NO_SETTINGS

    def _adapt(self, request: ChatRequest) -> ChatRequest:
        if hasattr(self._model, "output_mode"):
            return request
        return without_output_schema(request, "prompt")

    async def chat(self, request: ChatRequest) -> ChatResponse:
        return await self._model.chat(self._adapt(request))

    def stream(self, request: ChatRequest) -> ChunkStream:
        if stream := getattr(self._model, "stream", None):
            return cast(ChunkStream, stream(self._adapt(request)))
        return stream_one_chunk(self, request)


def full_model(model: Model) -> FullModel:
    """Check a model, and supply the parts of `FullModel` that it lacks."""
    if not hasattr(model, "chat"):
        raise DefinitionError(f"a model needs a chat method, and {type(model).__name__} has none")
    require_async("model", model, "chat")
    if all(hasattr(model, part) for part in ("stream", "settings", "output_mode")):
        return cast(FullModel, model)
    return _Completed(model)


async def ask(model: Model, request: ChatRequest) -> ChatResponse:
    """`model.chat`, seen by the listeners of the current call and counted in its usage."""
    if (observer := current_observer.get()) is None:
        return await model.chat(request)
    observer.requested(model, request)
    try:
        response = await model.chat(request)
    except BaseException as error:
        observer.notify("on_request_failed", error)
        raise
    observer.answered(response)
    return response
