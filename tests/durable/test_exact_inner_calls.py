"""Details of calls inside a journaled call, that a small change would break unseen."""

import pytest
import trio

from tests.durable.test_exact_records import BOOK, PAY, Remains, park, parked
from tests.durable.world import booking, by_round
from tests.support.faults import at_a_pause, before_the_next
from tests.support.trips import Ledger
from trio_agents import Agent, Allow, Calls, ModelError, UsageError, tool, transaction
from trio_agents.testing import ScriptedModel, tool_call

INSIDE = tool_call("inside")


def around(work, store, *then, tools=(), **options):
    """An agent whose first tool does `work`."""

    async def inside() -> object:
        return await work()

    return Agent(by_round(INSIDE, *then or ["ok"]), tools=[inside, *tools], store=store, **options)


async def answer(agent, prompt="go", call_id="inner"):
    return (await agent.run(prompt, call_id=call_id)).output


async def test_an_inner_id_belongs_to_its_prompt(file):
    async with file.store() as store:
        inner = Agent(ScriptedModel("hi"), store=store)
        await answer(inner)
        with pytest.raises(UsageError, match="another prompt"):
            await around(lambda: answer(inner, "other"), store).run("go")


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


async def test_an_inner_id_is_still_in_use_once_its_outer_call_has_resumed(file, monkeypatch):
    @tool(approval=True)
    async def pay() -> str:
        started.set()
        await may_end.wait()
        return "paid"

    started, may_end = trio.Event(), trio.Event()
    async with file.store() as store, trio.open_nursery() as nursery:
        inner = Agent(ScriptedModel("first", "second"), store=store)
        outer = around(lambda: answer(inner), store, PAY, "ok", tools=[pay], approver=park)
        await parked(outer)
        nursery.start_soon(outer.resume, "id", Allow())
        await started.wait()
        with pytest.raises(UsageError, match="'inner' is running"):
            await around(lambda: answer(inner), store).run("go")
        at_a_pause(monkeypatch, may_end.set)
        with trio.fail_after(10):
            assert await answer(inner) == "first"


async def test_an_inner_call_on_another_store_has_new_keys_in_each_outer_attempt(file, world):
    async with file.store() as store, file.store() as other:
        inner = Agent(by_round(booking("a"), "ok"), tools=[world.book], store=other)
        with pytest.raises(ModelError):
            await around(lambda: answer(inner), store, ModelError("down")).run("go", call_id="id")
        await around(lambda: answer(inner), store).run("go", call_id="id")
    assert (world.keys(), world.standing) == (["inner:1:1.0", "inner:2:1.0"], ["a"])


@pytest.mark.parametrize("outer", ["agent", "transaction"])
async def test_a_shared_record_is_that_of_the_first_agent_that_runs_a_tool(file, outer):
    async def work():
        await Agent(ScriptedModel("hi"), name="greeter", store=store).run("go")
        for name, last in [("booker", "ok"), ("later", remains.then("ok"))]:
            await Agent(by_round(BOOK, last), name=name, tools=[Ledger().book], store=store).run(
                "go"
            )

    remains, ledger = Remains(file), Ledger()
    async with file.store() as store:
        if outer == "agent":
            await around(work, None).run("go")
        else:
            async with transaction():
                await work()
    async with remains.store() as store:
        assert [it.agent for it in await Calls(store).list()] == ["booker"]
        await Agent(ScriptedModel(), name="booker", tools=[ledger.book], store=store).recover()
    assert ledger.undone == ["a", "a"]


async def test_an_inner_calls_conversation_on_another_store_is_freed(file):
    async def talk(store):
        return (await Agent(ScriptedModel("hi"), store=store).run("go", conversation="c")).output

    async with file.store() as store, file.store() as other:
        await around(lambda: talk(other), store).run("go")
        with trio.fail_after(10):
            await talk(store)
        assert len(await store.read("c")) == 4
