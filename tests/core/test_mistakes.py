"""What a newcomer gets wrong is named, with its cure."""

import asyncio
import enum

import pytest

from tests.support.trips import MODES
from trio_agents import Agent, ChatChunk, DefinitionError, Listener, Usage, UsageError
from trio_agents.testing import ScriptedModel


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


async def test_a_listeners_class_is_refused_unless_it_needs_no_instance():
    started = []

    class Static:
        on_call_start = staticmethod(started.append)

    with pytest.raises(DefinitionError, match="pass an instance"):
        Agent(ScriptedModel(), listeners=[Listener])
    await Agent(ScriptedModel("Hello."), listeners=[Static]).run("go")
    assert len(started) == 1


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("beside", ["", Usage(1, 1)])
async def test_text_may_be_of_a_subclass_of_str(mode, beside):
    label, received = enum.StrEnum("Label", ["spam"]).spam, []
    result = await mode(Agent(ScriptedModel(ChatChunk([label, beside]))), "go", received)
    assert "".join(received) == result.output == "spam"
