"""Any value as JSON values for a model to read, whole and true, or else `EncodingError`."""

import array
import base64
import collections
import dataclasses
import datetime
import enum
import functools
import io
import math
import re
import types
import urllib.parse
from collections import abc
from decimal import Decimal
from itertools import chain
from operator import attrgetter
from pathlib import PurePath
from typing import Any
from uuid import UUID

import attrs
import msgspec

from .._vocabulary.errors import ToolError
from .._vocabulary.messages import Media
from . import census, registry, tables
from .inspection import is_model, is_record
from .mismatch import path_of

_AS_IN_JSON = frozenset([str, int, bool, type(None)])
_AS_MSGSPEC_WRITES = frozenset([Decimal, UUID, datetime.date, datetime.datetime, datetime.time])
# Marks of a text that only names its object, or shows a part of it.
_NOT_WHOLE = re.compile(r"\A<.*>\Z| at 0x[0-9a-fA-F]+|\.\.\.|…", re.DOTALL)
# A query of SQLAlchemy or peewee, or a manager of Django, whose text is only its SQL or its name.
_QUERY_METHODS = ("execution_options", "execute", "get_queryset")

# It gives a value that is one step nearer to JSON.
Simplifier = abc.Callable[[Any], Any]


class EncodingError(ToolError, ValueError):
    """A value cannot be given to a model whole and true."""

    def __init__(self, problem: str, steps: tuple[object, ...] = ()) -> None:
        super().__init__(f"cannot encode the value at ${path_of(steps)} for the model: {problem}")
        self.problem, self.steps = problem, steps


def to_plain(
    value: Any, on_file: abc.Callable[[Media], Any] | None = None, *, for_program: bool = False
) -> Any:
    """`on_file` gives what stands for an image or a document. With none, it is a record.

    `for_program` is for JSON that is converted again, so it has secrets and pydantic's aliases.
    """
    try:
        return _Walk(on_file, for_program).plain(value)
    except RecursionError:
        raise EncodingError("it holds itself, or nests too deeply") from None


def quick_json(value: Any) -> bytes | None:
    """What `to_plain` would encode to, if msgspec's own way, which is far faster, is the same."""
    if type(value) in _AS_IN_JSON or (
        type(value) is dict and _AS_IN_JSON.issuperset(map(type, value.values()))
    ):
        return None  # Walking it is as quick.
    simplified, roots = set(), [value]

    def simplify(item: Any) -> Any:
        kind: Any = type(item)
        if tables.is_orm_row(kind):
            raise TypeError
        simplified.add(kind)
        roots.append(_simplifier(kind)(item))
        return roots[-1]

    def inspect(kind: Any, values: list[Any]) -> abc.Iterable[Any] | None:
        if kind in _AS_IN_JSON or kind in _AS_MSGSPEC_WRITES or kind in simplified:
            return ()
        if kind is float:
            return () if all(map(math.isfinite, values)) else None
        if issubclass(kind, enum.Enum) and not registry.registration_of(kind):
            return [member.value for member in set(values)]
        if (names := _field_names(kind)) is not None:
            return chain.from_iterable([map(attrgetter(name), values) for name in names])
        return census.parts_of_json(list if kind is tuple else kind, values)

    try:
        data = msgspec.json.encode(value, enc_hook=simplify)
        return data if census.passes(roots, inspect) else None
    except Exception:  # `to_plain` says what is wrong, and where.
        return None


def _field_names(kind: Any) -> list[str] | None:
    """Those that a model is shown of an attrs class or a dataclass."""
    is_special = (
        issubclass(kind, Media) or registry.registration_of(kind) or tables.is_orm_row(kind)
    )
    return _public_fields(kind) if is_record(kind) and not is_special else None


def _public_fields(kind: Any) -> list[str]:
    if attrs.has(kind):  # In attrs, an underscore makes a field private.
        return [field.name for field in attrs.fields(kind) if field.name[0] != "_"]
    return [field.name for field in dataclasses.fields(kind)]


