"""Files that earlier releases wrote must go on working. Never regenerate one; add another.

`python -m tests.durable.test_old_files PATH` writes a file in the current format.
"""

import shutil
import sys
from pathlib import Path

import pytest
import trio

from tests.durable.world import Place, World, booking, by_round, die_during
from tests.support.trips import statuses
from trio_agents import Agent, Allow, CallParkedError, Calls, Image, Park, tool
from trio_agents.testing import Pause, tool_call

FOREVER = 1e11
PROMPT = ["go", Image(b"\x89PNG", "image/png")]


def build(world, store, last):
    @tool(approval=True)
    async def pay() -> str:
        """Pay."""
        return "paid"

    async def park(request):
        return Park(expires_in=FOREVER)

    model = by_round([booking("a"), booking("b")], last, "Done.")
    return Agent(model, name="trips", tools=[world.book, pay], store=store, approver=park)


async def write(path):
    place, world = Place(path.parent, str(path)), World(path.with_suffix(".ledger"))
    store = place.store(resumable_for=FOREVER, keep_results_for=FOREVER)
    await build(world, store, "Done.").run(PROMPT, conversation="committed", call_id="committed")
    with pytest.raises(CallParkedError):
        await build(world, store, tool_call("pay")).run("go", call_id="parked")
    async with die_during(build(world, store, Pause(1000)), call_id="resumable"):
        pass
    async with die_during(build(world, store, Pause(1000)), conversation="dead"):
        pass
    world.ledger.unlink()


@pytest.mark.parametrize("old", sorted(Path(__file__).parent.glob("format-*.sqlite")))
async def test_an_old_file_opens_and_its_calls_go_on(old, file, world):
    shutil.copy(old, file.address)
    async with file.store() as store:
        agent = build(world, store, "Done.")
        states = [record.state for record in await Calls(store).list()]
        assert states == ["parked", "resumable", "dead"]
        assert len((await agent.recover()).undone) == 1
        assert statuses(await store.read("dead")) == ["undone", "undone"]
        stored = await agent.run(PROMPT, conversation="committed", call_id="committed")
        assert list(stored.messages) == await store.read("committed")
        assert statuses((await agent.run("go", call_id="resumable")).messages) == ["ok"] * 2
        assert statuses((await agent.resume("parked", Allow())).messages) == ["ok"] * 3
    assert (world.lines("book"), len(world.lines("unbook"))) == ([], 2)


if __name__ == "__main__":
    trio.run(write, Path(sys.argv[1]))
