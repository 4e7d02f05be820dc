"""The default `LocalModel`, which is downloaded if it is not in the cache."""

import enum
from dataclasses import dataclass

import pytest
import trio

from trio_agents import (
    Agent,
    ChatRequest,
    ContextLengthError,
    Limits,
    ModelSettings,
    UserMessage,
    tool,
)
from trio_agents.cli import main
from trio_agents.providers import LocalModel
from trio_agents.testing import no_stalls

pytestmark = pytest.mark.real_model
pytest.importorskip("mistralrs")


class Continent(enum.Enum):
    EUROPE = "Europe"
    ASIA = "Asia"


@dataclass
class Capital:
    city: str
    continent: Continent


@dataclass
class Weather:
    degrees: int


async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees in {city}."


@pytest.fixture(scope="module")
def model():
    async def load():
        with no_stalls(1):
            return await LocalModel().__aenter__()

    loaded = trio.run(load)
    yield loaded
    trio.run(loaded.aclose)


async def test_a_tool_round_leaks_no_tag(model):
    async with Agent(model, tools=[get_weather]).stream_text("Weather in Paris?") as pieces:
        text = "".join([piece async for piece in pieces])
    assert [run.call.arguments for run in pieces.result.tool_executions] == [{"city": "Paris"}]
    assert "17" in text and "<" not in text


async def test_a_greeting_needs_no_tool_and_a_follow_up_gets_one(model):
    agent = Agent(model, tools=[get_weather], settings=ModelSettings(max_tokens=40))
    assert not (await agent.run("Hello!")).tool_executions
    for prompt, city in [("Weather in Rome?", "Rome"), ("And in Oslo?", "Oslo")]:
        result = await agent.run(prompt, conversation="one")
        assert [run.call.arguments["city"] for run in result.tool_executions] == [city]
        assert "<" not in result.output


async def test_structured_output(model):
    result = await Agent(model).run("What is the capital of Japan?", output=Capital)
    assert result.output == Capital("Tokyo", Continent.ASIA)


async def test_structured_output_after_a_tool(model):
    agent = Agent(model, tools=[get_weather], limits=Limits(rounds=3))
    assert (await agent.run("What is the weather in Paris?", output=Weather)).output == Weather(17)


@pytest.mark.parametrize(("choice", "calls"), [("get_weather", True), ("none", False)])
async def test_tool_choice(model, choice, calls):
    spec = [tool(get_weather).spec]
    settings = ModelSettings(tool_choice=choice, max_tokens=40)
    response = await model.chat(ChatRequest([UserMessage("Hello")], tools=spec, settings=settings))
    assert bool(response.tool_calls) == calls and bool(response.text) != calls


async def test_a_stop_sequence_is_not_shown(model):
    settings = ModelSettings(stop="4, 5", max_tokens=60)
    result = await Agent(model).run("Repeat exactly: 1, 2, 3, 4, 5, 6, 7", settings=settings)
    assert result.output.endswith("3, ")


async def test_cancelling_stops_the_generation(model):
    endless = ModelSettings(max_tokens=8000, extra_body={"ignore_eos": True})
    async with Agent(model, settings=endless).stream_text("Tell a story.") as pieces:
        await anext(pieces)
    # Requests take turns, so this would wait for minutes behind one that went on.
    with trio.fail_after(30):
        await Agent(model).run("Hi", settings=ModelSettings(max_tokens=2))


async def test_a_prompt_that_is_too_long(model):
    with pytest.raises(ContextLengthError):
        await Agent(model).run("word " * 9000)


def test_the_demo(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    first, second = out.split("\n2. ")
    assert "committed" in first and "<" not in out
    assert 'undone  book_flight(destination="Lisbon")' in second
    assert "sent  " in first and "sent  " not in second
    bookings, emails = second.splitlines()[-2:]
    assert bookings.endswith("  flight to Munich") and "Munich" in emails and "Lisbon" not in emails
