"""An annotation as a guide for walking a value: what it allows here, and at each step down."""

import functools
from collections import abc
from itertools import repeat
from typing import Any, Literal, get_args

from . import registry
from .fields import attributes_of
from .inspection import (
    Field,
    has_fields,
    is_pydantic,
    is_subclass,
    is_typed_dict,
    kind_of,
    members_of,
)

_Items = tuple["Hint", dict[int, list["Hint"]]]
_Entries = tuple["Hint", "Hint", dict[Any, "Hint"]]


class Hint:
    """The alternatives for one value. Those for its parts are the union of theirs.

    It is `open` if some alternative says nothing that can be checked, as `Any` does.
    """

    def __init__(self, members: tuple[Any, ...]) -> None:
        self.members = members
        self.choices = [it for one in members if kind_of(one) is Literal for it in get_args(one)]
        self.open = any(map(_is_open, members))
        self.classes = [it for it in members if kind_of(it) is not Literal and not _is_open(it)]
        self.matching: abc.Callable[[type], list[Any]] = functools.cache(self._matching)
        # The classes whose every instance fits.
        self._always: set[type] = set()
        self._entries: abc.Callable[[type], _Entries] = functools.cache(self._find_entries)
        self._items: abc.Callable[[type], _Items] = functools.cache(self._find_items)

    def _matching(self, kind: type) -> list[Any]:
        """The alternatives that an instance of `kind` is an instance of."""
        return [member for member in self.classes if _includes(member, kind)]

    def allows(self, value: Any) -> bool:
        """Whether it fits at this level. No part of it is looked at."""
        if self.open or (kind := type(value)) in self._always:
            return True
        for member in self.matching(kind):
            if is_typed_dict(member):
                keys = fields_by_name(member)
                if {name for name in keys if keys[name].required} <= value.keys() <= keys.keys():
                    return True
            elif (fixed := _fixed_items(member)) is None:
                self._always.add(kind)
                return True
            elif len(fixed) == len(value):
                return True
        return any(type(it) is kind and it == value for it in self.choices)

    def items(self, kind: type, length: int) -> abc.Iterable["Hint"]:
        """For each item of a list, tuple or set."""
        each, by_length = self._items(kind)
        return by_length.get(length) or repeat(each)

    def _find_items(self, kind: type) -> _Items:
        members = self.matching(kind)
        shapes = [it for it in map(_fixed_items, members) if it is not None]
        any_length = [(*get_args(it), Any)[0] for it in members if _fixed_items(it) is None]
        any_length += [Any] * (self.open or not members)
        by_length = {
            size: [
                hint_for(*any_length, *[it[at] for it in shapes if len(it) == size])
                for at in range(size)
            ]
            for size in map(len, shapes)
        }
        return hint_for(*any_length), by_length

    def entries(self, kind: type) -> _Entries:
        """For a mapping: its keys, its values, and the values of keys that a TypedDict names."""
        return self._entries(kind)

    def _find_entries(self, kind: type) -> _Entries:
        members = self.matching(kind)
        pairs = [(*get_args(it), Any, Any)[:2] for it in members if not is_typed_dict(it)]
        pairs += [(Any, Any)] * (self.open or not members)
        values = [value for _, value in pairs]
        named: dict[str, list[Any]] = {}
        for member in filter(is_typed_dict, members):
            for name, field in fields_by_name(member).items():
                named.setdefault(name, list(values)).append(field.type)
        keys = hint_for(*[key for key, _ in pairs], *[str] * bool(named))
        return keys, hint_for(*values), {name: hint_for(*it) for name, it in named.items()}

    def record(self, kind: type) -> Any:
        """The class with its type arguments, where they are known."""
        exact = [it for it in self.matching(kind) if it is kind or kind_of(it) is kind]
        return exact[0] if len(exact) == 1 else kind


def _is_open(member: Any) -> bool:
    kind = kind_of(member)
    if kind is Literal or registry.registration_of(member):
        return False
    # Many of pydantic's classes, such as `EmailStr`, are never the class of a value.
    marks = is_pydantic(member) and not has_fields(member)
    return (
        kind is Any or not isinstance(kind, type) or marks or getattr(kind, "_is_protocol", False)
    )


def _includes(member: Any, kind: type) -> bool:
    if is_typed_dict(member):
        return kind is dict
    base = kind_of(member)
    # A generic pydantic model's instance may be of the class without its arguments.
    base = getattr(base, "__pydantic_generic_metadata__", {}).get("origin") or base
    return issubclass(kind, base) or (base is float and kind is int)


def _fixed_items(member: Any) -> tuple[Any, ...] | None:
    items = get_args(member)
    return items if kind_of(member) is tuple and items and items[-1] is not ... else None


def hint_for(*annotations: Any) -> Hint:
    """For a value of any of these types."""
    members: list[Any] = []
    for annotation in annotations:
        members += [member for member in members_of(annotation) if member not in members]
    return _hint(tuple(members))


def _cached_if_hashable(function: abc.Callable[[Any], Any]) -> abc.Callable[[Any], Any]:
    cached = functools.lru_cache(maxsize=2048)(function)
    registry.on_change.append(cached.cache_clear)

    def get(key: Any) -> Any:
        try:
            hash(key)
        except TypeError:  # `Annotated` may hold anything.
            return function(key)
        return cached(key)

    return get


_hint: abc.Callable[[tuple[Any, ...]], Hint] = _cached_if_hashable(Hint)
fields_by_name: abc.Callable[[Any], dict[str, Field]] = _cached_if_hashable(
    lambda record: {field.name: field for field in attributes_of(record)}
)
field_hints: abc.Callable[[Any], dict[str, Hint]] = _cached_if_hashable(
    lambda record: {name: hint_for(it.type) for name, it in fields_by_name(record).items()}
)
ANY = hint_for(Any)


def is_collection(annotation: Any) -> bool:
    """Whether its type arguments are the types of its items, or of its keys and values."""
    texts = (str, bytes, bytearray)
    return is_subclass(annotation, abc.Iterable) and not is_subclass(annotation, texts)
