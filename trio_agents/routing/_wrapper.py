"""What the wrapping models share."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from typing import Self

from .._http.retry import Supervisor, supervisors
from .._models.output_modes import OutputMode
from .._models.protocol import Begun, FullModel, Model, full_model
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import DefinitionError, IncompleteResponseError
from .._vocabulary.requests import NO_SETTINGS, NOT_FORCED, ChatRequest, ModelSettings


class Wrapper:
    """`async with` opens and closes the models inside."""

    output_mode: OutputMode = "native"  # Each model inside gets its output in its own way.

    def __init__(self, models: Iterable[Model]) -> None:
        self._given = list(models)
        self._models = [full_model(model) for model in self._given]
        if not self._models:
            raise DefinitionError(f"{type(self).__name__} needs at least one model")
        self.settings = _common_settings(self._models)
        self.name = ", ".join(dict.fromkeys(map(label, self._given)))
        self._opened: list[AsyncExitStack] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def _owned(self) -> list[Model]:
        return self._given

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for model in {id(model): model for model in self._owned()}.values():
                if isinstance(model, AbstractAsyncContextManager):
                    await stack.enter_async_context(model)
            self._opened.append(stack.pop_all())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.pop().aclose()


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
