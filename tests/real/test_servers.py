"""`OpenAIChat` on llama-server and Ollama."""

import httpx
import pytest
import trio

from trio_agents import Agent, ModelSettings, events
from trio_agents.providers import OpenAIChat

pytestmark = pytest.mark.real_model

GREEDY = ModelSettings(temperature=0)


async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees in {city}."


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_tool_round(server_url, streamed):
    async with OpenAIChat("chat", base_url=server_url, settings=GREEDY) as model:
        agent, prompt = Agent(model, tools=[get_weather]), "What is the weather in Paris?"
        if streamed:
            async with agent.stream(prompt) as stream:
                seen = [event async for event in stream]
            assert sum(isinstance(event, events.PartialResponse) for event in seen) > 1
            result = stream.result
        else:
            result = await agent.run(prompt)
    [execution] = result.tool_executions
    assert execution.call.arguments == {"city": "Paris"}
    assert "17" in result.output and result.usage.output_tokens > 0


async def test_cancelling_a_stream_frees_the_slot(llama_url):
    async def busy():
        slots = await client.get(llama_url.removesuffix("v1") + "slots")
        return any(slot["is_processing"] for slot in slots.json())

    endless = ModelSettings(max_tokens=3000, extra_body={"ignore_eos": True})
    async with (
        httpx.AsyncClient(trust_env=False, timeout=60) as client,
        OpenAIChat("chat", base_url=llama_url, settings=endless) as model,
    ):
        with trio.CancelScope() as scope:
            async with Agent(model).stream_text("Tell a long story.") as pieces:
                async for _ in pieces:
                    assert await busy()
                    scope.cancel()
        assert scope.cancelled_caught
        # Left alone, the answer would take minutes.
        with trio.fail_after(10):
            while await busy():  # noqa: ASYNC110
                await trio.sleep(0.2)
