"""Schemas, strict conversion and structured output."""

import enum
import functools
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
import trio

from tests.support.trips import MODES, Ledger
from trio_agents import (
    Agent,
    AssistantMessage,
    ChatResponse,
    DefinitionError,
    Image,
    ModelError,
    OutputError,
    Tool,
    ToolArgumentsError,
    ToolCall,
    ToolContext,
    ToolTimeoutError,
    tool,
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
    "docstring",
    [
        "Book it.\n\nArgs:\n    city (str): Where\n        to go.\n    n: How many."
        "\n\nRaises:\n    X: y",
        "Book it.\n\nParameters\n----------\ncity : str\n    Where to go.\nn : int\n    How many.",
        "Book it.\n\n:param str city: Where\n    to go.\n:param n: How many.\n:rtype: str",
    ],
)
def test_the_docstring_describes_the_tool(docstring):
    def book(city: "str", context: ToolContext[int], n: int = 2) -> "NotImported": ...  # noqa: F821

    book.__doc__ = docstring
    spec = tool(book).spec
    assert (spec.description, spec.parameters["required"]) == ("Book it.", ["city"])
    assert spec.parameters["properties"] == {
        "city": {"type": "string", "description": "Where to go."},
        "n": {"type": "integer", "description": "How many.", "default": 2},
    }


def test_bad_definitions():
    def untyped(x): ...
    def starred(*x: int): ...
    def generator(x: int):
        yield x

    for function in (untyped, starred, generator, lambda: 1):
        with pytest.raises(DefinitionError):
            tool(function)
    with pytest.raises(DefinitionError, match="two tools"):
        Agent(ScriptedModel(), tools=[Ledger().book, Ledger().book])
    for compensator in (lambda: 1, lambda x: 1, lambda result, y: 1):
        with pytest.raises(DefinitionError, match="compensator"):
            taking(int).compensate(compensator)
    with pytest.raises(DefinitionError, match="already"):
        Ledger().book.compensate(lambda result: 1)


async def test_methods_partials_and_schemas():
    class Desk:
        def __init__(self):
            self.log = []

        @tool
        async def hold(self, seat: str) -> str:
            return seat

        @hold.compensate
        async def release(self, result):
            self.log.append(result)

        def plain(self) -> Image:
            return Image(b"x", "image/png")

    async def query(tenant: str, text: str) -> dict:
        return {tenant: text}

    async def execute(arguments, context: ToolContext):
        return [arguments, context.idempotency_key]

    desk, other = Desk(), Desk()
    raw = Tool.from_schema("raw", {"type": "object", "properties": {"a": {}}}, execute)
    raw.compensate(lambda result, a: desk.log.append(a))
    calls = [tool_call("hold", seat="1"), tool_call("plain"), tool_call("query", text="t")]
    forged = tool_call("query", text="t", tenant="theirs")
    model = ScriptedModel([*calls, forged], tool_call("raw", a=7), ModelError("down"))
    tools = [desk.hold, desk.plain, functools.partial(query, tenant="ours"), raw]
    with pytest.raises(ModelError):
        await Agent(model, tools=tools).run("go", call_id="id")
    _, _, _, picture, ours, theirs, _, keyed = model.requests[2].messages
    assert (picture.parts, ours.text) == ((desk.plain(),), '{"ours":"t"}')
    assert (theirs.status, keyed.text) == ("error", '[{"a":7},"id:1:2.0"]')
    assert (desk.log, other.log, await other.hold("2")) == ([7, "1"], [], "2")
    with pytest.raises(DefinitionError, match="instance"):
        Agent(model, tools=[Desk.hold])


async def test_bad_calls_go_back_to_the_model_unless_a_handler_says_otherwise():
    calls = [tool_call("nope"), tool_call("book", item=1), ToolCall("", "book", None, "[1")]
    ledger, model = Ledger(), ScriptedModel(calls, "ok", repeat=True)
    await Agent(model, tools=[ledger.book]).run("go")
    unknown, wrong, broken = [message.text for message in model.requests[1].messages[2:]]
    assert ("are: book" in unknown, "$.item" in wrong, "[1" in broken) == (True, True, True)

    def fail(error, call):
        raise error

    with pytest.raises(ToolArgumentsError):
        await Agent(model, tools=[ledger.book], on_argument_error=fail).run("go")
    assert not ledger.ran


async def test_a_timeout_fails_the_call_unless_it_is_handled(autojump_clock):
    async def explain(error, call):
        return f"{call.name}: {type(error).__name__}"

    slow, model = tool(trio.sleep_forever, name="slow", timeout=2), ScriptedModel(tool_call("slow"))
    with pytest.raises(ToolTimeoutError):
        await Agent(model, tools=[slow]).run("go")
    model = ScriptedModel(tool_call("slow"), "ok")
    result = await Agent(model, tools=[slow], on_tool_error=explain).run("go")
    assert (result.messages[2].text, trio.current_time()) == ("slow: ToolTimeoutError", 4)


async def test_a_tool_that_changes_its_arguments_does_not_change_history():
    async def send(payload: dict[str, Any]) -> None:
        payload["headers"]["authorization"] = "secret"

    model = ScriptedModel(tool_call("send", payload={"headers": {}}), "ok")
    assert "secret" not in repr(await Agent(model, tools=[send]).run("go"))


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
