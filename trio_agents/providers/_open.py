"""Opens a model from a string such as `"openai:gpt-4o-mini"`."""

from importlib import import_module
from typing import Any, Protocol, Self, cast

from .._models.protocol import FullModel
from .._vocabulary.errors import DefinitionError
from ._profiles import PROFILES

_NATIVE = {"anthropic": "Anthropic", "bedrock": "Bedrock", "gemini": "Gemini", "google": "Gemini"}


class OpenModel(FullModel, Protocol):
    """A model that `async with` closes."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exception: object) -> None: ...


def open_model(spec: str, *, base_url: str | None = None, **options: Any) -> OpenModel:
    """The model that `"VENDOR:NAME"` names. The options go to its class.

    A profile's name means Chat Completions, and with `-responses` after it, Responses.
    """
    prefix, _, name = (piece.strip() for piece in spec.partition(":"))
    vendor, providers = prefix.lower(), import_module(__package__)
    profile = vendor.removesuffix("-responses").replace("llama.cpp", "llamacpp")
    if vendor == "local":
        if base_url is not None:
            raise DefinitionError("a local model runs on this machine, and takes no base_url")
        return cast(OpenModel, providers.LocalModel(*filter(None, [name]), **options))
    if name and vendor in _NATIVE:
        kind = _NATIVE[vendor]
    elif name and profile in PROFILES:
        kind = "OpenAIResponses" if vendor.endswith("-responses") else "OpenAIChat"
        if profile != "openai":  # That one serves for any compatible address.
            options.setdefault("profile", profile)
    else:
        vendors = ", ".join(sorted([*_NATIVE, *PROFILES, "local", "openai-responses"]))
        raise DefinitionError(
            f"{spec!r} is not VENDOR:NAME, such as openai:gpt-4o-mini; the vendors are {vendors}"
        )
    return cast(OpenModel, getattr(providers, kind)(name, base_url=base_url, **options))
