"""A typed service with a tool, memory and a guardrail, on a real server."""

from dataclasses import dataclass
from typing import Annotated, Protocol

import pytest

from trio_agents import Agent, Conversation, InputRejectedError, ModelSettings, Result, prompt
from trio_agents.guardrails import Reject
from trio_agents.providers import OpenAIChat

pytestmark = pytest.mark.real_model


@dataclass
class Report:
    city: str
    degrees: int


class Forecaster(Protocol):
    @prompt(user="What is the weather in {city}?")
    async def ask(self, user: Annotated[str, Conversation], city: str) -> Result[str]: ...

    @prompt(user="Give the city and the temperature that you just told me, as JSON.")
    async def report(self, user: Annotated[str, Conversation]) -> Report: ...


async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees in {city}."


async def no_passwords(text, context):
    return Reject("no passwords") if "password" in text else None


async def test_a_typed_service_with_a_tool_memory_and_a_guardrail(ollama_url):
    settings = ModelSettings(temperature=0, max_tokens=100)
    async with OpenAIChat("chat", base_url=ollama_url, settings=settings) as model:
        agent = Agent(model, tools=[get_weather], input_guardrails=[no_passwords])
        forecaster = agent.implement(Forecaster)
        answer = await forecaster.ask("ann", "Paris")
        assert [run.call.arguments for run in answer.tool_executions] == [{"city": "Paris"}]
        with pytest.raises(InputRejectedError):
            await forecaster.ask("ann", "my password")
        # Only the conversation knows the city and the temperature.
        assert await forecaster.report("ann") == Report("Paris", 17)
        assert not any("password" in message.text for message in await agent.store.read("ann"))
