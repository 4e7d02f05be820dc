"""Values as JSON that gives them back equal, for a compensator that runs after a crash."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

import msgspec

from .._vocabulary.errors import DefinitionError
from . import stored_data
from . import stored_forms as forms
from .conversion import structure
from .hints import ANY, Hint, field_hints, hint_for, is_collection
from .inspection import NONE, Field, has_fields, kind_of, type_name
from .mismatch import MismatchError, mismatch
from .rounding import accepts_rounded
from .schema import object_schema
from .stored_data import has_form, readable

__all__ = ["ArgumentsCodec", "Codec", "MismatchError", "codec_for", "readable"]

_LOST = "the value cannot be stored"
_DEFAULT = stored_data.tagged("default", None)


class Codec:
    """Stores the values of one type. Errors name the path of a value, and never show it."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._hint = hint_for(annotation)

    def dump(self, value: Any) -> Any:
        """JSON values that any database keeps. Raises `ValueError` if something would be lost."""
        try:
            data = self._dump(value)
            # Each part was checked as it was taken apart. This checks that the whole goes together.
            if not (data is value or (type(value) in (list, dict) and data == value)):
                self._load(data)
            return data
        except MismatchError as error:
            raise ValueError(f"{_LOST}: {error}") from None
        except RecursionError:
            raise ValueError(
                "the value cannot be stored: it holds itself, or nests too deeply"
            ) from None

    def load(self, data: Any) -> Any:
        """The value that `dump` was given. Raises `MismatchError` if the type has changed."""
        try:
            return self._load(data)
        except RecursionError:
            raise mismatch("it nests too deeply") from None

    def load_plain(self, data: Any) -> Any:
        """The value that format 1 stored as plain JSON. Raises `MismatchError`."""
        if self._hint.members == (Any,):
            return data
        try:
            object_schema([Field("value", self.annotation, required=True)], "the value")
        except DefinitionError:
            # msgspec wrote it, and reads types that a model is never asked for, such as bytes.
            try:
                return msgspec.convert(data, self.annotation, str_keys=True)
            except (msgspec.ValidationError, NameError, TypeError) as error:
                raise mismatch(str(error)) from None
        return _converted_again(lambda it: structure(it, self.annotation), data)

    def _dump(self, value: Any) -> Any:
        return stored_data.dump(value, self._hint)

    def _load(self, data: Any) -> Any:
        return stored_data.load(data, self._hint)


class ArgumentsCodec(Codec):
    """Stores the dict of a function's arguments. A parameter added since gets its default."""

    def __init__(self, fields: Sequence[Field], convert: Callable[[Any], Any]) -> None:
        super().__init__(dict[str, Any])
        self._fields = {field.name: field for field in fields}
        self._hints = {field.name: hint_for(field.type) for field in fields}
        self._convert = convert

    def load_plain(self, data: Any) -> Any:
        """Format 1 kept only the model's JSON, so that is converted again."""
        return _converted_again(self._convert, data)

    def _dump(self, value: Any) -> Any:
        data = {}
        for name, argument in value.items():
            try:
                data[name] = stored_data.dump(argument, self._hints.get(name, ANY))
            except MismatchError as error:
                if name not in self._fields or argument is not self._fields[name].default:
                    raise error.under(f".{name}") from None
                data[name] = dict(_DEFAULT)  # Such as a sentinel.
        return data

    def _load(self, data: Any) -> Any:
        if type(data) is not dict:
            raise mismatch("the arguments are not an object")
        given = {name: it for name, it in data.items() if it != _DEFAULT}
        return stored_data.load_fields(given, self._fields, self._hints, {}, ())


def _converted_again(convert: Callable[[Any], Any], data: Any) -> Any:
    """Whatever a validator raises is a `MismatchError`, so that the record only waits."""
    before = accepts_rounded.set(True)
    try:
        return convert(data)
    except MismatchError:
        raise
    except Exception as error:
        raise mismatch(f"converting it raised {type(error).__name__}") from error
    finally:
        accepts_rounded.reset(before)


def codec_for(annotation: Any) -> Codec:
    """Raises `DefinitionError` for a type whose values could never be stored."""
    members = [member for member in hint_for(annotation).members if member is not NONE]
    if members and (why := _why_unstorable(hint_for(*members), [])):
        raise DefinitionError(
            f"{type_name(annotation)} cannot be stored, as {why}; use plain data, a dataclass, "
            "an attrs or pydantic class, or register_type"
        )
    return Codec(annotation)


def _why_unstorable(hint: Hint, seen: list[Any]) -> str | None:
    if hint.open or hint.choices:
        return None
    reasons = [_why_never(member, seen) for member in hint.classes]
    return reasons[0] if all(reasons) else None


def _why_never(member: Any, seen: list[Any]) -> str | None:
    kind = kind_of(member)
    if kind in (bool, NONE) or member in seen or forms.scalar_form(kind):
        return None
    if has_fields(member):
        parts: Iterable[Hint] = field_hints(member).values()
    elif has_form(kind) or any(issubclass(it, kind) for it in forms.CLASSES.values()):
        arguments = get_args(member) if is_collection(member) else ()
        parts = [hint_for(argument) for argument in arguments if argument is not ...]
    else:
        is_users_base = inspect.isabstract(kind) and kind.__module__ != "collections.abc"
        may_be = is_users_base or any(map(has_form, forms.subclasses_of(kind)))
        return None if may_be else f"{kind.__name__} has no JSON form"
    seen.append(member)
    return next(filter(None, (_why_unstorable(part, seen) for part in parts)), None)
