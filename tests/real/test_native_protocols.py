"""Responses and Anthropic's Messages, on real servers."""

from dataclasses import dataclass

import pytest

from tests.support.trips import by_run, by_text
from trio_agents import Agent, ModelSettings
from trio_agents.providers import Anthropic, OpenAIChat, OpenAIResponses
from trio_agents.stores import MemoryStore

pytestmark = pytest.mark.real_model
SETTINGS = ModelSettings(temperature=0, max_tokens=60)
each_kind = pytest.mark.parametrize("kind", [OpenAIResponses, Anthropic])


def opened(kind, url, **options):
    return kind(
        "chat",
        base_url=url.removesuffix("/v1") if kind is Anthropic else url,
        settings=SETTINGS,
        **options,
    )


async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees and sunny in {city}."


@each_kind
@pytest.mark.parametrize("mode", [by_run, by_text])
async def test_a_tool_round(server_url, kind, mode):
    async with opened(kind, server_url) as model:
        result = await mode(Agent(model, tools=[get_weather]), "What is the weather in Paris?", [])
    [execution] = result.tool_executions
    assert execution.call.arguments == {"city": "Paris"}
    assert "17" in result.output
    assert result.usage.input_tokens > result.usage.output_tokens > 0


@dataclass
class Capital:
    city: str


@each_kind
async def test_structured_output(server_url, kind, request):
    on_llama = request.node.callspec.params["server_url"] == "llama"
    options = {"profile": "llamacpp"} if on_llama and kind is OpenAIResponses else {}
    async with opened(kind, server_url, **options) as model:
        result = await Agent(model).run("What is the capital of France?", output=Capital)
    assert result.output == Capital("Paris")


async def test_a_conversation_moves_between_protocols(server_url):
    store = MemoryStore()
    async with opened(OpenAIChat, server_url) as model:
        agent = Agent(model, tools=[get_weather], store=store)
        await agent.run("What is the weather in Paris?", conversation="c")
    for kind in (Anthropic, OpenAIResponses):
        async with opened(kind, server_url) as model:
            result = await Agent(model, store=store).run("How many degrees?", conversation="c")
        assert "17" in result.output
