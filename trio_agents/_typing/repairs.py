"""Repairs of a model's JSON that lose nothing and have one reading.

They follow the schema that the model was given, so they serve typed tools, pydantic models and
tools made from a schema alike.
"""

import functools
from collections.abc import Callable, Iterable, KeysView, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote

from .._vocabulary.json import is_too_deep, loads
from .mismatch import MismatchError

T = TypeVar("T")

_KINDS = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_BRANCHES = ("anyOf", "oneOf", "allOf")


def pointed_at(root: Any, reference: object) -> Any:
    """The part of a schema that a local `$ref` names, or `None`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    try:
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            root = root[int(step) if isinstance(root, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return root


class Place:
    """The schemas that may apply to one value. Where it cannot tell, it allows."""

    def __init__(self, root: Mapping[str, Any], schemas: Iterable[Any]) -> None:
        self._root = root
        self._schemas: dict[int, Mapping[str, Any]] = {}
        self._children: dict[object, Place] = {}
        self.kinds: set[str] = set()
        for schema in schemas:
            self.kinds |= self._add(schema, {})

    def _add(self, schema: Any, seen: dict[int, set[str]]) -> set[str]:
        """Take in a schema and those that it is made of. Gives the kinds that it allows."""
        kinds = set() if schema is False else set(_KINDS.values())
        if not isinstance(schema, Mapping) or id(schema) in seen:
            return seen.get(id(schema), kinds)
        self._schemas[id(schema)], seen[id(schema)] = schema, kinds
        if named := schema.get("type"):
            names = [named] if isinstance(named, str) else named
            kinds &= {"number" if name == "integer" else name for name in names}
        if "enum" in schema or "const" in schema:
            kinds &= {_KINDS.get(type(it)) for it in schema.get("enum", [schema.get("const")])}
        for part in [pointed_at(self._root, schema.get("$ref")), *schema.get("allOf", ())]:
            kinds &= self._add(part, seen)
        for branches in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
            kinds &= set().union(*[self._add(branch, seen) for branch in branches])
        return kinds

    def allows(self, value: Any) -> bool:
        """Whether it is of a kind that is allowed here."""
        return _KINDS.get(type(value)) in self.kinds

    @functools.cached_property
    def keys(self) -> KeysView[str]:
        """The properties that are declared, in order."""
        schemas = self._schemas.values()
        return {key: None for schema in schemas for key in schema.get("properties", ())}.keys()

    def is_optional(self, key: str) -> bool:
        required = any(key in it.get("required", ()) for it in self._schemas.values())
        return not required and key in self.keys

    def at_key(self, key: str) -> "Place":
        known = key if key in self._children or key in self.keys else None
        if known not in self._children:
            parts = []
            for schema in self._of_kind("object", "properties", "additionalProperties"):
                others = schema.get("patternProperties") and True
                others = others or schema.get("additionalProperties", not known)
                parts.append(schema.get("properties", {}).get(key, others))
            self._children[known] = Place(self._root, parts or [True])
        return self._children[known]

    def at_index(self, index: int) -> "Place":
        arrays = self._of_kind("array", "items", "prefixItems")
        # Before draft 2020-12, a tuple had a list as its `items`.
        lists = [it.get("prefixItems") or it.get("items") for it in arrays]
        tuples = [it if isinstance(it, list) else [] for it in lists]
        index = min(index, max(map(len, tuples), default=0))
        if index not in self._children:
            parts = [
                fixed[index] if index < len(fixed) else schema.get("items", True)
                for schema, fixed in zip(arrays, tuples, strict=True)
            ]
            self._children[index] = Place(self._root, parts or [True])
        return self._children[index]

    def _of_kind(self, kind: str, *keywords: str) -> list[Mapping[str, Any]]:
        return [
            schema
            for schema in self._schemas.values()
            if schema.keys() & keywords
            or (schema.get("type") == kind and not schema.keys() & _BRANCHES)
        ]


def with_repairs(convert: Callable[[Any], T], value: Any, schema: Mapping[str, Any]) -> T:
    """Convert the value as it is, or else as it is once repaired. Raises `MismatchError`."""
    try:
        return convert(value)
    except MismatchError:
        repaired = _repaired(value, Place(schema, [schema]))
        if repaired == value or is_too_deep(repaired):
            raise
    return convert(repaired)


def _may_hold_json(value: Any) -> bool:
    return type(value) is str and value.lstrip().startswith(("{", "["))


def _repaired(value: Any, place: Place) -> Any:
    if _may_hold_json(value) and not place.allows(value):
        with suppress(ValueError):
            if type(parsed := loads(value)) in (dict, list) and place.allows(parsed):
                value = parsed
    if type(value) is list:
        return [
            _repaired(item, place.at_index(at))
            if type(item) in (list, dict) or _may_hold_json(item)
            else item
            for at, item in enumerate(value)
        ]
    if type(value) is not dict:
        return value
    return {
        key: _repaired(item, place.at_key(key))
        for key, item in value.items()
        if item is not None or place.at_key(key).allows(None) or not place.is_optional(key)
    }