class _Walk:
    def __init__(self, on_file: abc.Callable[[Media], Any] | None, for_program: bool) -> None:
        self._on_file, self._for_program = on_file, for_program
        self._open_rows: set[int] = set()

    def plain(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _AS_IN_JSON:
            return value
        if kind is float:  # JSON has no such numbers, and null would be untrue.
            return value if math.isfinite(value) else str(Decimal(value))
        if kind is list:
            return value if _AS_IN_JSON.issuperset(map(type, value)) else self._each(value, None)
        if kind is dict:
            return self._object(value)
        if self._on_file is not None and isinstance(value, Media):
            return self._on_file(value)
        if self._for_program and hasattr(kind, "get_secret_value"):
            return self.plain(value.get_secret_value())
        if self._for_program and is_model(kind):
            return self.plain(value.model_dump(by_alias=True, round_trip=True))
        if tables.is_orm_row(kind):
            return self._row(value)
        return self.plain(_simplified(_simplifier(kind), value))

    def _each(self, values: abc.Iterable[Any], steps: abc.Iterable[Any] | None) -> list[Any]:
        done: list[Any] = []
        try:
            for value in values:
                done.append(value if type(value) in _AS_IN_JSON else self.plain(value))
        except EncodingError as error:
            step = len(done) if steps is None else list(steps)[len(done)]
            raise EncodingError(error.problem, (step, *error.steps)) from error.__cause__
        return done

    def _object(self, value: dict[Any, Any]) -> Any:
        keys: abc.Iterable[str] = value
        if not {str}.issuperset(map(type, value)):
            keys = [
                key if type(key) is str else msgspec.json.encode(key).decode()
                for key in self._each(value, None)
            ]
        return tables.named(keys, self._each(value.values(), keys))

    def _row(self, row: Any) -> Any:
        """An ORM's objects point back at each other, so the way back has only the columns."""
        if id(row) in self._open_rows:
            return self.plain(_simplified(tables.columns_of, row))
        self._open_rows.add(id(row))
        plain = self.plain(_simplified(tables.columns_of, row) | tables.loaded_beside(row))
        self._open_rows.remove(id(row))
        return plain


def _simplified(simplify: Simplifier, value: Any) -> Any:
    try:
        return simplify(value)
    except (EncodingError, RecursionError):
        raise
    except Exception as error:
        raise EncodingError(f"{type(value).__name__}: {str(error) or repr(error)}") from error


@functools.lru_cache(maxsize=1024)
def _simplifier(kind: Any) -> Simplifier:
    if known := registry.registration_of(kind):
        return known.to_json
    if special := tables.simplifier(kind):
        return special
    for bases, simplify in _BY_BASE:
        if issubclass(kind, bases):
            return simplify
    if is_model(kind):
        return _pydantic(kind)
    if is_record(kind):
        return _attributes(_public_fields(kind))
    if hasattr(kind, "_fields") and issubclass(kind, abc.Sequence):
        return lambda row: tables.named(row._fields, list(row))
    if issubclass(kind, abc.Mapping):
        return _mapping
    if hasattr(kind, "keys") and issubclass(kind, abc.Sequence):  # A row, such as sqlite3's.
        return lambda row: tables.named(row.keys(), list(row))
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        return _mapping
    for method in ("tolist", "to_list", "to_dict", "as_dict", "model_dump"):
        if hasattr(kind, method):
            return lambda value: getattr(value, method)()
    if issubclass(kind, abc.Iterator | abc.AsyncIterable | abc.Awaitable):
        return _refuse_lazy
    if any(hasattr(kind, method) for method in _QUERY_METHODS):
        return _refuse_lazy
    return list if issubclass(kind, _COLLECTIONS) else _own_text


registry.on_change.append(_simplifier.cache_clear)


def _attributes(names: list[str]) -> Simplifier:
    return lambda record: {name: getattr(record, name) for name in names if hasattr(record, name)}


def _mapping(value: Any) -> Any:
    pairs = list(value.multi_items() if hasattr(value, "multi_items") else _pairs(value))
    return tables.named([key for key, _ in pairs], [item for _, item in pairs])


def _pairs(value: Any) -> abc.Iterable[tuple[Any, Any]]:
    return value.items() if hasattr(value, "items") else dict(value).items()


def _struct(value: msgspec.Struct) -> dict[str, Any]:
    config = value.__struct_config__
    tag = {config.tag_field: config.tag} if config.tag_field else {}
    fields = {it.encode_name: getattr(value, it.name) for it in msgspec.structs.fields(value)}
    return tag | {name: it for name, it in fields.items() if it is not msgspec.UNSET}


def _base64(data: Any) -> str:
    return base64.b64encode(bytes(data)).decode()


def _moment(value: Any) -> Any:
    exact = type(value).__module__ == "datetime"
    return msgspec.to_builtins(value) if exact else value.isoformat()


def _duration(value: Any) -> Any:
    return msgspec.to_builtins(datetime.timedelta(value.days, value.seconds, value.microseconds))


_COLLECTIONS = (abc.Sequence, abc.Set, abc.MappingView, collections.deque, array.array)
_BY_BASE: list[tuple[Any, Simplifier]] = [
    (enum.Enum, lambda member: member.value),
    (str, lambda text: str.__str__(text)[:]),
    (int, int.__int__),
    (float, float.__float__),
    ((bytes, bytearray, memoryview), _base64),
    ((io.BytesIO, io.StringIO), lambda file: file.getvalue()),
    ((datetime.date, datetime.time), _moment),
    (datetime.timedelta, _duration),
    ((Decimal, UUID, PurePath, collections.UserString), str),
    ((urllib.parse.ParseResult, urllib.parse.SplitResult), lambda url: url.geturl()),
    (BaseException, lambda error: f"{type(error).__name__}: {error}"),
    (types.SimpleNamespace, lambda it: dict(vars(it))),
    (msgspec.Struct, _struct),
]


def _pydantic(kind: Any) -> Simplifier:
    """JSON mode fails on binary data and may turn infinity into null, so it is the last resort."""

    def dump(model: Any) -> Any:
        try:
            return model.model_dump()
        except TypeError:  # A set of models cannot be a set of dicts.
            return model.model_dump(mode="json")

    if _has_json_serializer(kind.__pydantic_core_schema__):
        return lambda model: model.model_dump(mode="json")
    return dump


def _has_json_serializer(schema: Any) -> bool:
    """Whether the user has said how some part is written as JSON, which may be to hide it."""
    if isinstance(schema, list | tuple):
        return any(map(_has_json_serializer, schema))
    if not isinstance(schema, dict):
        return False
    if str(schema.get("when_used")).startswith("json") and "function" in schema:
        return not str(getattr(schema["function"], "__module__", "")).startswith("pydantic")
    return any(map(_has_json_serializer, schema.values()))


def _refuse_lazy(value: Any) -> Any:
    raise ValueError("reading it could block or never end; return a list of its items")


def _own_text(value: Any) -> str:
    """A class that writes its own text is taken at its word, unless the text is plainly partial."""
    text = str(value)
    if _NOT_WHOLE.search(text) or hasattr(value, "shape"):
        raise ValueError(
            "it has no JSON form, and its str() does not show all of it; "
            "return plain data or a dataclass, or use register_type"
        )
    return text
