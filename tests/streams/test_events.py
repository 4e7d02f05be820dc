"""What a reader gets, and in which order."""

import contextvars
import enum

import pytest

from tests.support.trips import MODES
from trio_agents import Agent, ChatChunk, ToolContext, Usage, events
from trio_agents.deltas import PartialThinking, RawEvent
from trio_agents.testing import ScriptedModel, tool_call


async def test_events_come_in_order():
    async def work(context: ToolContext) -> str:
        await context.progress(0.5)
        return "worked"

    first = [PartialThinking("hm"), "On it.", RawEvent("x", {}), tool_call("work")]
    async with Agent(ScriptedModel(first, ["", "Done."]), tools=[work]).stream("go") as stream:
        seen = [event async for event in stream]
    assert [type(event).__name__ for event in seen] == [
        *("PartialThinking", "PartialResponse", "RawEvent", "PartialToolCall", "CompleteToolCall"),
        *("IntermediateResponse", "BeforeToolExecution", "ToolProgress", "AfterToolExecution"),
        *("PartialResponse", "PartialResponse", "FinalResponse"),
    ]
    assert seen[-3] == events.PartialResponse("")
    assert seen[-1].result.output == stream.output == "Done."
    assert [execution.result for execution in stream.result.tool_executions] == ["worked"]


async def test_context_is_captured_when_the_method_is_called():
    who = contextvars.ContextVar("who")

    def whoami() -> str:
        return who.get()

    who.set("early")
    stream = Agent(ScriptedModel(tool_call("whoami"), "ok"), tools=[whoami]).stream("go")
    who.set("late")
    async with stream:
        async for _ in stream:
            pass
    assert stream.result.tool_executions[0].result == "early"


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("beside", ["", Usage(1, 1)])
async def test_text_may_be_of_a_subclass_of_str(mode, beside):
    label, received = enum.StrEnum("Label", ["spam"]).spam, []
    result = await mode(Agent(ScriptedModel(ChatChunk([label, beside]))), "go", received)
    assert "".join(received) == result.output == "spam"
