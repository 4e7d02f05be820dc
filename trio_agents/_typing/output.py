"""Structured output: a type as the schema to ask for, and the way back from the answer."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin

from .._vocabulary.errors import DefinitionError
from .._vocabulary.json import dumps, loads
from .._vocabulary.messages import Message, SystemMessage
from .._vocabulary.requests import OutputSpec
from . import prose, registry
from .conversion import structure
from .fields import with_pydantic_field
from .hints import Hint, hint_for
from .inspection import Field, is_pydantic, kind_of, unalias
from .mismatch import MismatchError, mismatch
from .prose import json_in
from .repairs import Place, with_repairs
from .schema import object_schema
from .strict import strict_schema

__all__ = ["WRAPPER_KEY", "OutputType", "json_in", "output_type", "with_instructions"]

T = TypeVar("T")

WRAPPER_KEY = "value"


class OutputType(Generic[T]):
    """Providers want an object, so any other type is `wrapped` in one, under `WRAPPER_KEY`.

    A union of `str` and an object or array `allows_prose`. Then `spec` is `None`, as a provider
    would force JSON, and `instruct` puts the schema in the prompt.
    """

    def __init__(self, annotation: Any) -> None:
        field = with_pydantic_field(Field(WRAPPER_KEY, annotation, required=True))
        self._type = field.type
        schema = object_schema(
            [Field(WRAPPER_KEY, field.type, True, description=field.description)], "output"
        )
        inner = schema["properties"][WRAPPER_KEY]
        definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        inner = schema.get("$defs", {}).get(inner.get("$ref", "").rpartition("/")[2], inner)
        self._schema = {**inner, **definitions}
        self._place = Place(self._schema, [self._schema])
        self._hint = hint_for(annotation)
        self.wrapped = "properties" not in inner
        is_structured = not self._place.kinds.isdisjoint(("object", "array"))
        self.allows_prose = is_structured and str in self._hint.members
        self.spec: OutputSpec | None = None
        if not self.allows_prose:
            schema = schema if self.wrapped else self._schema
            name = getattr(kind_of(annotation), "__name__", "answer")
            name, strict = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64], strict_schema(schema)
            self.spec = OutputSpec(name, strict or schema, strict is not None)

    def instruct(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A request's messages, with the schema added if `spec` cannot carry it."""
        if not self.allows_prose:
            return messages
        text = (
            "Give your final answer as plain text, or else as JSON with no other text. "
            f"JSON must fit this JSON Schema: {dumps(self._schema).decode()}"
        )
        return with_instructions(messages, text)

    def parse(self, text: str) -> T:
        """Raises `MismatchError` with what to tell the model."""
        value = self._json_in(text)
        if self._is_wrapper(value):
            try:
                return self._from_json(value[WRAPPER_KEY])
            except MismatchError as error:
                # It may be no wrapper, but a member whose one field has that name.
                with suppress(MismatchError):
                    if WRAPPER_KEY in self._place.keys:
                        return self._from_json(value)
                raise error.under(f".{WRAPPER_KEY}") from None
        return self._from_json(value)

    def convert(self, value: Any) -> T:
        """A tool's result as this type. Raises `MismatchError`."""
        from .plain import EncodingError, to_plain

        output: T = value
        with suppress(RecursionError):
            if not _has_constraints(self._type, []) and _conforms(value, self._hint):
                return output
        try:
            return self._from_json(to_plain(value, for_program=True))
        except EncodingError as error:
            raise mismatch(error.problem) from None

    def partial(self, value: Any) -> T | None:
        """The typed value of JSON that is still growing, or `None` if none of it validates yet.

        What is last may be unfinished, so it is left out, from the inside, until the rest fits.
        """
        path = [value]
        while type(path[-1]) in (dict, list) and path[-1]:
            last = path[-1]
            path.append(last[-1] if type(last) is list else last[next(reversed(last))])
        for depth in range(len(path), 0, -1):
            with suppress(Exception):  # A validator may raise anything at half a value.
                return self._from_json(_cut(path[:depth], depth < len(path)))
        return None

    def _from_json(self, value: Any) -> T:
        try:
            output: T = with_repairs(lambda it: structure(it, self._type), value, self._schema)
        except RecursionError:
            raise mismatch("it is nested too deeply") from None
        return output

    def _is_wrapper(self, value: Any) -> bool:
        is_like_one = self.wrapped and type(value) is dict and value.keys() == {WRAPPER_KEY}
        # A model that was not shown the wrapper means the field.
        return is_like_one and not (self.allows_prose and WRAPPER_KEY in self._place.keys)

    def _json_in(self, text: str) -> Any:
        # Prose that is the answer may speak of the tag, so there only a leading block is thinking.
        takes_text = str in self._hint.members
        may_think = not takes_text or text.lstrip().startswith("<think>")
        for whole in (text, text := prose.without_thinking(text) if may_think else text):
            with suppress(ValueError):
                value = loads(whole)
                is_text = self.allows_prose and not self._may_be(value)
                return text.strip() if is_text else value
        is_answer = self._is_answer_among_prose if self.allows_prose else self._is_answer
        blocks = prose.fenced(text)
        if answer := prose.only_one(blocks, self._is_answer):
            return answer.value
        found = list(prose.bracketed(text))
        if answer := prose.only_one(found, is_answer):
            return answer.value
        broken = [it.broken for it in found if it.broken]
        if self.allows_prose:
            keys = [f'"{key}"' for key in self._place.keys]
            if meant := [it for it in broken if any(key in it for key in keys)]:
                raise prose.not_json(meant[0])
            return text
        if takes_text and not (blocks or broken):
            return text
        if not broken and (answer := prose.only_one(prose.scalars(text), self._place.allows)):
            return answer.value
        # Such a value is empty, or else wrong, and its faults say most.
        if not broken and (answer := prose.only_one(blocks or found, lambda _: True)):
            return answer.value
        raise prose.not_json(broken[-1] if broken else text)

    def _may_be(self, value: Any) -> bool:
        return self._place.allows(value) or self._is_wrapper(value)

    def _is_answer(self, value: Any) -> bool:
        """Whether it looks meant as the answer, valid or not, unlike a citation or a sample."""
        place = self._place
        if self._is_wrapper(value):
            return True
        if type(value) is dict and place.allows(value):
            return not place.keys.isdisjoint(value) if place.keys else bool(value)
        if type(value) is list and place.allows(value):
            return any(place.at_index(at).allows(item) for at, item in enumerate(value))
        return place.allows(value) and not self.allows_prose

    def _is_answer_among_prose(self, value: Any) -> bool:
        """Where the prose could be the answer too, it takes a field's name to tell."""
        place = self._place
        if type(value) is list and value:
            place, value = place.at_index(0), value[0]
        return type(value) is dict and not place.keys.isdisjoint(value)


