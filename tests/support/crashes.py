"""Ways to leave a dead call in a store."""

import trio

from tests.support.scripts import BOOK, HANG
from tests.support.trips import Ledger, by_events
from tests.support.world import Place, booking, by_round, die_during
from trio_agents import Agent, Calls, tool
from trio_agents.testing import tool_call


class Remains(Place):
    """What a crash would have left of a database, at the moment of `take`."""

    def __init__(self, file):
        super().__init__(file.folder, str(file.folder / "remains.db"))
        self._file = file

    def take(self):
        self._file.sql(f"VACUUM INTO '{self.address}'")

    def then(self, answer):
        """A model's answer, just before which the crash comes."""
        return lambda request: self.take() or answer


async def die_in_mid_response(file, world, response, **options):
    async def stream(prompt, **options):
        await by_events(agent, prompt, [], **options)

    agent = Agent(by_round([*response, HANG]), store=file.store(), **options)
    world.moment = lambda name: agent.model.requests.append(None)
    async with die_during(agent, run=stream, call_id="id"):
        with trio.fail_after(30):
            while "standing" not in str(await Calls(agent.store).get("id")):  # noqa: ASYNC110
                await trio.sleep(0.005)


def hanging(store, tools, *calls, **options):
    return Agent(by_round(list(calls), HANG), tools=tools, store=store, **options)


async def dead_booking(file, **options):
    remains = Remains(file)
    async with file.store() as store:
        agent = Agent(by_round(BOOK, remains.then("ok")), tools=[Ledger().book], store=store)
        await agent.run("go", **options)
    return remains


async def leave_dead(file, world, **options):
    agent = Agent(by_round(booking("a"), HANG), tools=[world.book], store=file.store())
    async with die_during(agent, **options):
        pass


def in_doubt(remains):
    """A tool that cannot be undone unless it has returned, and in which the crash comes."""

    @tool
    async def charge() -> str:
        remains.take()
        return "charged"

    @charge.compensate
    async def refund(result: str) -> None:
        raise AssertionError("its outcome is unknown")

    return charge


async def left_in_doubt(file):
    remains = Remains(file)
    async with file.store() as store:
        model = by_round(tool_call("charge"), "ok")
        await Agent(model, tools=[in_doubt(remains)], store=store).run("go", call_id="id")
    return remains
