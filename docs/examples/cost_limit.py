"""A researcher that stops at its budget, and keeps the notes that it has made by then."""

import sys

import trio

from trio_agents import Agent, Keep, LimitError, Limits, Model, outcome_of, tool
from trio_agents.providers import open_model

notes: list[str] = []


@tool
async def note(finding: str) -> str:
    """Write down one finding."""
    notes.append(finding)
    return "Noted."


@note.compensate
async def strike_out(result: str, finding: str) -> None:
    notes.remove(finding)


def keep_at_the_limit(error: Exception) -> Keep | None:
    return Keep() if isinstance(error, LimitError) else None


async def main(model: Model) -> None:
    # The vendors' prices come with the `prices` extra. For any other model, pass prices=.
    agent = Agent(model, tools=[note], limits=Limits(cost=0.001), on_failure=keep_at_the_limit)
    try:
        usage = (await agent.run("Note 100 facts on owls, one at a time.")).usage
    except LimitError as error:
        usage = outcome_of(error).usage
    print(f"{len(notes)} notes for ${usage.cost:.4f}")


async def on_a_real_model(name: str = "openai:gpt-4o-mini", url: str | None = None) -> None:
    async with open_model(name, base_url=url) as model:
        await main(model)


if __name__ == "__main__":
    trio.run(on_a_real_model, *sys.argv[1:])
