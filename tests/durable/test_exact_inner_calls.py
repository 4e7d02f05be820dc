"""Details of calls inside a journaled call, that a small change would break unseen."""

import pytest
import trio

from tests.durable.test_exact_records import BOOK, PAY, Remains, park, parked
from tests.durable.test_exact_recovery import at_a_pause
from tests.durable.world import booking, by_round
from tests.support.trips import Ledger
from trio_agents import Agent, Allow, ModelError, UsageError, tool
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
    async def late_look(id):
        store.database.call = look
        found = await look(id)
        looked.set()
        await won.wait()
        return found

    async def win():
        await looked.wait()
        await answer(inner)
        won.set()

    looked, won = trio.Event(), trio.Event()
    async with file.store() as store, trio.open_nursery() as nursery:
        inner = Agent(ScriptedModel("first", "second"), store=store)
        look, store.database.call = store.database.call, late_look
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
    assert (world.lines("book"), world.standing) == (
        [("a", "inner:1:1.0"), ("a", "inner:2:1.0")],
        ["a"],
    )


async def test_an_inner_call_that_outlives_its_outer_call_does_not_hold_its_id(file):
    async def late_look(id):
        store.database.call = look
        looking.set()
        await ended.wait()
        return await look(id)

    async def start():
        nursery.start_soon(answer, inner)
        await looking.wait()

    looking, ended = trio.Event(), trio.Event()
    async with file.store() as store:
        inner = Agent(ScriptedModel("hi", repeat=True), store=store)
        look, store.database.call = store.database.call, late_look
        async with trio.open_nursery() as nursery:
            await around(start, store).run("go")
            ended.set()
        with trio.fail_after(10):
            assert await answer(inner) == "hi"


async def test_an_inner_call_that_outlives_its_outer_call_and_fails_is_undone(file):
    async def wait() -> str:
        booked.set()
        await ended.wait()
        raise OSError("down")

    async def fail():
        with pytest.raises(OSError, match="down"):
            await inner.run("go")

    async def start():
        nursery.start_soon(fail)
        await booked.wait()

    ledger, booked, ended = Ledger(), trio.Event(), trio.Event()
    inner = Agent(by_round(BOOK, tool_call("wait")), tools=[ledger.book, wait])
    async with file.store() as store, trio.open_nursery() as nursery:
        await around(start, store).run("go", call_id="id")
        ended.set()
    assert ledger.undone == ["a"]


async def test_a_shared_record_is_that_of_the_first_agent_that_runs_a_tool(file):
    async def work():
        await Agent(ScriptedModel("hi"), name="greeter", store=store).run("go")
        model = by_round(BOOK, remains.then("ok"))
        await Agent(model, name="booker", tools=[Ledger().book], store=store).run("go")

    remains, ledger = Remains(file), Ledger()
    async with file.store() as store:
        await around(work, None).run("go")
    async with remains.store() as store:
        await Agent(ScriptedModel(), name="booker", tools=[ledger.book], store=store).recover()
    assert ledger.undone == ["a"]


async def test_an_inner_calls_conversation_on_another_store_is_freed(file):
    async def talk(store):
        return (await Agent(ScriptedModel("hi"), store=store).run("go", conversation="c")).output

    async with file.store() as store, file.store() as other:
        await around(lambda: talk(other), store).run("go")
        with trio.fail_after(10):
            await talk(store)
        assert len(await store.read("c")) == 4
