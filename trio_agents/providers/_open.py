"""Opens a model from a string such as `"openai:gpt-4o-mini"`."""

from importlib import import_module
from typing import Any, Protocol, Self, cast

from .._models.protocol import FullModel
from .._vocabulary.errors import DefinitionError


class OpenModel(FullModel, Protocol):
    """A model that `async with` closes."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exception: object) -> None: ...


def open_model(spec: str, *, base_url: str | None = None, **options: Any) -> OpenModel:
    """The model that `"VENDOR:NAME"` names. The options go to its class."""
    vendor, _, name = spec.strip().partition(":")
    vendor, providers = vendor.lower(), import_module(__package__)

    if vendor == "local":
        if base_url is not None:
            raise DefinitionError("a local model runs in this process, and takes no base_url")
        model = providers.LocalModel(*filter(None, [name]), **options)
    elif vendor == "openai" and name:
        model = providers.OpenAIChat(name, base_url=base_url, **options)
    else:
        raise DefinitionError("a model is named as VENDOR:NAME, such as openai:gpt-4o-mini")
    return cast(OpenModel, model)
