"""What a call writes, how often, and with how much patience."""

import pytest
import trio

from tests.support.faults import before_each_write, fail_once, tells_of
from tests.support.parking import ask_later, pay
from tests.support.scripts import BOOK, PAY
from tests.support.shop import parked, tool_states
from tests.support.trips import Ledger
from tests.support.world import booking, by_round
from trio_agents import Agent, Allow, Calls, CompensationError, ModelError, StoreError
from trio_agents.testing import ScriptedModel, tool_call


async def test_a_call_with_no_tools_or_conversation_writes_nothing(file):
    async with file.store() as store:
        await Agent(ScriptedModel("hi"), store=store).run("hello")
        assert file.sql("SELECT * FROM trio_agents_headers") == []


async def test_a_call_with_one_round_of_tools_takes_three_flushes_and_calls_share_them(
    postgres, world
):
    def flushes():
        return postgres.sql("SELECT count(DISTINCT id) FROM seen WHERE setting = 'on'")[0][0]

    async with postgres.store() as store:
        postgres.sql(
            "CREATE TABLE seen (id xid8, setting text);"
            " CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO seen"
            " VALUES (pg_current_xact_id(), current_setting('synchronous_commit'));"
            " RETURN NULL; END$$;"
            " CREATE CONSTRAINT TRIGGER t AFTER INSERT OR UPDATE ON trio_agents_owners"
            " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION see()"
        )
        agent = Agent(by_round([booking(i) for i in "abc"], "ok"), tools=[world.book], store=store)
        await agent.run("go", conversation="c", call_id="id")
        assert flushes() == 3
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(agent.run, "go")
        assert flushes() < 3 * 50 / 2


async def test_a_finished_round_is_written_once_however_often_the_call_resumes(file):
    written = []
    async with file.store() as store:
        before_each_write(store, lambda it: written.extend(it.call.facts if it.call else ()))
        model = by_round(["First round.", BOOK], BOOK, PAY, PAY)
        agent = Agent(model, tools=[Ledger().book, pay], store=store, approver=ask_later)
        await parked(agent)
        await Calls(store).decide("id", Allow())
        await parked(agent)
    assert str(written).count("First round.") == 1


async def test_one_write_of_a_call_ends_before_the_next_starts(file):
    async def slowly(lease, change, seconds):
        writing.append(change)
        assert len(writing) == 1
        await trio.sleep(0.005)
        await write(lease, change, seconds)
        writing.clear()

    async def wait(seconds: float) -> None:
        await trio.sleep(seconds)

    writing, model = [], by_round([tool_call("wait", seconds=n / 500) for n in range(6)], "ok")
    async with file.store() as store:
        write, store.write = store.write, slowly
        assert (await Agent(model, tools=[wait], store=store).run("go")).output == "ok"


async def test_a_write_gets_the_whole_timeout_unless_the_one_before_it_failed(file):
    async def third_fails(lease, change, seconds):
        waits.append(seconds)
        if len(waits) == 3:
            raise StoreError("full")
        return await write(lease, change, seconds)

    waits = []
    async with file.store() as store:
        write, store.write, tools = store.write, third_fails, [Ledger().book]
        with pytest.raises(StoreError, match="full"):
            await Agent(by_round(BOOK, BOOK), tools=tools, store=store).run("go")
    assert waits[:5] == [30, 30, 30, 1, 30]


async def test_a_step_that_was_not_written_goes_with_the_end_of_the_record(file):
    async with file.store() as store:
        fail_once(store, lambda change: tells_of(change, "UndoEnded"))
        tools = [Ledger(undo_fails=["a"]).book]
        agent = Agent(by_round(BOOK, ModelError("down")), tools=tools, store=store)
        with pytest.raises(CompensationError):
            await agent.run("go", call_id="id")
        assert await tool_states(store) == [("book", "undo_failed")]
