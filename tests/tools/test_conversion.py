"""The model's arguments and answers are converted strictly, and refused with a path."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID

import attrs
import jsonschema
import pydantic
import pytest

from tests.support.trips import MODES, Ledger
from trio_agents import (
    Agent,
    AssistantMessage,
    ChatResponse,
    DefinitionError,
    ModelError,
    OutputError,
    Tool,
    ToolArgumentsError,
    ToolCall,
)
from trio_agents._vocabulary.json import dumps
from trio_agents.testing import ScriptedModel, tool_call

T = TypeVar("T")


class Cabin(enum.Enum):
    ECONOMY = "economy"


class Stars(enum.IntEnum):
    ONE = 1


@attrs.frozen
class Seat:
    row: int = attrs.field(validator=attrs.validators.gt(0))
    window: bool = False


@dataclass
class Leg:
    seats: list[Seat]
    tags: list[str] = field(default_factory=list)


class Guest(TypedDict):
    name: str
    age: NotRequired[int]


class Card(pydantic.BaseModel):
    expires: date
    digits: list[int] = []


@dataclass
class Box(Generic[T]):
    items: list[T]


@dataclass
class Dates(Box[date]):
    pass


@dataclass
class Add:
    op: Literal["add"]
    left: "Add | Neg | int"


@dataclass
class Neg:
    op: Literal["neg"]
    left: "Add | Neg | int"


def taking(annotation):
    def function(x): ...

    function.__annotations__["x"] = annotation
    return Tool(function)


FITS = [
    (int, 3.0, 3),
    (float, 3, 3.0),
    (float | int, 3, 3),
    (str | None, None, None),
    (date | None, "2027-01-02", date(2027, 1, 2)),
    (datetime, "2027-01-02T03:04:05Z", datetime(2027, 1, 2, 3, 4, 5, tzinfo=UTC)),
    (Decimal, "0.10", Decimal("0.10")),
    (UUID, str(UUID(int=1)), UUID(int=1)),
    (Cabin, "economy", Cabin.ECONOMY),
    (Stars, 1, Stars.ONE),
    (Literal["a", 1], 1, 1),
    (NewType("Id", int), 4, 4),
    (Annotated[int, "How many."], 4, 4),
    (Annotated[int, pydantic.Field(gt=0)], 4, 4),
    (Sequence[int], [1], [1]),
    (set[str], ["a"], {"a"}),
    (tuple[int, str], [1, "a"], (1, "a")),
    (tuple[date, ...], ["2027-01-02"], (date(2027, 1, 2),)),
    (Mapping[Cabin, int], {"economy": 1}, {Cabin.ECONOMY: 1}),
    (dict[str, Any], {"a": [None]}, {"a": [None]}),
    (Leg, {"seats": [{"row": 1}]}, Leg([Seat(1)])),
    (Guest, {"name": "A"}, {"name": "A"}),
    (Seat | Guest, {"name": "A"}, {"name": "A"}),
    (list[Card], [{"expires": "2027-01-02"}], [Card(expires=date(2027, 1, 2))]),
    (Box[date], {"items": ["2027-01-02"]}, Box([date(2027, 1, 2)])),
    (Dates, {"items": ["2027-01-02"]}, Dates([date(2027, 1, 2)])),
    (list[str | date], ["2027-01-02", "a"], [date(2027, 1, 2), "a"]),
    (list[date | str], ["2027-01-02", "a"], [date(2027, 1, 2), "a"]),
    (Add, {"op": "add", "left": {"op": "neg", "left": 1}}, Add("add", Neg("neg", 1))),
]


@pytest.mark.parametrize(("annotation", "given", "expected"), FITS)
async def test_what_fits_the_schema_converts_for_tools_and_output(annotation, given, expected):
    made = taking(annotation)
    jsonschema.Draft202012Validator(made.spec.parameters).validate({"x": given})
    converted = made.convert(ToolCall("", "", {"x": given}))["x"]
    assert (converted, type(converted)) == (expected, type(expected))

    def answer(request):
        wrapped = list(request.output.schema["properties"]) == ["value"]
        return dumps({"value": given} if wrapped else given).decode()

    assert (await Agent(ScriptedModel(answer)).run("go", output=annotation)).output == expected


@pytest.mark.parametrize(
    ("annotation", "given", "path"),
    [
        (bool, "false", "x"),
        (bool, 1, "x"),
        (str, None, "x"),
        (str, 3, "x"),
        (int, 3.7, "x"),
        (int, True, "x"),
        (int, "3", "x"),
        (float, True, "x"),
        (Decimal, "NaN", "x"),
        (list[str], "abc", "x"),
        (list[str], {"a": 1}, "x"),
        (tuple[int, int], [1], "x"),
        (dict[str, int], {"a": "1"}, "x.a"),
        (date, "02/01/2027", "x"),
        (Cabin, "ECONOMY", "x"),
        (Stars, True, "x"),
        (Literal[1], True, "x"),
        (Leg | None, {"seats": [{"row": 1}, {"row": "2"}]}, "x.seats[1].row"),
        (Leg, {"seats": [{"row": 0}]}, "x.seats[0]"),
        (Leg, {"seats": [], "extra": 1}, "x.extra"),
        (Guest, {}, "x.name"),
        (Guest, {"name": "A", "age": "3"}, "x.age"),
        (Card, {"expires": "2027-01-02", "digits": ["1"]}, "x.digits[0]"),
        (Annotated[int, pydantic.Field(gt=0)], 0, "x"),
        (Box[int], {"items": ["1"]}, "x.items[0]"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_path(annotation, given, path):
    with pytest.raises(ToolArgumentsError) as caught:
        taking(annotation).convert(ToolCall("", "", {"x": given}))
    assert f"$.{path}: " in str(caught.value)


@pytest.mark.parametrize(("depth", "why"), [(60, "expected"), (5000, "too deeply")])
def test_a_deep_bad_value_is_refused_without_trying_every_branch(depth, why):
    value = "bad"
    for _ in range(depth):
        value = {"op": "neg", "left": value}
    with pytest.raises(ToolArgumentsError, match=why):
        taking(Add | Neg).convert(ToolCall("", "", {"x": value}))


@pytest.mark.parametrize(
    "annotation", [complex, bytes, Callable[[], int], list[type], dict[int, str], "Nope"]
)
def test_an_unsupported_annotation_fails_at_definition(annotation):
    with pytest.raises(DefinitionError, match=r"function\.x|Nope"):
        taking(annotation)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(list[int], [1, True]), (list[float], [0.5, float("inf")]), (dict[str, str], {"a": 1})],
)
def test_one_odd_scalar_among_the_rest_is_still_refused(annotation, value):
    def take(it: annotation): ...

    with pytest.raises(ToolArgumentsError, match="expected"):
        Tool(take).convert(ToolCall("1", "take", {"it": value}))


def test_plain_containers_are_copies_so_that_history_cannot_change():
    def take(items: list[int], names: dict[str, int]): ...

    given = {"items": [1], "names": {"a": 1}}
    got = Tool(take).convert(ToolCall("1", "take", given))
    assert got == given and all(got[name] is not given[name] for name in given)


class TestStructuredOutput:
    @pytest.mark.parametrize(
        "text",
        [
            '```json\r\n{"row": 1}\r\n```',
            'Here {you} go:\n```\n{"row": 1}\n```\nEnjoy!',
            '<think>{"row": 2}</think> It is {"row": 1}.',
        ],
    )
    async def test_a_fenced_answer_parses(self, text):
        assert (await Agent(ScriptedModel(text)).run("go", output=Seat)).output == Seat(1)

    async def test_an_invalid_answer_goes_back_with_its_path(self):
        model = ScriptedModel('{"value": [{"row": "A"}]}', '[{"row": 1}]')
        result = await Agent(model).run("go", output=list[Seat])
        assert "$.value[0].row" in model.requests[1].messages[-1].text
        assert (result.output, len(result.messages)) == ([Seat(1)], 2)

    @pytest.mark.parametrize("mode", MODES[:2])
    async def test_retries_are_bounded_and_then_it_is_undone(self, mode):
        ledger, model = Ledger(), ScriptedModel(tool_call("book", item="a"), *["no"] * 9)
        with pytest.raises(OutputError) as caught:
            await mode(Agent(model, tools=[ledger.book]), "go", [], output=Seat)
        assert (caught.value.text, len(model.requests), ledger.undone) == ("no", 4, ["a"])

    @pytest.mark.parametrize(
        ("output", "strict"), [(Leg, True), (Add, True), (dict[str, int], False)]
    )
    async def test_strict_mode_is_used_where_it_can_be(self, output, strict):
        model = ScriptedModel(ModelError("enough"))
        with pytest.raises(ModelError):
            await Agent(model).run("go", output=output)
        spec = model.requests[0].output
        assert (spec.strict, spec.schema["type"]) == (strict, "object")
        assert spec.schema["required"] == list(spec.schema["properties"])

    async def test_a_plain_model_is_asked_through_the_prompt(self):
        class Plain:
            async def chat(self, request):
                assert '"row"' in request.messages[0].text
                return ChatResponse(AssistantMessage('{"row": 1}'))

        assert (await Agent(Plain()).run("go", output=Seat)).output == Seat(1)
