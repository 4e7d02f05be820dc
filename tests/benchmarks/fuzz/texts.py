"""What models and programmers write."""

import enum
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict
from uuid import UUID

import pydantic

import trio_agents as ta
from trio_agents._typing.conversion import MismatchError
from trio_agents._typing.docstrings import parse_docstring
from trio_agents._typing.output import OutputType
from trio_agents._typing.partial import PartialJSON
from trio_agents._typing.validation import Validator
from trio_agents._vocabulary.assembly import CallDraft
from trio_agents._vocabulary.json import loads
from trio_agents._vocabulary.templates import Template
from trio_agents.cli._terminal import EscapeFilter
from trio_agents.deltas import ToolCallDelta
from trio_agents.providers._local.parser import CallParser
from trio_agents.providers._local.template import OPEN_CALLS
from trio_agents.rag._keywords import keywords_of

from .mutation import pieces


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


class Address(TypedDict):
    street: str
    floor: NotRequired[int | None]


class Person(pydantic.BaseModel):
    name: str
    friends: "list[Person]" = []


@dataclass
class Node:
    kind: Literal["a", "b"]
    when: datetime | timedelta | Decimal | float | None = None
    more: "list[Node] | dict[str, tuple[int, bool]] | Node | Twin | None" = None


@dataclass
class Twin:
    kind: Literal["a", "b"]
    when: str | None = None
    more: "Node | Twin | None" = None


@ta.tool
def everything(
    nodes: list[Node] = (),
    moments: tuple[date, time, UUID, Path] | None = None,
    colours: frozenset[Colour] = frozenset(),
    loose: set[Any] | None = None,
    prices: set[Decimal] | None = None,
    places: dict[Literal["x", "y"], Address] | None = None,
    person: Person | None = None,
    anything: Any = None,
): ...


OUTPUT = OutputType(list[Node])


def arguments(data):
    """A tool's arguments and structured output. What goes back to the model is short."""
    text, draft = data.decode("utf-8", "replace"), CallDraft()
    for piece in pieces(text):
        draft.add(ToolCallDelta(0, piece))
        draft.is_whole()
    for convert in (lambda: everything.convert(draft.call()), lambda: OUTPUT.parse(text)):
        try:
            convert()
        except (ta.ToolArgumentsError, MismatchError) as error:
            assert len(str(error)) < 11_000, "the error's message has no bound"


def some_arguments():
    node = {"kind": "a", "when": "2027-01-02T03:04:05Z", "more": {"é": [1e3, True]}}
    nested = {"kind": "b", "when": "PT1H", "more": {"kind": "a", "when": "1.5", "more": [node]}}
    for value in (
        {"nodes": [node, nested], "anything": {"a": [1]}},
        {"moments": ["2027-01-02", "03:04", str(UUID(int=1)), "a/b"], "colours": ["red", 1]},
        {"loose": [1, "a"], "prices": ["1.5", 2], "places": {"x": {"street": "a", "floor": 1}}},
        {"person": {"name": "a", "friends": [{"name": "b"}]}},
        [node, nested],
    ):
        yield json.dumps(value).encode()
    yield b'<think>{</think>So:\n```json\n{"value": [{"kind": "a", "when": 1}]}\n```'


SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "either": {"type": ["string", "array", "null"]},
        "pair": {"type": "array", "prefixItems": [{"$ref": "#"}], "items": {"type": "integer"}},
        "one": {"oneOf": [{"enum": ["a", 1]}, {"type": "array", "items": {"$ref": "#"}}]},
        "map": {"type": "object", "additionalProperties": {"allOf": [{"$ref": "#"}]}},
    },
}
VALIDATOR = Validator(SCHEMA)


async def nothing(arguments): ...


FROM_SCHEMA = ta.Tool.from_schema("a", SCHEMA, nothing)


