"""The further ways into a call, cancelled at every point where they can be."""

from contextlib import suppress

import pytest
import trio

from tests.support.bank import APPROVAL, Bank, charging, mailing
from tests.support.trips import assert_valid, statuses
from trio_agents import (
    Agent,
    Allow,
    Answer,
    CallParkedError,
    Calls,
    CallStoppedError,
    Keep,
    ModelError,
    Park,
    outcome_of,
    tool,
    transaction,
)
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call

WORK = [charging(5), mailing("ada")]
OPTIONS = {"conversation": "c", "call_id": "id"}


@tool(external=True)
async def locate() -> str: ...


@tool(ends_call=True)
async def conclude() -> str:
    return "Done."


class Passing:
    async def around_request(self, request, invocation, proceed):
        await trio.lowlevel.checkpoint()
        return await proceed(request)

    async def around_tool(self, call, context, proceed):
        result = await proceed(call)
        await trio.lowlevel.checkpoint()
        return result


async def _run(agent):
    await agent.run("go", **OPTIONS)


async def _kept(agent):
    try:
        await _run(agent)
    except ModelError as error:
        if not outcome_of(error).committed:
            raise


def _resumed(decision):
    async def act(agent):
        with pytest.raises(CallParkedError):
            await _run(agent)
        async with agent.resume_stream("id", decision) as events:
            async for _ in events:
                pass

    return act


async def _steered(agent):
    async with agent.stream_text("go", **OPTIONS) as pieces:
        await pieces.send("and hurry")
        async for _ in pieces:
            pass


async def _in_a_transaction(agent):
    async with transaction():
        await agent.run("go", conversation="c")


async def _in_the_background(agent):
    async with agent.background() as runner:
        await (await runner.start("go", **OPTIONS)).result()


def _failing_once():
    answers = iter([ModelError("down"), "Done."])
    return lambda request: next(answers)


def _handing_off(bank):
    second = bank.agent(None, WORK, "Done.", name="second")
    return bank.agent(tool_call("transfer_to_second"), handoffs=[second])


def _delegating(bank):
    inner = bank.agent([*WORK, APPROVAL], "Done.").as_tool("helper")
    return bank.agent(tool_call("helper", task="go"), "Done.", tools=[inner])


WAYS = {
    "commit action": (lambda it: it.agent(WORK, "Done."), _run),
    "keep": (lambda it: it.agent(WORK, ModelError("down"), on_failure=lambda _: Keep()), _kept),
    "park": (
        lambda it: it.agent(WORK, _failing_once(), on_failure=lambda _: Park()),
        _resumed(None),
    ),
    "approval inside": (_delegating, _resumed(Allow())),
    "external tool": (
        lambda it: it.agent(WORK, tool_call("locate"), "Done.", tools=[*it.tools, locate]),
        _resumed(Answer("Oslo")),
    ),
    "ending tool": (
        lambda it: it.agent(WORK, tool_call("conclude"), tools=[*it.tools, conclude]),
        _run,
    ),
    "handoff": (_handing_off, _run),
    "middleware": (lambda it: it.agent(WORK, "Done.", middleware=[Passing()]), _run),
    "steering": (
        lambda it: Agent(
            ScriptedModel(["Wait. ", *WORK], "Done.", "Done."), tools=[it.charge, it.mail]
        ),
        _steered,
    ),
    "transaction": (lambda it: it.agent(WORK, "Done."), _in_a_transaction),
    "background": (lambda it: it.agent(WORK, "Done."), _in_the_background),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_commit_action_runs_if_and_only_if_the_call_commits(way, autojump_clock):
    async def scenario(point):
        bank, (make, act), returned = Bank(), WAYS[way], False
        agent, tasks = make(bank), trio.lowlevel.current_statistics().tasks_living
        with point, suppress(CallStoppedError, ModelError):
            await act(agent)
            returned = True
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        await agent.abandon("id")  # It may have been cancelled while it was parked.
        assert_valid(history := await agent.store.read("c"))
        has_committed = bool(bank.mails)
        # A background call commits whoever is waiting for it.
        assert has_committed == returned or (has_committed and way == "background")
        assert (5 in bank.standing) == has_committed
        assert bank.mails in ([], ["ada"])
        assert "undone" not in statuses(history) or not has_committed
        assert not await Calls(agent.store).list()

    assert await cancellation_sweep(scenario) > 10


async def test_a_rewind_happens_wholly_or_not_at_all():
    async def scenario(point):
        bank = Bank()
        agent = bank.agent([charging(1), charging(2)], "Done.")
        for _ in range(2):
            await agent.run("go", conversation="c")
        before = await agent.store.read("c")
        with point:
            await agent.rewind("c", 2)
        assert (bank.standing, await agent.store.read("c")) in [([], []), ([1, 1, 2, 2], before)]

    assert await cancellation_sweep(scenario) > 3
