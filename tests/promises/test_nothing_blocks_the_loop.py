"""Promise 11: plain functions run in threads, or are refused."""

import threading
import time

import pytest
import trio
import trio.testing

from tests.support.scripts import outer
from tests.support.trips import MODES, by_events
from trio_agents import (
    Agent,
    AssistantMessage,
    BlockingComponentError,
    ChatResponse,
    Listener,
    ToolContext,
    offload,
)
from trio_agents.events import ToolProgress
from trio_agents.guardrails import Rewrite
from trio_agents.testing import LoopStalledError, ScriptedModel, no_stalls, tool_call


class BlockingModel:
    def chat(self, request):
        return ChatResponse(AssistantMessage("ok"))


class BlockingStore:
    def __init__(self):
        self.messages = []

    def read(self, conversation):
        return self.messages

    def add(self, conversation, messages):
        self.messages += messages


def blocking_guardrail(text, context):
    return Rewrite(text.upper())


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"model": BlockingModel()}, r"BlockingModel\.chat"),
        ({"store": BlockingStore()}, r"BlockingStore\.read"),
        ({"input_guardrails": [blocking_guardrail]}, "blocking_guardrail"),
    ],
)
def test_a_blocking_component_is_refused(parts, named):
    with pytest.raises(BlockingComponentError, match=f"{named}.*offload"):
        Agent(**{"model": ScriptedModel(), **parts})


@pytest.mark.parametrize("mode", MODES)
async def test_offloaded_components_work(mode):
    store, guardrails = BlockingStore(), [offload(blocking_guardrail)]
    agent = Agent(offload(BlockingModel()), store=offload(store), output_guardrails=guardrails)
    await mode(agent, "go", [], conversation="c")
    assert [message.text for message in store.messages] == ["go", "OK"]


async def test_the_component_that_stalls_the_loop_is_named():
    class Sluggish(Listener):
        def on_request(self, invocation, request):
            time.sleep(0.4)

    with pytest.raises(LoopStalledError, match=r"Sluggish\.on_request"), no_stalls(0.1):
        await Agent(ScriptedModel("ok"), listeners=[Sluggish()]).run("go")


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


async def test_progress_from_a_thread():
    def work(context: ToolContext) -> None:
        context.progress_from_thread({"done": 1})

    agent = Agent(ScriptedModel(tool_call("work"), "ok", repeat=True), tools=[work])
    async with agent.stream("go") as events:
        assert [e.progress async for e in events if isinstance(e, ToolProgress)] == [{"done": 1}]
    assert (await by_events(agent, "go", [])).output == (await agent.run("go")).output


async def test_a_model_that_cannot_stream_streams_one_chunk():
    class Plain:
        async def chat(self, request):
            return ChatResponse(AssistantMessage("Whole."))

    async with Agent(Plain()).stream_text("go") as pieces:
        assert [piece async for piece in pieces] == ["Whole."]