def leaves(value):
    """All but nulls, whether or not they are inside a string that holds JSON."""
    with suppress(ValueError):
        if type(value) is str and type(inner := loads(value)) in (list, dict):
            value = inner
    if type(value) not in (list, dict):
        return [] if value is None else [value]
    return [
        leaf for it in (value.values() if type(value) is dict else value) for leaf in leaves(it)
    ]


def repairs(data):
    """What fits is left alone. What is repaired then fits, and has lost nothing."""
    draft = CallDraft()
    draft.add(ToolCallDelta(0, data.decode("utf-8", "replace")))
    given = (call := draft.call()).arguments
    with suppress(ta.ToolArgumentsError):
        everything.convert(call)
    try:
        converted = FROM_SCHEMA.convert(call)
    except ta.ToolArgumentsError:
        return
    VALIDATOR.check(converted)
    if given is not None:
        with suppress(RecursionError):
            assert leaves(converted) == leaves(given), "a repair has lost something"
        with suppress(MismatchError):
            VALIDATOR.check(given)
            assert converted == given, "what fits was changed"


def some_habits():
    inner = {"text": "[1]", "either": "[2]", "one": None}
    for value in (
        {"pair": json.dumps([inner, 1]), "text": None},
        {"one": [json.dumps(inner)], "map": {"a": json.dumps({"map": json.dumps({"b": inner})})}},
        {"nodes": json.dumps([{"kind": "a", "more": '{"kind": "b"}'}]), "colours": None},
        {"person": '{"name": "a", "friends": null}', "places": {"x": '{"street": "a"}'}},
        json.dumps(inner),
    ):
        yield json.dumps(value).encode()


def finite(text):
    if math.isinf(number := float(text)):
        raise ValueError("it is too large for a float")
    return number


def last_partial_value(parts):
    parser = PartialJSON()
    values = [*map(parser.feed, parts), parser.flush()]
    return next((value for value in reversed(values) if value is not None), None)


def text(data):
    """Partial JSON, the local model's calls, escapes, keywords, templates and docstrings."""
    whole = data.decode("utf-8", "replace")
    parts = pieces(whole, 400)
    value = last_partial_value(parts)
    with suppress(ValueError, RecursionError):
        within_limits = len(whole) < 4300 and whole.count("[") + whole.count("{") < 200
        if within_limits and whole.startswith(("{", "[")):
            expected = json.loads(whole, parse_constant=int, parse_float=finite)
            assert value == expected, "the last partial value is not the whole"
    calls = CallParser(has_tools=True, json_answer=len(data) % 2)
    deltas = [delta for part in parts for delta in calls.feed(part)] + calls.end()
    assert OPEN_CALLS in whole or "".join(deltas) == whole, "the local model's text is lost"
    shown = "".join(map(EscapeFilter(), parts))
    assert not any(c < " " or "\x7f" <= c <= "\x9f" for c in set(shown) - {"\n", "\t"})
    assert not any(set(term) & set("\"'*:&|!()^- \0") for term in keywords_of(whole).terms)
    with suppress(ta.DefinitionError):
        template = Template(whole)
        template.render(dict.fromkeys(template.names, "x"))
    parse_docstring(whole)


def some_texts():
    yield from some_arguments()
    yield rb'{"a": ["\ud83d\ude00\n", -1.5e3, null, {}], "b": {"c": false}}'
    yield b"Do {it}, {{so}}.\n\nArgs:\n    a (int): b\n        c\n\nReturns:\n    d"
    yield b"A.\n\n:param int c: d\n:returns: e\n\nParameters\n---\nf : int\n    g"
    yield b'So <%s\n[{"name": "f", "arguments": {"a": "}"}}, {"name": "g"' % OPEN_CALLS.encode()
    yield "\x1b[1;31ma\x1b]8;;b\x07\x1bP1\x1b\\\x9b0m\x1b(B".encode()
    yield "東京タワー é\u0301\u0316 ﬁ हिन्दी".encode()


TARGETS = {
    "arguments": (arguments, some_arguments),
    "repairs": (repairs, some_habits),
    "text": (text, some_texts),
}
