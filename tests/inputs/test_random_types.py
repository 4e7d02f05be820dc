"""For random types of every supported kind, the schema, the conversion and storage agree."""

import dataclasses
import enum
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired
from uuid import UUID

import attrs
import jsonschema
import pydantic
import typing_extensions
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inputs.support import arguments_for, taking
from trio_agents import ToolArgumentsError
from trio_agents._tools.results import render
from trio_agents._typing.output import output_type
from trio_agents._typing.plain import to_plain
from trio_agents._typing.storage import codec_for


class Case(NamedTuple):
    """A type, JSON that fits it, and the value that this means."""

    type: Any
    json: Any
    value: Any
    # Whether pydantic can hold it, and reads it as we do.
    for_pydantic: bool = True


Colour = enum.Enum("Colour", {"RED": "red", "GREEN": "green"})
Stars = enum.IntEnum("Stars", ["ONE", "TWO"])
TEXT = st.text('ab\0é"\\$', max_size=4)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 3) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)


def scalar(kind, values, to_json=lambda it: it):
    return values.map(lambda it: Case(kind, to_json(it), it))


SCALARS = st.one_of(
    scalar(str, TEXT),
    scalar(int, st.integers(-(2**70), 2**70)),
    scalar(float, st.floats(allow_nan=False, allow_infinity=False)),
    scalar(bool, st.booleans()),
    scalar(date, st.dates(), date.isoformat),
    scalar(datetime, st.datetimes(timezones=st.just(UTC) | st.none()), datetime.isoformat),
    scalar(time, st.times().map(lambda it: it.replace(fold=0)), time.isoformat),
    scalar(timedelta, st.integers(0, 99).map(timedelta), lambda it: f"P{it.days}D"),
    scalar(UUID, st.uuids(), str),
    scalar(Decimal, st.decimals(-99, 99, places=2), str),
    scalar(Path, st.sampled_from([Path("a/b"), Path("/é")]), str),
    scalar(Colour, st.sampled_from(Colour), lambda it: it.value),
    scalar(Stars, st.sampled_from(Stars), int),
    scalar(Literal["a", 2, None], st.sampled_from(["a", 2, None])),
    scalar(NewType("Id", int), st.integers(0, 9)),
    scalar(Annotated[int, pydantic.Field(ge=0)], st.integers(0, 9)),
)


def around(it, kind, to_json, to_value, for_pydantic=True):
    return Case(kind, to_json, to_value, it.for_pydantic and for_pydantic)


def wrappers(it):
    kind, given, value = it[:3]
    return st.sampled_from(
        [
            around(it, list[kind], [given] * 2, [value] * 2),
            around(it, Sequence[kind], [], []),
            around(it, tuple[kind, ...], [given], (value,)),
            around(it, tuple[int, kind], [1, given], (1, value)),
            around(it, dict[str, kind], {"$stored": given}, {"$stored": value}),
            around(it, Mapping[Colour, kind], {"red": given}, {Colour.RED: value}),
            around(it, kind | None, given, value),
            around(it, kind | None, None, None),
            around(it, list[kind] | date, [given], [value]),
            around(it, Annotated[kind, "A note."], given, value),
        ]
    )


@st.composite
def records(draw, inner):
    cases = dict(zip("abc", draw(st.lists(inner, min_size=1, max_size=3)), strict=False))
    types = {name: it.type for name, it in cases.items()}
    name = f"Record{draw(st.uuids()).hex}"
    makers = {
        "dataclass": lambda: dataclasses.make_dataclass(name, types.items()),
        "attrs": lambda: attrs.make_class(name, {k: attrs.field(type=t) for k, t in types.items()}),
        "dict": lambda: typing_extensions.TypedDict(name, types | {"z": NotRequired[int]}),
        "tuple": lambda: NamedTuple(name, types.items()),
    }
    for_pydantic = all(it.for_pydantic for it in cases.values())
    if for_pydantic:
        fields = {name: (kind, ...) for name, kind in types.items()}
        makers["model"] = lambda: pydantic.create_model(name, **fields)
    kind = makers[how := draw(st.sampled_from(sorted(makers)))]()
    value = kind(**{name: it.value for name, it in cases.items()})
    in_union = draw(st.booleans())
    return Case(
        kind | dataclasses.make_dataclass(f"Other{name}", [("other", int)]) if in_union else kind,
        {name: it.json for name, it in cases.items()},
        value,
        for_pydantic and how not in ("attrs", "tuple"),
    )


LEAVES = (
    SCALARS
    | ANY_JSON.map(lambda it: Case(Any, it, it))
    | SCALARS.map(lambda it: Case(set[it.type], [it.json], {it.value}))
    | SCALARS.map(lambda it: Case(frozenset[it.type], [it.json], frozenset([it.value])))
)
CASES = st.recursive(LEAVES, lambda inner: inner.flatmap(wrappers) | records(inner), max_leaves=5)


@settings(max_examples=150)
@given(CASES)
def test_what_the_schema_allows_converts_and_is_stored(case):
    made = taking(case.type)
    jsonschema.Draft202012Validator(made.spec.parameters).validate({"x": case.json})
    arguments = arguments_for(made, x=case.json)
    assert arguments == {"x": case.value}
    for codec, value in ((made.arguments_codec, arguments), (codec_for(case.type), arguments["x"])):
        again = codec.load(json.loads(json.dumps(codec.dump(value), allow_nan=False)))
        assert again == value and type(again) is type(value)
    assert arguments_for(made, **json.loads(render(arguments))) == arguments
    assert json.loads(render(arguments)) == to_plain(arguments)
    output = output_type(case.type)
    assert (
        output.parse(json.dumps({"value": case.json} if output.wrapped else case.json))
        == case.value
    )
    assert output.convert(case.value) == case.value


def damaged(draw, value):
    if isinstance(value, dict | list) and value and draw(st.integers(0, 3)):
        copy = value.copy()
        step = draw(st.sampled_from([*value] if isinstance(value, dict) else range(len(value))))
        if draw(st.integers(0, 3)):
            copy[step] = damaged(draw, value[step])
        else:
            del copy[step]
        return copy
    return draw(st.sampled_from([True, 1.5, "3", "true", [["?"]], {"?": 1}]))


@settings(max_examples=150)
@given(CASES, st.data())
def test_what_the_schema_refuses_is_refused(case, data):
    made, given = taking(case.type), damaged(data.draw, case.json)
    validator = jsonschema.Draft202012Validator(made.spec.parameters)
    faults = list(validator.iter_errors({"x": given}))
    try:
        arguments = arguments_for(made, x=given)
    except ToolArgumentsError:
        return
    # A number is a Decimal too, and what is accepted must at least be valid once it is written.
    assert not faults or "Decimal" in repr(arguments)
    validator.validate(json.loads(render(arguments)))
