"""A tool that the user's own device runs. The call waits for it, and holds nothing meanwhile."""

import sys

import trio

from trio_agents import Agent, Answer, CallParkedError, Model, ToolCall, tool
from trio_agents.providers import open_model


@tool(external=True)
async def time_zone() -> str:
    """The time zone of the user's browser."""


def run_in_browser(call: ToolCall) -> str:
    """In an application, the call goes out in one response, and its result comes in a request."""
    print(f"The browser runs {call.name}")
    return "Europe/Oslo"


async def main(model: Model) -> None:
    agent = Agent(model, tools=[time_zone])
    step = agent.run("Which time zone am I in?")
    while True:
        try:
            return print((await step).output)
        except CallParkedError as parked:
            answers = {call.id: Answer(run_in_browser(call)) for call in parked.tool_calls}
            step = agent.resume(parked.call_id, answers)


async def on_a_real_model(name: str = "openai:gpt-4o-mini", url: str | None = None) -> None:
    async with open_model(name, base_url=url) as model:
        await main(model)


if __name__ == "__main__":
    trio.run(on_a_real_model, *sys.argv[1:])
