"""A stream whose call cannot be parked is undone, and ends."""

import pytest
import trio

from tests.durable.test_exact_records import BOOK, PAY, park, pay
from tests.durable.world import by_round
from tests.support.faults import fail_once, leaves_it
from tests.support.trips import Ledger
from trio_agents import Agent, StoreError
from trio_agents.events import ToolCompensated


@pytest.mark.parametrize("leaves", [False, True])
async def test_a_stream_that_cannot_be_parked_is_undone_and_its_reader_is_told(file, leaves):
    async def read():
        async with agent.stream("go", call_id="trip") as events:
            async for event in events:
                if isinstance(event, ToolCompensated):
                    undone.append(event.call.name)
                    if leaves:
                        break

    undone = []
    async with file.store() as store:
        fail_once(store, lambda change: leaves_it(change, "parked"))
        agent = Agent(by_round(BOOK, PAY), tools=[Ledger().book, pay], approver=park, store=store)
        with trio.move_on_after(20) as patience, pytest.raises(StoreError, match="no reply"):
            await read()
    assert (undone, patience.cancel_called, file.open_rows()) == (["book"], False, 0)
