"""Looks through a large value one level and one class at a time, with little work in Python."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

# For all the values of one class: their parts, or `None` if they will not do.
Inspect = Callable[[Any, list[Any]], Iterable[Any] | None]


def passes(values: list[Any], inspect: Inspect) -> bool:
    """Whether `inspect` accepts everything in them. None of them may hold itself."""
    while values:
        kinds, below = set(map(type, values)), []
        for kind in kinds:
            same = values if len(kinds) == 1 else [it for it in values if type(it) is kind]
            if (parts := inspect(kind, same)) is None:
                return False
            below.append(parts)
        values = list(chain.from_iterable(below))
    return True


def parts_of_json(kind: type, values: list[Any]) -> Iterable[Any] | None:
    """For lists, and dicts whose keys are text."""
    if kind is list:
        return chain.from_iterable(values)
    has_text_keys = kind is dict and {str}.issuperset(map(type, chain.from_iterable(values)))
    return chain.from_iterable(map(dict.values, values)) if has_text_keys else None
