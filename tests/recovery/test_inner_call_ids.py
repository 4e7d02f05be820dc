"""A `call_id` on a call inside another call."""

from contextlib import suppress

import pytest
import trio

from tests.support.faults import at_a_pause, before_the_next
from tests.support.parking import ask_later
from tests.support.scripts import PAY
from tests.support.shop import answer, around, desk, parked
from tests.support.world import booking, by_round, die_during
from trio_agents import Agent, Allow, Calls, ModelError, UsageError, tool
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call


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


async def test_an_inner_id_is_still_in_use_once_its_outer_call_has_resumed(file, monkeypatch):
    @tool(approval=True)
    async def pay() -> str:
        started.set()
        await may_end.wait()
        return "paid"

    started, may_end = trio.Event(), trio.Event()
    async with file.store() as store, trio.open_nursery() as nursery:
        inner = Agent(ScriptedModel("first", "second"), store=store)
        outer = around(lambda: answer(inner), store, PAY, "ok", tools=[pay], approver=ask_later)
        await parked(outer)
        nursery.start_soon(outer.resume, "id", Allow())
        await started.wait()
        with pytest.raises(UsageError, match="'inner' is running"):
            await around(lambda: answer(inner), store).run("go")
        at_a_pause(monkeypatch, may_end.set)
        with trio.fail_after(10):
            assert await answer(inner) == "first"


async def test_an_inner_call_that_loses_the_race_for_its_id_gives_the_winners_result(file):
    async with file.store() as store, file.store() as other:
        inner, winner = (
            Agent(ScriptedModel("second"), store=store),
            Agent(ScriptedModel("first"), store=other),
        )

        async def lose():
            looked.set()
            await won.wait()

        async def win():
            await looked.wait()
            await answer(winner)
            won.set()

        looked, won = trio.Event(), trio.Event()
        before_the_next(store, "claim", lose)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(win)
            result = await around(lambda: answer(inner), store).run("go")
    assert result.tool_executions[0].result == "first"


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
