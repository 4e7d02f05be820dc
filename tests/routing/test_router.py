import pytest

from tests.support.requests import request
from tests.support.trips import MODES, Ledger
from trio_agents import (
    Agent,
    BlockingComponentError,
    DefinitionError,
    ModelError,
    Usage,
    UserMessage,
    offload,
)
from trio_agents.routing import Decider, Router
from trio_agents.testing import ScriptedModel, tool_call

PURPOSES = {"small": "Small talk.", "large": "Anything hard."}


def models():
    return {name: ScriptedModel(name, repeat=True) for name in PURPOSES}


def as_asked(request):
    return request.messages[-1].text


@pytest.mark.parametrize("mode", MODES)
async def test_a_function_chooses(mode):
    agent = Agent(Router(models(), by=offload(as_asked)))
    assert [(await mode(agent, name, [])).output for name in PURPOSES] == list(PURPOSES)
    with pytest.raises(DefinitionError, match="no route 'other'; there are small, large"):
        await mode(agent, "other", [])


def test_bad_definitions():
    with pytest.raises(BlockingComponentError, match="router as_asked"):
        Router(models(), by=as_asked)
    with pytest.raises(DefinitionError, match="no route 'other'"):
        Router(models(), by=Decider(ScriptedModel(), {"other": ""}))
    with pytest.raises(DefinitionError, match="default"):
        Decider(ScriptedModel(), PURPOSES, default="other")


@pytest.mark.parametrize("mode", MODES)
async def test_a_model_decides_once_a_turn_and_its_tokens_count(mode):
    judge = ScriptedModel(['{"route": "large"}', Usage(7, 1)])
    large = ScriptedModel(tool_call("book", item="a"), "Booked.")
    router = Router({**models(), "large": large}, by=Decider(judge, PURPOSES))
    result = await mode(Agent(router, tools=[Ledger().book]), "Book a." + "!" * 99_999, [])
    assert (result.output, result.usage) == ("Booked.", Usage(7, 1))
    [(instructions, excerpt)] = [asked.messages for asked in judge.requests]
    assert "large: Anything hard." in instructions.text
    assert "Book a." in excerpt.text
    assert len(excerpt.text) < 2100


@pytest.mark.parametrize(
    ("answer", "route"),
    [("Small.", "small"), ('{"route": "tiny"}', "large"), (ModelError("down"), "large")],
)
async def test_an_unclear_or_failed_decision_takes_the_default(answer, route):
    router = Router(models(), by=Decider(ScriptedModel(answer), PURPOSES, default="large"))
    assert (await router.chat(request(UserMessage("hi")))).text == route
