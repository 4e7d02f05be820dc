"""What the stores keep, how often, and for how long."""

import json
import os
import time

import pytest
import trio

from tests.stores.support import count
from tests.support.bank import APPROVAL, charging, eventually
from tests.support.world import by_round
from trio_agents import (
    Agent,
    Allow,
    AssistantMessage,
    CallParkedError,
    Calls,
    CannotRewindError,
    FormatError,
    Image,
    ModelError,
    SystemMessage,
    UserMessage,
    tool,
)
from trio_agents.memory import MessageWindow
from trio_agents.stores import Change, Lease, MemoryStore, Turn
from trio_agents.testing import ScriptedModel, tool_call

PICTURE = Image(os.urandom(100_000), "image/png")
REPORT = os.urandom(50_000).hex()


@tool
async def report() -> str:
    return REPORT


@report.compensate(rewind_for=3600)
async def withdraw(result: str) -> None:
    assert result == REPORT


def stored_bytes(place):
    tables = "values", "history", "facts"
    return sum(
        len(data) for it in tables for (data,) in place.sql(f"SELECT data FROM trio_agents_{it}")
    )


async def test_memory_keeps_so_many_finished_calls_and_every_open_one(bank):
    store = MemoryStore(max_finished=3)
    waiting = bank.agent(APPROVAL, "Done.", store=store)
    for number in range(5):
        with pytest.raises(CallParkedError):
            await waiting.run("go", call_id=f"parked {number}")
    for number in range(10):
        await bank.agent("Done.", store=store).run("go", call_id=f"done {number}")
    assert [it.id for it in await Calls(store).list("committed")] == ["done 7", "done 8", "done 9"]
    for number in range(5):
        assert (await waiting.resume(f"parked {number}", Allow())).output == "Done."


async def test_a_large_value_is_stored_once_and_goes_with_its_conversation(place, bank):
    def agent(store):
        return bank.agent(
            tool_call("report"), APPROVAL, "Done.", tools=[report, bank.wire], store=store
        )

    async with place.store() as store:
        with pytest.raises(CallParkedError):
            await agent(store).run(["go", PICTURE], conversation="c", call_id="id")
    assert 200_000 < stored_bytes(place) < 220_000
    async with place.store() as store:
        result = await agent(store).resume("id", Allow())
        assert 200_000 < stored_bytes(place) < 220_000
        assert await store.read("c") == list(result.messages)
        assert result.messages[0].parts[1] == PICTURE and result.messages[2].text == REPORT
        await store.delete("c")
    assert (stored_bytes(place), count(place, "uses")) == (0, 0)


async def test_a_call_that_stores_no_turn_leaves_no_value(place):
    async with place.store() as store:
        await Agent(by_round(tool_call("report"), "Done."), tools=[report], store=store).run("go")
        failing = Agent(
            by_round(tool_call("report"), ModelError("down")), tools=[report], store=store
        )
        with pytest.raises(ModelError):
            await failing.run(["go", PICTURE])
        await store.write(Lease(), Change(rewrite=[("c", Turn("gone", [UserMessage(REPORT)]))]), 30)
    assert stored_bytes(place) == 0


async def test_what_has_expired_is_pruned_and_the_turn_keeps_its_values(place, monkeypatch):
    async with place.store(keep_results_for=60) as store:
        agent = Agent(by_round(tool_call("report"), "Done."), tools=[report], store=store)
        result = await agent.run("go", conversation="c", call_id="id")
        await agent.run(["go", PICTURE], call_id="no turn")
        await agent.recover()
        assert count(place, "headers") == 3
        later = time.time() + 3601
        monkeypatch.setattr(time, "time", lambda: later)
        await agent.recover()
        assert [count(place, it) for it in ("headers", "facts", "values", "uses")] == [0, 0, 1, 1]
        assert await store.read("c") == list(result.messages)
        with pytest.raises(CannotRewindError):
            await agent.rewind("c")


async def test_a_store_prunes_by_itself(place, monkeypatch):
    monkeypatch.setattr("trio_agents.stores._sql.database._PRUNE_SECONDS", 0.1)
    async with place.store(keep_results_for=0) as store:
        await Agent(by_round("Done."), store=store).run("go", call_id="id")
        await eventually(lambda: not count(place, "headers"))


