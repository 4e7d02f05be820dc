"""Walks a value into its stored data, and back. Both ways raise `MismatchError`.

Plain JSON data is stored as itself. Any other value is taken apart, as `stored_forms` says, and
stored as `{"$stored": tag, "value": parts}`. Where the annotation names just that class, the parts
stand alone, so that a record reads as a plain object and its class can be renamed.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from . import census
from . import stored_forms as forms
from .hints import ANY, Hint, field_hints, fields_by_name
from .inspection import (
    NONE,
    Field,
    has_fields,
    is_model,
    is_pydantic,
    is_typed_dict,
    kind_of,
    type_name,
)
from .mismatch import MismatchError, mismatch, path_of
from .shown import ShownAs

TAG = "$stored"
_UNCHECKED = "unchecked"  # The tag of a value that did not fit its annotation.
# Beside a record's fields: attributes that are not fields, fields with no value, and the fields
# that pydantic counts as not set.
_EXTRA, _ABSENT, _UNSET = "$extra", "$absent", "$unset"
_JSON = frozenset([str, int, float, bool, NONE, list, dict])
# Plain data of more items than this is checked in bulk, under the annotations that it often has.
_LARGE = 16
_ANY_JSON: dict[type, list[Any]] = {
    list: [(list,), (list[Any],), (list[dict],), (list[dict[str, Any]],)],  # type: ignore[type-arg]
    dict: [(dict,), (dict[str, Any],)],
}
_RESERVED = frozenset([TAG, _EXTRA, _ABSENT, _UNSET])


def readable(data: Any) -> Any:
    """Stored data for people to read: with no tags, and with secrets hidden."""
    if type(data) is list:
        return [readable(item) for item in data]
    if type(data) is not dict:
        return data
    if TAG in data:
        is_secret = type(data["value"]) is dict and data["value"].keys() == {forms.SECRET}
        return "**********" if is_secret else readable(data["value"])
    shown = data | data.get(_EXTRA, {})
    return {name: readable(item) for name, item in shown.items() if name not in _RESERVED}


_has_fields: Callable[[Any], bool] = functools.lru_cache(maxsize=1024)(has_fields)


def has_form(kind: type) -> bool:
    makers = (forms.scalar_form, forms.sequence_maker, forms.mapping_maker, has_fields)
    return any(maker(kind) for maker in makers)


def tagged(tag: str, parts: Any) -> dict[str, Any]:
    return {TAG: tag, "value": parts}


def _is_safe(value: Any) -> bool:
    """Whether it is a JSON scalar that every database and JSON library gives back as it is."""
    kind = type(value)
    if kind is str:
        return "\0" not in value and (value.isascii() or _encodes(value))
    if kind is int:
        return bool(-(2**63) <= value < 2**63)
    if kind is float:
        return bool(abs(value) < 1e16)  # PostgreSQL's jsonb would make an integer of a larger one.
    return value is None or kind is bool


def _encodes(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _has_plain_keys(mapping: Iterable[Any]) -> bool:
    return (
        set(map(type, mapping)) <= {str}
        and _is_safe("".join(mapping))
        and _RESERVED.isdisjoint(mapping)
    )


@functools.lru_cache(maxsize=2048)
def _classes_named(hint: Hint) -> list[type]:
    """The classes that JSON lacks, of which parts with no tag may be."""
    kinds = [*map(kind_of, hint.classes), *map(type, hint.choices)]
    return [it for it in dict.fromkeys(kinds) if it not in _JSON and not is_typed_dict(it)]


def dump(value: Any, hint: Hint) -> Any:
    if type(value) is ShownAs:
        value = dict(value)
    if not hint.allows(value):
        return tagged(_UNCHECKED, dump(value, ANY))
    if _is_safe(value):
        return value
    kind = type(value)
    if kind in (list, dict) and len(value) > _LARGE and _takes_any_json(hint, kind):
        with suppress(TypeError, ValueError, OverflowError, msgspec.MsgspecError):
            encoded = msgspec.json.encode(value)
            if census.passes([value], _plain_parts):
                return msgspec.json.decode(encoded)
    parts = _take_apart(value, hint)
    if kind is list or (kind is dict and type(parts) is dict):
        return parts
    has_tag = type(parts) is dict and TAG in parts
    if not has_tag and _classes_named(hint) == [kind] and not hint.allows(parts):
        return parts
    tag = forms.tag_of(kind)
    if forms.class_tagged(tag, _declared(hint)) is not kind:
        raise mismatch(f"another class has the name {kind.__qualname__}; name it in the annotation")
    return tagged(tag, parts)


def _takes_any_json(hint: Hint, kind: type) -> bool:
    return hint is ANY or hint.members in _ANY_JSON[kind]


def _plain_parts(kind: type, values: list[Any]) -> Iterable[Any] | None:
    if kind is str:
        return () if _is_safe("".join(values)) else None
    if kind in (int, float):
        is_finite = kind is int or all(map(math.isfinite, values))
        return () if is_finite and _is_safe(min(values)) and _is_safe(max(values)) else None
    if kind is dict and not _has_plain_keys(set().union(*values)):
        return None
    return () if kind in (bool, NONE) else census.parts_of_json(kind, values)


def _declared(hint: Hint) -> list[type]:
    kinds = [*map(kind_of, hint.members), *map(type, hint.choices)]
    return [it for it in kinds if isinstance(it, type) and it is not Any and it not in _JSON]


def _scalar_form(kind: type, hint: Hint) -> forms.Form | None:
    form = forms.scalar_form(kind)
    if (
        form is None
        and hint.open
        and kind in hint.members
        and is_pydantic(kind)
        and not has_form(kind)
    ):
        return forms.pydantic_form(kind)
    return form


def _each(
    convert: Callable[[Any, Hint], Any],
    steps: Iterable[Any],
    values: Iterable[Any],
    hints: Iterable[Hint],
) -> list[Any]:
    converted = []
    for step, value, hint in zip(steps, values, hints, strict=False):
        try:
            converted.append(convert(value, hint))
        except MismatchError as error:
            raise error.under(path_of([step])) from None
    return converted


def _take_apart(value: Any, hint: Hint) -> Any:
    kind = type(value)
    if kind not in (list, dict):
        if form := _scalar_form(kind, hint):
            return dump(_checked_parts(value, form), ANY)
        if isinstance(value, msgspec.Struct):  # Its constructor is the only way to make one.
            _checked_parts(value, forms.STRUCT)
        if _has_fields(kind):
            return _take_record_apart(value, hint.record(kind))
    is_sequence = kind is list or (kind is not dict and forms.sequence_maker(kind))
    if not (is_sequence or kind is dict or forms.mapping_maker(kind)):
        raise mismatch(f"{kind.__name__} has no JSON form; see register_type")
    if kind not in (list, dict) and (lost := _beside_items(value)):
        raise mismatch(f"the {lost} of a {kind.__name__} would be lost")
    if is_sequence:
        items = _each(dump, range(len(value)), value, hint.items(kind, len(value)))
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    key_hint, each, named = hint.entries(kind)
    is_plain = _has_plain_keys(value)
    steps = value if is_plain else range(len(value))
    items = _each(dump, steps, value.values(), [named.get(key, each) for key in value])
    # A database may sort an object's keys.
    if (
        is_plain
        and not isinstance(value, collections.OrderedDict)
        and all(map(key_hint.allows, value))
    ):
        return dict(zip(value, items, strict=True))
    keys = _each(dump, steps, value, [key_hint] * len(value))
    return [list(pair) for pair in zip(keys, items, strict=True)]


def _beside_items(value: Any) -> str | None:
    bounded = isinstance(value, collections.deque) and value.maxlen is not None
    return "maxlen" if bounded else next(iter(forms.state_of(value)), None)


def _checked_parts(value: Any, form: forms.Form) -> Any:
    name = type(value).__name__
    try:
        parts = form.take_apart(value)
        same = _is_same(form.put_together(type(value), parts), value)
    except Exception as error:
        raise mismatch(f"a {name} cannot be rebuilt: {error}") from None
    if not same:
        raise mismatch(f"a {name} would not come back equal")
    return parts


def _is_same(copy: Any, value: Any) -> bool:
    kind: Any = type(value)
    if type(copy) is not kind or copy is value:
        return copy is value
    if kind.__eq__ is vars(object)["__eq__"]:
        return forms.state_of(copy) == forms.state_of(value)
    if any(name[0] != "_" and not hasattr(copy, name) for name in getattr(value, "__dict__", ())):
        return False
    # NaN is not equal to itself.
    return bool(copy == value or (copy != copy and value != value))


def _take_record_apart(value: Any, record: Any) -> dict[str, Any]:
    state, hints = forms.state_of(value), field_hints(record)
    absent = []
    for name in hints:
        if name not in state:  # A default may be on the class, and an ORM may not have loaded it.
            try:
                state[name] = getattr(value, name)
            except AttributeError:
                absent.append(name)
            except Exception as error:
                raise MismatchError([(f".{name}", f"it cannot be read: {error}")]) from None
    names = [name for name in hints if name in state]
    items = _each(dump, names, map(state.pop, names), map(hints.__getitem__, names))
    unset = []
    if is_model(record):
        unset = sorted(type(value).model_fields.keys() - value.model_fields_set)
    notes = {_EXTRA: state and dump(state, ANY), _ABSENT: absent, _UNSET: unset}
    return dict(zip(names, items, strict=True)) | {key: it for key, it in notes.items() if it}


def load(data: Any, hint: Hint) -> Any:
    kind = type(data)
    if kind is dict and TAG in data:
        return _load_tagged(data[TAG], data.get("value"), hint)
    if hint.allows(data):
        return _put_together(kind, data, hint) if kind in (list, dict) else data
    # There are several if the annotation has become a union since.
    values, errors = [], []
    for named in _classes_named(hint):
        try:
            values.append(_allowed(_put_together(named, data, hint), hint))
        except MismatchError as error:
            errors.append(error)
    if len(values) == 1:
        return values[0]
    raise errors[0] if errors and not values else _misfit(data, hint)


def _load_tagged(tag: Any, parts: Any, hint: Hint) -> Any:
    if tag == _UNCHECKED:
        return load(parts, ANY)
    if (kind := forms.class_tagged(str(tag), _declared(hint))) is None:
        raise mismatch(f"the class {tag} is not loaded; import its module")
    if not (hint.open or hint.matching(kind) or kind in map(type, hint.choices)):
        raise mismatch(f"a stored {kind.__name__} does not fit {_wanted(hint)}")
    return _allowed(_put_together(kind, parts, hint), hint)


def _allowed(value: Any, hint: Hint) -> Any:
    if not hint.allows(value):
        raise _misfit(value, hint)
    return value


def _wanted(hint: Hint) -> str:
    return " | ".join(map(type_name, hint.members))


def _misfit(value: Any, hint: Hint) -> MismatchError:
    keys = f" with the keys {[*value][:20]}" if type(value) is dict else ""
    return mismatch(f"a stored {type(value).__name__}{keys} does not fit {_wanted(hint)}")


def _put_together(kind: type, parts: Any, hint: Hint) -> Any:
    try:
        if form := _scalar_form(kind, hint):
            simpler = load(parts, ANY)
            value = form.put_together(kind, simpler)
            if type(form.take_apart(value)) is type(simpler):  # `Decimal` takes a float too.
                return value
        elif _has_fields(kind):
            if type(parts) is dict:
                return _put_record_together(hint.record(kind), parts)
        elif make := forms.sequence_maker(kind):
            if type(parts) is list:
                return make(
                    kind, _each(load, range(len(parts)), parts, hint.items(kind, len(parts)))
                )
        elif make := forms.mapping_maker(kind):
            return make(kind, _load_entries(kind, parts, hint))
    except (MismatchError, RecursionError):
        raise
    except Exception as error:
        raise mismatch(f"a {kind.__name__} cannot be rebuilt: {type(error).__name__}") from error
    raise _misfit(parts, hint)


def _load_entries(kind: type, parts: Any, hint: Hint) -> dict[Any, Any]:
    key_hint, each, named = hint.entries(kind)
    pairs = list(parts.items()) if type(parts) is dict else parts
    steps = parts if type(parts) is dict else range(len(pairs))
    keys = _each(load, steps, [key for key, _ in pairs], [key_hint] * len(pairs))
    items = _each(load, steps, [it for _, it in pairs], [named.get(key, each) for key in keys])
    return dict(zip(keys, items, strict=True))


def _put_record_together(record: Any, parts: dict[str, Any]) -> Any:
    fields = fields_by_name(record)
    stored = {name: it for name, it in parts.items() if name not in _RESERVED}
    extra = load(parts.get(_EXTRA, {}), ANY)
    state = load_fields(stored, fields, field_hints(record), extra, parts.get(_ABSENT, ()))
    added = fields.keys() - stored.keys() - extra.keys()
    return forms.with_state(kind_of(record), state, [*parts.get(_UNSET, ()), *added])


def load_fields(
    stored: dict[str, Any],
    fields: dict[str, Field],
    hints: dict[str, Hint],
    extra: dict[str, Any],
    absent: Sequence[str],
) -> dict[str, Any]:
    missing = [
        it for name, it in fields.items() if not (name in stored or name in extra or name in absent)
    ]
    faults = [
        (f".{name}", "it is stored, but is no longer a field")
        for name in stored
        if name not in fields
    ]
    faults += [
        (f".{it.name}", "it is required, but was not stored")
        for it in missing
        if not it.has_default
    ]
    if faults:
        raise MismatchError(faults)
    items = _each(load, stored, stored.values(), map(hints.__getitem__, stored))
    state = dict(zip(stored, items, strict=True)) | extra
    for field in missing:
        state[field.name] = field.make_default(state)
    return {name: state[name] for name in fields if name in state} | state
