"""An async generator as a tool's function."""

import functools
import operator
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import chain
from typing import Any

from .._vocabulary.errors import UsageError
from .context import ToolContext

# The keyword by which `summed` gets its context. No function can have a parameter of this name.
CONTEXT_KEYWORD = "generator's context"


def summed(generate: Callable[..., Any], name: str) -> Callable[..., Awaitable[Any]]:
    """An async function that reports each item as progress, and returns their sum."""

    @functools.wraps(generate, updated=())
    async def run(*args: Any, **kwargs: Any) -> Any:
        context: ToolContext | None = kwargs.pop(CONTEXT_KEYWORD, None)
        items = []
        # Closed in this task, so that a cancelled tool leaves no generator suspended.
        async with aclosing(generate(*args, **kwargs)) as generator:
            async for item in generator:
                items.append(item)
                if context is not None:
                    await context.progress(item)
        return _sum(items, name)

    return run


def _sum(items: list[Any], name: str) -> Any:
    """`+`, in linear time. The sum of no items is `None`."""
    if len(items) <= 1:
        return items[0] if items else None
    kinds = set(map(type, items))
    if kinds in ({str}, {bytes}):
        return items[0][:0].join(items)
    if kinds in ({list}, {tuple}):
        return type(items[0])(chain.from_iterable(items))
    try:
        return functools.reduce(operator.add, items)
    except TypeError:
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise UsageError(
            f"{name} yields {names}, which cannot be added with +; yield each in a list of its own"
        ) from None
