"""What the model is told of a value that does not fit, and what it is never told."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest

from tests.inputs.support import converted, parsed, taking
from trio_agents import Agent, ToolArgumentsError, VisibleToolError
from trio_agents.testing import ScriptedModel, tool_call

DOWN = ConnectionError("postgresql://shop:secret@db is down")


def checked_types(error):
    def check(value):
        raise error

    @dataclass
    class Record:
        id: int
        __post_init__ = check

    class Model(pydantic.BaseModel):
        id: Annotated[int, pydantic.AfterValidator(check)]

    return [Record, Model]


@pytest.mark.parametrize("kind", checked_types(DOWN))
async def test_a_validators_own_failure_fails_the_call_and_is_not_told(kind):
    model = ScriptedModel(tool_call("function", x=[{"id": 1}]), "Sorry.", repeat=True)
    tools = [taking(list[kind | dict[str, Any]])]
    result = await Agent(model, tools=tools, on_tool_error=lambda *_: "Try later.").run("go")
    assert result.tool_executions[0].message.text == "Try later."
    with pytest.raises(ConnectionError):
        await Agent(model, tools=tools).run("go")
    assert "secret" not in repr(model.requests)
    with pytest.raises(ConnectionError):
        await parsed(kind, '{"id": 1}')
    with pytest.raises(ValueError, match="raised ConnectionError"):
        taking(kind).arguments_codec.load_plain({"x": {"id": 1}})


@pytest.mark.parametrize("error", [ValueError, TypeError, KeyError, VisibleToolError])
def test_a_validators_refusal_is_told(error):
    for kind in checked_types(error("no such order")):
        with pytest.raises(ToolArgumentsError, match="no such order"):
            converted(kind, {"id": 1})


async def test_a_validator_that_fails_on_half_a_value_does_not_end_the_stream():
    @dataclass
    class Stop:
        city: str

        def __post_init__(self):
            if self.city != "Munich":
                raise RuntimeError

    model = ScriptedModel(['{"city": "Mu', 'nich"}'])
    async with Agent(model).stream("go", output=Stop) as events:
        assert [it async for it in events.partial_values(typed=True)] == [Stop("Munich")]


@pytest.mark.parametrize(
    ("kind", "exact", "rounded"),
    [(Decimal, 1234567890123.45, 1.234567890123456789), (int, 1e15, 1e23)],
)
def test_a_number_that_lost_digits_goes_back(kind, exact, rounded):
    for each in (kind, Annotated[kind, pydantic.Field(gt=0)]):
        assert converted(list[each], [exact]) == [Decimal(repr(exact))]
        with pytest.raises(ToolArgumentsError, match=r"\$\.x\[0\]: "):
            converted(list[each], [rounded])
    # A tool of 0.2.0 has run on it, and its compensator needs the same.
    assert float(taking(kind).arguments_codec.load_plain({"x": rounded})["x"]) == rounded


@pytest.mark.parametrize(
    ("kind", "value", "form"),
    [
        (date, "1 March", "YYYY-MM-DD"),
        (datetime, "2027-03-01 10:00", "YYYY-MM-DDThh:mm:ss"),
        (time, "10:00", "hh:mm:ss"),
        (timedelta, "P1W", "no weeks"),
        (Decimal, "12,50", "decimal number"),
    ],
)
def test_the_form_that_is_wanted_is_spelt_out(kind, value, form):
    with pytest.raises(ToolArgumentsError, match=form):
        converted(kind, value)
