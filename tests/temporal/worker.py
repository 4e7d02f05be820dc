"""The worker of test_fleet.py."""

import json
import sys
from contextlib import suppress
from datetime import timedelta

import trio

from tests.support.world import Booking, Place, World, booking, by_round
from tests.temporal.workflows import TwoCalls
from trio_agents import Agent, ModelError, Park, tool
from trio_agents.temporal import serve
from trio_agents.testing import Pause, tool_call


async def main(address, folder, dsn):
    place = Place(folder, dsn)
    world = World(place.folder / "ledger")

    @tool(approval=True)
    async def pay(name: str) -> str:
        """Pay."""
        world.write("pay", name)
        return "paid"

    async def park(request):
        return Park(expires_in=1) if request.call.arguments["name"] == "asks-late" else Park()

    def second_round(request):
        name = request.messages[0].text
        first_time = (name,) not in world.lines("second round")
        world.write("second round", name)
        if name == "broken" or (name == "flaky" and first_time):
            return ModelError("down", retryable=name == "flaky")
        if name.startswith("asks"):
            return tool_call("pay", name=name)
        hangs = name.startswith("slow") and (first_time or name != "slow-resumed")
        return [Pause(1000 * hangs), booking(f"{name}-b")]

    model = by_round(
        lambda request: booking(f"{request.messages[0].text}-a"),
        second_round,
        lambda request: json.dumps({"item": request.messages[0].text, "day": "2030-01-02"}),
    )
    async with place.store() as store:
        agent = Agent(model, name="trips", tools=[world.book, pay], store=store, approver=park)
        await serve(
            [agent],
            connect=address,
            task_queue="agents",
            outputs={"trips": Booking},
            workflows=[TwoCalls],
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        trio.run(main, *sys.argv[1:])
