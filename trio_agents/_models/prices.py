"""What tokens cost: by the user's own prices, or else by the list that genai-prices ships."""

import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Any, TypeAlias

import trio
from attrs import evolve, field, frozen
from attrs.validators import ge, optional

from .._vocabulary.requests import Usage

# Only their makers serve these, so behind any gateway they cost what the list says.
_CLOSED_MODEL = re.compile(r"(?:^|[/.])((?:gpt-(?!oss)|o\d|claude-|gemini-|grok-)[^/]*)$")
_LOCAL_HOST = re.compile(r"[^.]*|[\d.]+|.*\.(?:local|internal|localhost|test)")


@frozen(kw_only=True)
class Price:
    """Dollars for a million tokens. Reading and writing the cache cost `input` unless given."""

    input: float = field(validator=ge(0))
    output: float = field(validator=ge(0))
    cached: float | None = field(default=None, validator=optional(ge(0)))
    cache_write: float | None = field(default=None, validator=optional(ge(0)))

    def cost(self, usage: Usage) -> float:
        read, written = usage.cached_tokens, usage.cache_write_tokens
        return (
            max(usage.input_tokens - read - written, 0) * self.input
            + read * (self.input if self.cached is None else self.cached)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


Prices: TypeAlias = Mapping[str, Price]
_Cost: TypeAlias = Callable[..., float | None]


async def priced(
    usage: Usage, prices: Prices, model: Any, provider: str, answered_as: str, ttl: float | None
) -> Usage:
    """It, with its cost if that is known. It is not cancelled."""
    if usage.cost is not None or not usage.total_tokens or not (prices or _has_list()):
        return usage
    if len(asked := _models_in(model)) > 1:
        # A vendor answers under a dated name, which begins with the one that it was asked for.
        asked = [it for it in asked if answered_as.startswith(_name_of(it))]
        asked = sorted(asked, key=lambda it: len(_name_of(it)))[-1:]
    name = _name_of(asked[0]) if asked else answered_as
    if price := prices.get(answered_as) or prices.get(name):
        return evolve(usage, cost=price.cost(usage))
    # A local server may call its answer anything, so there only the name that was asked for counts.
    if _is_local(provider):
        listed = await _listed(name, provider)
    else:
        listed = await _listed(answered_as, provider) or await _listed(name, provider)
    if listed is None:
        return usage
    settings = getattr(asked[0], "settings", None) if asked else None
    ttl = ttl or getattr(settings, "cache_ttl", None)
    return evolve(usage, cost=listed(usage, ttl))


async def unpriced(model: Any, prices: Prices) -> str | None:
    """The name of a model that may be asked through this one, and has no known price."""
    for it in _models_in(model):
        name = _name_of(it)
        if name not in prices and not await _listed(name, getattr(it, "provider", "")):
            return name
    return None


def _models_in(model: Any) -> list[Any]:
    model = getattr(model, "__wrapped__", model)
    inner = getattr(model, "models", None)
    return [leaf for it in inner for leaf in _models_in(it)] if type(inner) is list else [model]


def _name_of(model: object) -> str:
    return str(getattr(model, "name", None) or type(model).__name__)


@lru_cache(maxsize=256)
def _is_local(provider: str) -> bool:
    return bool(_LOCAL_HOST.fullmatch(provider.partition("@")[2]))


@cache
def _has_list() -> bool:
    return find_spec("genai_prices") is not None


async def _listed(name: str, provider: str) -> _Cost | None:
    if not _has_list() or (_is_local(provider) and not _CLOSED_MODEL.search(name)):
        return None
    host = provider.partition("@")[2]
    if not _find.cache_info().currsize:  # Loading the list takes half a second.
        with trio.CancelScope(shield=True):
            return await trio.to_thread.run_sync(_find, name, host)
    return _find(name, host)


@lru_cache(maxsize=1024)
def _find(name: str, host: str) -> _Cost | None:
    ways: list[Any] = [partial(_calculate, name, provider_api_url=f"https://{host}/")]
    if closed := _CLOSED_MODEL.search(name):
        ways.append(partial(_calculate, closed[1]))
    return next((way for way in ways if way(Usage(1, 1), None) is not None), None)


def _calculate(name: str, usage: Usage, ttl: float | None, **where: Any) -> float | None:
    import genai_prices

    counts = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "cache_write_1h_tokens": usage.cache_write_tokens if ttl and ttl > 300 else 0,
    }
    try:
        counted = genai_prices.Usage(**{unit: it for unit, it in counts.items() if it})
        return float(genai_prices.calc_price(counted, name, **where).total_price)
    except (LookupError, ValueError):  # It is not listed, or the counts do not add up.
        return None
