"""What each family of OpenAI's models takes."""

from functools import lru_cache
from typing import Literal, NamedTuple

from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.requests import ChatRequest, Effort, ModelSettings
from ._caching import is_caching
from ._encoding import Json
from ._model_tables import Table, look_up

USE_RESPONSES = (
    'use OpenAIResponses, or open_model("openai:NAME"), which takes tools with any reasoning'
)
_HIGH: tuple[Effort, ...] = ("low", "medium", "high")
_OPTIONAL: tuple[Effort, ...] = ("none", *_HIGH, "xhigh")


class OpenAIRules(NamedTuple):
    """The defaults are the newest family's. While a model reasons, it takes no sampling."""

    efforts: tuple[Effort, ...] = (*_HIGH, "xhigh")
    reasons_by_default: bool = True
    #: Whether Chat Completions takes tools while it reasons.
    chat_tools: bool = False
    #: The field that governs its cache. With `options`, writing to the cache costs more.
    cache: Literal["options", "retention"] | None = "options"

    def reasons(self, settings: ModelSettings) -> bool:
        if settings.reasoning is None:
            return self.reasons_by_default
        return settings.reasoning != "none"


_GPT_5 = OpenAIRules(_OPTIONAL, chat_tools=True, cache="retention")
_PLAIN = OpenAIRules((), reasons_by_default=False, chat_tools=True, cache=None)
_MODELS: Table[OpenAIRules] = (
    (r"^(ft:)?gpt-4\.1(-\d|:|$)", _PLAIN._replace(cache="retention")),
    (r"^(ft:)?((chat)?gpt-(3|4|audio|5-chat|5-search)|davinci|babbage)", _PLAIN),
    (r"^(ft:)?(o\d|codex-mini|computer-use)", _GPT_5._replace(efforts=_HIGH, cache=None)),
    (r"^gpt-5-pro", _GPT_5._replace(efforts=("high",))),
    (r"^gpt-5\.[2-5]-pro", _GPT_5._replace(efforts=("medium", "high", "xhigh"))),
    (r"^gpt-5\.[1-3]-chat", _GPT_5._replace(efforts=("medium",))),
    (r"^(ft:)?gpt-5(?![.\d])", _GPT_5._replace(efforts=("minimal", *_HIGH))),
    (r"^gpt-5\.[1-3]", _GPT_5._replace(reasons_by_default=False)),
    (r"^gpt-5\.4", _GPT_5._replace(reasons_by_default=False, chat_tools=False)),
    (r"^gpt-5\.5", _GPT_5),
    (r"^gpt-(5\.6|6-sol|6-luna|6\.1-terra)", OpenAIRules(_OPTIONAL)),
)


@lru_cache
def openai_rules(name: str) -> OpenAIRules:
    return look_up(_MODELS, name, OpenAIRules())


def check_settings(rules: OpenAIRules, name: str, settings: ModelSettings) -> None:
    reasoning = settings.reasoning
    if isinstance(reasoning, str) and reasoning not in (rules.efforts or ("none",)):
        efforts = ", ".join(rules.efforts or ("none",))
        raise UnsupportedFeatureError(
            f"{name} has no reasoning={reasoning!r}; try one of {efforts}"
        )
    if rules.reasons(settings) and {settings.temperature, settings.top_p} - {None, 1}:
        cure = '; leave them out, or set reasoning="none"' * ("none" in rules.efforts)
        raise UnsupportedFeatureError(
            f"{name} takes no temperature or top_p while it reasons{cure}"
        )


def check_chat_tools(rules: OpenAIRules, name: str, request: ChatRequest) -> None:
    settings = request.settings
    if "reasoning_effort" in (settings.extra_body or ()):
        return  # With a field of the caller's own, the vendor judges.
    if request.tools and not rules.chat_tools and rules.reasons(settings):
        cure = ', or set reasoning="none"' * ("none" in rules.efforts)
        raise UnsupportedFeatureError(
            f"on Chat Completions {name} takes no tools while it reasons; {USE_RESPONSES}{cure}"
        )


def cache_fields(rules: OpenAIRules, request: ChatRequest, *, responses: bool) -> Json:
    """OpenAI caches by itself. These fields stop it, or make it keep a prefix for longer."""
    ttl = request.settings.cache_ttl or 0
    if not is_caching(request):
        # With explicit breakpoints, and none given, nothing is written.
        return {"prompt_cache_options": {"mode": "explicit"}} if rules.cache == "options" else {}
    if rules.cache == "options" and responses and ttl > 30 * 60:
        return {"prompt_cache_options": {"ttl": "12h"}}
    if rules.cache == "retention" and ttl > 5 * 60:
        return {"prompt_cache_retention": "24h"}
    return {}
