"""The fields of records, whichever library made the class."""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ForwardRef, get_args, get_origin

import attrs
import msgspec

from .._vocabulary.errors import DefinitionError
from .inspection import (
    NO_DEFAULT,
    Field,
    has_fields,
    is_model,
    is_named_tuple,
    is_typed_dict,
    kind_of,
    substitute,
    unalias,
)
from .names import evaluate

_KEY_MARKERS = ("Required", "NotRequired", "ReadOnly")
# What a pydantic `Field` adds to a type's schema, beside its constraints.
_SCHEMA_NOTES = ("discriminator", "title", "examples", "json_schema_extra")


def fields_of(record: Any) -> list[Field]:
    """What an attrs class, a dataclass or a TypedDict is built from, by keyword."""
    declared = _declared(record, lenient=False)
    return [with_pydantic_field(it._replace(name=keyword)) for it, keyword in declared if keyword]


def attributes_of(record: Any) -> list[Field]:
    """What an instance holds, by attribute name, private and `init=False` fields included."""
    kind = kind_of(record)
    if is_model(kind):
        private = kind.__private_attributes__.items()
        hints = _hints(kind, lenient=True) if private else {}
        return [_of_field_info(name, info) for name, info in kind.model_fields.items()] + [
            _of_private_attribute(name, hints.get(name, Any), info) for name, info in private
        ]
    fields = [field for field, _ in _declared(record, lenient=True)]
    if known := vars(kind).get("__pydantic_fields__"):  # It has the aliases of a generator too.
        fields = [
            _of_field_info(it.name, known[it.name]) if it.name in known else it for it in fields
        ]
    if dataclasses.is_dataclass(kind):
        held = {field.name for field in dataclasses.fields(kind)}  # An `InitVar` is not.
        fields = [field for field in fields if field.name in held]
    return [with_pydantic_field(field)._replace(type=field.type) for field in fields]


def _declared(record: Any, *, lenient: bool) -> Iterator[tuple[Field, str | None]]:
    """Each field, and the constructor's keyword for it."""
    kind = kind_of(record)
    hints = _hints(record, lenient=lenient)
    if is_typed_dict(kind):
        for name, hint in hints.items():
            yield _of_key(name, hint, name in kind.__required_keys__), name
    elif attrs.has(kind):
        for it in attrs.fields(kind):
            field = _field(it.name, hints.get(it.name, it.type or NO_DEFAULT), it.default)
            yield field, it.alias if it.init else None
    elif dataclasses.is_dataclass(kind):
        held = dataclasses.fields(kind)
        for item in kind.__dataclass_fields__.values():
            hint, name = hints[item.name], item.name
            if isinstance(hint, dataclasses.InitVar):
                yield _field(name, hint.type, item.default), name
            elif item in held:
                field = _field(name, hint, item.default, item.default_factory)
                yield field, name if item.init else None
    elif is_named_tuple(kind):
        for name in kind._fields:
            defaults = getattr(kind, "_field_defaults", {})
            yield _field(name, hints.get(name, Any), defaults.get(name, NO_DEFAULT)), name
    else:
        for part in msgspec.structs.fields(record):
            yield _field(part.name, part.type, part.default, part.default_factory), part.name


def _field(name: str, hint: Any, default: Any, factory: Any = NO_DEFAULT) -> Field:
    absent = (NO_DEFAULT, dataclasses.MISSING, attrs.NOTHING, msgspec.NODEFAULT)
    if type(default).__name__ == "Factory" and default.takes_self:
        return Field(name, hint, False, factory=lambda others: default.factory(_object(others)))
    if type(default).__name__ == "Factory":
        factory = default.factory
    if not any(factory is it for it in absent):
        return Field(name, hint, False, factory=lambda _: factory())
    required = any(default is it for it in absent)
    return Field(name, hint, required, NO_DEFAULT if required else default)


def _object(values: dict[str, Any]) -> object:
    return types.SimpleNamespace(**values)


def _of_key(name: str, hint: Any, required: bool) -> Field:
    """`__required_keys__` cannot see a marker that is written in a string."""
    notes: list[Any] = []
    while True:
        if get_origin(hint) is Annotated:
            notes[:0], hint = hint.__metadata__, hint.__origin__
        elif (marker := getattr(get_origin(hint), "_name", "")) in _KEY_MARKERS:
            required = required if marker == "ReadOnly" else marker == "Required"
            [hint] = get_args(hint)
        else:
            return Field(name, _annotated(hint, notes), required)


def _annotated(hint: Any, notes: list[Any]) -> Any:
    return Annotated[hint, *notes] if notes else hint


