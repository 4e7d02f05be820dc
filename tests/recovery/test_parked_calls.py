"""A call that waits for a decision holds nothing, and any worker goes on with it."""

import pytest
import trio

from tests.support.faults import fail_once, leaves_it
from tests.support.parking import ask_later, pay
from tests.support.scripts import BOOK, PAY
from tests.support.shop import Shop, parked, parked_shop, tool_states
from tests.support.trips import MODES, Ledger, statuses
from tests.support.world import by_round, die_during
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    Calls,
    CallStoppedError,
    Deny,
    Edit,
    Limits,
    Park,
    StoreError,
    UsageError,
    UserMessage,
    tool,
)
from trio_agents.events import AfterToolExecution, ToolCompensated
from trio_agents.testing import Pause, ScriptedModel, tool_call

DECISIONS = [Allow(), Deny("No."), Edit({"amount": 7})]


@pytest.mark.parametrize("mode", MODES)
async def test_a_call_parks_holding_nothing_and_is_approved_elsewhere(place, mode):
    async with place.store() as store:
        first, tasks = Shop(store), trio.lowlevel.current_statistics().tasks_living
        with pytest.raises(CallParkedError) as caught:
            await mode(first.agent, "go", [], conversation="c")
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        assert place.sql("SELECT * FROM trio_agents_conversations WHERE token IS NOT NULL") == []
    assert [call.name for call in caught.value.tool_calls] == ["pay"]
    async with place.store() as store:
        second = Shop(store, first.ledger)
        assert [record.state for record in (await second.agent.recover()).waiting] == ["parked"]
        result = await second.agent.resume(caught.value.call_id, Edit({"amount": 7}))
        assert await store.read("c") == list(result.messages)
        assert await second.agent.resume(caught.value.call_id) == result
    assert (first.paid, second.paid, first.ledger.standing) == ([], [7], ["a", "b"])
    assert len(second.agent.model.requests) == 1
    assert "changed the arguments" in result.messages[4].text


async def test_a_call_with_no_id_can_park_at_its_first_tool(file):
    async with file.store() as store:
        agent = Agent(by_round(PAY, "ok"), tools=[pay], store=store, approver=ask_later)
        id = (await parked(agent, call_id=None)).call_id
        assert (await agent.resume(id, Allow())).output == "ok"


async def test_a_call_that_parks_with_no_id_of_its_own_still_belongs_to_its_prompt(file):
    async with file.store() as store:
        shop = Shop(store)
        with pytest.raises(CallParkedError) as caught:
            await shop.agent.run("go")
        with pytest.raises(UsageError, match="another prompt"):
            await shop.agent.run("stop", call_id=caught.value.call_id)
        with pytest.raises(CallParkedError):
            await shop.agent.run("go", call_id=caught.value.call_id)


async def test_each_tool_call_has_its_state_on_record(file):
    async def look() -> str:
        seen.append(await tool_states(store))
        return "seen"

    async def fail() -> str:
        raise OSError

    async def explain(error, request):
        return "it failed"

    seen, names = [], ["absent", "fail", "look", "pay"]
    async with file.store() as store:
        agent = Agent(
            by_round([tool_call(name) for name in names], PAY),
            tools=[fail, look, pay],
            store=store,
            approver=ask_later,
            on_tool_error=explain,
            limits=Limits(tool_concurrency=1),
        )
        await parked(agent)
        assert seen == [[("absent", "not_run"), ("fail", "ran"), ("look", "started")]]
        assert (await tool_states(store))[2:] == [("look", "ran"), ("pay", "awaiting_approval")]
        await Calls(store).decide("id", Allow())
        assert (await tool_states(store))[3:] == [("pay", "not_run")]
        await parked(agent)
        assert (await tool_states(store))[3:] == [("pay", "ran"), ("pay", "awaiting_approval")]


async def test_a_parked_tool_has_not_ended_and_its_input_is_checked_once(file):
    checked, ended = [], []

    async def guardrail(text, context):
        checked.append(text)

    async def read():
        async with agent.stream("go", call_id="trip") as events:
            async for event in events:
                ended.extend([event] * isinstance(event, AfterToolExecution))

    async with file.store() as store:
        model = ScriptedModel(tool_call("pay"), "Paid.")
        agent = Agent(
            model, tools=[pay], approver=ask_later, input_guardrails=[guardrail], store=store
        )
        with pytest.raises(CallParkedError):
            await read()
        assert (await agent.resume("trip", Allow())).output == "Paid."
    assert (checked, ended) == (["go"], [])


