"""Strict hooks for cattrs, which by default would turn "false" into True.

cattrs converts records and collections. Each hook here first checks that the JSON is of the right
kind, and turns cattrs's groups of errors into a `MismatchError`.
"""

import datetime
import enum
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from uuid import UUID

import attrs
import cattrs
import msgspec
from cattrs.cols import list_structure_factory, mapping_structure_factory
from cattrs.errors import AttributeValidationNote, BaseValidationError, IterableValidationNote
from cattrs.gen import make_dict_structure_fn_from_attrs

from .._vocabulary.errors import VisibleToolError
from .._vocabulary.json import copied, dumps
from . import registry
from .fields import fields_of
from .hints import hint_for
from .inspection import (
    ARRAYS,
    MAPPINGS,
    NONE,
    SCALARS,
    Field,
    is_named_tuple,
    is_pydantic,
    is_record,
    is_subclass,
    is_union,
    kind_of,
    unalias,
)
from .mismatch import MAX_FAULTS, Fault, MismatchError, expected, mismatch
from .rounding import refuse_if_rounded
from .unions import EXACT, Review, is_choice, likeness, pydantic_hook
from .validation import Validator

__all__ = ["MismatchError", "ObjectShape", "structure"]

Hook = Callable[[Any, Any], Any]

_AS_IN_JSON = (str, int, float, bool)
# cattrs keeps an exception for each bad item, so it gets a large collection in slices.
_SLICE = 32
# What a class's own checks raise for bad data. Any other error, as from a database that a validator
# asks, is not the model's to read or to mend.
_REFUSALS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    VisibleToolError,
)
# Small models do not know the formats by name.
_FORMS = {
    datetime.datetime: "date-time (YYYY-MM-DDThh:mm:ss)",
    datetime.date: "date (YYYY-MM-DD)",
    datetime.time: "time (hh:mm:ss)",
    datetime.timedelta: "duration (such as P1DT2H30M, with no weeks, months or years)",
    UUID: "uuid",
    Decimal: 'a decimal number (such as "-1234.50")',
}

# While a union has several likely members: what each union inside it has made of each value.
_tried = ContextVar[dict[tuple[int, Any], Any] | None]("trio_agents.tried", default=None)


def structure(value: Any, annotation: Any) -> Any:
    """JSON as an instance of a type that has a schema. Raises `MismatchError`."""
    try:
        return _converter.structure(value, annotation)
    except MismatchError:
        raise
    except Exception as error:
        raise MismatchError(_faults(error)) from None


def _faults(error: BaseException, step: Callable[[Any], str] = str) -> Iterator[Fault]:
    """`step` writes the index or the name that cattrs has noted on each error of a group."""
    if isinstance(error, MismatchError):
        yield from error.faults
    elif isinstance(error, BaseValidationError):
        for inner in error.exceptions:
            note = getattr(inner, "__notes__", [None])[-1]
            if isinstance(note, AttributeValidationNote | IterableValidationNote):
                here = step(note.name if isinstance(note, AttributeValidationNote) else note.index)
                yield from ((here + path, problem) for path, problem in _faults(inner))
    elif isinstance(error, _REFUSALS):  # attrs says what is wrong in the first argument.
        yield "", str((*error.args, error)[0])
    else:
        raise error


def _scalar(value: Any, kind: Any) -> Any:
    if type(value) is kind and (kind is not float or math.isfinite(value)):
        return value
    if kind not in SCALARS:  # cattrs sends subclasses here too.
        return _subclass_hook(kind)(value, kind)
    if type(value) is float and kind is Decimal:
        refuse_if_rounded(value, Decimal)
    if type(value) is float and kind is int and value.is_integer():
        refuse_if_rounded(value, int)
        return int(value)
    try:
        converted: Any = msgspec.convert(value, str if kind is Path else kind)
        if kind not in (float, Decimal) or math.isfinite(converted):
            return Path(converted) if kind is Path else converted
    except (msgspec.ValidationError, ValueError, OverflowError):
        pass
    raise expected(_FORMS.get(kind) or SCALARS[kind]["type"], value)


def _choice_hook(annotation: Any) -> Hook:
    members = get_args(annotation) or list(annotation)

    def choose(value: Any, _: Any) -> Any:
        for member in members:
            if is_choice(value, member):
                return member
        raise expected(f"one of {dumps(members).decode()}", value)

    return choose


def _are_already(kind: Any, values: Collection[Any]) -> bool:
    """Whether these are scalars that need no conversion. It does no work in Python for each."""
    if kind not in _AS_IN_JSON or set(map(type, values)) != {kind}:
        return False
    return kind is not float or all(map(math.isfinite, values))


def _never_any(annotation: Any) -> Any:
    """cattrs calls no hook for the items of a `list[Any]`."""
    return object if annotation is Any else annotation


