"""The output schemas that Claude can enforce."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .._models.output_modes import without_output_schema
from .._vocabulary.requests import ChatRequest
from ._encoding import Json
from ._schemas import described


def native_schema(request: ChatRequest) -> tuple[ChatRequest, Json | None]:
    """The output's schema as Claude can enforce it, or else the request with it in the prompt."""
    if request.output is None:
        return request, None
    try:
        return request, _Closer().close_root(request.output.schema)
    except (_Inexpressible, CycleError):
        return without_output_schema(request, "prompt"), None


class _Inexpressible(Exception):
    pass


_KEPT = ("type", "enum", "const", "title", "description", "required")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "uuid")
_MAX_OPTIONAL, _MAX_UNIONS = 24, 16


class _Closer:
    """Closes each object, and moves the constraints that Claude refuses into descriptions."""

    def __init__(self) -> None:
        self._optional = self._unions = 0
        self._references: list[str] = []

    def close_root(self, schema: Mapping[str, Any]) -> Json:
        root, definitions, uses = dict(schema), {}, dict[str, list[str]]()
        for name, definition in root.pop("$defs", {}).items():
            self._references = uses[name] = []
            definitions[name] = self._close(definition)
        TopologicalSorter(uses).prepare()  # Recursion is refused.
        closed = self._close(root)
        if self._optional > _MAX_OPTIONAL or self._unions > _MAX_UNIONS:
            raise _Inexpressible
        return {**closed, "$defs": definitions} if definitions else closed

    def _close(self, schema: Any) -> Json:
        if not isinstance(schema, Mapping) or schema.keys() & {"prefixItems", "allOf"}:
            raise _Inexpressible
        if reference := schema.get("$ref"):
            if not reference.startswith("#/$defs/"):
                raise _Inexpressible
            self._references.append(reference.removeprefix("#/$defs/"))
            return {"$ref": reference}
        rest = dict(schema)
        closed = {key: rest.pop(key) for key in _KEPT if key in rest}
        if variants := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            closed["anyOf"] = [self._close(variant) for variant in variants]
        if not closed.keys() & {"type", "anyOf", "enum", "const"}:
            raise _Inexpressible
        self._unions += "anyOf" in closed or isinstance(closed.get("type"), list)
        if "object" in closed.get("type", ""):
            if "properties" not in rest or rest.pop("additionalProperties", None):
                raise _Inexpressible
            properties = {name: self._close(it) for name, it in rest.pop("properties").items()}
            closed.update(properties=properties, additionalProperties=False)
            self._optional += len(properties) - len(closed.get("required", ()))
        if "items" in rest:
            closed["items"] = self._close(rest.pop("items"))
        if rest.get("format") in _FORMATS:
            closed["format"] = rest.pop("format")
        return described(closed, rest)
