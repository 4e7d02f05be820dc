"""What the wrapping models share."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from typing import Self

from .._http.retry import Supervisor, supervisors
from .._models.output_modes import OutputMode
from .._models.protocol import (
    Begun,
    ChunkStream,
    FullModel,
    Model,
    full_model,
    stream_one_chunk,
    whole_answer,
)
from .._per_run import PerRun
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import DefinitionError, IncompleteResponseError
from .._vocabulary.requests import NO_SETTINGS, NOT_FORCED, ChatRequest, ChatResponse, ModelSettings


class Wrapper:
    """The base of a model that wraps others. By itself it passes each request to the first.

    `models` has them, each with whatever it lacked of `FullModel`. `async with` opens and closes
    them. A subclass overrides both `chat` and `stream`. If it overrides only `chat`, a stream is
    that answer in one chunk, and if only `stream`, `chat` reads that: neither is ever bypassed.
    """

    output_mode: OutputMode = "native"  # Each model inside gets its output in its own way.

    def __init__(self, *models: Model) -> None:
        self._given = list(models)
        self.models = [full_model(model) for model in models]
        if not models:
            raise DefinitionError(f"{type(self).__name__} needs at least one model")
        self.settings = _common_settings(self.models)
        self.name = ", ".join(dict.fromkeys(map(label, models)))
        self._opened: PerRun[list[AsyncExitStack]] = PerRun(list)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    async def chat(self, request: ChatRequest) -> ChatResponse:
        if self._overrides("stream") and not self._overrides("chat"):
            return await whole_answer(self.stream(request))
        return await self.models[0].chat(request)

    def stream(self, request: ChatRequest) -> ChunkStream:
        if self._overrides("chat") and not self._overrides("stream"):
            return stream_one_chunk(self, request)
        return self.models[0].stream(request)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Wrapper, method)

    def _owned(self) -> list[Model]:
        return self._given

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for model in {id(model): model for model in self._owned()}.values():
                if isinstance(model, AbstractAsyncContextManager):
                    await stack.enter_async_context(model)
            self._opened.get().append(stack.pop_all())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.get().pop().aclose()


def label(model: object) -> str:
    return str(getattr(model, "name", None) or type(model).__name__)


def _common_settings(models: list[FullModel]) -> ModelSettings:
    """What an agent must know, whichever model answers: it lifts a forced tool after one round."""
    if all(model.settings == models[0].settings for model in models):
        return models[0].settings
    for model in models:
        if model.settings.tool_choice not in NOT_FORCED:
            return ModelSettings(tool_choice=model.settings.tool_choice)
    return NO_SETTINGS


def check_positive(**numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not number > 0:
            raise DefinitionError(f"{name} must be above zero")


@contextmanager
def supervised(supervisor: Supervisor | None) -> Iterator[None]:
    """Give `supervisor` a say in the retries of the requests that the block makes."""
    token = supervisors.set((*supervisors.get(), supervisor) if supervisor else supervisors.get())
    try:
        yield
    finally:
        supervisors.reset(token)


async def begin(model: FullModel, request: ChatRequest, stack: AsyncExitStack) -> Begun:
    """Open a stream on `stack`. Until this returns, nothing of it has reached a reader."""
    chunks = aiter(await stack.enter_async_context(model.stream(request)))
    so_far = ChatChunk()
    while (chunk := await anext(chunks, None)) is not None:
        so_far += chunk
        if chunk.has_content:
            return Begun(so_far, chunks)
    raise IncompleteResponseError("the model's stream ended with no Finish", retryable=True)
