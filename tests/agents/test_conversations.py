"""Calls on one conversation take turns, in one process and across several."""

import pytest
import trio
import trio.testing

from tests.support.scripts import DELEGATE
from tests.support.shop import around
from trio_agents import Agent, ModelError, UserMessage
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call


def texts(messages):
    return [message.text for message in messages]


async def test_only_a_conversation_remembers():
    model = ScriptedModel("a", repeat=True)
    agent = Agent(model, system="Be brief.")
    for prompt, conversation in (("1", None), ("2", "c"), ("3", None), ("4", "c")):
        await agent.run(prompt, conversation=conversation)
    assert [texts(r.messages)[1:] for r in model.requests] == [["1"], ["2"], ["3"], ["2", "a", "4"]]
    assert texts(await agent.store.read("c")) == ["2", "a", "4", "a"]


async def test_calls_on_one_conversation_take_turns_in_order(autojump_clock):
    store = MemoryStore()

    async def ask(number):
        await trio.sleep(number)
        agent = Agent(ScriptedModel([Pause(10), f"a{number}"]), store=store)
        with trio.move_on_after(3 if number == 1 else 99):
            await agent.run(f"q{number}", conversation="c")

    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(ask, number)
    assert texts(await store.read("c")) == ["q0", "a0", "q2", "a2", "q3", "a3"]


async def test_inner_calls_share_a_conversation_by_turns():
    model = ScriptedModel("answer", repeat=True)
    inner = Agent(model)

    async def delegate() -> str:
        return (await inner.run("question", conversation="i")).output

    await Agent(ScriptedModel([DELEGATE, DELEGATE], DELEGATE, "ok"), tools=[delegate]).run("go")
    assert [len(request.messages) for request in model.requests] == [1, 3, 5]
    await inner.run("afterwards", conversation="i")
    assert len(await inner.store.read("i")) == 8


async def test_many_inner_calls_wait_for_one_conversation():
    inner = Agent(ScriptedModel("a", repeat=True))

    async def delegate() -> None:
        await inner.run("question", conversation="i")

    await Agent(ScriptedModel([tool_call("delegate")] * 4, "ok"), tools=[delegate]).run("go")
    assert len(await inner.store.read("i")) == 8


async def test_a_conversation_is_passed_on_wherever_its_waiter_is_cancelled():
    async def scenario(point):
        agent = Agent(ScriptedModel("a", repeat=True))
        async with trio.open_nursery() as nursery:
            await nursery.start(hold_for_a_moment, agent)
            with point:
                await agent.run("waiter", conversation="c")
        with trio.fail_after(5):
            assert (await agent.run("last", conversation="c")).output == "a"

    async def hold_for_a_moment(agent, task_status):
        async with agent.stream_text("holder", conversation="c") as pieces:
            task_status.started()
            async for _ in pieces:
                await trio.testing.wait_all_tasks_blocked()

    assert await cancellation_sweep(scenario) > 5


async def test_calls_on_one_conversation_take_turns_across_stores(place):
    async def talk():
        async with place.store() as store:
            model = ScriptedModel(lambda it: [Pause(0.002), str(len(it.messages))], repeat=True)
            for _ in range(5):
                await Agent(model, store=store).run("count", conversation="c")

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(talk)
    async with place.store() as store:
        answers = [message.text for message in await store.read("c")][1::2]
    assert answers == [str(number) for number in range(1, 30, 2)]
    assert place.sql("SELECT * FROM trio_agents_conversations WHERE token IS NOT NULL") == []


@pytest.mark.parametrize("turns", [3, 200])
async def test_calls_that_begin_together_each_get_their_own_history(place, turns):
    model = ScriptedModel(lambda request: " ".join(it.text for it in request.messages), repeat=True)

    async def ask(name):
        result = await Agent(model, store=store).run("go", conversation=name)
        assert result.output == " ".join([name] * (turns if name == "a" else 1) + ["go"])

    async with place.store() as store:
        async with trio.open_nursery() as nursery:
            for name in ["a"] * turns + ["B", "c"]:
                nursery.start_soon(store.add, name, [UserMessage(name)])
        async with trio.open_nursery() as nursery:
            for name in "aBc":
                nursery.start_soon(ask, name)


async def test_a_call_with_no_turn_to_store_frees_its_conversation_for_other_stores(file):
    async with file.store() as first, file.store() as second:
        with pytest.raises(ModelError):
            await Agent(ScriptedModel(ModelError("down")), store=first).run("go", conversation="c")
        with trio.fail_after(10):
            result = await Agent(ScriptedModel("hi"), store=second).run("go", conversation="c")
    assert result.output == "hi"


async def test_an_inner_calls_conversation_on_another_store_is_freed(file):
    async def talk(store):
        return (await Agent(ScriptedModel("hi"), store=store).run("go", conversation="c")).output

    async with file.store() as store, file.store() as other:
        await around(lambda: talk(other), store).run("go")
        with trio.fail_after(10):
            await talk(store)
        assert len(await store.read("c")) == 4
