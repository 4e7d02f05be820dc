"""What tokens cost: by the user's own prices, or else by the list that genai-prices ships."""

import re
from collections.abc import Callable, Iterator, Mapping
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
    asked = [it for it in _models_in(model) if getattr(it, "provider", provider) == provider]
    names = [name for it in asked if type(name := getattr(it, "name", None)) is str]
    # A vendor answers under a dated name. Of several that were wrapped, the nearest answered.
    if len(names) > 1:
        names = sorted(filter(answered_as.startswith, names), key=len)[-1:]
    if price := next(filter(None, map(prices.get, [answered_as, *names])), None):
        return evolve(usage, cost=price.cost(usage))
    # A local server may call its answer anything, so there only the name that was asked for counts.
    is_local = names and _LOCAL_HOST.fullmatch(provider.partition("@")[2])
    for name in names if is_local else (answered_as, *names):
        if listed := await _listed(name, provider):
            ttl = ttl or getattr(getattr(next(iter(asked), None), "settings", 0), "cache_ttl", 0)
            return evolve(usage, cost=listed(usage, ttl))
    return usage


async def unpriced(model: Any, prices: Prices) -> str | None:
    """The name of a model that may be asked through this one, and has no known price."""
    for it in _models_in(model):
        name = str(getattr(it, "name", type(it).__name__))
        if name not in prices and not await _listed(name, getattr(it, "provider", "")):
            return name
    return None


def _models_in(model: Any) -> Iterator[Any]:
    model = getattr(model, "__wrapped__", model)
    if type(inner := getattr(model, "models", None)) is list:
        for it in inner:
            yield from _models_in(it)
    else:
        yield model


@cache
def _has_list() -> bool:
    return find_spec("genai_prices") is not None


async def _listed(name: str, provider: str) -> _Cost | None:
    host = provider.partition("@")[2]
    if not _has_list() or (_LOCAL_HOST.fullmatch(host) and not _CLOSED_MODEL.search(name)):
        return None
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