def _array_hook(annotation: Any) -> Hook:
    build, item = ARRAYS[kind_of(annotation)], _never_any((*get_args(annotation), Any)[0])
    as_list: Any = list[item]  # type: ignore[valid-type]
    # Made on first use, as a type may hold itself.
    hook = functools.cache(lambda: list_structure_factory(as_list, _converter))

    def convert(value: Any, _: Any) -> Any:
        if type(value) is not list:
            raise expected("an array", value)
        if _are_already(item, value):
            return build(value)
        items: list[Any] = []
        try:
            while len(items) < len(value):
                items += hook()(value[len(items) : len(items) + _SLICE], as_list)
        except BaseValidationError as error:
            raise MismatchError(_faults(error, lambda at: f"[{len(items) + at}]")) from None
        return build(items)

    return convert


def _tuple_hook(annotation: Any) -> Hook:
    names = [f"_{at}" for at in range(len(get_args(annotation)))]
    shape = ObjectShape(
        [Field(*it, True) for it in zip(names, get_args(annotation), strict=True)],
        step=lambda name: f"[{name[1:]}]",
    )

    def convert(value: Any, _: Any) -> Any:
        if type(value) is not list or len(value) != len(names):
            raise expected(f"an array of {len(names)}", value)
        return tuple(shape.convert(dict(zip(names, value, strict=True))).values())

    return convert


def _mapping_hook(annotation: Any) -> Hook:
    key, item = map(_never_any, get_args(annotation) or (str, Any))
    as_dict: Any = dict[key, item]  # type: ignore[valid-type]
    hook = functools.cache(lambda: mapping_structure_factory(as_dict, _converter))

    def convert(value: Any, _: Any) -> Any:
        if type(value) is not dict:
            raise expected("an object", value)
        if _are_already(key, value) and _are_already(item, value.values()):
            return dict(value)
        converted: dict[Any, Any] = {}
        entries = iter(value.items())
        try:
            while some := dict(islice(entries, _SLICE)):
                converted.update(hook()(some, as_dict))
        except BaseValidationError as error:
            raise MismatchError(_faults(error, ".{}".format)) from None
        if len(converted) < len(value):
            raise mismatch("two of its keys mean the same")
        return converted

    return convert


@functools.lru_cache(maxsize=1024)
def _fields_hook(slots: tuple[tuple[str, Any], ...]) -> Callable[[Any], dict[str, Any]]:
    """Cached, as a tool may be defined anew for each call, and cattrs compiles a function."""
    attribute: Any = attrs.Attribute
    unused = dict.fromkeys(("validator", "repr", "cmp", "hash", "inherited", "default"))
    optional = [attribute(name, init=True, type=kind, alias=name, **unused) for name, kind in slots]
    hook: Any = make_dict_structure_fn_from_attrs(
        optional, dict, _converter, _cattrs_use_linecache=False
    )
    return hook  # type: ignore[no-any-return]