async def test_tools_in_strict_order_wait_behind_one_that_parks(file):
    async with file.store() as store:
        shop = Shop(store, limits=Limits(tool_concurrency=1))
        for _ in range(2):
            with pytest.raises(CallParkedError):
                await shop.agent.run("go", call_id="id")
            assert shop.ledger.ran == ["a"]
        with pytest.raises(UsageError, match="no tool call 'x' awaits"):
            await shop.agent.resume("id", {"x": Allow()})
        result = await shop.agent.resume("id", Deny("Too dear."))
    assert (shop.paid, statuses(result.messages)) == ([], ["ok", "error", "ok"])


async def test_an_expired_call_is_undone_and_cannot_be_approved(file):
    async with file.store() as store:
        shop = Shop(store, park=Park(expires_in=1e-6))
        with pytest.raises(CallParkedError):
            await shop.agent.run("go", conversation="c", call_id="id")
        with pytest.raises(CallStoppedError, match="expired"):
            await shop.agent.resume("id", Allow())
        assert statuses(await store.read("c")) == ["undone", "interrupted", "undone"]
    assert (shop.paid, shop.ledger.undone) == ([], ["b", "a"])


async def test_history_must_be_given_again(file):
    async with file.store() as store:
        shop = Shop(store)
        with pytest.raises(CallParkedError):
            await shop.agent.run("go", call_id="id", history=[UserMessage("earlier")])
        with pytest.raises(UsageError, match="1 messages as history"):
            await shop.agent.resume("id", Allow())
        assert (await Calls(store).get("id")).waiting
        result = await shop.agent.resume("id", Allow(), history=[UserMessage("earlier")])
    assert result.output == "Done."


async def test_only_a_decision_decides(file):
    async with file.store() as store:
        await parked(agent := Agent(by_round(PAY), tools=[pay], store=store, approver=ask_later))
        with pytest.raises(UsageError, match="Allow, Edit, Deny or Answer"):
            await agent.resume("id", "no")
        assert (await Calls(store).get("id")).waiting


async def test_a_resumed_stream_lets_its_reader_in_before_its_tools_end(file):
    @tool(approval=True, idempotent=True)
    async def pay() -> str:
        await entered.wait()
        return "paid"

    entered = trio.Event()
    async with file.store() as store:
        agent = Agent(by_round(PAY, "ok"), tools=[pay], store=store, approver=ask_later)
        await parked(agent)
        await Calls(store).decide("id", Allow())
        with trio.fail_after(10):
            async with agent.stream_text("go", call_id="id") as pieces:
                entered.set()
                assert [piece async for piece in pieces] == ["ok"]


@pytest.mark.parametrize("decision", DECISIONS)
async def test_the_same_decision_again_gives_the_stored_result(file, decision):
    async def resume():
        results.append(await shop.agent.resume("id", decision))

    async with file.store() as store:
        shop, results = await parked_shop(store), []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(resume)
            nursery.start_soon(resume)
        await resume()
        for other in [*DECISIONS, {"x": decision}]:
            if other != decision:
                with pytest.raises(UsageError, match="is committed, not parked"):
                    await shop.agent.resume("id", other)
    assert results[0].messages == results[1].messages == results[2].messages
    assert len(shop.paid) == (type(decision) is not Deny)


async def test_the_same_decision_again_goes_on_after_a_crash(file):
    async with file.store() as store:
        shop = await parked_shop(store)
    dying = Shop(file.store(), shop.ledger, last=Pause(1000))
    dying.agent.model.requests.append(None)  # So that it dies in its first request.
    async with die_during(dying.agent, run=lambda _: dying.agent.resume("id", Allow())):
        pass
    async with file.store() as store:
        last = Shop(store, shop.ledger)
        with pytest.raises(UsageError, match="is resumable, not parked"):
            await last.agent.resume("id", Deny())
        assert (await last.agent.resume("id", Allow())).output == "Done."
    assert (dying.paid, last.paid) == ([10], [])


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
        agent = Agent(
            by_round(BOOK, PAY), tools=[Ledger().book, pay], approver=ask_later, store=store
        )
        with trio.move_on_after(20) as patience, pytest.raises(StoreError, match="no reply"):
            await read()
    assert (undone, patience.cancel_called, file.open_rows()) == (["book"], False, 0)
