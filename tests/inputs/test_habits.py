"""Repairs that lose nothing and have one reading are made. No others are."""

import json
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pydantic
import pytest

from tests.inputs.support import arguments_for, converted, parsed
from trio_agents import Agent, OutputError, Tool, ToolArgumentsError, ToolCall, tool
from trio_agents._typing.mismatch import MismatchError
from trio_agents._typing.output import output_type
from trio_agents.testing import ScriptedModel, tool_call


@dataclass
class Guest:
    name: str
    bags: list[int] = field(default_factory=lambda: [1])


class Party(pydantic.BaseModel):
    guests: list[Guest]
    size: int = 2
    note: str | None = "none"


class Patch(TypedDict):
    size: NotRequired[int]


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (list[int], " [1, 2]", [1, 2]),
        (tuple[int, Guest] | None, '[1, {"name": "Kim"}]', (1, Guest("Kim"))),
        (
            dict[str, list[Guest]],
            {"a": [json.dumps({"name": "K", "bags": "[]"})]},
            {"a": [Guest("K", [])]},
        ),
        (Party, '{"guests": "[]"}', Party(guests=[])),
        (Party, {"guests": [], "size": None, "note": None}, Party(guests=[], note=None)),
        (Guest, {"name": "[1]", "bags": None}, Guest("[1]")),
        (Patch, {"size": None}, {}),
        (list[str] | str, '["a"]', '["a"]'),
        (Any, "{}", "{}"),
    ],
)
def test_repairs(annotation, given, expected):
    before = json.dumps(given)
    assert converted(annotation, given) == expected
    assert json.dumps(given) == before


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        (int, "3"),
        (bool, "true"),
        (list[int], '["3"]'),
        (list[int], "3"),
        (list[int], "[1,"),
        (list[int], [None]),
        (list[int], "{}"),
        (Guest, {"name": None}),
        (Guest, {"name": "Kim", "age": None}),
        (int | None, "null"),
        (list[Any], "[" * 300 + "]" * 300),
    ],
)
def test_what_has_another_reading_is_not_repaired(annotation, given):
    with pytest.raises(ToolArgumentsError):
        converted(annotation, given)


def test_null_is_the_default_only_where_it_is_no_value():
    @tool
    def search(most: int = 10, city: str | None = "Oslo"): ...

    assert arguments_for(search, most=None, city=None) == {"most": 10, "city": None}
    twice = ToolCall("", "", None, json.dumps('{"most": 3}'))
    assert search.convert(twice) == {"most": 3, "city": "Oslo"}


KIM = '{"name": "Kim"}'


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (Guest, f'He said "go}} [see 1] {{name}}: {KIM} as in [1], {{"other": 1}}', Guest("Kim")),
        (Guest, f"{KIM}\nThat is: {KIM}", Guest("Kim")),
        (Guest, f'The form is {{"name": ...}}, so {KIM}', Guest("Kim")),
        (Guest, f'Like {{"name": "X"}}:\n```json\n{KIM}\n```', Guest("Kim")),
        (Guest, f"```python\nprint(1)\n```\n```json {KIM}```", Guest("Kim")),
        (Guest, 'So: {"name": "a } \\" ]"}!', Guest('a } " ]')),
        (Guest, json.dumps(KIM), Guest("Kim")),
        (list[Guest], f"Use [] for none [1]: [{KIM}].", [Guest("Kim")]),
        (list[Guest], "Nobody came: []", []),
        (list[list[int]], "The grid is [[1], [2]].", [[1], [2]]),
        (dict[str, int], 'With {} filled: {"a": 1}', {"a": 1}),
        (int, 'I counted 3 times: {"value": 4}', 4),
        (int, "After 2 tries [1], the answer is **42**.", 42),
        (int | str, "Total: 4", "Total: 4"),
        (bool, "Verdict: `true`", True),
        (date, 'The day:\n"2027-01-02"', date(2027, 1, 2)),
    ],
)
async def test_json_inside_prose(annotation, text, expected):
    assert await parsed(annotation, text) == expected


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (Guest, f'Either {KIM} or {{"name": "Lee"}}'),
        (Guest, f'For example {KIM}. Mine: {{"name": 3}}'),
        (Guest, f'For example {KIM}. Mine: {{"name": "Lee",}}'),
        (Guest, f'{{"host": oops, "friend": {KIM}}}'),
        (list[Guest], f'Here: [{KIM}, {{"name": "L'),
        (list[int], "Here: [[1, 2], [3"),
        (int, "I could not find order 66"),
        (int, "Price: 1,000"),
        (int, "Low: 1\nHigh: 2"),
        (bool, "I doubt that it is true."),
        (Guest, '{"' * 50_000),
        (Guest, "[1] " * 50_000),
    ],
    ids=range(12),
)
async def test_prose_with_no_single_reading_goes_back(annotation, text):
    with pytest.raises(OutputError):
        await parsed(annotation, text)


