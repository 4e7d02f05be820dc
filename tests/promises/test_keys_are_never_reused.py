"""Promise 14: no idempotency key is used again after its undo."""

from contextlib import suppress

import pytest

from tests.support.bank import charging, mailing
from tests.support.crashes import leave_dead
from tests.support.shop import answer, around, desk
from tests.support.world import booking, by_round
from trio_agents import Agent, Calls, CompensationError, ModelError, ToolContext, VisibleToolError
from trio_agents.stores import MemoryStore
from trio_agents.testing import ScriptedModel, tool_call


async def test_a_call_that_was_undone_is_retried_with_new_keys(store, bank):
    twice = [charging(90), charging(90)]
    for _ in range(2):
        with pytest.raises(ModelError):
            await bank.agent(twice, ModelError("down"), store=store).run("go", call_id="id")
    await bank.agent(twice, "Paid.", store=store).run("go", call_id="id")
    assert (bank.standing, len(bank.charges)) == ([90, 90], 6)


@pytest.mark.parametrize("kind", ["evicted", "another memory store", "pruned"])
async def test_a_store_that_has_forgotten_an_id_gives_it_fresh_keys(file, bank, kind):
    async with file.store(keep_results_for=0) as durable:
        store = {"evicted": MemoryStore(max_finished=0), "pruned": durable}.get(kind)
        with pytest.raises(ModelError):
            await bank.agent(charging(90), ModelError("down"), store=store).run("go", call_id=kind)
        await (agent := bank.agent(charging(90), "Paid.", store=store)).recover()
        assert await Calls(agent.store).get(kind) is None
        await agent.run("go", call_id=kind)
    assert (bank.standing, len(bank.charges)) == ([90], 2)


@pytest.mark.parametrize("inside", [False, True])
async def test_a_new_attempt_is_shown_what_stands_and_repeats_it_under_its_key(store, inside):
    async def mail(to: str, context: ToolContext) -> str:
        keys[-1].append(context.idempotency_key)
        return f"mailed {to}"

    async def attempt(*people, last):
        keys.append([])
        model = ScriptedModel(*[mailing(to) for to in people], "Done." if inside else last)
        agent = Agent(model, name="mailer", tools=[mail], store=store)
        if inside:
            model = ScriptedModel(tool_call("mailer", task="x"), last)
            agent = Agent(model, tools=[agent.as_tool()], store=store)
        with suppress(ModelError):
            await agent.run("go", call_id="id")
        return repr(model.requests[0].messages)

    keys = []
    assert "mailed" not in await attempt("ann", "ann", last=ModelError("down"))
    assert (await attempt("bob", last=ModelError("down"))).count("mailed ann") == 2
    assert "mailed bob" in await attempt("bob", "ann", "ann", "ann", last="Done.")
    [first, second], [bobs], last = keys
    assert (last[:3], len(set(last))) == ([bobs, first, second], 4)


async def test_a_key_that_was_undone_by_hand_is_not_used_again(store, bank):
    bank.down.append("refund")
    with pytest.raises(CompensationError):
        await bank.agent(charging(90), ModelError("down"), store=store).run("go", call_id="id")
    bank.refunds += bank.charges
    await Calls(store).resolve("id")
    await bank.agent(charging(90), "Paid.", store=store).run("go", call_id="id")
    assert (bank.standing, len(bank.charges)) == ([90], 2)


async def test_an_expired_call_is_undone_before_its_id_runs_again(file, world):
    async with file.store() as store:
        agent = world.trip(store)
        await agent.recover()
        await leave_dead(file, world, call_id="id")
        file.sql("UPDATE trio_agents_headers SET expires = 1")
        await agent.run("go", call_id="id")
    assert (world.keys("unbook"), world.standing) == (["id:1:1.0"], ["a", "b", "c"])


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


async def test_an_inner_call_never_has_the_keys_of_one_that_was_undone(place, world):
    async with place.store() as store:
        inner, outer = desk(store, world, tool_call("order"), ModelError("down"), refuses=True)
        for call_id in (None, None, "outer", "outer"):
            with pytest.raises(ModelError):
                await outer.run("go", call_id=call_id)
        await inner.run("go", call_id="order")
    assert world.keys() == [f"order:{n}:1.0" for n in range(1, 10)]
    assert world.standing == ["a"]


async def test_an_inner_call_on_another_store_has_new_keys_in_each_outer_attempt(file, world):
    async with file.store() as store, file.store() as other:
        inner = Agent(by_round(booking("a"), "ok"), tools=[world.book], store=other)
        with pytest.raises(ModelError):
            await around(lambda: answer(inner), store, ModelError("down")).run("go", call_id="id")
        await around(lambda: answer(inner), store).run("go", call_id="id")
    assert (world.keys(), world.standing) == (["inner:1:1.0", "inner:2:1.0"], ["a"])


async def test_an_inner_id_commits_at_its_second_attempt_in_one_call(place, world):
    async def order() -> None:
        await inner.run("go", call_id="order")
        if len(world.lines("book")) == 1:
            raise VisibleToolError("Try again.")

    async with place.store() as store:
        inner = Agent(by_round(booking("a"), "Booked."), tools=[world.book], store=store)
        await Agent(by_round(*[tool_call("order")] * 2, "ok"), tools=[order], store=store).run("go")
        record = await Calls(store).get("order")
    assert (record.state, record.attempt, world.standing) == ("committed", 2, ["a"])
