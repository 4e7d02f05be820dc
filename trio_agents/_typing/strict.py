"""A JSON Schema as OpenAI's strict mode wants it."""

from typing import Any

from .repairs import pointed_at
from .schema import Schema

# What OpenAI's strict mode refuses.
_NOT_STRICT = {"prefixItems", "propertyNames", "oneOf", "allOf", "not", "uniqueItems"}
_STRICT_FORMATS = (None, "date-time", "date", "time", "duration", "uuid", "email")


def strict_schema(schema: Schema) -> Schema | None:
    """The schema with every property required, or `None` if strict mode cannot express it."""
    return _strict(schema, schema)


def _strict(schema: Any, root: Schema) -> Schema | None:
    if not isinstance(schema, dict):
        return None
    if schema.keys() & _NOT_STRICT or schema.get("format") not in _STRICT_FORMATS:
        return None
    if "$ref" in schema:
        # Nothing may stand beside a `$ref`, but the model needs the description.
        reference, target = {"$ref": schema["$ref"]}, pointed_at(root, schema["$ref"])
        if "description" not in schema:
            return reference
        is_leaf = isinstance(target, dict) and "$ref" not in str(target)
        described = target if is_leaf else {"anyOf": [reference]}
        return _strict({**described, "description": schema["description"]}, root)
    strict = {key: value for key, value in schema.items() if key != "default"}
    if schema.get("type") == "object":
        if "properties" not in schema or schema.get("additionalProperties"):
            return None
        strict.update(required=list(schema["properties"]), additionalProperties=False)
    elif not schema.keys() & {"type", "anyOf"}:
        return None
    children: list[Schema | None] = []
    for key in schema.keys() & {"properties", "$defs"}:
        strict[key] = {name: _strict(child, root) for name, child in schema[key].items()}
        children += strict[key].values()
    if "anyOf" in schema:
        strict["anyOf"] = [_strict(child, root) for child in schema["anyOf"]]
        children += strict["anyOf"]
    if "items" in schema:
        strict["items"] = _strict(schema["items"], root)
        children.append(strict["items"])
    return None if None in children else strict
