"""Wherever a call through the wrapping models stops, nothing of it is left."""

import pytest
import trio

from tests.support.trips import Ledger, assert_valid, by_run, by_text, said
from trio_agents import Agent, ModelError
from trio_agents.routing import Decider, Fallback, Hedge, Limiter, Router
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call


def answer(request):
    first = ["One ", "moment. ", tool_call("book", item="a")]
    return first if len(request.messages) == 1 else ["All ", "done."]


def routed(good, broken, slow):
    return Router({"good": good}, by=Decider(ScriptedModel("good", repeat=True), {"good": ""}))


WRAPPERS = {
    "fallback": lambda good, broken, slow: Fallback(broken, good),
    "hedge": lambda good, broken, slow: Hedge(slow, good, delay=1),
    "limiter": lambda good, broken, slow: Limiter(good, concurrency=1, requests_per_minute=1),
    "router": routed,
    "nested": lambda good, broken, slow: Limiter(
        Fallback(broken, Hedge(slow, routed(good, broken, slow), delay=1)), concurrency=1
    ),
}


@pytest.mark.parametrize("mode", [by_run, by_text])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
async def test_a_call_happens_wholly_or_is_undone(mode, wrap, autojump_clock):
    async def scenario(point):
        scripts = answer, ModelError("down"), [Pause(99), "late"]
        models = [ScriptedModel(script, repeat=True) for script in scripts]
        ledger, received, result = Ledger(), [], None
        tasks = trio.lowlevel.current_statistics().tasks_living
        async with wrap(*models) as model:
            agent = Agent(model, tools=[ledger.book])
            with point:
                result = await mode(agent, "go", received, conversation="c")
            assert trio.lowlevel.current_statistics().tasks_living == tasks
            assert not any(it.open_streams for it in models)
            assert_valid(history := await agent.store.read("c"))
            if result is None:
                ledger.assert_all_undone()
                assert said(history) == "".join(received)
            else:
                assert (result.output, ledger.standing) == ("All done.", ["a"])
            with trio.fail_after(1000):  # No slot has leaked.
                await Agent(model, tools=[Ledger().book]).run("go")

    assert await cancellation_sweep(scenario) > 10
