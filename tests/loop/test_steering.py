"""A message that is sent into a running call."""

import pytest
import trio

from tests.support.bank import Bank, charging
from tests.support.trips import assert_valid
from trio_agents import Agent, CallStoppedError, InputRejectedError, Limits, UserMessage
from trio_agents.events import AfterToolExecution, BeforeToolExecution, MessageTaken
from trio_agents.guardrails import Reject, Rewrite
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep


def texts(messages):
    return [message.text for message in messages]


async def test_the_model_sees_it_in_its_next_request_and_history_keeps_it(store):
    agent = Bank(seconds=0.02).agent(store=store)
    model, seen = ScriptedModel(charging(5), "Done."), []
    async with agent.stream("Pay", conversation="c", model=model) as events:
        async for event in events:
            seen.append(event)
            if type(event) is BeforeToolExecution:
                await events.send("By card")
    assert texts(model.requests[1].messages) == ["Pay", "", "paid 5", "By card"]
    assert texts(await store.read("c")) == ["Pay", "", "paid 5", "By card", "Done."]
    assert MessageTaken(UserMessage("By card")) in seen


async def test_it_is_in_time_until_the_commit_however_fast_the_model_was():
    agent = Agent(ScriptedModel(["One", "."], "Two."), limits=Limits(rounds=1))
    async with agent.stream_text("go") as pieces:
        await trio.testing.wait_all_tasks_blocked()
        first = await anext(pieces)
        await pieces.send("More")
        assert [first, *[piece async for piece in pieces]] == ["One", ".", "Two."]
        with pytest.raises(CallStoppedError, match="too late"):
            await pieces.send("Still more")
    assert (pieces.output, texts(pieces.messages)) == ("Two.", ["go", "One.", "More", "Two."])


async def test_it_passes_guardrails_and_moderation_whose_refusal_stops_nothing(autojump_clock):
    async def redact(text, context):
        return Rewrite(text.replace("4111", "****"))

    class Moderator:
        async def moderate(self, message):
            return Reject("rude") if "idiot" in message.text else None

    model = ScriptedModel(["One", Pause(1)], "Two.")
    agent = Agent(model, input_guardrails=[redact], moderation=Moderator())
    async with agent.stream_text("go") as pieces:
        with pytest.raises(InputRejectedError):
            await pieces.send("You idiot")
        await pieces.send("Card 4111")
        [piece async for piece in pieces]
    assert texts(pieces.messages) == ["go", "One", "Card ****", "Two."]


async def test_at_any_point_it_is_either_in_history_or_refused(autojump_clock):
    async def scenario(point):
        agent, due, sent = Bank().agent(), trio.Event(), []
        model = ScriptedModel(["A", charging(5)], "B", "C")

        async def send():
            await due.wait()
            try:
                await events.send("More")
                sent.append("More")
            except CallStoppedError:
                pass

        point.action = due.set
        async with agent.stream("go", conversation="c", model=model) as events:  # noqa: SIM117
            async with trio.open_nursery() as nursery:
                nursery.start_soon(send)
                with point:
                    [event async for event in events]
                due.set()
        history = await agent.store.read("c")
        assert_valid(history)
        assert [it for it in texts(history) if it == "More"] == sent
        assert ("More" in texts(model.requests[-1].messages)) == bool(sent)

    assert await cancellation_sweep(scenario) > 15


async def test_a_stopped_call_keeps_what_was_sent(autojump_clock, bank):
    agent = bank.agent(charging(5), Pause(9))
    async with agent.stream("Pay", conversation="c") as events:
        async for event in events:
            if type(event) is AfterToolExecution:
                await trio.sleep(1)
                await events.send("Wait")
                events.cancel()
    assert texts(await agent.store.read("c"))[-1] == "Wait"
