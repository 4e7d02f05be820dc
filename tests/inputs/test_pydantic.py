"""Pydantic's types behave as they do in pydantic, but for JSON of the wrong kind."""

import enum
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, TypedDict
from uuid import UUID

import attrs
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType

from tests.inputs.support import arguments_for, converted
from trio_agents import DefinitionError, ToolArgumentsError, tool
from trio_agents._vocabulary.json import dumps


class Level(enum.IntEnum):
    LOW = 1


class Stay(BaseModel):
    day: date
    at: tuple[float, float]
    id: UUID
    price: Decimal
    level: Level
    nights: int
    paid: bool
    rooms: set[int]


class Before(Stay):
    @model_validator(mode="before")
    @classmethod
    def keep(cls, data):
        return data


class Wrapped(Stay):
    @field_validator("*", mode="wrap")
    @classmethod
    def keep(cls, value, handler):
        return handler(value)


STAY = {"day": "2027-05-04", "at": [1, 2.5], "id": str(UUID(int=1)), "price": "1.10"} | {
    "level": 1,
    "nights": 3.0,
    "paid": True,
    "rooms": [1, 2],
}


@pytest.mark.parametrize("model", [Stay, Before, Wrapped])
def test_validators_of_every_mode_take_what_pydantic_takes(model):
    assert converted(model, STAY) == model.model_validate_json(dumps(STAY))


@pytest.mark.parametrize("model", [Stay, Before, Wrapped])
@pytest.mark.parametrize(
    "wrong",
    [
        {"nights": "3"},
        {"nights": True},
        {"paid": "no"},
        {"paid": 0},
        {"level": "1"},
        {"day": 0},
        {"at": [1, "2"]},
        {"rooms": [1, "2"]},
    ],
)
def test_json_of_the_wrong_kind_is_still_refused(model, wrong):
    with pytest.raises(ToolArgumentsError, match=rf"\$\.x\.{next(iter(wrong))}"):
        converted(model, STAY | wrong)


def test_a_validator_may_read_a_number_from_text_and_valid_input_passes_it_once():
    seen = []

    class Price(BaseModel):
        euros: Annotated[int, pydantic.BeforeValidator(lambda text: str(text).strip("€"))]
        cents: Annotated[int, pydantic.PlainValidator(int)] = 0
        when: datetime | None = None

        @field_validator("when", mode="wrap")
        @classmethod
        def or_none(cls, value, handler):
            seen.append(value)
            try:
                return handler(value)
            except pydantic.ValidationError:
                return None

    assert converted(Price, {"euros": "€3", "cents": "5"}) == Price(euros=3, cents=5)
    assert converted(Price, {"euros": 3, "when": "2027-01-02T03:04:05"}).when.hour == 3
    assert len(seen) == 1


def test_aliases_of_every_kind():
    class Guest(BaseModel, alias_generator=to_camel, populate_by_name=True):
        first_name: str
        age: int = Field(validation_alias=AliasChoices("age", "years"))
        city: str = Field(validation_alias=AliasPath("address", 0))

    for name in ("firstName", "first_name"):
        guest = converted(Guest, {name: "Kim", "years": 3, "address": ["Oslo"]})
        assert (guest.first_name, guest.age, guest.city) == ("Kim", 3, "Oslo")
    with pytest.raises(ToolArgumentsError, match="years"):
        converted(Guest, {"firstName": "Kim", "years": "3", "address": ["Oslo"]})


def test_field_works_on_a_parameter_wherever_it_is_written():
    @tool
    def search(
        words: str = Field(description="What to find", alias="q"),
        *,
        city: Annotated[str, Field(default="Oslo", description="Where")],
        most: int = Field(10, le=50),
        least: Annotated[int, "At least", Field(ge=1)] = 1,
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        day: date = Field("2027-01-02", validate_default=True),  # noqa: B008
    ): ...

    schema = search.spec.parameters
    assert schema["required"] == ["q"]
    assert schema["properties"]["q"] == {"type": "string", "description": "What to find"}
    assert schema["properties"]["city"]["description"] == "Where"
    assert schema["properties"]["least"]["description"] == "At least"
    assert schema["properties"]["most"] == {"type": "integer", "maximum": 50, "default": 10}
    first, second = arguments_for(search, q="a"), arguments_for(search, q="a", most=None)
    defaults = {"city": "Oslo", "most": 10, "least": 1, "tags": [], "day": date(2027, 1, 2)}
    assert first == second == {"words": "a", **defaults}
    assert first["tags"] is not second["tags"]
    for wrong in ({"most": 51}, {"least": 0}, {"words": "a"}):
        with pytest.raises(ToolArgumentsError):
            arguments_for(search, q="a", **wrong)
    search.compensate(lambda result, words: None)


def test_field_works_in_records_that_are_not_pydantics():
    @attrs.define
    class Seat:
        row: Annotated[int, Field(default=7)]

    class Meal(TypedDict):
        dish: Annotated[str, Field(default="soup", alias="main course's")]

    @dataclass
    class Trip:
        seat: Annotated[Seat, Field(description="Where to sit")]
        meal: Meal
        bags: int = Field(1, gt=0)

    assert converted(Trip, {"seat": {}, "meal": {}}) == Trip(Seat(7), {"dish": "soup"}, 1)
    assert converted(Meal, {"main course's": "fish"}) == {"dish": "fish"}
    with pytest.raises(ToolArgumentsError, match="bags"):
        converted(Trip, {"seat": {}, "meal": {}, "bags": 0})


def test_pydantics_other_types():
    @pydantic.dataclasses.dataclass
    class Day:
        on: date

    assert str(converted(pydantic.HttpUrl, "https://example.com")) == "https://example.com/"
    assert converted(pydantic.SecretStr, "s").get_secret_value() == "s"
    assert converted(list[Day], [{"on": "2027-01-02"}]) == [Day(date(2027, 1, 2))]
    with pytest.raises(ToolArgumentsError, match=r"x\[0\]: expected integer"):
        converted(pydantic.RootModel[list[int]], ["1"])
    with pytest.raises(DefinitionError, match="AliasPath"):
        converted(Annotated[int, Field(validation_alias=AliasPath("a", 0))], 1)


def test_an_alias_that_quotes_its_own_name():
    value = {"a": [1, {"b": None}], "c": "[2]"}
    assert converted(dict[str, pydantic.JsonValue], value) == value
    days = TypeAliasType("days", "date | list[days]")
    assert converted(days, [["2027-01-02"]]) == [[date(2027, 1, 2)]]
