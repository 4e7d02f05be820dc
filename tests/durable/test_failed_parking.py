"""A stream whose call cannot be parked is undone, and ends."""

import sqlite3
from contextlib import closing

import pytest
import trio

from tests.support.parking import pay
from tests.support.trips import Ledger
from trio_agents import Agent, Park, StoreError
from trio_agents.events import ToolCompensated
from trio_agents.stores import SQLiteStore
from trio_agents.testing import ScriptedModel, tool_call


@pytest.mark.parametrize("leaves", [False, True])
async def test_the_reader_is_told_and_nothing_hangs(tmp_path, leaves):
    async def break_parking(request):
        with closing(sqlite3.connect(tmp_path / "store.db")) as db:
            tables = db.execute("select name from sqlite_master where type = 'table'").fetchall()
            [calls] = [name for (name,) in tables if name.endswith("calls")]
            db.execute(
                f"create trigger broken before update on {calls} when new.state = 'parked' "
                "begin select raise(abort, 'no room'); end"
            )
        return Park()

    async def read():
        async with agent.stream("go", call_id="trip") as events:
            async for event in events:
                if isinstance(event, ToolCompensated):
                    undone.append(event.call.name)
                    if leaves:
                        break

    undone, model = [], ScriptedModel(tool_call("book", item="seat"), tool_call("pay"))
    async with SQLiteStore(tmp_path / "store.db") as store:
        agent = Agent(model, tools=[Ledger().book, pay], approver=break_parking, store=store)
        with trio.move_on_after(20) as patience, pytest.raises(StoreError, match="no room"):
            await read()
    assert (undone, patience.cancel_called) == (["book"], False)
