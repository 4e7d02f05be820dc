"""Structured output: a type as the schema to ask for, and the way back from the answer."""

import functools
import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._vocabulary.errors import DefinitionError
from .._vocabulary.json import loads
from .._vocabulary.requests import OutputSpec
from .conversion import MismatchError, ObjectShape
from .inspection import Field, kind_of
from .schema import Schema, object_schema

T = TypeVar("T")

WRAPPER_KEY = "value"

# What OpenAI's strict mode refuses.
_NOT_STRICT = {"prefixItems", "propertyNames", "oneOf", "allOf", "not", "uniqueItems"}
_STRICT_FORMATS = (None, "date-time", "date", "time", "duration", "uuid", "email")
_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*\r?$", re.MULTILINE)


class OutputType(Generic[T]):
    """Providers want an object, so any other type is `wrapped` in one, under `WRAPPER_KEY`."""

    def __init__(self, annotation: Any) -> None:
        field = Field(WRAPPER_KEY, annotation, required=True)
        self._shape = ObjectShape([field])
        schema = object_schema([field], "output")
        inner = schema["properties"][WRAPPER_KEY]
        definitions = schema.get("$defs", {})
        inner = definitions.get(inner.get("$ref", "").rpartition("/")[2], inner)
        self.wrapped = "properties" not in inner
        if not self.wrapped:
            schema = {**inner, "$defs": definitions} if definitions else inner
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", getattr(kind_of(annotation), "__name__", "answer"))
        strict = _strict(schema)
        self.spec = OutputSpec(name[:64], strict or schema, strict is not None)

    def parse(self, text: str) -> T:
        """Raises `MismatchError` with what to tell the model."""
        value = json_in(text)
        if self.wrapped and type(value) is dict and value.keys() == {WRAPPER_KEY}:
            value, root = value[WRAPPER_KEY], f".{WRAPPER_KEY}"
        else:
            root = ""
        try:
            output: T = self._shape.convert({WRAPPER_KEY: value})[WRAPPER_KEY]
        except MismatchError as error:
            skip = len(WRAPPER_KEY) + 1
            raise MismatchError((root + path[skip:], why) for path, why in error.faults) from None
        except RecursionError:
            raise MismatchError([("", "it is nested too deeply")]) from None
        return output


_cached: Callable[[Any], OutputType[Any]] = functools.lru_cache(maxsize=256)(OutputType)


def output_type(annotation: Any) -> OutputType[Any]:
    try:
        hash(annotation)
    except TypeError:
        raise DefinitionError(f"output must be a hashable type, not {annotation!r}") from None
    return _cached(annotation)


def json_in(text: str) -> Any:
    """The JSON of an answer that may have a code fence, or prose, around it."""
    try:
        return loads(text)
    except ValueError as error:
        fault = f"it is not valid JSON: {error}"
    outside_thinking = text.rpartition("</think>")[2]
    fenced = _FENCE.split(outside_thinking)
    braced = outside_thinking[outside_thinking.find("{") : outside_thinking.rfind("}") + 1]
    for candidate in (fenced[1] if len(fenced) == 3 else outside_thinking, braced):
        try:
            return loads(candidate)
        except ValueError:
            continue
    raise MismatchError([("", fault)])


def _strict(schema: Schema) -> Schema | None:
    """The schema with every property required, or `None` if strict mode cannot express it."""
    if schema.keys() & _NOT_STRICT or schema.get("format") not in _STRICT_FORMATS:
        return None
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    strict = {key: value for key, value in schema.items() if key != "default"}
    if schema.get("type") == "object":
        if "properties" not in schema or schema.get("additionalProperties"):
            return None
        strict.update(required=list(schema["properties"]), additionalProperties=False)
    elif not schema.keys() & {"type", "anyOf"}:
        return None
    children: list[Schema | None] = []
    for key in schema.keys() & {"properties", "$defs"}:
        strict[key] = {name: _strict(child) for name, child in schema[key].items()}
        children += strict[key].values()
    if "anyOf" in schema:
        strict["anyOf"] = [_strict(child) for child in schema["anyOf"]]
        children += strict["anyOf"]
    if "items" in schema:
        strict["items"] = _strict(schema["items"])
        children.append(strict["items"])
    return None if None in children else strict
