"""Rewrites JSON Schemas into the part of draft 2020-12 that every vendor takes.

Vendors refuse a whole request for one odd schema. What cannot stay a constraint moves into a
description, so the model still reads it. Arguments are validated against the original.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from .._vocabulary.json import dumps
from ._encoding import Json

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_DROPPED = ("$schema", "$id", "id", "$defs", "definitions", "$anchor", "additionalItems")
_ONE_SCHEMA = (
    *("items", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_BRANCHES = ("allOf", "anyOf", "oneOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
_NOT_AT_THE_TOP = (*_BRANCHES, "enum", "const", "not", "if", "then", "else")
_PLAIN_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def _is_regex(value: object) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            return isinstance(value, str) and bool(re.compile(value))
    except (re.error, OverflowError):
        return False


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and all(it in _TYPES for it in names) and len(set(names)) == len(names)


def _is_a(*kinds: type) -> Callable[[object], bool]:
    return lambda value: type(value) in kinds


def _are_names(value: object) -> bool:
    return type(value) is list and all(type(it) is str for it in value)


_COUNTS = [
    end + it for end in ("min", "max") for it in ("Length", "Items", "Properties", "Contains")
]
# No vendor acts on these, and they may hold references of their own.
_ONLY_TOLD = ("dependencies", "dependentRequired", "contentSchema", "$dynamicRef", "$recursiveRef")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# What the metaschema asks of each keyword's value.
_IS_VALID: Mapping[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "pattern": _is_regex,
    "enum": lambda value: isinstance(value, list) and bool(value),
    "required": _are_names,
    "multipleOf": lambda value: type(value) in (int, float) and value > 0,
    **dict.fromkeys(_ONLY_TOLD, lambda value: False),
    "examples": _is_a(list),
    **dict.fromkeys(("title", "description", "format", "$ref", "$comment"), _is_a(str)),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), _is_a(bool)),
    **dict.fromkeys(_COUNTS, lambda value: type(value) is int and value >= 0),
    **dict.fromkeys(_BOUNDS, _is_a(int, float)),
    **dict.fromkeys(_ONE_SCHEMA, _is_a(dict, bool)),
    **dict.fromkeys((*_BRANCHES, "prefixItems"), lambda value: type(value) is list and bool(value)),
    **dict.fromkeys(_SCHEMA_MAPS, _is_a(dict)),
}


# llama.cpp refuses a tool whose pattern lacks either anchor.
_IS_VALID_IN_A_TOOL = {
    **_IS_VALID,
    "pattern": lambda value: _is_regex(value) and value[:1] + value[-1:] == "^$",
}


def described(schema: Mapping[str, Any], more: Mapping[str, Any]) -> Json:
    """The schema, with `more` keywords told at the end of its description."""
    if not more:
        return dict(schema)
    told = f"{schema.get('description', '')} {dumps(more).decode()}".strip()
    return {**schema, "description": told}


def any_object(schema: object) -> Json:
    """The last resort, which no vendor refuses."""
    told = f"The arguments must fit this JSON Schema: {dumps(schema).decode()}"
    return {"type": "object", "properties": {}, "additionalProperties": True, "description": told}


def output_schema(schema: Json) -> Json:
    rewriter = _Rewriter(schema, _IS_VALID)
    return rewriter.with_definitions(rewriter.rewrite(schema))


def tool_schema(schema: Json, *, plain_keys: bool) -> Json:
    """An object's schema, with no alternatives at its top. Claude insists on `plain_keys` there."""
    rewriter = _Rewriter(schema, _IS_VALID_IN_A_TOOL)
    root = rewriter.flatten(rewriter.rewrite(schema))
    properties = root["properties"]
    if plain_keys and (odd := [key for key in properties if not _PLAIN_KEY.fullmatch(key)]):
        required = root.pop("required", [])
        told = {
            "properties": {key: properties.pop(key) for key in odd},
            "required": [key for key in required if key in odd],
        }
        root = described(root, told)
        root.update(required=[key for key in required if key not in odd], additionalProperties=True)
    return rewriter.with_definitions(root)


