"""Which member of a union some JSON is meant as, and the review of what pydantic has let pass.

Pydantic converts in its own lax mode, as its strict mode refuses a date once a validator has seen
it. Its result is then compared with the JSON, for two things that a model must be told of: a
number or a boolean of the wrong JSON type, and a union that fell through to a member which ignores
the fields that were wrong.
"""

import datetime
import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from itertools import cycle
from typing import Any, Literal, NamedTuple, get_args

from .._vocabulary.json import dumps
from .hints import Hint, field_hints, fields_by_name, hint_for
from .inspection import NONE, SCALARS, has_fields, is_pydantic, is_typed_dict, kind_of, members_of
from .mismatch import MismatchError, expected, mismatch, path_of
from .registry import registration_of
from .rounding import refuse_if_rounded

Convert = Callable[[Any, Any], Any]

# How surely a value is meant as a member. An object is `RECOGNISED` by a tag or by its keys.
RULED_OUT, UNLIKE, POSSIBLE, RECOGNISED, EXACT = range(5)

_CONTAINERS = frozenset([dict, list])
_TIMES = (datetime.date, datetime.time, datetime.timedelta)


def is_choice(value: Any, choice: Any) -> bool:
    """Whether JSON means this member of an enum or a `Literal`."""
    allowed = choice.value if isinstance(choice, enum.Enum) else choice
    return bool(value == allowed) and isinstance(value, bool) == isinstance(allowed, bool)


class _Keys(NamedTuple):
    """A record as JSON. It is `open` if it may use keys that are not its fields'."""

    names: dict[str, str]
    required: frozenset[str]
    tags: dict[str, tuple[Any, ...]]
    open: bool


@functools.lru_cache(maxsize=1024)
def _keys_of(record: Any) -> _Keys | None:
    kind = kind_of(record)
    if not has_fields(kind) or registration_of(kind) or _is_root_model(kind):
        return None
    fields = fields_by_name(record).values()
    names = {key: it.name for it in fields for key in (it.name, *it.aliases)}
    required = frozenset([it.name for it in fields if it.required and it.name[0] != "_"])
    tags = {
        it.key: get_args(member)
        for it in fields
        for member in members_of(it.type)[:1]
        if kind_of(member) is Literal and len(members_of(it.type)) == 1
    }
    is_open = False
    if is_pydantic(kind):
        checks = kind.__pydantic_decorators__.model_validators.values()
        config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
        is_open = config.get("extra") == "allow" or any(it.info.mode != "after" for it in checks)
    return _Keys(names, required, tags, is_open)


def _is_root_model(kind: Any) -> bool:
    return bool(getattr(kind, "__pydantic_root_model__", False))


def likeness(value: Any, member: Any) -> int:
    """It looks at no nested value."""
    return max([_likeness(value, plain) for plain in members_of(member)])


def _likeness(value: Any, member: Any) -> int:
    if (keys := _keys_of(member)) is None:
        if member is type(value) and member in SCALARS and member is not str:
            return EXACT
        is_other_kind = member is NONE or (member in SCALARS and type(value) in _CONTAINERS)
        if type(value) is dict and kind_of(member) in (list, tuple, set, frozenset, Literal):
            return RULED_OUT
        return RULED_OUT if is_other_kind else POSSIBLE
    if type(value) is not dict:
        return POSSIBLE if keys.open else RULED_OUT
    tagged = [key for key in keys.tags if value.get(key) is not None]
    if not all(any(is_choice(value[key], it) for it in keys.tags[key]) for key in tagged):
        return RULED_OUT
    is_whole = keys.required <= {keys.names.get(key) for key in value}
    all_known = value.keys() <= keys.names.keys()
    if is_whole and all_known:
        return EXACT
    is_recognised = tagged or (value and all_known) or (keys.required and is_whole)
    return RECOGNISED if is_recognised else UNLIKE