@pytest.mark.parametrize(
    "text",
    ["Nobody.", "42", 'Try {"debug": true} [1] or {}.', "null", "End it with </think> here."],
)
@pytest.mark.parametrize("annotation", [Guest | str, list[Guest] | str])
async def test_a_union_with_str_takes_prose(annotation, text):
    assert await parsed(annotation, text) == text


async def test_a_union_with_str_tells_the_schema_forces_no_json_and_swallows_nothing():
    model = ScriptedModel('{"name": 3}', 'It is {"name": "Ki', f"Found {KIM}")
    assert (await Agent(model, system="Be kind.").run("go", output=Guest | str)).output == Guest(
        "Kim"
    )
    request = model.requests[0]
    assert request.output is None
    assert request.messages[0].text.startswith("Be kind.") and '"bags"' in request.messages[0].text
    assert await parsed(Guest | str, '{"value": "Hi"}') == "Hi"


class Login(pydantic.BaseModel):
    token: pydantic.SecretStr = pydantic.Field(alias="t")


@pytest.mark.parametrize(
    ("annotation", "result", "expected"),
    [
        (list[Login], [Login(t="s")], [Login(t="s")]),
        (list[Login], (Login(t="s"), {"t": pydantic.SecretStr("s")}), [Login(t="s")] * 2),
        (Guest, {"name": "Kim"}, Guest("Kim")),
        (Guest, KIM, Guest("Kim")),
        (Guest | str, KIM, KIM),
        (dict[str, Any], Guest("Kim"), {"name": "Kim", "bags": [1]}),
        (Guest, "Kim", MismatchError),
        (int, True, MismatchError),
        (list[int], ["3"], MismatchError),
        (list[Annotated[int, pydantic.Field(gt=0)]], [0], MismatchError),
        (Guest, object(), MismatchError),
    ],
)
def test_a_tools_result_as_the_output(annotation, result, expected):
    if expected is MismatchError:
        with pytest.raises(MismatchError):
            output_type(annotation).convert(result)
    else:
        assert output_type(annotation).convert(result) == expected


async def test_a_description_beside_a_reference_survives_strict_mode():
    class Node(pydantic.BaseModel):
        guest: Guest = pydantic.Field(description="Who sits here")
        next: "Node" = pydantic.Field(description="Who is next")
        side: Literal["left"]

    spec = output_type(Node).spec
    assert spec.strict and "Who sits here" in str(spec.schema) and "Who is next" in str(spec.schema)


async def test_the_repairs_serve_a_tool_made_from_a_schema():
    async def execute(arguments):
        return arguments

    slot = {"type": "object", "properties": {"hour": {"type": "integer", "default": 9}}}
    properties = {"slots": {"type": "array", "items": {"$ref": "#/$defs/slot"}}, "note": {}}
    made = Tool.from_schema("book", {"properties": properties, "$defs": {"slot": slot}}, execute)
    model = ScriptedModel(tool_call("book", slots='[{"hour": null}]', note="[]"), "Done.")
    [execution] = (await Agent(model, tools=[made]).run("go")).tool_executions
    assert execution.result == {"slots": [{}], "note": "[]"}
