"""Reads annotations, for the schema, the conversion and storage alike."""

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
import msgspec

from .._vocabulary.errors import DefinitionError
from .names import Unresolved, evaluate, value_of

NO_DEFAULT: Any = inspect.Parameter.empty
NONE = type(None)

SCALARS: dict[Any, dict[str, str]] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    NONE: {"type": "null"},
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
    """A field of a record, or a parameter of a function.

    `factory` makes its default from the values of the other fields. `aliases` are its keys in
    JSON, if its name is not. `outside_default` is true if the record or function does not know
    the default, as it is in a pydantic `Field`.
    """

    name: str
    type: Any
    required: bool
    default: Any = NO_DEFAULT
    description: str = ""
    factory: abc.Callable[[dict[str, Any]], Any] | None = None
    aliases: tuple[str, ...] = ()
    outside_default: bool = False

    @property
    def key(self) -> str:
        return self.aliases[0] if self.aliases else self.name

    @property
    def has_default(self) -> bool:
        return self.factory is not None or self.default is not NO_DEFAULT

    def make_default(self, others: dict[str, Any]) -> Any:
        return self.default if self.factory is None else self.factory(others)


def kind_of(annotation: Any) -> Any:
    """`list` for both `list` and `list[int]`."""
    return get_origin(annotation) or annotation


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType)


def is_subclass(annotation: Any, bases: type | tuple[type, ...]) -> bool:
    return isinstance(kind := kind_of(annotation), type) and issubclass(kind, bases)


def is_typed_dict(annotation: Any) -> bool:
    # Unlike `typing.is_typeddict`, this knows those of typing_extensions.
    return hasattr(kind_of(annotation), "__required_keys__")


def is_named_tuple(annotation: Any) -> bool:
    return is_subclass(annotation, tuple) and hasattr(kind_of(annotation), "_fields")


def is_model(annotation: Any) -> bool:
    """Whether it is a pydantic `BaseModel`."""
    return isinstance(kind := kind_of(annotation), type) and hasattr(kind, "model_construct")


def is_record(annotation: Any) -> bool:
    """Whether it is an attrs class, a dataclass or a TypedDict."""
    kind = kind_of(annotation)
    return isinstance(kind, type) and (
        attrs.has(kind) or dataclasses.is_dataclass(kind) or is_typed_dict(kind)
    )


def has_fields(annotation: Any) -> bool:
    """Whether it is a class whose instances are made of named fields."""
    return (
        is_record(annotation)
        or is_model(annotation)
        or is_named_tuple(annotation)
        or is_subclass(annotation, msgspec.Struct)
    )


def is_pydantic(annotation: Any) -> bool:
    """Whether pydantic must convert it: one of its classes, or a type under its constraints."""
    if get_origin(annotation) is Annotated:
        return any(map(_is_pydantic_note, annotation.__metadata__))
    kind = kind_of(annotation)
    return isinstance(kind, type) and (
        hasattr(kind, "__pydantic_validator__") or hasattr(kind, "__get_pydantic_core_schema__")
    )


def _is_pydantic_note(note: object) -> bool:
    packages = {str(base.__module__).partition(".")[0] for base in type(note).__mro__}
    return bool(packages & {"pydantic", "annotated_types"}) or hasattr(
        note, "__get_pydantic_core_schema__"
    )


def is_alias(annotation: Any) -> bool:
    """Whether it comes from a `type` statement."""
    return type(kind_of(annotation)).__name__ == "TypeAliasType"


def unalias(annotation: Any) -> Any:
    """See through `NewType`, the `type` statement and `Final`."""
    if annotation is None:
        return NONE
    if isinstance(annotation, typing.NewType):
        return unalias(annotation.__supertype__)
    if is_alias(annotation):
        alias = kind_of(annotation)
        values = dict(zip(alias.__type_params__, get_args(annotation), strict=False))
        return unalias(substitute(value_of(alias), values))
    if get_origin(annotation) is typing.Final:
        return unalias(get_args(annotation)[0])
    return str if annotation is typing.LiteralString else annotation


def members_of(annotation: Any) -> list[Any]:
    """The alternatives that it allows, with no wrapper around any. What is unknown is `Any`."""
    annotation = unalias(annotation)
    if get_origin(annotation) is Annotated:
        return members_of(annotation.__origin__)
    if isinstance(annotation, typing.TypeVar):
        inner = annotation.__constraints__ or (annotation.__bound__ or Any,)
    elif is_union(annotation):
        inner = get_args(annotation)
    elif annotation is NO_DEFAULT or annotation is object or isinstance(annotation, Unresolved):
        return [Any]
    else:
        return [annotation]
    return [member for each in inner for member in members_of(each)]


def substitute(annotation: Any, values: dict[Any, Any]) -> Any:
    """Put `values` in place of type variables, and `Any` in place of those left over."""
    if isinstance(annotation, typing.TypeVar):
        return values.get(annotation, Any)
    if get_origin(annotation) and (variables := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(values.get(variable, Any) for variable in variables)]
    return annotation


def type_name(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else repr(annotation)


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


def resolve(annotation: Any, function: abc.Callable[..., Any], *, lenient: bool = False) -> Any:
    """Evaluate one annotation of `function`, which may be or hold a string.

    With `lenient`, nothing is imported, and a name that cannot be found is `Unresolved`.
    """
    if annotation is NO_DEFAULT or type(annotation) is type:
        return annotation
    defining = defining_function(function)
    line = getattr(getattr(defining, "__code__", None), "co_firstlineno", 0)
    try:
        return evaluate(annotation, getattr(defining, "__globals__", {}), {}, line, lenient=lenient)
    except (AttributeError, NameError, SyntaxError, TypeError) as error:
        if lenient:
            return Unresolved.named(str(annotation))
        raise DefinitionError(f"cannot resolve the annotation {annotation!r}: {error}") from None
