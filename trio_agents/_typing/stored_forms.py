"""How each class that JSON lacks is taken apart and put together. Stored data depends on it all.

Putting together never runs a constructor or a validator of the user's: the value has passed them
once, and a second pass could change it or refuse it.
"""

import base64
import collections
import datetime
import enum
import fractions
import functools
import ipaddress
import pathlib
import sys
import types
import uuid
import zoneinfo
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from .._vocabulary.messages import Document, Image
from . import registry
from .inspection import is_model, is_named_tuple

SECRET = "secret"

_SCRIPTS = ("__main__", "__mp_main__")
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
# What libraries keep on an instance for themselves.
_CACHED_HASH = "_attrs_cached_hash"
_BOOKKEEPING = ("__orig_class__", "_sa_instance_state", _CACHED_HASH)


class Form(NamedTuple):
    """`take_apart(value)` gives simpler values, and `put_together(its class, those)` the value."""

    take_apart: Callable[[Any], Any]
    put_together: Callable[[Any, Any], Any]


def _called(kind: Any, parts: Any) -> Any:
    return kind(parts)


def _created(base: Any) -> Callable[[Any, Any], Any]:
    """For a built-in class, or a subclass of it."""

    def create(kind: Any, parts: Any) -> Any:
        value = base.__new__(kind, parts)
        if base.__hash__ is None:  # A mutable one is filled afterwards.
            base.__init__(value, parts)
        return value

    return create


def _moment(value: datetime.datetime) -> str:
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return f"{value.isoformat()}[{zone}]" if zone else value.isoformat()


def _from_moment(kind: Any, text: str) -> Any:
    written, _, zone = text.removesuffix("]").partition("[")
    value = kind.fromisoformat(written)
    if not zone:
        return value
    first = value.replace(tzinfo=zoneinfo.ZoneInfo(zone))
    return first if first.utcoffset() == value.utcoffset() else first.replace(fold=1)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _from_base64(kind: Any, text: str) -> Any:
    return _created(bytes if issubclass(kind, bytes) else bytearray)(
        kind, base64.b64decode(text, validate=True)
    )


def _file(value: Any) -> dict[str, Any]:
    data = None if value.data is None else _base64(value.data)
    return {"base64": data, "media_type": value.media_type, "url": value.url, "name": value.name}


def _from_file(kind: Any, parts: dict[str, Any]) -> Any:
    data = None if parts["base64"] is None else _from_base64(bytes, parts["base64"])
    return kind(data, parts["media_type"], url=parts["url"], name=parts["name"])


def _member(kind: Any, value: Any) -> Any:
    member = kind(value)
    if member.value != value:  # `_missing_` may give any member.
        raise ValueError("no member has the stored value")
    return member


_TEXT = Form(str, _called)
_DATE = Form(lambda value: value.isoformat(), lambda kind, text: kind.fromisoformat(text))
_FILE = Form(_file, _from_file)