def with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    """With `text` at the end of the system message."""
    if messages and isinstance(messages[0], SystemMessage):
        return [SystemMessage(f"{messages[0].text}\n\n{text}"), *messages[1:]]
    return [SystemMessage(text), *messages]


def _cut(path: list[Any], drops_last: bool) -> Any:
    """The first of `path`, with the last item of the last of `path` left out if `drops_last`."""
    if not drops_last:
        return path[0]
    inner: list[Any] = []
    for container in reversed(path):
        if type(container) is list:
            inner = [container[:-1] + inner]
        else:
            key = next(reversed(copy := dict(container)))
            del copy[key]
            inner = [copy | dict.fromkeys([key] * len(inner), *inner)]
    return inner[0]


def _has_constraints(annotation: Any, seen: list[Any]) -> bool:
    if annotation in seen:
        return False
    seen.append(annotation)
    plain = unalias(annotation)
    is_constrained = get_origin(plain) is Annotated or not hasattr(plain, "__pydantic_validator__")
    return (is_pydantic(plain) and is_constrained) or any(
        _has_constraints(inner, seen) for inner in get_args(plain)
    )


def _conforms(value: Any, hint: Hint) -> bool:
    kind = type(value)
    if not hint.allows(value) or (kind is bool and not hint.open and bool not in hint.members):
        return False
    if kind in (list, tuple, set, frozenset):
        return all(map(_conforms, value, hint.items(kind, len(value))))
    if kind is dict:
        keys, each, named = hint.entries(kind)
        return all(
            _conforms(k, keys) and _conforms(v, named.get(k, each)) for k, v in value.items()
        )
    return True


_cached = functools.lru_cache(maxsize=256)(OutputType[Any])
registry.on_change.append(_cached.cache_clear)


def output_type(annotation: Any) -> OutputType[Any]:
    try:
        hash(annotation)
    except TypeError:
        cure = "write a choice as A | B, and several as list[A]"
        raise DefinitionError(f"output must be a type, not {annotation!r}; {cure}") from None
    return _cached(annotation)
