"""A front desk that hands each customer to the agent who can help, and takes them back."""

import sys

import trio

from trio_agents import Agent, Model, events, tool
from trio_agents.providers import open_model

seats = {"ada": "14C"}


@tool(read_only=True)
async def baggage_rules() -> str:
    """The rules on baggage."""
    return "One bag of up to 23 kg is free."


@tool
async def change_seat(passenger: str, seat: str) -> str:
    """Move a passenger, and give the seat that they had."""
    old, seats[passenger] = seats[passenger], seat
    return old


@change_seat.compensate
async def change_back(result: str, passenger: str) -> None:
    seats[passenger] = result


def front_desk(model: Model) -> Agent[str]:
    def specialist(name, job, tools):
        system = f"{job} For anything else, transfer to triage."
        return Agent(model, name=name, system=system, tools=tools, handoffs=lambda: [triage])

    rules = specialist("rules", "You answer questions on baggage.", [baggage_rules])
    seating = specialist("seating", "You change seats.", [change_seat])
    system = "Transfer the customer to the agent who can help."
    triage = Agent(model, name="triage", system=system, handoffs=[rules, seating])
    return triage


async def main(model: Model) -> None:
    desk = front_desk(model)
    for question in ("How heavy may my bag be?", "I am ada. Move me to 2A."):
        async with desk.stream(question, conversation="ada") as stream:
            async for event in stream:
                if isinstance(event, events.Handoff):
                    print(f"(to {event.agent})")
        print(f"{stream.result.agent}: {stream.output}")


async def on_a_real_model(name: str = "openai:gpt-4o-mini", url: str | None = None) -> None:
    async with open_model(name, base_url=url) as model:
        await main(model)


if __name__ == "__main__":
    trio.run(on_a_real_model, *sys.argv[1:])