class _Rewriter:
    """Gathers whatever a reference points to under `$defs`, as vendors follow no other."""

    def __init__(self, root: Json, is_valid: Mapping[str, Callable[[Any], bool]]) -> None:
        self._is_valid = is_valid
        self._root = root
        self._names: dict[str, str] = {}  # By reference.
        self._definitions: dict[str, Json] = {}

    def with_definitions(self, root: Json) -> Json:
        return {**root, "$defs": self._definitions} if self._definitions else root

    def rewrite(self, schema: object) -> Json:
        if not isinstance(schema, dict):
            return self.rewrite({"type": schema}) if schema in _TYPES else {}
        kept: Json = {}
        told: Json = {}
        for key, value in _modernised(schema).items():
            if key in self._is_valid and not self._is_valid[key](value):
                told.update({} if value is None else {key: value})
            elif key in _ONE_SCHEMA:
                kept[key] = self.rewrite(value) if type(value) is dict or key == "items" else value
            elif key in _BRANCHES or key == "prefixItems":
                kept[key] = [self.rewrite(it) for it in value]
            elif key in _SCHEMA_MAPS:
                kept[key] = {
                    name: self.rewrite(it) for name, it in value.items() if it is not False
                }
            elif key not in _DROPPED:
                kept[key] = value
        if "array" in kept.get("type", "") and "items" not in kept:
            kinds = list({dumps(it): it for it in kept.get("prefixItems", ())}.values())
            kept["items"] = {"anyOf": kinds} if len(kinds) > 1 else next(iter(kinds), {})
        if "required" in kept:
            kept["required"] = list(dict.fromkeys(kept["required"]))
            if "properties" in kept:  # Gemini refuses to require a property that is not there.
                missing = [name for name in kept["required"] if name not in kept["properties"]]
                kept["properties"].update({name: {} for name in missing})
        kept = described(kept, told)
        return self._referring(kept) if "$ref" in kept else kept

    def _referring(self, schema: Json) -> Json:
        """OpenAI and Gemini allow nothing beside a `$ref`, such as a field's description."""
        reference = schema.pop("$ref")
        if (name := self._define(reference)) is None:
            return described(schema, {"$ref": reference})
        bare = {"$ref": f"#/$defs/{name}"}
        if not schema:
            return bare
        target = self._definitions[name]
        if not target or target.keys() & {"properties", "$ref"} or schema.keys() & {"anyOf"}:
            return {**schema, "allOf" if "anyOf" in schema else "anyOf": [bare]}
        both = [it["description"] for it in (schema, target) if "description" in it]
        return {**target, **schema} | ({"description": "\n".join(both)} if both else {})

    def _define(self, reference: str) -> str | None:
        """The name of a reference's target, or None if it is missing or in another document."""
        if reference not in self._names:
            if (target := self._follow(reference)) is None:
                return None
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
            while name in self._definitions or not name:
                name += "_"
            self._names[reference], self._definitions[name] = name, {}
            self._definitions[name] = self.rewrite(target)
        return self._names[reference]

    def _follow(self, reference: str) -> object:
        start, *steps = unquote(reference).split("/")
        found: Any = self._root if start == "#" else None
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return found

    def flatten(self, schema: Json) -> Json:
        """One object with the properties of all the branches, and the rest in its description."""
        schema = self._target(schema)
        flat = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_TOP}
        options = {name: [it] for name, it in schema.get("properties", {}).items()}
        required = list(schema.get("required", ()))
        told = {key: schema[key] for key in _NOT_AT_THE_TOP if key in schema}
        for key in _BRANCHES:
            branches = [self.flatten(it) for it in schema.get(key, ())]
            needs = [branch.get("required", ()) for branch in branches]
            always = key == "allOf"
            required += [n for it in needs for n in it if always or all(n in of for of in needs)]
            for branch in branches:
                for name, it in branch["properties"].items():
                    if name not in options or (it and it not in options[name]):
                        options[name] = [*filter(None, options.get(name, ())), it]
        options.update({name: [{}] for name in required if name not in options})
        flat["type"] = "object"
        flat["properties"] = {
            n: it[0] if len(it) == 1 else {"anyOf": it} for n, it in options.items()
        }
        if required:
            flat["required"] = list(dict.fromkeys(required))
        return described(flat, told)

    def _target(self, schema: Json) -> Json:
        if "$ref" not in schema:
            return schema
        return self._target(self._definitions[schema["$ref"].removeprefix("#/$defs/")])


def _modernised(schema: Json) -> Json:
    """The keywords of older drafts, as draft 2020-12 spells them."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if type(schema.get(exclusive)) is bool and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if type(schema.get("required")) is bool:
        del schema["required"]
    if isinstance(properties := schema.get("properties"), dict) and "required" not in schema:
        marked = [
            k for k, it in properties.items() if type(it) is dict and it.get("required") is True
        ]
        schema.update({"required": marked} if marked else {})
    return schema
