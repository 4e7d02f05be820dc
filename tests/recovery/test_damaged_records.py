"""A record that cannot be read is named, and stays."""

import pytest

from tests.support.crashes import dead_booking, hanging, leave_dead
from tests.support.scripts import HI
from tests.support.world import booking, die_during
from trio_agents import Agent, Calls, FormatError


@pytest.mark.parametrize("damage", ["'{'", "replace(data, 'ToolEnded', 'FromLater')"])
async def test_a_damaged_journal_is_named_and_stays(file, world, damage):
    await leave_dead(file, world, call_id="id")
    file.sql(f"UPDATE trio_agents_facts SET data = {damage}")
    async with file.store() as store:
        with pytest.raises(FormatError, match="damaged"):
            await world.trip(store).run("go", call_id="id")
        with pytest.raises(FormatError, match="damaged"):
            await world.trip(store).resume("id")
        assert [record.state for record in await Calls(store).list()] == ["resumable"]
    assert world.standing == ["a"]


async def test_a_damaged_journal_does_not_stop_the_others(file, world):
    async with die_during(hanging(file.store(), [world.book], booking("a")), calls=3):
        pass
    file.sql(
        "UPDATE trio_agents_facts SET data = '{'"
        " WHERE call = (SELECT min(id) FROM trio_agents_headers)"
    )
    async with file.store() as store:
        report = await world.trip(store).recover()
    assert (len(report.undone), len(report.unsettled), world.standing) == (2, 1, ["a"])


async def test_a_call_that_cannot_be_recovered_is_logged_with_the_cause(file, caplog):
    remains = await dead_booking(file)
    remains.sql("UPDATE trio_agents_facts SET data = '{'")
    async with remains.store() as store:
        await Agent(HI, store=store).recover()
    assert [it.exc_info[0] for it in caplog.records if it.exc_info] == [FormatError]