# By tag. The forms of `str`, `int` and `float` are for values that some database would change.
SCALAR_FORMS: dict[str, tuple[type, Form]] = {
    "text": (
        str,
        Form(
            lambda text: str.encode(text, "unicode_escape").decode(),
            lambda kind, text: str.__new__(kind, text.encode().decode("unicode_escape")),
        ),
    ),
    "integer": (int, Form(hex, lambda kind, text: int.__new__(kind, text, 16))),
    "float": (float, Form(float.__repr__, _created(float))),
    "complex": (complex, Form(complex.__repr__, _created(complex))),
    "decimal": (Decimal, Form(Decimal.__str__, _created(Decimal))),
    "fraction": (fractions.Fraction, Form(str, _created(fractions.Fraction))),
    "uuid": (uuid.UUID, _TEXT),
    "bytes": (bytes, Form(_base64, _from_base64)),
    "bytearray": (bytearray, Form(_base64, _from_base64)),
    "datetime": (datetime.datetime, Form(_moment, _from_moment)),
    "date": (datetime.date, _DATE),
    "time": (datetime.time, _DATE),
    "timedelta": (
        datetime.timedelta,
        Form(msgspec.to_builtins, lambda k, t: msgspec.convert(t, k)),
    ),
    "zone": (zoneinfo.ZoneInfo, _TEXT),
    "range": (range, Form(lambda it: [it.start, it.stop, it.step], lambda _, ends: range(*ends))),
    "path": (type(pathlib.Path()), _TEXT),
    "posix path": (pathlib.PurePosixPath, _TEXT),
    "windows path": (pathlib.PureWindowsPath, _TEXT),
    "ipv4 address": (ipaddress.IPv4Address, _TEXT),
    "ipv6 address": (ipaddress.IPv6Address, _TEXT),
    "ipv4 network": (ipaddress.IPv4Network, _TEXT),
    "ipv6 network": (ipaddress.IPv6Network, _TEXT),
    "image": (Image, _FILE),
    "document": (Document, _FILE),
}
# By tag: the class, and how to make one of it from a list of its items.
SEQUENCE_FORMS: dict[str, tuple[type, Callable[[Any, Any], Any]]] = {
    base.__name__: (base, _created(base))
    for base in (list, tuple, set, frozenset, collections.deque)
}
# By tag: the class, and how to make one of it from a dict.
MAPPING_FORMS: dict[str, tuple[type, Callable[[Any, Any], Any]]] = {
    "dict": (dict, _created(dict)),
    "ordered dict": (collections.OrderedDict, _created(collections.OrderedDict)),
    "counter": (collections.Counter, _created(dict)),
    "read-only dict": (types.MappingProxyType, _called),
}
CLASSES = {
    tag: kind
    for forms in (SCALAR_FORMS, SEQUENCE_FORMS, MAPPING_FORMS)
    for tag, (kind, _) in forms.items()
} | {"default dict": collections.defaultdict}
_TAGS = {kind: tag for tag, kind in CLASSES.items()}

_DEFAULT_DICT = Form(
    lambda it: [it.default_factory and _factory_name(it.default_factory), dict(it)],
    lambda _, parts: collections.defaultdict(parts[0] and _FACTORIES[parts[0]], parts[1]),
)
STRUCT = Form(msgspec.structs.asdict, lambda kind, state: kind(**state))
_SECRET = Form(lambda it: {SECRET: it.get_secret_value()}, lambda kind, it: kind(it[SECRET]))


def _factory_name(factory: Any) -> str:
    if factory not in _FACTORIES.values():
        raise ValueError("its default_factory would be lost")
    return str(factory.__name__)


def _inherited(kind: type, forms: dict[str, tuple[type, Any]]) -> Any:
    tags = [_TAGS[base] for base in kind.__mro__ if base in _TAGS]
    return forms[tags[0]][1] if tags and tags[0] in forms else None


