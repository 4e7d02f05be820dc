"""Types that users have registered."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from .._vocabulary.errors import DefinitionError
from .inspection import ARRAYS, MAPPINGS, SCALARS, kind_of
from .validation import SchemaError, Validator

T = TypeVar("T")


class Registration(NamedTuple):
    schema: Mapping[str, Any]
    from_json: Callable[[Any], Any]
    to_json: Callable[[Any], Any]


_registered: dict[Any, Registration] = {}
# Whatever caches something by type adds the function that clears its cache.
on_change: list[Callable[[], object]] = []


def register_type(
    kind: type[T],
    /,
    *,
    schema: Mapping[str, Any],
    from_json: Callable[[Any], T],
    to_json: Callable[[T], Any],
) -> None:
    """Let a class of your own be a tool's argument or result, or an output.

    `from_json` gets a JSON value that fits the JSON Schema `schema`. Its `ValueError` goes back
    to the model. `to_json` is its reverse. Register a class before you define a tool that uses it.
    """
    if not isinstance(kind, type) or kind in (*SCALARS, *ARRAYS, *MAPPINGS, object):
        raise DefinitionError(f"register_type takes a class that has no JSON form, not {kind!r}")
    if not (isinstance(schema, Mapping) and callable(from_json) and callable(to_json)):
        raise DefinitionError(f"{kind.__name__} needs a JSON Schema as a dict, and two functions")
    try:
        Validator(schema)
    except SchemaError as error:
        raise DefinitionError(f"the schema of {kind.__name__} is not valid: {error}") from None
    _registered[kind] = Registration(dict(schema), from_json, to_json)
    for clear in on_change:
        clear()


def registration_of(annotation: Any) -> Registration | None:
    kind = kind_of(annotation)
    return _registered.get(kind) if isinstance(kind, type) else None