async def test_a_call_whose_id_is_a_turns_leaves_that_turn_whole(place):
    async with place.store(keep_results_for=0) as store:
        await store.add("c", said := [UserMessage(REPORT)])
        [turn] = (await store.history("c")).turns
        await (agent := Agent(by_round("Done."), store=store)).run("go", call_id=turn.id)
        await agent.recover()
        assert await store.read("c") == said


async def test_a_read_sees_one_state_while_large_values_are_replaced(place):
    async def replace():
        for number in range(30):
            await writer.replace("c", [UserMessage(f"{number}{REPORT}")])
        nursery.cancel_scope.cancel()

    async def read():
        while True:
            assert (await reader.read("c"))[0].text.endswith(REPORT)

    async with place.store() as writer, place.store() as reader:
        await writer.add("c", [UserMessage(REPORT)])
        async with trio.open_nursery() as nursery:
            for task in replace, read, read:
                nursery.start_soon(task)


async def test_with_a_window_a_turn_reads_only_what_it_sends(place):
    old = [it for n in range(200) for it in (UserMessage(f"q{n}"), AssistantMessage("a"))]
    async with place.store() as store:
        await store.add("c", [SystemMessage(REPORT), *old])
        place.sql("UPDATE trio_agents_history SET data = 'damaged' WHERE number BETWEEN 2 AND 150")
        agent = Agent(ScriptedModel("Hi."), store=store, window=MessageWindow(10, exact=True))
        await agent.run("go", conversation="c")
        assert list(agent.model.requests[0].messages) == [
            SystemMessage(REPORT),
            *old[-8:],
            UserMessage("go"),
        ]
        with pytest.raises(FormatError, match="damaged"):
            await store.read("c")


@pytest.mark.parametrize("news", [{"fact": "FromTheFuture"}, {"fact": "Resumed", "unheard_of": 1}])
@pytest.mark.parametrize("state", ["parked", "running"])
async def test_a_record_with_an_unknown_fact_waits_untouched(place, bank, caplog, news, state):
    def rows():
        return [
            place.sql(f"SELECT * FROM trio_agents_{it} ORDER BY 1, 2")
            for it in ("headers", "facts")
        ]

    async with place.store() as store:
        agent = bank.agent(charging(5), APPROVAL, "Done.", store=store)
        with pytest.raises(CallParkedError):
            await agent.run("go", conversation="c", call_id="id")
        [call] = await store.load(["id"])
        data = json.dumps([{"key": [], **news}])
        place.sql(f"INSERT INTO trio_agents_facts VALUES ('id', {len(call.facts)}, NULL, '{data}')")
        place.sql(f"UPDATE trio_agents_headers SET state = '{state}', expires = 0")
        before = rows()
        assert [record.id for record in (await agent.recover()).unsettled] == ["id"]
        for attempt in (
            lambda: agent.resume("id", Allow()),
            lambda: agent.run("go", conversation="c", call_id="id"),
            lambda: agent.abandon("id"),
            lambda: Calls(store).decide("id", Allow()),
        ):
            with pytest.raises(FormatError, match="newer release"):
                await attempt()
        await bank.agent("Hi.", store=store).run("go", conversation="c")
        assert (rows(), bank.standing, "'id' is unsettled" in caplog.text) == (before, [5], True)
        place.sql(f"DELETE FROM trio_agents_facts WHERE start = {len(call.facts)}")
        assert len((await agent.recover()).undone) == 1 and bank.standing == []


async def test_an_inner_id_that_is_tried_twice_commits_its_last_attempt(store):
    async def ask() -> str:
        with pytest.raises(ModelError):
            await Agent(by_round(ModelError("down")), store=store).run("go", call_id="inner")
        return (await Agent(by_round("Second."), store=store).run("go", call_id="inner")).output

    await Agent(by_round(tool_call("ask"), "Done."), tools=[ask], store=store).run("go")
    assert (
        await Agent(by_round("Third."), store=store).run("go", call_id="inner")
    ).output == "Second."