@functools.lru_cache(maxsize=1024)
def scalar_form(kind: Any) -> Form | None:
    """The form of a class whose parts no annotation describes."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    if known := registry.registration_of(kind):
        return Form(known.to_json, lambda _, parts: known.from_json(parts))
    if issubclass(kind, enum.Enum):
        return Form(lambda member: member.value, _member)
    if issubclass(kind, collections.defaultdict):
        return _DEFAULT_DICT
    if "numpy" in packages and issubclass(kind, sys.modules["numpy"].generic):
        return Form(lambda it: str(it) if it.dtype.kind == "M" else it.item(), _called)
    if packages & {"pydantic", "pydantic_core"} and not is_model(kind):
        if hasattr(kind, "get_secret_value"):
            return _SECRET
        if hasattr(kind, "unicode_string"):  # A URL.
            return _TEXT
    form: Form | None = _inherited(kind, SCALAR_FORMS)
    return form


registry.on_change.append(scalar_form.cache_clear)


def pydantic_form(kind: Any) -> Form:
    """For a class that tells pydantic how to read and write it."""
    from pydantic import TypeAdapter

    adapter = TypeAdapter(kind)
    take_apart = functools.partial(adapter.dump_python, mode="json")
    return Form(take_apart, lambda _, parts: adapter.validate_python(parts))


def sequence_maker(kind: type) -> Callable[[Any, Any], Any] | None:
    return None if is_named_tuple(kind) else _inherited(kind, SEQUENCE_FORMS)


def mapping_maker(kind: type) -> Callable[[Any, Any], Any] | None:
    maker: Callable[[Any, Any], Any] | None = _inherited(kind, MAPPING_FORMS)
    return maker


def state_of(value: Any) -> dict[str, Any]:
    """Every attribute that an instance holds, but for what it can compute again."""
    kind: Any = type(value)
    if is_model(kind):
        state = vars(value) | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    elif is_named_tuple(kind):
        state = dict(zip(kind._fields, value, strict=True))
    elif isinstance(value, msgspec.Struct):
        state = msgspec.structs.asdict(value)
    else:
        slots = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
        state = getattr(value, "__dict__", {}) | slots
    skipped = _not_state(kind)
    return {name: item for name, item in state.items() if name not in skipped}


@functools.lru_cache(maxsize=1024)
def _not_state(kind: Any) -> set[str]:
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    return {
        *_BOOKKEEPING,
        *[name for name, it in members if isinstance(it, functools.cached_property)],
    }


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> dict[str, Any]:
    owners = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [member for base in owners for member in vars(base).items()]
    return {name: it for name, it in members if isinstance(it, types.MemberDescriptorType)}


def with_state(kind: Any, state: dict[str, Any], unset: list[str]) -> Any:
    """The reverse of `state_of`. `unset` has the fields that pydantic gave their defaults."""
    if is_named_tuple(kind):
        return tuple.__new__(kind, [state[name] for name in kind._fields])
    if issubclass(kind, msgspec.Struct):
        return kind(**state)
    mapped = getattr(kind, "_sa_class_manager", None)  # SQLAlchemy must know of each instance.
    value = mapped.new_instance() if mapped else object.__new__(kind)
    if is_model(kind):
        private = {name: state[name] for name in state if name in kind.__private_attributes__}
        public = {name: state[name] for name in state if name not in private}
        is_open = kind.model_config.get("extra") == "allow"
        extra = {name: public[name] for name in public if is_open and name not in kind.model_fields}
        vars(value).update({name: public[name] for name in public if name not in extra})
        state = {
            "__pydantic_fields_set__": (kind.model_fields.keys() | extra.keys()) - set(unset),
            "__pydantic_extra__": extra if is_open else None,
            "__pydantic_private__": private if kind.__private_attributes__ else None,
        }
    elif _CACHED_HASH in getattr(getattr(kind.__hash__, "__code__", None), "co_names", ()):
        state = state | {_CACHED_HASH: None}
    for name, item in state.items():
        if name in _slots(kind):
            _slots(kind)[name].__set__(value, item)
        else:
            vars(value)[name] = item
    return value


def tag_of(kind: type) -> str:
    return _TAGS.get(kind) or f"{kind.__module__}:{kind.__qualname__}"


def class_tagged(tag: str, declared: list[type]) -> type | None:
    """The class of this tag among those that are loaded. Nothing is imported.

    One that is declared, or a subclass of it, is found even if it has moved to another module.
    """
    if tag in CLASSES:
        return CLASSES[tag]
    module, _, name = tag.partition(":")
    if exact := [kind for kind in declared if tag_of(kind) == tag]:
        return exact[0]
    family = [*declared, *[it for base in declared for it in subclasses_of(base)]]
    if named := [kind for kind in family if kind.__qualname__ == name]:
        return ([kind for kind in named if kind.__module__ == module] or named)[-1]
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    # It is local to a function, or in a script, whose module has another name when imported.
    named = [
        kind
        for kind in subclasses_of(object)
        if kind.__qualname__ == name
        and (kind.__module__ == module or module in _SCRIPTS or kind.__module__ in _SCRIPTS)
    ]
    return named[-1] if named else None


def subclasses_of(base: type) -> Iterator[type]:
    """Oldest first, among those of one parent."""
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield kind
        yield from subclasses_of(kind)
