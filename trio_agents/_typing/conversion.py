"""Strict conversion of a model's JSON. By default cattrs would turn "false" into True."""

import copy
import enum
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from decimal import Decimal
from itertools import repeat
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import cattrs
import msgspec

from .._vocabulary.json import dumps
from .fields import fields_of
from .inspection import (
    ARRAYS,
    MAPPINGS,
    SCALARS,
    Field,
    is_pydantic,
    is_record,
    is_union,
    kind_of,
    unalias,
)
from .mismatch import MAX_FAULTS, expected
from .mismatch import MismatchError as MismatchError

Hook = Callable[[Any, Any], Any]

_AS_IN_JSON = (str, int, float, bool)

# While a union has several likely members: what each union inside it has made of each value.
_tried = ContextVar[dict[tuple[int, Any], Any] | None]("trio_agents.tried", default=None)


def _faults_at(step: str, error: Exception) -> Iterator[tuple[str, str]]:
    if isinstance(error, RecursionError):
        raise error
    # A class's own validators say what is wrong in their first argument.
    faults = (
        error.faults if isinstance(error, MismatchError) else [("", str((*error.args, error)[0]))]
    )
    return ((step + path, problem) for path, problem in faults)


def _scalar(value: Any, kind: Any) -> Any:
    if type(value) is kind and (kind is not float or math.isfinite(value)):
        return value
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    try:
        converted: Any = msgspec.convert(value, str if kind is Path else kind)
        if kind not in (float, Decimal) or math.isfinite(converted):
            return Path(converted) if kind is Path else converted
    except (msgspec.ValidationError, ValueError, OverflowError):
        pass
    raise expected(SCALARS[kind].get("format") or SCALARS[kind]["type"], value)


def _choice_hook(annotation: Any) -> Hook:
    members = get_args(annotation) or list(annotation)
    values = [member.value if isinstance(member, enum.Enum) else member for member in members]

    def structure(value: Any, _: Any) -> Any:
        for member, allowed in zip(members, values, strict=True):
            if value == allowed and isinstance(value, bool) == isinstance(allowed, bool):
                return member
        raise expected(f"one of {dumps(values).decode()}", value)

    return structure


def _each(values: Iterable[Any], types: Iterable[Any], steps: Callable[[int], str]) -> list[Any]:
    """Convert values in turn, and report the faults of all of them together."""
    converted: list[Any] = []
    faults: list[tuple[str, str]] = []
    for at, (value, kind) in enumerate(zip(values, types, strict=False)):
        try:
            converted.append(_converter.structure(value, kind))
        except Exception as error:
            faults += _faults_at(steps(at), error)
            if len(faults) >= MAX_FAULTS:
                break
    if faults:
        raise MismatchError(faults)
    return converted


def _are_already(kind: Any, values: Collection[Any]) -> bool:
    """Whether these are scalars that need no conversion. It does no work in Python for each."""
    if kind not in _AS_IN_JSON or set(map(type, values)) != {kind}:
        return False
    return kind is not float or all(map(math.isfinite, values))


def _array_hook(annotation: Any) -> Hook:
    build, items = ARRAYS[kind_of(annotation)], get_args(annotation) or (Any, ...)
    fixed = build is tuple and items[-1] is not ...

    def structure(value: Any, _: Any) -> Any:
        if type(value) is not list or (fixed and len(value) != len(items)):
            raise expected(f"an array of {len(items)}" if fixed else "an array", value)
        if not fixed and _are_already(items[0], value):
            return build(value)
        return build(_each(value, items if fixed else repeat(items[0]), "[{}]".format))

    return structure


def _mapping_hook(annotation: Any) -> Hook:
    key_type, value_type = get_args(annotation) or (str, Any)

    def structure(value: Any, _: Any) -> Any:
        if type(value) is not dict:
            raise expected("an object", value)
        if _are_already(key_type, value) and _are_already(value_type, value.values()):
            return dict(value)
        names = list(value)
        keys = _each(names, repeat(key_type), lambda at: f".{names[at]}")
        values = _each(value.values(), repeat(value_type), lambda at: f".{names[at]}")
        return dict(zip(keys, values, strict=True))

    return structure


