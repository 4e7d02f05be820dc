"""Reads annotations, for both the schema and the conversion."""

import dataclasses
import datetime
import inspect
import sys
import types
import typing
from collections import abc
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin
from uuid import UUID

import attrs

from .._vocabulary.errors import DefinitionError

NO_DEFAULT: Any = inspect.Parameter.empty

SCALARS: dict[Any, dict[str, str]] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    type(None): {"type": "null"},
    datetime.datetime: {"type": "string", "format": "date-time"},
    datetime.date: {"type": "string", "format": "date"},
    datetime.time: {"type": "string", "format": "time"},
    datetime.timedelta: {"type": "string", "format": "duration"},
    UUID: {"type": "string", "format": "uuid"},
    Decimal: {"type": "string", "pattern": r"^-?\d+(\.\d+)?$"},
    Path: {"type": "string"},
}
# What each kind of annotation is built as.
ARRAYS: dict[Any, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.MutableSet), set),
    **dict.fromkeys((frozenset, abc.Set), frozenset),
    tuple: tuple,
}
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


class Field(NamedTuple):
    """A field of a record, or a parameter of a function."""

    name: str
    type: Any
    required: bool
    default: Any = NO_DEFAULT
    description: str = ""


def kind_of(annotation: Any) -> Any:
    """`list` for both `list` and `list[int]`."""
    return get_origin(annotation) or annotation


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType)


def is_typed_dict(annotation: Any) -> bool:
    # Unlike `typing.is_typeddict`, this knows those of typing_extensions.
    return hasattr(kind_of(annotation), "__required_keys__")


def is_record(annotation: Any) -> bool:
    kind = kind_of(annotation)
    return isinstance(kind, type) and (
        attrs.has(kind) or dataclasses.is_dataclass(kind) or is_typed_dict(kind)
    )


def is_pydantic(annotation: Any) -> bool:
    """Whether pydantic must convert it: one of its classes, or a type under its constraints."""
    if get_origin(annotation) is Annotated:
        packages = {type(note).__module__.partition(".")[0] for note in annotation.__metadata__}
        return bool(packages & {"pydantic", "annotated_types"})
    return isinstance(annotation, type) and hasattr(annotation, "__pydantic_validator__")


def unalias(annotation: Any) -> Any:
    """See through `NewType` and the `type` statement."""
    if annotation is None:
        return type(None)
    if isinstance(annotation, typing.NewType):
        return unalias(annotation.__supertype__)
    if type(annotation).__name__ == "TypeAliasType":
        return unalias(annotation.__value__)
    return annotation


def _substitute(annotation: Any, values: dict[Any, Any]) -> Any:
    if isinstance(annotation, typing.TypeVar):
        return values.get(annotation, Any)
    if get_origin(annotation) and (variables := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(values.get(variable, Any) for variable in variables)]
    return annotation


def fields_of(record: Any) -> list[Field]:
    """The fields that an attrs class, a dataclass or a TypedDict is built from."""
    kind = kind_of(record)
    try:
        hints = typing.get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    except NameError:
        try:  # Names local to the class, such as its type parameters.
            hints = typing.get_type_hints(kind, include_extras=True)
        except NameError as error:
            raise DefinitionError(
                f"cannot resolve an annotation of {kind.__name__}: {error}"
            ) from None
    scopes = list(_type_arguments(record))
    found = []
    if is_typed_dict(kind):
        for name, hint in hints.items():
            required = name in kind.__required_keys__
            while (marker := getattr(get_origin(hint), "_name", "")) in _KEY_MARKERS:
                required, hint = (
                    _KEY_MARKERS[marker] or (required and marker == "ReadOnly"),
                    hint.__args__[0],
                )
            found.append(Field(name, hint, required))
    elif attrs.has(kind):
        for attribute in attrs.fields(kind):
            if attribute.init:
                default = attribute.default
                plain = default is not attrs.NOTHING and type(default).__name__ != "Factory"
                hint = hints.get(attribute.name, attribute.type or NO_DEFAULT)
                required = default is attrs.NOTHING
                found.append(
                    Field(attribute.alias, hint, required, default if plain else NO_DEFAULT)
                )
    else:
        for item in dataclasses.fields(kind):
            if item.init:
                plain = item.default is not dataclasses.MISSING
                required = not plain and item.default_factory is dataclasses.MISSING
                default = item.default if plain else NO_DEFAULT
                found.append(Field(item.name, hints[item.name], required, default))

    def declared_with(name: str) -> dict[Any, Any]:
        # A TypedDict repeats the annotations of its bases, so there the last one declares it.
        owners = [values for owner, values in scopes if name in inspect.get_annotations(owner)]
        return (owners or [{}])[-1 if is_typed_dict(kind) else 0]

    return [f._replace(type=_substitute(f.type, declared_with(f.name))) for f in found]


def _type_arguments(record: Any) -> abc.Iterator[tuple[type, dict[Any, Any]]]:
    """The class and each of its bases, with what its type variables stand for."""
    kind = kind_of(record)
    values = dict(zip(getattr(kind, "__parameters__", ()), get_args(record), strict=False))
    yield kind, values
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        if is_record(base):
            yield from _type_arguments(_substitute(base, values))


_KEY_MARKERS = {"Required": True, "NotRequired": False, "ReadOnly": False}


def signature_of(function: abc.Callable[..., Any]) -> inspect.Signature:
    """A signature whose annotations need not all resolve."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def defining_function(function: Any) -> Any:
    """The `def` behind a decorator, a partial or a callable object."""
    function = inspect.unwrap(function)
    if hasattr(function, "func"):
        return defining_function(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def resolve(annotation: Any, function: abc.Callable[..., Any]) -> Any:
    """Evaluate one annotation of `function`, which may be or hold a string."""
    if annotation is NO_DEFAULT or type(annotation) is type:
        return annotation
    names = getattr(defining_function(function), "__globals__", {})
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, SyntaxError, TypeError) as error:
        raise DefinitionError(f"cannot resolve the annotation {annotation!r}: {error}") from None