class Review:
    """Walks JSON beside what it was converted to. `coerced` gets each scalar whose kind changed."""

    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        self._steps: list[object] = []
        self.coerced: list[tuple[str, Any, str]] = []

    def check(self, value: Any, result: Any, hint: Hint) -> None:
        """Raises `MismatchError` where a union fell through, or a number was rounded."""
        kind: Any = type(result)
        if type(value) is not kind and _is_root_model(kind):
            self.check(value, result.root, field_hints(kind)["root"])
        elif type(value) is dict:
            if len(hint.members) > 1:
                self._check_member(value, result, hint)
            self._check_object(value, result, hint)
        elif type(value) is list:
            if isinstance(result, list | tuple | set | frozenset) and not _is_as_given(
                value, result
            ):
                items = zip(value, cycle(result), hint.items(kind, len(result)), strict=False)
                for at, (given, item, each) in enumerate(items):
                    self._step(at, given, item, each)
        elif type(value) is float and kind in (int, Decimal):
            try:
                refuse_if_rounded(value, kind)
            except MismatchError as error:
                raise error.under(path_of(self._steps)) from None
        elif type(value) is not kind and (wanted := _other_kind(value, result)):
            self.coerced.append((path_of(self._steps), value, wanted))

    def _step(self, step: object, value: Any, result: Any, hint: Hint) -> None:
        if type(value) is not type(result) or type(value) in _CONTAINERS:
            self._steps.append(step)
            self.check(value, result, hint)
            self._steps.pop()

    def _check_object(self, value: dict[str, Any], result: Any, hint: Hint) -> None:
        kind: Any = type(result)
        if keys := _keys_of(kind):
            hints = field_hints(hint.record(kind))
            for key, item in value.items():
                if name := keys.names.get(key):
                    self._step(key, item, getattr(result, name, item), hints[name])
        elif isinstance(result, Mapping):
            _, each, named = hint.entries(kind)
            same_keys = value.keys() >= result.keys()
            for key, (made, item) in zip(
                result if same_keys else value, result.items(), strict=False
            ):
                self._step(key, value[key], item, named.get(made, each))

    def _check_member(self, value: dict[str, Any], result: Any, hint: Hint) -> None:
        kind: Any = type(result)
        records = {it: _likeness(value, it) for it in hint.members if _keys_of(it)}
        own = [it for it in records if it in hint.matching(kind)]
        if kind is dict:  # Only a TypedDict that has these keys can have made it.
            own = [it for it in own if is_typed_dict(it) and records[it] == EXACT]
        rivals = [it for it in records if it not in own and records[it] != RULED_OUT]
        keys = _keys_of(kind)
        ignored = set() if keys is None or keys.open else value.keys() - keys.names.keys()
        score = max([records[it] for it in own], default=POSSIBLE)
        for rival in sorted(rivals, key=records.__getitem__, reverse=True):
            known = getattr(_keys_of(rival), "names", {}).keys()
            if (value and records[rival] > max(score, POSSIBLE)) or ignored & known:
                raise self._why_not(value, rival).under(path_of(self._steps))
        if ignored and ignored == value.keys() and len(set(hint.members) - {NONE}) > 1:
            unknown = mismatch(f"none of the keys {[*value][:10]} is a field that it can have")
            raise unknown.under(path_of(self._steps))

    def _why_not(self, value: Any, member: Any) -> MismatchError:
        try:
            self._convert(value, member)
        except MismatchError as error:
            return error
        return mismatch(f"it mixes the fields of {kind_of(member).__name__} with another type's")


def _is_as_given(value: list[Any], result: Any) -> bool:
    kinds = set(map(type, value))
    return len(kinds) <= 1 and kinds == set(map(type, result)) and not kinds & _CONTAINERS


def _other_kind(value: Any, result: Any) -> str | None:
    """The JSON type that the result has, if the value has another."""
    result = result.value if isinstance(result, enum.Enum) else result
    if isinstance(result, bool):
        return None if type(value) is bool else "boolean"
    if isinstance(result, int | float):
        wanted = "integer" if isinstance(result, int) else "number"
        return wanted if type(value) in (str, bool) else None
    return "string" if isinstance(result, _TIMES) and type(value) in (int, float, bool) else None


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in _CONTAINERS:
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def pydantic_hook(annotation: Any, convert: Convert) -> Convert:
    from pydantic import TypeAdapter, ValidationError

    adapter, hint = TypeAdapter(annotation), hint_for(annotation)

    def validate(value: Any, _: Any) -> Any:
        text = dumps(value)
        try:
            result = adapter.validate_json(text)
        except ValidationError as error:
            raise MismatchError((path_of(it["loc"]), it["msg"]) for it in error.errors()) from None
        review = Review(convert)
        review.check(value, result, hint)
        if review.coerced:
            # A validator of the user's may have done it, which only strict mode can tell.
            try:
                adapter.validate_json(text, strict=True)
            except ValidationError as error:
                refused = {repr(leaf) for it in error.errors() for leaf in _leaves(it["input"])}
                faults = [
                    fault
                    for path, given, wanted in review.coerced
                    if repr(given) in refused
                    for fault in expected(wanted, given).under(path).faults
                ]
                if faults:
                    raise MismatchError(faults) from None
        return result

    return validate
