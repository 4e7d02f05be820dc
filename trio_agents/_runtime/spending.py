"""Holds a call, and those around it, to their limits on tokens and dollars."""

from typing import Any

from .._models.prices import unpriced
from .._vocabulary import errors
from .call import Call


def _no_price(model: str) -> errors.UnsupportedFeatureError:
    return errors.UnsupportedFeatureError(
        f"Limits.cost needs the price of {model}; install trio-agents[prices] for the vendors' "
        "list, or give the agent prices="
    )


async def require_price(call: Call[Any], model: object) -> None:
    """Before the model is asked, so that nothing is spent under a limit that cannot be kept."""
    is_limited = any(outer.limits.cost is not None for outer in call.lineage())
    if is_limited and (name := await unpriced(model, call.observer.prices)):
        raise _no_price(repr(name))


def check(call: Call[Any]) -> None:
    for outer in call.lineage():
        limits, usage = outer.limits, outer.observer.usage
        if limits.tokens is not None and usage.total_tokens > limits.tokens:
            raise errors.LimitError(f"the call passed Limits.tokens ({limits.tokens})")
        if limits.cost is not None and usage.total_tokens:
            if usage.cost is None:
                raise _no_price("each model that the call uses")
            if usage.cost > limits.cost:
                raise errors.LimitError(f"the call passed Limits.cost (${limits.cost:g})")