def _hints(record: Any, *, lenient: bool) -> dict[str, Any]:
    """The annotations of a class and its bases, with their type variables filled in."""
    hints: dict[str, Any] = {}
    is_dict = is_typed_dict(record)
    scopes = dict(_type_arguments(record))
    for owner in reversed(list(scopes) if is_dict else kind_of(record).__mro__):
        if owner.__module__.partition(".")[0] == "pydantic":
            continue
        module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        inside = {name: it for name, it in vars(owner).items() if isinstance(it, type)}
        variables = {it.__name__: it for it in getattr(owner, "__type_params__", ())}
        local = inside | variables | {owner.__name__: owner}
        for name, hint in _annotations(owner).items():
            # A TypedDict repeats the annotations of its bases, without their type variables.
            if not (is_dict and name in hints):
                hint = _evaluate(hint, owner, module, local, lenient)
                hints[name] = substitute(hint, scopes.get(owner, {}))
    return hints


def _evaluate(
    hint: Any, owner: type, module: dict[str, Any], local: dict[str, Any], lenient: bool
) -> Any:
    if isinstance(hint, str):  # Only a class's annotation may be a `ClassVar` or `Final`.
        hint = ForwardRef(hint, is_class=True)
    try:
        return evaluate(hint, module, local, 0, lenient=lenient)
    except (AttributeError, NameError, SyntaxError, TypeError) as error:
        if lenient:
            return Any
        raise DefinitionError(
            f"cannot resolve an annotation of {owner.__name__}: {error}"
        ) from None


def _annotations(owner: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.get_annotations(owner, format=Format.FORWARDREF)
    return inspect.get_annotations(owner)


def _type_arguments(record: Any) -> Iterator[tuple[type, dict[Any, Any]]]:
    """The class and each of its bases, with what its type variables stand for."""
    kind = kind_of(record)
    values = dict(zip(getattr(kind, "__parameters__", ()), get_args(record), strict=False))
    yield kind, values
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        if has_fields(base):
            yield from _type_arguments(substitute(base, values))


def _is_field_info(value: object) -> bool:
    return any(base.__name__ == "FieldInfo" for base in type(value).__mro__)


def with_pydantic_field(field: Field) -> Field:
    """Take in a pydantic `Field`, whether it is in `Annotated` or stands as the default."""
    hint = unalias(field.type)
    notes = hint.__metadata__ if get_origin(hint) is Annotated else ()
    if not any(map(_is_field_info, (*notes, field.default))):
        return field
    import pydantic
    from pydantic.fields import FieldInfo

    try:
        if field.default is NO_DEFAULT:
            info = FieldInfo.from_annotation(hint)
        else:
            info = FieldInfo.from_annotated_attribute(hint, field.default)
    except TypeError as error:
        raise DefinitionError(f"{field.name}: {error}") from None
    text = " ".join([note for note in notes if isinstance(note, str)])
    notes = [note for note in info.metadata if not isinstance(note, str)]
    if kept := {name: value for name in _SCHEMA_NOTES if (value := getattr(info, name))}:
        notes.append(pydantic.Field(**kept))
    merged = _of_field_info(field.name, info)._replace(type=_annotated(info.annotation, notes))
    if not all(isinstance(path, str) for path in _aliases(info)):
        raise DefinitionError(f"{field.name}: an AliasPath works only in a pydantic model")
    if not merged.has_default and not _is_field_info(field.default):
        merged = merged._replace(required=field.required, factory=field.factory)
    elif info.validate_default and (make := merged.factory):
        validate = pydantic.TypeAdapter(merged.type).validate_python
        merged = merged._replace(factory=lambda others: validate(make(others)))
    return merged._replace(
        description=merged.description or text or field.description,
        outside_default=merged.has_default,
    )


def _aliases(info: Any) -> list[Any]:
    alias = info.validation_alias or info.alias
    return [] if alias is None else list(getattr(alias, "choices", [alias]))


def _of_field_info(name: str, info: Any) -> Field:
    aliases = tuple([it if isinstance(it, str) else it.path[0] for it in _aliases(info)])
    field = Field(name, info.annotation, True, NO_DEFAULT, info.description or "", None, aliases)
    if info.is_required():
        return field
    get: Callable[..., Any] = functools.partial(info.get_default, call_default_factory=True)
    return field._replace(
        required=False,
        default=NO_DEFAULT if info.default_factory else info.default,
        factory=lambda others: get(validated_data=others),
    )


def _of_private_attribute(name: str, hint: Any, info: Any) -> Field:
    from pydantic_core import PydanticUndefined

    default = NO_DEFAULT if info.default is PydanticUndefined else info.default
    return _field(name, hint, default, info.default_factory or NO_DEFAULT)
