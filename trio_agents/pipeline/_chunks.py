"""How chunks add up to a step's whole output."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from itertools import chain, islice
from typing import Any, Literal, Self, TypeVar, final

import attrs

from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import UsageError

T = TypeVar("T")


class _Addable:
    __slots__ = ()

    def __add__(self, other: Any) -> Any:
        return total([self, other])

    def __iadd__(self, other: Any) -> Any:
        return self + other

    def __radd__(self, other: Literal[0]) -> Self:
        return self if other == 0 else NotImplemented


@final
class Keyed(_Addable, dict[str, Any]):
    """A chunk of `parallel`: a dict by the names of its branches. They add key by key."""

    __slots__ = ()


@final
class ObjectSoFar(_Addable, dict[str, Any]):
    """A JSON object that the next chunk replaces."""

    __slots__ = ()


@final
class ArraySoFar(_Addable, list[Any]):
    """A JSON array that the next chunk replaces."""

    __slots__ = ()


class Sum:
    """Adds chunks in linear time, and keeps none that a later one has replaced."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._by_key: defaultdict[str, Sum] | None = None

    def add(self, chunk: Any) -> None:
        parts = self._parts
        if type(chunk) is Keyed and not parts:
            if self._by_key is None:
                self._by_key = defaultdict(Sum)
            for key, value in chunk.items():
                self._by_key[key].add(value)
        elif parts and type(parts[-1]) in (ObjectSoFar, ArraySoFar):
            parts[-1] = chunk
        else:
            parts.append(chunk)

    def value(self) -> Any:
        parts = self._parts
        if self._by_key is not None:
            parts = [Keyed({key: each.value() for key, each in self._by_key.items()}), *parts]
        if len(parts) <= 1:
            return parts[0] if parts else None
        kinds = set(map(type, parts))
        if kinds in ({str}, {bytes}):
            return parts[0][:0].join(parts)
        if kinds in ({list}, {tuple}):
            return type(parts[0])(chain.from_iterable(parts))
        try:
            if Keyed not in kinds:
                return reduce(operator.add, parts)
        except TypeError:
            pass
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise UsageError(
            f"chunks of {names} cannot be added with +; yield each in a list of its own, "
            "or read them with a step that takes an AsyncIterator"
        )


def total(chunks: Iterable[T]) -> T:
    """The sum of chunks, as `invoke` gives it, in linear time. That of no chunks is `None`."""
    so_far = Sum()
    for chunk in chunks:
        so_far.add(chunk)
    whole: T = so_far.value()
    return whole


def size_of(chunk: Any, effort: int = 32) -> int:
    """Roughly the characters and bytes in it. Of many parts, the last few stand for all."""
    parts: Any
    match chunk:
        case str() | bytes() | bytearray():
            return len(chunk)
        case dict():
            parts = chunk.values()
        case list() | tuple():
            parts = chunk
        case ChatChunk():
            parts = chunk.deltas
        case _ if attrs.has(type(chunk)):
            parts = [getattr(chunk, it.name, None) for it in attrs.fields(type(chunk))]
        case _ if dataclasses.is_dataclass(type(chunk)):
            parts = [getattr(chunk, it.name, None) for it in dataclasses.fields(chunk)]
        case _ if hasattr(type(chunk), "nbytes") and type(chunk.nbytes) is int:
            return chunk.nbytes
        case _:
            parts = getattr(chunk, "__dict__", {}).values()
    if not (count := min(len(parts), effort)):
        return 0
    size, effort = 0, (effort - 1) // min(count, 4)
    for part in islice(reversed(parts), count):
        size += len(part) if type(part) is str else size_of(part, effort)
    return size * len(parts) // count
