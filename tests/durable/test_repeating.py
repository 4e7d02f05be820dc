"""Deciding twice, deleting a conversation under its calls, and a `call_id` inside a call."""

from contextlib import suppress

import pytest
import trio

from tests.durable.test_resuming import Shop
from tests.durable.world import booking, by_round, die_during
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    Calls,
    CallStoppedError,
    Deny,
    Edit,
    ModelError,
    Park,
    UsageError,
    VisibleToolError,
    tool,
)
from trio_agents.testing import Pause, cancellation_sweep, tool_call

DECISIONS = [Allow(), Deny("No."), Edit({"amount": 7})]


async def parked_shop(store):
    shop = Shop(store)
    with pytest.raises(CallParkedError):
        await shop.agent.run("go", conversation="c", call_id="id")
    return shop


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


async def test_deleting_a_conversation_has_its_parked_call_undone_and_forgotten(place):
    async with place.store() as store:
        shop = await parked_shop(store)
        await store.delete("c")
        with pytest.raises(CallStoppedError):
            await shop.agent.resume("id", Allow())
        assert await store.read("c") == []
    assert (shop.paid, shop.ledger.undone, place.open_rows()) == ([], ["b", "a"], 0)


async def test_a_parked_call_with_nothing_to_undo_goes_with_its_conversation(place):
    async def park(request):
        return Park()

    pay = tool(lambda: "paid", name="pay", approval=True)
    async with place.store() as store:
        agent = Agent(by_round(tool_call("pay")), tools=[pay], store=store, approver=park)
        for id in ("c", "other"):
            with pytest.raises(CallParkedError):
                await agent.run(f"the secret of {id}", conversation=id, call_id=id)
        await store.delete("c")
        assert [record.id for record in await Calls(store).list()] == ["other"]
    assert "secret of c" not in str(place.sql("SELECT data FROM trio_agents_facts"))


async def test_deleting_forgets_a_dead_calls_turn_and_leaves_a_live_call_alone(place, world):
    dying = Agent(by_round(booking("a"), Pause(1000)), tools=[world.book], store=place.store())
    async with place.store() as store:
        async with die_during(dying, conversation="c"):
            for it in (store, dying.store):
                await it.delete("c")
            assert [record.state for record in await Calls(store).list()] == ["running"]
        await store.delete("c")
        assert len((await world.trip(store).recover()).undone) == 1
        assert (await store.read("c"), world.standing) == ([], [])


def desk(store, world, *rounds, refuses=False):
    """Its tool `order` makes a call with a `call_id`."""
    inner = Agent(by_round(booking("a"), "Booked."), name="in", tools=[world.book], store=store)

    async def order() -> str:
        """Place the order."""
        result = await inner.run("go", call_id="order")
        if refuses:
            raise VisibleToolError("On second thought, no.")
        return result.output

    return inner, Agent(by_round(tool_call("order"), *rounds), tools=[order], store=store)


async def test_an_inner_call_id_that_has_committed_gives_the_stored_result(place, world):
    async with place.store() as store:
        inner, outer = desk(store, world, tool_call("order"), "Done.")
        for _ in range(2):
            result = await outer.run("go")
            assert [it.result for it in result.tool_executions] == ["Booked."] * 2
        assert (await inner.run("go", call_id="order")).output == "Booked."
        with pytest.raises(UsageError, match="another prompt"):
            await inner.run("stop", call_id="order")
    assert world.keys() == ["order:1:1.0"]


async def test_an_inner_call_that_was_undone_leaves_no_result_and_gets_new_keys(file, world):
    async with file.store() as store:
        with pytest.raises(ModelError):
            await desk(store, world, ModelError("down"))[1].run("go", call_id="outer")
        _, outer = desk(store, world, tool_call("order"), "Done.", refuses=True)
        await outer.run("go", call_id="outer")
        assert (await Calls(store).get("order")).state == "undone"
    assert world.keys() == [f"order:{n}:1.0" for n in (1, 2, 3)]


async def test_an_inner_call_follows_an_attempt_that_was_undone(place, world):
    async with place.store() as store:
        with pytest.raises(ModelError):
            await world.trip(store, name="in", fails=True).run("go", call_id="order")
        await desk(store, world, "Done.")[1].run("go")
        record = await Calls(store).get("order")
    assert (record.state, record.attempt, world.standing) == ("committed", 2, ["a"])


async def test_an_inner_result_outlasts_a_crash_of_the_outer_call(file, world):
    async with die_during(desk(file.store(), world, Pause(1000))[1], call_id="outer"):
        pass
    async with file.store() as store:
        inner, outer = desk(store, world, "Done.")
        await outer.resume("outer")
        assert (await inner.run("go", call_id="order")).output == "Booked."
    assert len(world.lines("book")) == 1


