"""Facts and events as the data that a persistent store keeps, by the types of their fields."""

import types
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from attrs import fields, has, resolve_types
from msgspec import structs

from .._vocabulary.errors import FormatError
from .._vocabulary.json import dumps, loads
from .._vocabulary.messages import AssistantMessage, Message, ToolCall
from .._vocabulary.storing import message_from_stored, message_to_stored
from .facts import Fact
from .ledger import FACT_TYPES, Ledger
from .values import Value

_EMPTY = message_to_stored(AssistantMessage(()))


class Converter(NamedTuple):
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


def _checked(kinds: tuple[type, ...], dump: Callable[[Any], Any] = lambda it: it) -> Converter:
    def load(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise TypeError(f"{value!r:.60} is no {kinds[0].__name__}")
        return value

    return Converter(dump, load)


def _as_json(value: Any) -> Any:
    """What users put in, as far as JSON can hold it."""
    try:
        return value if value is None or type(value) is str else loads(dumps(value))
    except Exception:
        return None


def _one_of(choices: Sequence[object]) -> Converter:
    def load(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{value!r:.60} is none of {choices}")
        return value

    return Converter(lambda it: it, load)


def _message(kinds: tuple[type, ...]) -> Converter:
    check = _checked(kinds).load

    return Converter(message_to_stored, lambda data: check(message_from_stored(data)))


def _tool_call() -> Converter:
    load = _message((AssistantMessage,)).load
    return Converter(
        lambda it: message_to_stored(AssistantMessage([it]))["parts"][0],
        lambda data: load({**_EMPTY, "parts": [data]}).tool_calls[0],
    )


def _record(kind: Any) -> Converter:
    """A field that has its default is left out, so that a later release can add one."""
    stored: Sequence[Any] = (
        structs.fields(kind)
        if issubclass(kind, Fact)
        else [it for it in fields(resolve_types(kind)) if it.metadata.get("stored", True)]
    )
    converters = {it.name: converter_for(it.type) for it in stored}
    plan = [(it.name, it.default, converters[it.name].dump) for it in stored]

    def dump(record: Any) -> dict[str, Any]:
        return {
            name: convert(value)
            for name, default, convert in plan
            if (value := getattr(record, name)) is not default
        }

    return Converter(
        dump, lambda data: kind(**{name: converters[name].load(it) for name, it in data.items()})
    )


def _make_converter(kind: Any) -> Converter:
    origin, inner = get_origin(kind), get_args(kind)
    if kind == Message:
        return _message(inner)
    if origin in (Union, types.UnionType):
        [member] = [it for it in inner if it is not type(None)]
        dump, load = converter_for(member)
        return Converter(
            lambda it: None if it is None else dump(it), lambda it: None if it is None else load(it)
        )
    if origin is Literal:
        return _one_of(inner)
    if origin in (tuple, Sequence):
        dump, load = converter_for(inner[0])
        check = _checked((list,)).load
        return Converter(lambda it: [*map(dump, it)], lambda it: tuple(map(load, check(it))))
    if origin in (dict, Mapping):
        return _checked((dict,), lambda it: _as_json(it) or {} if it else {})
    if kind in (str, int, bool, float):
        return _checked((kind, int) if kind is float else (kind,))
    if kind in get_args(Message):
        return _message((kind,))
    if kind is ToolCall:
        return _tool_call()
    if kind is not Any and issubclass(kind, Value):
        return Converter(kind.stored, kind.from_stored)
    if has(kind) or (kind is not Any and issubclass(kind, Fact)):
        return _record(kind)
    return Converter(_as_json if kind is Any else lambda _: None, lambda it: it)


converter_for: Callable[[Any], Converter] = cache(_make_converter)


def fact_to_data(fact: Fact) -> dict[str, Any]:
    return {"fact": type(fact).__name__, **converter_for(type(fact)).dump(fact)}


def _fact_from_data(data: Any) -> Fact:
    rest = dict(data)
    fact: Fact = converter_for(FACT_TYPES[rest.pop("fact")]).load(rest)
    return fact


def replay(call_id: str, stored: Sequence[Any], *, persistent: bool) -> Ledger:
    """Raises `FormatError` unless every fact is understood: any one may change what is right."""
    try:
        ledger = Ledger.replay(map(_fact_from_data, stored) if persistent else stored)
        if ledger.calls and () not in ledger.calls:
            raise KeyError("the outermost call")
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(
            f"the record of call {call_id!r} is damaged, or is from a newer release: {error!r}"
        ) from error
    return ledger
