"""A union never falls through to a member that swallows an invalid answer."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model, field_validator

from tests.inputs.support import converted
from trio_agents import ToolArgumentsError


class Flight(BaseModel):
    number: str
    price: int

    @field_validator("number")
    @classmethod
    def known(cls, number):
        assert number.startswith("AK"), "no such airline"
        return number


class Absent(BaseModel):
    pass


class Apology(BaseModel):
    reason: str = ""


class Airline(BaseModel):
    number: str


@dataclass
class Train:
    number: str
    price: int


def inside_a_model(annotation):
    return create_model("Answer", it=(annotation, ...))


VALID = {"number": "AK1", "price": 350}
INVALID = [VALID | {"price": "cheap"}, VALID | {"number": "ZZ1"}, {"price": 3}]


@pytest.mark.parametrize("other", [Absent, Apology, Airline, dict[str, Any], Any])
@pytest.mark.parametrize(
    ("around", "put"),
    [
        (lambda a, b: a | b, lambda it: it),
        (lambda a, b: b | a | None, lambda it: it),
        (lambda a, b: list[a] | list[b], lambda it: [it]),
        (lambda a, b: dict[str, a | b], lambda it: {"k": it}),
        (lambda a, b: inside_a_model(list[a | b]), lambda it: {"it": [it]}),
        (lambda a, b: Annotated[a | b, Field(title="T")], lambda it: it),
    ],
    ids=["bare", "optional", "lists", "mapping", "model", "annotated"],
)
def test_an_invalid_member_goes_back(around, put, other):
    union = around(Flight, other)
    for invalid in INVALID:
        with pytest.raises(ToolArgumentsError, match=r"price|number"):
            converted(union, put(invalid))
    if other not in (dict[str, Any], Any):
        assert "Flight(number='AK1', price=350)" in repr(converted(union, put(VALID)))


def test_each_member_can_still_be_given():
    union = Flight | Absent | Airline | dict[str, bool]
    assert converted(union, {}) == Absent()
    assert converted(union, {"number": "X"}) == Airline(number="X")
    assert converted(union, {"cheap": True}) == {"cheap": True}
    assert converted(Flight | Absent, VALID | {"note": "Enjoy"}) == Flight(**VALID)


@pytest.mark.parametrize(
    ("union", "value"),
    [
        (Flight | Absent, {"flight_no": "AK1"}),
        (Flight | Apology, {"price": "cheap", "reason": "sorry"}),
        (Train | Absent, VALID | {"price": "3"}),
        (Train | dict[str, str], VALID | {"price": "3"}),
    ],
)
def test_keys_are_never_dropped_to_make_a_member_fit(union, value):
    with pytest.raises(ToolArgumentsError):
        converted(union, value)


def test_a_tag_decides():
    class Cat(BaseModel):
        kind: Literal["cat"]
        lives: int

    class Dog(BaseModel):
        kind: Literal["dog"]

    for union in (Cat | Dog, Annotated[Cat | Dog, Field(discriminator="kind")]):
        assert converted(union, {"kind": "dog", "lives": 1}) == Dog(kind="dog")
        with pytest.raises(ToolArgumentsError, match="lives"):
            converted(union, {"kind": "cat"})