async def test_a_call_that_waits_is_not_run_again_inside_another(file, world):
    model = by_round(booking("a"), Pause(1000))
    dying = Agent(model, name="in", tools=[world.book], store=file.store())
    async with die_during(dying, call_id="order"):
        pass
    async with file.store() as store:
        with pytest.raises(UsageError, match="is resumable, and cannot be resumed inside"):
            await desk(store, world, "Done.")[1].run("go")
    assert len(world.lines("book")) == 1


async def test_a_call_that_parks_with_no_id_of_its_own_still_belongs_to_its_prompt(file):
    async with file.store() as store:
        shop = Shop(store)
        with pytest.raises(CallParkedError) as caught:
            await shop.agent.run("go")
        with pytest.raises(UsageError, match="another prompt"):
            await shop.agent.run("stop", call_id=caught.value.call_id)
        with pytest.raises(CallParkedError):
            await shop.agent.run("go", call_id=caught.value.call_id)


async def test_an_inner_call_never_has_the_keys_of_one_that_was_undone(place, world):
    async with place.store() as store:
        inner, outer = desk(store, world, tool_call("order"), ModelError("down"), refuses=True)
        for call_id in (None, None, "outer", "outer"):
            with pytest.raises(ModelError):
                await outer.run("go", call_id=call_id)
        await inner.run("go", call_id="order")
    assert world.keys() == [f"order:{n}:1.0" for n in range(1, 10)]
    assert world.standing == ["a"]


@pytest.mark.parametrize("commits", [True, False])
async def test_an_inner_call_holds_its_id_until_the_outer_call_ends(place, world, commits):
    class Held:
        async def shape(self, messages, invocation):
            if len(messages) > 1:
                ordered.set()
                await go_on.wait()
            return messages

    async def hold():
        with suppress(ModelError):
            await Agent(outer.model, tools=tools, store=ours, window=Held()).run("go")

    async def order() -> str:
        return (await inner.run("go", call_id="order")).output

    ordered, go_on, tools = trio.Event(), trio.Event(), [order]
    async with place.store() as ours, place.store() as theirs, trio.open_nursery() as nursery:
        inner, outer = desk(ours, world, "Done." if commits else ModelError("down"))
        nursery.start_soon(hold)
        await ordered.wait()
        for store in (ours, theirs):
            with pytest.raises(UsageError, match="'order' is running"):
                await desk(store, world, "Done.")[1].run("go")
        with trio.move_on_after(0.05) as waiting:
            await desk(theirs, world)[0].run("go", call_id="order")
        assert waiting.cancelled_caught
        go_on.set()
        assert (await desk(theirs, world)[0].run("go", call_id="order")).output == "Booked."
    assert (world.standing, len(world.lines("book"))) == (["a"], 2 - commits)


async def test_two_tools_of_a_round_cannot_both_run_one_id(file, world):
    async def order() -> str:
        return (await inner.run("go", call_id="order")).output

    async with file.store() as store:
        inner = Agent(by_round(booking("a"), Pause(1000)), tools=[world.book], store=store)
        outer = Agent(by_round([tool_call("order")] * 2), tools=[order], store=store)
        with trio.fail_after(30), pytest.raises(UsageError, match="'order' is running"):
            await outer.run("go")
        assert (await Calls(store).get("order")).state == "undone"
    assert world.standing == []


async def test_an_inner_id_is_not_run_again_while_its_outer_call_waits(place, world):
    async with die_during(desk(place.store(), world, Pause(1000))[1], call_id="outer"):
        pass
    async with place.store() as store:
        inner, outer = desk(store, world, "Done.")
        for agent, call_id in [(inner, "order"), (outer, None)]:
            with pytest.raises(UsageError, match="inside call 'outer', which is resumable"):
                await agent.run("go", call_id=call_id)
        await outer.abandon("outer")
        await inner.run("go", call_id="order")
    assert (world.standing, world.keys("unbook")) == (["a"], ["order:1:1.0"])


async def test_an_inner_call_that_is_cancelled_at_any_point_frees_its_id(file, world):
    async def scenario(point):
        async def order() -> str:
            return (await inner.run("go", call_id=id)).output

        id = str(point.step)
        with point:
            await Agent(by_round(tool_call("order"), "Done."), tools=[order], store=store).run("go")
        with trio.fail_after(30):
            await inner.run("go", call_id=id)

    async with file.store() as store:
        inner = Agent(by_round("Booked."), store=store)
        assert await cancellation_sweep(scenario) > 1
