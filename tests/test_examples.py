"""The programs in docs/examples do what they say, given a model that plays its part."""

import runpy
from pathlib import Path

import pytest

from trio_agents import Usage
from trio_agents.testing import ScriptedModel, tool_call

EXAMPLES = Path(__file__).parents[1] / "docs/examples"


@pytest.fixture
def printed_by(capsys, autojump_clock):
    async def run(name, model):
        await runpy.run_path(EXAMPLES / f"{name}.py")["main"](model)
        return capsys.readouterr().out.splitlines()

    return run


async def test_triage(printed_by):
    model = ScriptedModel(
        *[tool_call("transfer_to_rules"), tool_call("baggage_rules"), "23 kg."],
        *[tool_call("transfer_to_triage"), tool_call("transfer_to_seating")],
        *[tool_call("change_seat", passenger="ada", seat="2A"), "Done."],
    )
    lines = ["(to rules)", "rules: 23 kg.", "(to triage)", "(to seating)", "seating: Done."]
    assert await printed_by("triage", model) == lines
    assert model.requests[-1].messages[-1].text == "14C"


async def test_sql(printed_by):
    queries = ["DROP TABLE orders", "SELECT sum(euros) FROM orders", "SELECT cents FROM orders"]
    model = ScriptedModel(*[f'{{"value": {{"sql": "{it}"}}}}' for it in queries])
    assert await printed_by("sql", model) == ["Query(sql='SELECT cents FROM orders')"]
    assert "no such column: euros" in model.requests[-1].messages[-1].text


async def test_a_tool_that_ends_the_call(printed_by):
    model = ScriptedModel(*[tool_call("quote", items=[it, it, "cake"]) for it in ("teas", "tea")])
    assert await printed_by("ending_tool", model) == [
        "Quote(items=['tea', 'tea', 'cake'], cents=900)"
    ]


async def test_a_front_end_tool(printed_by):
    model = ScriptedModel(tool_call("time_zone"), lambda request: request.messages[-1].text)
    assert await printed_by("front_end_tool", model) == [
        "The browser runs time_zone",
        "Europe/Oslo",
    ]


async def test_steering(printed_by):
    model = ScriptedModel(tool_call("find_hotels", city="Oslo"), lambda it: it.messages[-1].text)
    told = "Under 100 a night, please."
    assert await printed_by("steering", model) == [f"(the model is told: {told})", told]


async def test_a_cost_limit():
    pytest.importorskip("genai_prices")
    model = ScriptedModel([tool_call("note", finding="They hoot."), Usage(2000, 0)], repeat=True)
    model.name = "gpt-4o-mini"  # At $0.15 for a million tokens, the fourth request passes $0.001.
    program = runpy.run_path(EXAMPLES / "cost_limit.py")
    await program["main"](model)
    assert (len(model.requests), len(program["notes"])) == (4, 3)
