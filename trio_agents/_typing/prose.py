"""Finds the JSON in an answer that has prose or a code fence around it, in linear time."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .._vocabulary.json import dumps, loads
from .mismatch import mismatch

_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*\r?$", re.MULTILINE)
# Prose has brackets too, as in "{name}" or "[see below]".
_OPENING = re.compile(r"""\{\s*+(?:["'}]|\w++\s*+:)|\[\s*+(?:[-"{\[\]\d]|true|false|null)""")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_BEGINS_AS_JSON = re.compile(r'(?:\[\s*+)*+\{\s*+"|\[\s*+[-"\d]')
# Prose has numbers too, so a scalar counts only where it is set apart, at the end of a line.
_SCALAR = re.compile(
    r"(?:^|[:=]|\b(?:answer|result) is\b)[ \t`*]*+"
    r'(-?\d++(?:\.\d++)?(?:e[-+]?\d++)?|true|false|null|"(?:[^"\\\n]++|\\.)*+")[ \t\r`*.!]*+$',
    re.MULTILINE | re.IGNORECASE,
)


class Found(NamedTuple):
    """A value, or text that begins as JSON and is `broken`."""

    value: Any
    broken: str = ""


def without_thinking(text: str) -> str:
    return text.rpartition("</think>")[2]


def fenced(text: str) -> list[Found]:
    found = []
    for block in _FENCE.split(text)[1::2]:
        with suppress(ValueError):
            found.append(Found(loads(block)))
    return found


def bracketed(text: str) -> Iterator[Found]:
    """The outermost objects and arrays. A part of one that is broken is never given."""
    at = 0
    while opening := _OPENING.search(text, at):
        at = _end_of(text, opening.start())
        span = text[opening.start() : at]
        try:
            yield Found(loads(span))
        except ValueError:
            if _BEGINS_AS_JSON.match(span):
                yield Found(None, span)


def _end_of(text: str, start: int) -> int:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        if (mark := text[token.start()]) != '"':
            depth += 1 if mark in "[{" else -1
            if not depth:
                return token.end()
    return len(text)


def scalars(text: str) -> list[Found]:
    found = []
    for written in _SCALAR.findall(text):
        with suppress(ValueError):
            found.append(Found(loads(written)))
    return found


def only_one(found: list[Found], is_answer: Callable[[Any], bool]) -> Found | None:
    """The one value that may be the answer. Raises `MismatchError` if there are two readings."""
    places = [at for at, it in enumerate(found) if not it.broken and is_answer(it.value)]
    if not places:
        return None
    first = found[places[0]]
    if len({dumps(found[at].value) for at in places}) > 1:
        raise mismatch("it holds several different JSON values; give just one")
    # What comes later may be the real answer, after an example.
    opening = "{" if type(first.value) is dict else "["
    for later in found[places[-1] :]:
        if later.broken.startswith(opening):
            raise not_json(later.broken)
    return first


def not_json(text: str) -> Exception:
    try:
        loads(text)
    except ValueError as error:
        return mismatch(f"it is not valid JSON: {error}")
    return mismatch("it is not the JSON that was asked for")


def json_in(text: str) -> Any:
    """The JSON of an answer of no known type. Raises `MismatchError`."""
    with suppress(ValueError):
        return loads(text)
    text = without_thinking(text)
    with suppress(ValueError):
        return loads(text)
    found = fenced(text) or list(bracketed(text))
    # "[1]" may be a citation.
    for is_answer in (
        lambda it: type(it) is dict or (type(it) is list and len(dumps(it)) > 4),
        lambda _: True,
    ):
        if answer := only_one(found, is_answer):
            return answer.value
    raise not_json(text)
