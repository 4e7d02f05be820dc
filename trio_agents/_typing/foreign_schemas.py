"""Makes do with schemas that others wrote."""

from collections.abc import Mapping
from typing import Any

from .._vocabulary.json import copied
from .repairs import pointed_at
from .validation import SchemaError, Validator

_MAX_MENDS = 100


def with_nulls(schema: Any) -> Any:
    """OpenAPI 3.0 writes `"nullable": true`, which JSON Schema would ignore."""
    if isinstance(schema, list | tuple):
        return [with_nulls(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = {key: with_nulls(item) for key, item in schema.items()}
    if copy.get("nullable") is True and isinstance(copy.get("type"), str):
        copy["type"] = [*dict.fromkeys([copy["type"], "null"])]
    return copy


def mended(schema: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A valid schema, and the faults whose keywords it has dropped. Raises `SchemaError`."""
    copy: dict[str, Any] = copied(dict(schema))
    faults: list[str] = []
    while True:
        try:
            Validator(copy)
        except SchemaError as error:
            faults.append(str(error))
            if len(faults) > _MAX_MENDS or not (_drop(copy, error.steps) or _unlink(copy, copy)):
                raise
        else:
            return copy, faults


def _drop(schema: Any, steps: list[str | int]) -> bool:
    while steps and type(steps[-1]) is int:
        steps = steps[:-1]
    try:
        for step in steps[:-1]:
            schema = schema[step]
        if steps[-2:-1] == ["properties"] and not isinstance(schema[steps[-1]], dict):
            schema[steps[-1]] = {}  # The parameter stays.
        else:
            del schema[steps[-1]]
    except (LookupError, TypeError):
        return False
    return True


def _unlink(part: Any, root: Any) -> bool:
    """Drop each reference to something that is not in the schema. Gives whether there was any."""
    if isinstance(part, list):
        return any([_unlink(item, root) for item in part])  # noqa: C419
    if not isinstance(part, dict):
        return False
    links = [
        key
        for key in ("$ref", "$dynamicRef", "$schema", "$id")
        if isinstance(part.get(key), str) and pointed_at(root, part[key]) is None
    ]
    for key in links:
        del part[key]
    return _unlink(list(part.values()), root) or bool(links)
