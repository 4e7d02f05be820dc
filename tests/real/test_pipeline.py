"""A pipeline, partial values and a summary, on a real server."""

from dataclasses import dataclass

import pytest

from trio_agents import Agent, AssistantMessage, Listener, ModelSettings, UserMessage
from trio_agents.memory import SummaryWindow
from trio_agents.pipeline import lines, parallel, template, text, total
from trio_agents.providers import OpenAIChat

pytestmark = pytest.mark.real_model


@pytest.fixture
async def model(llama_url):
    settings = ModelSettings(temperature=0, max_tokens=80)
    async with OpenAIChat("chat", base_url=llama_url, settings=settings) as model:
        yield model


@dataclass
class Capital:
    country: str
    city: str


async def test_a_pipeline_streams(model):
    pipeline = template("What is the capital of {country}?") | model | parallel(a=text(), b=lines())
    async with pipeline.stream("France") as stream:
        chunks = [chunk async for chunk in stream]
    whole = total(chunks)
    assert len(chunks) > 3
    assert "Paris" in whole["a"]
    assert whole["b"] == whole["a"].splitlines()


async def test_partial_values_grow_into_the_output(model):
    async with Agent(model).stream("What is the capital of France?", output=Capital) as events:
        values = [value async for value in events.partial_values()]
    assert len(values) > 1
    assert Capital(**values[-1]) == events.output


async def test_a_summary_keeps_a_fact(model):
    requests = []

    class Watch(Listener):
        def on_request(self, invocation, request):
            requests.append(request)

    history = [
        *(UserMessage("My name is Ada and I live in Lisbon."), AssistantMessage("Hello, Ada.")),
        *(UserMessage("I like trains."), AssistantMessage("Trains are pleasant.")),
    ]
    agent = Agent(model, window=SummaryWindow(model, max_messages=4), listeners=[Watch()])
    await agent.run("Where do I live?", history=history)
    summary, _, question = requests[-1].messages
    assert "Lisbon" in summary.text
    assert question.text == "Where do I live?"
