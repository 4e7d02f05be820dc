"""Each limit is itself allowed, and covers the calls inside."""

from contextlib import suppress

import pytest

from tests.support.scripts import booker, outer
from tests.support.trips import Ledger
from trio_agents import Agent, DefinitionError, LimitError, Limits, RoundLimitError, Usage
from trio_agents.testing import ScriptedModel


@pytest.mark.parametrize("limit", [{"rounds": 0}, {"grace": -1}, {"buffer": 1.5}, {"rounds": None}])
def test_a_senseless_limit_is_refused(limit):
    with pytest.raises(DefinitionError):
        Limits(**limit)


def test_limits_are_named_and_a_stream_that_was_not_entered_has_no_turn():
    assert Limits(rounds=3).rounds == 3
    with pytest.raises(TypeError):
        Limits(3)
    assert Agent(ScriptedModel()).stream("go").messages == []


async def test_the_token_limit_itself_is_allowed():
    agent = Agent(ScriptedModel(["ok", Usage(5, 5)], repeat=True))
    assert (await agent.run("go", limits=Limits(tokens=10))).output == "ok"
    with pytest.raises(LimitError):
        await agent.run("go", limits=Limits(tokens=9))


async def test_the_limits_of_depth_and_of_tool_calls_are_themselves_allowed():
    async def delegate() -> None:
        await booker(Ledger()).run("go")

    assert (await outer(delegate).run("go", limits=Limits(depth=1, tool_calls=2))).output == "ok"
    for limits in (Limits(depth=0), Limits(tool_calls=1)):
        with pytest.raises(LimitError):
            await outer(delegate).run("go", limits=limits)


async def test_no_round_starts_once_an_inner_call_has_used_up_the_tokens():
    async def delegate() -> None:
        with suppress(LimitError):
            await Agent(ScriptedModel(["ok", Usage(9, 9)])).run("go")

    agent = outer(delegate, limits=Limits(tokens=10))
    with pytest.raises(LimitError):
        await agent.run("go")
    assert len(agent.model.requests) == 1


async def test_invalid_answers_count_as_rounds():
    with pytest.raises(RoundLimitError):
        await Agent(ScriptedModel("no", "no"), limits=Limits(rounds=2)).run("go", output=int)