class ObjectShape:
    """Converts a JSON object to keyword arguments."""

    def __init__(self, fields: Sequence[Field], step: Callable[[str], str] = ".{}".format) -> None:
        self._step = step
        # cattrs writes names into code, so each field has a slot whose name is safe there.
        self._fields = {
            it.name if it.name.isidentifier() and it.name.isascii() else f"slot_{at}_": it
            for at, it in enumerate(fields)
        }
        self._slots = {
            key: slot for slot, it in self._fields.items() for key in it.aliases or [it.name]
        }
        self._renames = any(
            not key == slot == self._fields[slot].name for key, slot in self._slots.items()
        )
        self._required = {slot for slot, it in self._fields.items() if it.required}
        self._outside_defaults = [it for it in fields if it.outside_default]

    @functools.cached_property
    def _hook(self) -> Callable[[Any], dict[str, Any]]:
        """Made on first use, as a record may hold itself."""
        return _fields_hook(tuple([(slot, it.type) for slot, it in self._fields.items()]))

    def convert(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise expected("an object", value)
        slots, given = self._slots, value
        if self._renames:
            given = {slots[key]: item for key, item in value.items() if key in slots}
        faults: list[Fault] = []
        if not (
            self._required <= given.keys()
            and value.keys() <= slots.keys()
            and len(given) == len(value)
        ):
            faults = self._key_faults(value, given)
        try:
            converted = self._hook(given)
        except BaseValidationError as error:
            faults += _faults(error, lambda slot: self._step(self._fields[slot].key))
        if faults:
            raise MismatchError(faults)
        if self._renames:
            converted = {self._fields[slot].name: item for slot, item in converted.items()}
        for field in self._outside_defaults:
            if field.name not in converted:
                converted[field.name] = field.make_default(converted)
        return converted

    def _key_faults(self, value: dict[str, Any], given: dict[str, Any]) -> list[Fault]:
        keys = [field.key for field in self._fields.values()]
        missing = sorted([self._fields[slot].key for slot in self._required - given.keys()])
        unknown = [key for key in value if key not in self._slots][:MAX_FAULTS]
        faults = [(f".{key}", "it is required") for key in missing]
        faults += [(f".{key[:80]}", f"unknown field; the fields are {keys}") for key in unknown]
        return faults or [("", f"a field is given under two names; the fields are {keys}")]


def _record_hook(record: Any) -> Hook:
    kind, shape = kind_of(record), ObjectShape(fields_of(record))
    return lambda value, _: kind(**shape.convert(value))


def _trial_order(member: Any) -> tuple[bool, str]:
    # Python takes `A | B` and `B | A` for one type, so their order cannot decide.
    return unalias(member) in (str, Any, object), repr(member)


def _alternatives(union: Any) -> Iterator[Any]:
    for member in get_args(union):
        plain = unalias(member)
        yield from _alternatives(plain) if is_union(plain) else [member]


def _union_hook(union: Any) -> Hook:
    members, hint = sorted(_alternatives(union), key=_trial_order), hint_for(union)
    others = [member for member in members if member is not NONE]
    if len(others) == 1:
        return lambda value, _: None if value is None else _converter.structure(value, others[0])
    by_type: dict[type, tuple[int, list[Any]]] = {}

    def likeliest(value: Any) -> tuple[int, list[Any]]:
        scored = [(likeness(value, member), member) for member in members]
        best = max(score for score, _ in scored)
        return best, [member for score, member in scored if score == best]

    def first_fit(value: Any, best: int, likely: list[Any]) -> Any:
        faults: list[Fault] = []
        for member in likely:
            try:
                converted = structure(value, member)
                if type(value) in (dict, list) and (len(likely) > 1 or best != EXACT):
                    Review(structure).check(value, converted, hint)
                return converted
            except MismatchError as error:
                faults += error.faults
        raise MismatchError(dict.fromkeys([fault for fault in faults if fault[0]] or faults))

    def convert(value: Any, _: Any) -> Any:
        kind = type(value)
        if kind is dict:  # Only of an object does the content count.
            best, likely = likeliest(value)
        else:
            best, likely = by_type.get(kind) or by_type.setdefault(kind, likeliest(value))
        if len(likely) > 1 and kind in (dict, list):
            return _once((id(value), union), lambda: first_fit(value, best, likely))
        return first_fit(value, best, likely)

    return convert


def _once(key: tuple[int, Any], convert: Callable[[], Any]) -> Any:
    """Each member converts the same nested values, which in a recursive union would multiply."""
    tried = _tried.get()
    outer = _tried.set(tried := {} if tried is None else tried)
    try:
        if key not in tried:
            try:
                tried[key] = convert(), []
            except MismatchError as error:
                tried[key] = None, error.faults
    finally:
        _tried.reset(outer)
    converted, faults = tried[key]
    if faults:
        raise MismatchError(faults)
    return converted


def _registered_hook(known: registry.Registration) -> Hook:
    validator = Validator(known.schema)

    def convert(value: Any, _: Any) -> Any:
        validator.check(value)
        return known.from_json(copied(value))

    return convert


def _hook_for(annotation: Any) -> Hook:
    plain = unalias(annotation)
    kind, items = kind_of(plain), get_args(plain)
    if plain is Any or plain is object:
        # A copy, or a tool that changed its arguments would change history.
        return lambda value, _: copied(value)
    if known := registry.registration_of(plain):
        return _registered_hook(known)
    if is_pydantic(plain):
        return pydantic_hook(plain, structure)
    if get_origin(plain) is Annotated:
        return lambda value, _: _converter.structure(value, plain.__origin__)
    if kind is Literal or is_subclass(kind, enum.Enum):
        return _choice_hook(plain)
    if kind is tuple and items and items[-1] is not ...:
        return _tuple_hook(plain)
    if kind in ARRAYS or kind in MAPPINGS:
        return _array_hook(plain) if kind in ARRAYS else _mapping_hook(plain)
    if is_union(plain):
        return _union_hook(plain)
    if is_record(plain) or is_named_tuple(plain):
        return _record_hook(plain)
    if plain not in SCALARS:
        raise TypeError(f"the type {plain!r} is not supported")
    return _scalar if plain is annotation else lambda value, _: _scalar(value, plain)


def _register_hooks() -> None:
    """cattrs looks these classes up before it asks any factory. Registering clears its cache."""
    for lenient in (str, bytes, int, float, enum.Enum, Path):
        _converter.register_structure_hook(lenient, _scalar)


_subclass_hook = functools.lru_cache(maxsize=1024)(_hook_for)
_converter = cattrs.BaseConverter(detailed_validation=True)
_converter.register_structure_hook_factory(lambda _: True, _hook_for)
_register_hooks()
registry.on_change += [_register_hooks, _subclass_hook.cache_clear, _fields_hook.cache_clear]
