"""`thread_limiter` covers `offload`, and no thread waits for itself."""

import threading

import pytest
import trio
import trio.testing

from trio_agents import Agent, AssistantMessage, ChatResponse, Limits, offload, tool
from trio_agents.testing import ScriptedModel, tool_call


class BlockingModel:
    def __init__(self, look=lambda: None):
        self.look, self.seen = look, []

    def chat(self, request):
        self.seen.append(self.look())
        return ChatResponse(AssistantMessage("ok"), finish_reason="stop")


class BlockingStore:
    def __init__(self):
        self.messages = []

    def read(self, conversation):
        return list(self.messages)

    def add(self, conversation, messages):
        self.messages += messages

    def delete(self, conversation):
        self.messages.clear()


def using(function, limiter, **options):
    model = ScriptedModel(tool_call(getattr(function, "name", None) or function.__name__), "ok")
    return Agent(model, tools=[function], thread_limiter=limiter, **options)


async def test_an_offloaded_model_waits_for_the_calls_limiter():
    limiter = trio.CapacityLimiter(1)
    model = BlockingModel(lambda: limiter.borrowed_tokens)
    async with trio.open_nursery() as nursery, limiter:
        for _ in range(3):
            nursery.start_soon(Agent(offload(model), thread_limiter=limiter).run, "go")
        await trio.testing.wait_all_tasks_blocked()
        assert (limiter.statistics().tasks_waiting, model.seen) == (3, [])
    assert model.seen == [1, 1, 1]


async def test_its_own_limiter_wins_and_outside_a_call_it_has_trios():
    calls, own = trio.CapacityLimiter(1), trio.CapacityLimiter(1)
    limiters = calls, own, trio.to_thread.current_default_thread_limiter()
    model = BlockingModel(lambda: [it.borrowed_tokens for it in limiters])
    await Agent(offload(model, limiter=own), thread_limiter=calls).run("go")
    await offload(model).chat(None)
    assert model.seen == [[0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("inner", ["offloaded", "agent"])
async def test_a_thread_that_holds_the_limiter_can_offload_again(inner):
    limiter, model = trio.CapacityLimiter(1), BlockingModel()

    def middle():
        if inner == "agent":
            return Agent(offload(model), thread_limiter=limiter).run_sync("go").output
        return trio.from_thread.run(offload(model).chat, None).text

    def outer() -> str:
        """Go down through two more threads."""
        return trio.from_thread.run(offload(middle))

    with trio.fail_after(10):
        result = await using(outer, limiter).run("go")
    assert result.tool_executions[0].result == "ok"


async def test_undoing_and_history_do_not_queue_behind_an_abandoned_thread():
    store, undone, release = BlockingStore(), [], threading.Event()
    token = trio.lowlevel.current_trio_token()

    @tool
    async def book() -> str:
        """Book."""
        return "booked"

    @book.compensate
    async def unbook(result: str) -> None:
        await offload(undone.append)(result)

    def stall() -> None:
        """Outlast the call."""
        token.run_sync_soon(scope.cancel)
        release.wait(10)

    agent = Agent(
        ScriptedModel(tool_call("book"), tool_call("stall")),
        tools=[book, stall],
        store=offload(store),
        thread_limiter=(limiter := trio.CapacityLimiter(1)),
        limits=Limits(grace=0),
    )
    with trio.CancelScope() as scope:
        await agent.run("go", conversation="c")
    assert (undone, len(store.messages), limiter.borrowed_tokens) == (["booked"], 5, 1)
    release.set()
