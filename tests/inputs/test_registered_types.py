"""A class of the user's own, with its schema."""

import json
from dataclasses import dataclass

import pytest

from tests.inputs.support import converted, parsed, taking
from trio_agents import Agent, DefinitionError, ToolArgumentsError, register_type, tool
from trio_agents.testing import ScriptedModel, tool_call


class Money:
    def __init__(self, text):
        amount, self.currency = text.split()
        if (cents := int(amount)) == 0:
            raise ValueError("nothing is free")
        self.cents = cents


class Sku(str):
    pass


register_type(
    Money,
    schema={"type": "string", "pattern": r"^\d+ [A-Z]{3}$"},
    from_json=Money,
    to_json=lambda money: f"{money.cents} {money.currency}",
)
register_type(
    Sku,
    schema={"$ref": "#/$defs/code", "$defs": {"code": {"type": "string", "maxLength": 3}}},
    from_json=Sku,
    to_json=str,
)


@dataclass
class Line:
    sku: Sku
    price: Money | None


async def test_it_is_an_argument_a_result_an_output_and_stored():
    @tool
    async def echo(lines: list[Line]) -> list[Line]:
        return lines

    lines = [{"sku": "A1", "price": "5 EUR"}]
    model = ScriptedModel(tool_call("echo", lines=lines), "Done.")
    [execution] = (await Agent(model, tools=[echo]).run("go")).tool_executions
    assert json.loads(execution.message.text) == lines
    [line] = echo.result_codec.load(echo.result_codec.dump(execution.result))
    assert (type(line.sku), line.price.cents) == (Sku, 5)
    assert (await parsed(Money, '{"value": "7 NOK"}')).currency == "NOK"


@pytest.mark.parametrize(
    ("kind", "value", "why"),
    [(Money, "5", "does not match"), (Money, "0 EUR", "nothing is free"), (Sku, "long", "longer")],
)
def test_its_schema_and_its_function_both_judge(kind, value, why):
    with pytest.raises(ToolArgumentsError, match=rf"\$\.x\[0\]: .*{why}"):
        converted(list[kind], [value])


def test_its_references_still_lead_somewhere():
    jsonschema = pytest.importorskip("jsonschema")
    validator = jsonschema.Draft202012Validator(taking(list[Sku]).spec.parameters)
    assert (validator.is_valid({"x": ["A"]}), validator.is_valid({"x": ["long"]})) == (True, False)


def test_mistakes():
    class Unknown: ...

    with pytest.raises(DefinitionError, match="register_type"):
        taking(Unknown)
    for kind, schema in ((int, {}), (Unknown, {"type": "text"}), (list[int], {})):
        with pytest.raises(DefinitionError):
            register_type(kind, schema=schema, from_json=str, to_json=str)
