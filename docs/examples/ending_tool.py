"""A tool whose result is the answer, so the model neither retypes it nor is paid to."""

import sys
from dataclasses import dataclass

import trio

from trio_agents import Agent, Model, VisibleToolError, tool
from trio_agents.providers import open_model

CENTS = {"tea": 250, "cake": 400}


@dataclass
class Quote:
    items: list[str]
    cents: int


@tool(ends_call=True, read_only=True)
async def quote(items: list[str]) -> Quote:
    """Price an order, and show it to the customer."""
    if unknown := [item for item in items if item not in CENTS]:
        raise VisibleToolError(f"We have no {unknown[0]}, only {', '.join(CENTS)}.")
    return Quote(items, sum(CENTS[item] for item in items))


async def main(model: Model) -> None:
    agent = Agent(model, system="Quote each order with your tool.", tools=[quote], output=Quote)
    print((await agent.run("Two teas and a cake, please.")).output)


async def on_a_real_model(name: str = "openai:gpt-4o-mini", url: str | None = None) -> None:
    async with open_model(name, base_url=url) as model:
        await main(model)


if __name__ == "__main__":
    trio.run(on_a_real_model, *sys.argv[1:])
