"""A call that could only wait for itself raises, and no limiter is waited for twice."""

import pytest
import trio
import trio.testing

from tests.support.scripts import DELEGATE
from tests.support.trips import MODES
from trio_agents import (
    Agent,
    ChatRequest,
    CompensationError,
    Limits,
    ModelError,
    ReentrantCallError,
    tool,
)
from trio_agents.routing import Limiter
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def test_reentering_a_conversation_raises():
    async def delegate() -> str:
        return (await agent.run("again", conversation="c")).output

    agent = Agent(ScriptedModel(DELEGATE), tools=[delegate])
    with pytest.raises(ReentrantCallError):
        await agent.run("go", conversation="c")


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


async def test_nested_threads_do_not_wait_on_their_own_limiter():
    limiter = trio.CapacityLimiter(1)

    def leaf() -> str:
        return "leaf"

    def delegate() -> str:
        inner = Agent(ScriptedModel(tool_call("leaf"), "in"), tools=[leaf], thread_limiter=limiter)
        return inner.run_sync("inner").output

    with trio.fail_after(20):
        outer = Agent(ScriptedModel(DELEGATE, "ok"), tools=[delegate], thread_limiter=limiter)
        assert (await outer.run("go")).tool_executions[0].result == "in"


async def test_a_compensator_gets_a_thread_although_tools_hold_them_all():
    limiter, undone = trio.CapacityLimiter(1), []

    @tool
    async def hold() -> None:
        limiter.acquire_on_behalf_of_nowait("another call's tool")

    @hold.compensate
    def release(result):
        undone.append(result)

    script, limits = ScriptedModel(tool_call("hold"), ModelError("down")), Limits(undo_timeout=5)
    with pytest.raises(ModelError):
        await Agent(script, tools=[hold], thread_limiter=limiter, limits=limits).run("go")
    assert undone == [None]


@pytest.mark.parametrize("mode", MODES)
async def test_a_moderator_may_ask_the_agents_own_limited_model(mode, autojump_clock):
    class Judge:
        async def moderate(self, message):
            await trio.sleep(1)
            await model.chat(ChatRequest([message]))

    model = Limiter(ScriptedModel(["fi", "ne"], repeat=True), concurrency=1)
    with trio.fail_after(60):
        assert (await mode(Agent(model, moderation=Judge()), "go", [])).output == "fine"
