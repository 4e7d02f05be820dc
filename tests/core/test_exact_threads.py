"""Details of tools in threads that a small change would break unseen."""

import threading

import pytest
import trio
import trio.testing

from trio_agents import Agent, Limits, ModelError, ToolContext, tool
from trio_agents.testing import ScriptedModel, tool_call

DOWN = ModelError("down")


def outer(function, **options):
    return Agent(ScriptedModel(tool_call(function.__name__), "ok"), tools=[function], **options)


async def test_a_compensator_gets_a_thread_although_tools_hold_them_all():
    limiter, undone = trio.CapacityLimiter(1), []

    @tool
    async def hold() -> None:
        limiter.acquire_on_behalf_of_nowait("another call's tool")

    @hold.compensate
    def release(result):
        undone.append(result)

    script, limits = ScriptedModel(tool_call("hold"), DOWN), Limits(undo_timeout=5)
    with pytest.raises(ModelError):
        await Agent(script, tools=[hold], thread_limiter=limiter, limits=limits).run("go")
    assert undone == [None]


async def test_calls_share_the_default_forty_threads():
    running, go_on = [], threading.Event()

    def wait() -> None:
        running.append(None)
        go_on.wait()

    async with trio.open_nursery() as nursery:
        for _ in range(41):
            nursery.start_soon(outer(wait).run, "go")
        while len(running) < 40:
            await trio.testing.wait_all_tasks_blocked(0.01)
        await trio.testing.wait_all_tasks_blocked(0.05)
        at_once = len(running)
        go_on.set()
    assert (at_once, len(running)) == (40, 41)


@pytest.mark.parametrize("thread_is_free", [False, True])
async def test_a_plain_tool_that_is_stopped_before_its_thread_never_starts(thread_is_free, caplog):
    limiter, ran = trio.CapacityLimiter(1), []

    def work() -> None:
        ran.append(None)

    limiter.acquire_nowait()
    agent = outer(work, thread_limiter=limiter)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(agent.run, "go")
        await trio.testing.wait_all_tasks_blocked()
        if thread_is_free:
            limiter.release()
        nursery.cancel_scope.cancel()
    assert (ran, limiter.borrowed_tokens, caplog.text) == ([], not thread_is_free, "")


async def test_a_thread_that_has_raised_lets_its_doubt_be_settled(caplog):
    settled = []

    @tool
    def charge(context: ToolContext) -> None:
        raise OSError("timed out")

    @charge.compensate(when_unknown=True)
    async def refund(result):
        settled.append(result)

    with pytest.raises(OSError, match="timed out"):
        await Agent(ScriptedModel(tool_call("charge")), tools=[charge]).run("go")
    assert (settled, caplog.text) == ([None], "")
