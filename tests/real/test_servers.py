"""`OpenAIChat` on llama-server and Ollama."""

import json
from dataclasses import dataclass

import httpx
import pytest
import trio

from tests.support.trips import by_events, by_run
from trio_agents import (
    Agent,
    ChatRequest,
    ContextLengthError,
    ModelSettings,
    ToolSpec,
    UserMessage,
    events,
)
from trio_agents.cli import main
from trio_agents.providers import OpenAIChat, open_model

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


@dataclass
class Weather:
    city: str
    degrees: int


@pytest.mark.parametrize("mode", [by_run, by_events])
@pytest.mark.parametrize("vendor", ["openai", "openai-responses", "anthropic"])
async def test_typed_output_comes_from_the_tool(server_url, vendor, mode):
    address = server_url.removesuffix("/v1" * (vendor == "anthropic"))
    settings = GREEDY | ModelSettings(max_tokens=100)
    async with open_model(f"{vendor}:chat", base_url=address, settings=settings) as model:
        agent = Agent(model, tools=[get_weather])
        result = await mode(agent, "What is the weather in Paris?", [], output=Weather)
    assert (result.output, len(result.tool_executions)) == (Weather("Paris", 17), 1)


async def test_odd_tools_are_taken(server_url):
    odd = {
        "oneOf": [{"properties": {"id": {"type": "string", "pattern": "[a-z]+"}}}],
        "properties": {"tags": {"type": "array"}, "same": {"$ref": "#/properties/tags"}, "b": True},
    }
    asked = ChatRequest([UserMessage("Hello")], tools=[ToolSpec("files.find", "Find a file.", odd)])
    async with OpenAIChat(
        "chat", base_url=server_url, settings=ModelSettings(max_tokens=4)
    ) as model:
        assert (await model.chat(asked)).usage.output_tokens


@pytest.mark.parametrize("vendor", ["openai", "openai-responses", "anthropic"])
async def test_a_full_context(llama_url, vendor):
    """Ollama reports none: it drops the start of the prompt."""
    address = llama_url.removesuffix("/v1" * (vendor == "anthropic"))
    settings = ModelSettings(max_tokens=16)
    async with open_model(f"{vendor}:chat", base_url=address, settings=settings) as model:
        with pytest.raises(ContextLengthError):
            await Agent(model).run("one two three " * 5000)


async def test_the_check_command(server_url, capsys):
    command = ["check", "openai:chat", "--base-url", server_url, "--temperature", "0", "--json"]
    await trio.to_thread.run_sync(main, command)
    results = [row["result"] for row in json.loads(capsys.readouterr().out)]
    assert results[:4] == ["ok"] * 4
    assert results[4] == "failed"  # The model reads no images.
