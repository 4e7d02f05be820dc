"""An agent's options, and the cure that is named when one is wrong."""

import asyncio

import pytest

from tests.support.trips import MODES, Ledger
from trio_agents import Agent, Content, DefinitionError, ModelSettings, UsageError
from trio_agents.events import RetrievedContents
from trio_agents.rag import Retrieval
from trio_agents.testing import ScriptedModel, tool_call


async def test_settings_layer_and_a_forced_tool_is_forced_once():
    model = ScriptedModel(tool_call("book", item="a"), "ok")
    settings = ModelSettings(temperature=1, tool_choice="book", extra_body={"a": 1, "b": 1})
    agent = Agent(model, tools=[Ledger().book], settings=settings)
    await agent.run("go", settings=ModelSettings(temperature=0, extra_body={"b": 2}))
    first, second = [request.settings for request in model.requests]
    assert first == ModelSettings(temperature=0, tool_choice="book", extra_body={"a": 1, "b": 2})
    assert second.tool_choice == "auto"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_on_asyncio_names_the_bridge(streamed):
    agent = Agent(ScriptedModel("Hello."))
    with pytest.raises(UsageError, match="AsyncioAgent"):
        asyncio.run(agent.stream("go").__aenter__() if streamed else agent.run("go"))


@pytest.mark.parametrize("option", ["input_guardrails", "output_guardrails", "listeners"])
def test_one_part_in_place_of_a_list(option):
    async def check(text, context): ...

    with pytest.raises(DefinitionError, match=rf"{option}=\[.*check\]"):
        Agent(ScriptedModel(), **{option: check})


@pytest.mark.parametrize(
    "options", [{"conversation": ""}, {"call_id": ""}, {"conversation": "c", "history": []}]
)
async def test_a_doubtful_id_is_refused(options):
    with pytest.raises(UsageError):
        await Agent(ScriptedModel()).run("go", **options)


@pytest.mark.parametrize("mode", MODES)
async def test_retrieved_text_is_sent_and_not_stored(mode):
    async def find(query):
        return [Content("a passage")]

    model = ScriptedModel("ok")
    result = await mode(Agent(model, retrieval=Retrieval([find])), "go", [])
    assert "a passage" in model.requests[0].messages[0].text
    assert (result.messages[0].text, result.sources[0].text) == ("go", "a passage")


async def test_passages_are_a_streams_first_event():
    async def find(query):
        return [Content("a passage")]

    async with Agent(ScriptedModel("ok"), retrieval=Retrieval([find])).stream("go") as events:
        assert await anext(events) == RetrievedContents((Content("a passage"),))
