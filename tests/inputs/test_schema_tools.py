"""A tool made from a JSON Schema gets only arguments that fit it."""

import json
import socket

import pytest

from tests.inputs.support import arguments_for
from trio_agents import Agent, DefinitionError, Tool, ToolArgumentsError
from trio_agents.testing import ScriptedModel, tool_call


async def execute(arguments):
    return arguments


def with_x(schema, **more):
    return Tool.from_schema("t", {"properties": {"x": schema}, "required": ["x"], **more}, execute)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "integer", "maximum": 5}, 5, [6, "3", True, 1.5, None, 10**30]),
        ({"enum": ["a", 1]}, 1, ["b", True]),
        ({"type": "string", "pattern": r"^\p{L}+$"}, "é", ["1", "\ud83d"]),
        ({"type": "string", "maxLength": 1, "format": "date"}, "\ud83d", ["ab"]),
        ({"multipleOf": 0.01}, 19.99, [0.001]),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1}, [{}, {"a": 1, "b": 1}]),
        ({"type": "array", "items": {"$ref": "#/properties/x"}}, [[[]]], [[[1]]]),
        ({"type": "array", "items": [{"type": "integer"}]}, [1, "a"], [["a"]]),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, [0]),
        ({"type": "string", "nullable": True}, None, [1]),
    ],
)
def test_each_keyword_is_checked(schema, valid, invalid):
    made = with_x(schema)
    assert arguments_for(made, x=valid) == {"x": valid}
    for value in invalid:
        with pytest.raises(ToolArgumentsError, match=r"\$\.x"):
            arguments_for(made, x=value)


async def test_faults_go_back_to_the_model_before_anyone_is_asked():
    asked = []

    async def approver(request):
        asked.append(request.call.arguments)
        return True

    schema = {"properties": {"cents": {"type": "integer"}}, "additionalProperties": False}
    refund = Tool.from_schema("pay.refund", schema, execute, approval=True)
    calls = [tool_call("pay.refund", **it) for it in ({"cents": "5"}, {"euros": 5}, {"cents": 5})]
    result = await Agent(ScriptedModel(*calls, "Done."), tools=[refund], approver=approver).run(
        "go"
    )
    wrong, unknown, right = result.tool_executions
    assert "$.cents" in wrong.message.text and "euros" in unknown.message.text
    assert asked == [right.result] == [{"cents": 5}]


def test_no_reference_is_fetched(tmp_path):
    (file := tmp_path / "it.json").write_text(json.dumps({"type": "integer"}))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/it.json"
        for schema, more in (
            ({"$ref": url}, {}),
            ({"$ref": file.as_uri()}, {}),
            ({}, {"$schema": url}),
        ):
            with pytest.raises(DefinitionError, match="schema of t"):
                with_x(schema, **more)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("schema", [{"type": "float"}, {"pattern": "("}, {"$ref": "#/nope"}, 3])
def test_a_schema_that_is_not_valid_fails_at_definition(schema):
    with pytest.raises(DefinitionError, match="not valid"):
        with_x(schema)


def test_the_faults_of_a_large_value_are_short():
    with pytest.raises(ToolArgumentsError) as caught:
        arguments_for(with_x({"items": {"type": "integer"}}), x=["a" * 5000] * 1000)
    assert len(str(caught.value)) < 11_000