class ObjectShape:
    """Converts a JSON object to keyword arguments."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._types = {field.name: field.type for field in fields}
        self._required = {field.name for field in fields if field.required}
        self._tags = {f.name: _choice_hook(f.type) for f in fields if kind_of(f.type) is Literal}

    @functools.cached_property
    def _hooks(self) -> dict[str, Hook]:
        """Found on first use, as a record may hold itself."""
        return {name: _converter.get_structure_hook(kind) for name, kind in self._types.items()}

    def convert(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise expected("an object", value)
        converted: dict[str, Any] = {}
        faults: list[tuple[str, str]] = []
        for name, item in value.items():
            if name not in self._types:
                faults.append((f".{name[:80]}", f"unknown field; the fields are {[*self._types]}"))
            else:
                try:
                    converted[name] = self._hooks[name](item, self._types[name])
                except Exception as error:
                    faults += _faults_at(f".{name}", error)
            if len(faults) >= MAX_FAULTS:
                break
        if faults or not self._required <= value.keys():
            missing = [
                (f".{name}", "it is required") for name in sorted(self._required - value.keys())
            ]
            raise MismatchError(missing + faults)
        return converted

    def likeness(self, value: dict[str, Any]) -> int:
        """0 if a tag rules it out, 1 if the keys do not fit, else 2. Looks at no nested value."""
        try:
            for name in self._tags.keys() & value.keys():
                self._tags[name](value[name], None)
        except MismatchError:
            return 0
        return 1 + (self._required <= value.keys() <= self._types.keys())


@functools.lru_cache(maxsize=1024)
def _shape(record: Any) -> ObjectShape:
    return ObjectShape(fields_of(record))


def _record(value: Any, record: Any) -> Any:
    return kind_of(record)(**_shape(record).convert(value))


def _likeness(value: Any, member: Any) -> int:
    member = unalias(member)
    if is_record(member) and not is_pydantic(member):
        return _shape(member).likeness(value) if type(value) is dict else 0
    if member is type(None):
        return 2 * (value is None)
    return 3 if member is type(value) and member in SCALARS and member is not str else 2


def _trial_order(member: Any) -> tuple[bool, str]:
    # Python takes `A | B` and `B | A` for one type, so their order cannot decide.
    return unalias(member) in (str, Any, object), repr(member)


def _union_hook(union: Any) -> Hook:
    members = sorted(get_args(union), key=_trial_order)
    by_type: dict[type, list[Any]] = {}

    def likeliest(value: Any) -> list[Any]:
        scored = [(_likeness(value, member), member) for member in members]
        best = max(likeness for likeness, _ in scored)
        return [member for likeness, member in scored if likeness == best]

    def structure(value: Any, _: Any) -> Any:
        if type(value) is dict:  # Only of an object does the content count.
            likely = likeliest(value)
        else:
            likely = by_type.get(type(value)) or by_type.setdefault(type(value), likeliest(value))
        if len(likely) > 1 and type(value) in (dict, list):
            return _first_fit_once(value, likely, union)
        return _first_fit(value, likely)

    return structure


def _first_fit_once(value: Any, members: list[Any], union: Any) -> Any:
    """Each member converts the same nested values, which in a recursive union would multiply."""
    tried = _tried.get()
    outer = _tried.set(tried := {} if tried is None else tried)
    try:
        if (key := (id(value), union)) not in tried:
            try:
                tried[key] = _first_fit(value, members), []
            except MismatchError as error:
                tried[key] = None, error.faults
    finally:
        _tried.reset(outer)
    converted, faults = tried[key]
    if faults:
        raise MismatchError(faults)
    return converted


def _first_fit(value: Any, members: list[Any]) -> Any:
    faults: list[tuple[str, str]] = []
    for member in members:
        try:
            return _converter.structure(value, member)
        except Exception as error:
            faults += _faults_at("", error)
    raise MismatchError(dict.fromkeys([fault for fault in faults if fault[0]] or faults))


def _pydantic_hook(annotation: Any) -> Hook:
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(annotation)

    def structure(value: Any, _: Any) -> Any:
        try:
            return adapter.validate_json(dumps(value), strict=True)
        except ValidationError as error:
            raise MismatchError(
                ("".join(f"[{s}]" if type(s) is int else f".{s}" for s in f["loc"]), f["msg"])
                for f in error.errors()
            ) from None

    return structure


def _hook_for(annotation: Any) -> Hook:
    plain = unalias(annotation)
    kind = kind_of(plain)
    if plain is Any or plain is object:
        # A copy, or a tool that changed its arguments would change history.
        return lambda value, _: copy.deepcopy(value)
    if is_pydantic(plain):
        return _pydantic_hook(plain)
    if get_origin(plain) is Annotated:
        return lambda value, _: _converter.structure(value, plain.__origin__)
    if kind is Literal or (isinstance(kind, type) and issubclass(kind, enum.Enum)):
        return _choice_hook(plain)
    if kind in ARRAYS or kind in MAPPINGS:
        return _array_hook(plain) if kind in ARRAYS else _mapping_hook(plain)
    if is_union(plain):
        return _union_hook(plain)
    hook = _record if is_record(plain) else _scalar
    return hook if plain is annotation else lambda value, _: hook(value, plain)


_class_hook = functools.lru_cache(maxsize=1024)(_hook_for)


def _structure_class(value: Any, kind: Any) -> Any:
    return _scalar(value, kind) if kind in SCALARS else _class_hook(kind)(value, kind)


_converter = cattrs.BaseConverter()
_converter.register_structure_hook_factory(lambda _: True, _hook_for)
# cattrs looks these classes up before it asks any factory.
for _lenient in (str, bytes, int, float, enum.Enum, Path):
    _converter.register_structure_hook(_lenient, _structure_class)
