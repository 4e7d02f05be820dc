"""Calls inside calls: how their ends reach the caller, and that none waits on itself."""

import pytest
import trio

from tests.support.trips import Ledger, said
from trio_agents import Agent, CompensationError, Limits, ModelError, ReentrantCallError, tool
from trio_agents.guardrails import Retry
from trio_agents.testing import Pause, ScriptedModel, tool_call


@pytest.mark.parametrize("case", ["doubt", "slow undo"])
async def test_an_abandoned_threads_inner_call_is_waited_for_and_named(case):
    scope, limits = trio.CancelScope(), Limits(grace=0.01)

    @tool
    async def charge() -> str:
        scope.cancel()
        if case == "doubt":
            await trio.sleep_forever()
        return "charged"

    @charge.compensate
    async def refund(result):
        await trio.sleep(0.05)
        raise OSError

    inner = Agent(ScriptedModel(tool_call("charge"), Pause(99)), tools=[charge], limits=limits)

    def delegate() -> str:
        return inner.run_sync("go").output

    agent = Agent(ScriptedModel(tool_call("delegate")), tools=[delegate], limits=limits)
    with pytest.raises(CompensationError) as caught, scope:
        await agent.run("go")
    assert [effect.call.name for effect in caught.value.effects] == ["charge"]


async def test_a_doubt_is_settled_after_the_effects_inside_it():
    ledger, seen = Ledger(), []
    inner = Agent(ScriptedModel(tool_call("book", item="a"), "ok"), tools=[ledger.book])

    @tool
    async def trip() -> str:
        await inner.run("go")
        raise OSError

    trip.compensate(lambda result: seen.append(ledger.standing), when_unknown=True)
    with pytest.raises(OSError):
        await Agent(ScriptedModel(tool_call("trip")), tools=[trip]).run("go")
    assert (seen, ledger.undone) == ([[]], ["a"])


async def test_a_streams_body_cannot_wait_for_its_conversation(autojump_clock):
    agent = Agent(ScriptedModel(["a", "b"], repeat=True))
    with trio.fail_after(1):
        async with agent.stream_text("hi", conversation="c") as pieces:
            with pytest.raises(ReentrantCallError):
                await agent.run("title?", conversation="c")
            pieces.cancel()
            await agent.run("title?", conversation="c")


async def test_a_compensator_cannot_wait_for_its_own_trees_conversation(autojump_clock):
    desk = Agent(ScriptedModel("ok", repeat=True))

    @tool
    async def book() -> str:
        return (await desk.run("book", conversation="desk")).output

    @book.compensate
    async def unbook(result):
        await desk.run("cancel it", conversation="desk")

    with pytest.raises(CompensationError, match="ReentrantCallError"):
        await Agent(ScriptedModel(tool_call("book"), ModelError("down")), tools=[book]).run("hi")


async def test_of_two_calls_that_would_wait_for_each_other_one_raises(autojump_clock):
    desk, ends = Agent(ScriptedModel([Pause(1), "ok"], repeat=True)), []

    async def ask(who: str) -> str:
        return (await desk.run("q", conversation=who)).output

    async def call(*order):
        model = ScriptedModel(*[tool_call("ask", who=who) for who in order], "done")
        try:
            ends.append((await Agent(model, tools=[ask]).run("go")).output)
        except ReentrantCallError:
            ends.append("raised")

    with trio.fail_after(10):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, "legal", "sales")
            nursery.start_soon(call, "sales", "legal")
    assert ends == ["raised", "done"]


@pytest.mark.parametrize("guarded", [False, True])
async def test_a_retried_answer_stays_in_a_stopped_turn_if_it_was_read(autojump_clock, guarded):
    async def guard(text, context):
        return Retry("no") if text == "not json" else None

    model = ScriptedModel("not json", [Pause(1 if guarded else 9), "1"])
    agent = Agent(model, output_guardrails=[guard] * guarded)
    with trio.move_on_after(5):
        async with agent.stream("x", output=int, conversation="c") as events:
            async for event in events:
                if getattr(event, "text", "") == "1":
                    break
    assert said(await agent.store.read("c")) == ("1" if guarded else "not json")
