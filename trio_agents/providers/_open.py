"""Opens a model from a string such as `"openai:gpt-6-luna"`."""

import re
from importlib import import_module
from typing import Any, Protocol, Self, cast

from .._models.protocol import FullModel
from .._vocabulary.errors import DefinitionError
from ._endpoints import profile_at
from ._openai_models import openai_rules
from ._profiles import OPENAI, PROFILES

_NATIVE = {"anthropic": "Anthropic", "bedrock": "Bedrock", "gemini": "Gemini", "google": "Gemini"}
_PROTOCOLS = {"chat": "OpenAIChat", "responses": "OpenAIResponses"}


class OpenModel(FullModel, Protocol):
    """A model that `async with` closes."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exception: object) -> None: ...


def open_model(spec: str, *, base_url: str | None = None, **options: Any) -> OpenModel:
    """The model that `"VENDOR:NAME"` names. The options go to its class.

    A profile's name means Responses on OpenAI's own host, and otherwise Chat Completions. With
    `-responses` or `-chat` after it, it means that protocol.
    """
    prefix, _, name = (piece.strip() for piece in spec.partition(":"))
    vendor, providers = prefix.lower(), import_module(__package__)
    profile, _, protocol = vendor.replace("llama.cpp", "llamacpp").partition("-")
    if vendor == "local":
        if base_url is not None:
            raise DefinitionError("a local model runs on this machine, and takes no base_url")
        return cast(OpenModel, providers.LocalModel(*filter(None, [name]), **options))
    if name and vendor in _NATIVE:
        kind = _NATIVE[vendor]
    elif name and vendor == "vertex":
        kind = "VertexAnthropic" if "claude" in name.lower() else "VertexGemini"
    elif name and profile in PROFILES and protocol in ("", *_PROTOCOLS):
        if profile != "openai":  # That one serves for any compatible address.
            options.setdefault("profile", profile)
        kind = _PROTOCOLS[protocol or _usual_protocol(options.get("profile"), name, base_url)]
    else:
        others = ["local", "openai-chat", "openai-responses", "vertex"]
        vendors = ", ".join(sorted([*_NATIVE, *PROFILES, *others]))
        raise DefinitionError(
            f"{spec!r} is not VENDOR:NAME, such as openai:gpt-6-luna; the vendors are {vendors}"
        )
    return cast(OpenModel, getattr(providers, kind)(name, base_url=base_url, **options))


def _usual_protocol(profile: object, name: str, base_url: str | None) -> str:
    """OpenAI's current models take tools only on Responses."""
    if profile is None or profile == "openai":
        profile = profile_at(OPENAI.address(base_url)).name
    # A deployment may have any name, but most have their model's.
    is_current = bool(re.match(r"gpt-(5\.|[6-9])", name)) and not openai_rules(name).chat_tools
    return "responses" if profile == "openai" or (profile == "azure" and is_current) else "chat"
