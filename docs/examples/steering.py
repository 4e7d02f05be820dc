"""The user changes their mind while a tool runs, and the model hears of it in its next request."""

import sys

import trio

from trio_agents import Agent, Model, events, tool
from trio_agents.providers import open_model


@tool(read_only=True)
async def find_hotels(city: str) -> list[str]:
    """Find hotels in a city."""
    await trio.sleep(0.1)
    return [f"Grand {city}, 300 a night", f"{city} Hostel, 40 a night"]


async def main(model: Model) -> None:
    afterthoughts = ["Under 100 a night, please."]
    async with Agent(model, tools=[find_hotels]).stream("Find me a hotel in Oslo.") as stream:
        async for event in stream:
            match event:
                case events.BeforeToolExecution() if afterthoughts:
                    await stream.send(afterthoughts.pop())
                case events.MessageTaken(message):
                    print(f"(the model is told: {message.text})")
    print(stream.output)


async def on_a_real_model(name: str = "openai:gpt-4o-mini", url: str | None = None) -> None:
    async with open_model(name, base_url=url) as model:
        await main(model)


if __name__ == "__main__":
    trio.run(on_a_real_model, *sys.argv[1:])
