"""What the model is told when a tool call is wrong, or a tool is too slow."""

import pytest
import trio

from tests.support.trips import Ledger
from trio_agents import Agent, ToolArgumentsError, ToolCall, ToolTimeoutError, tool
from trio_agents.testing import ScriptedModel, tool_call


async def test_bad_calls_go_back_to_the_model_unless_a_handler_says_otherwise():
    calls = [tool_call("nope"), tool_call("book", item=1), ToolCall("", "book", None, "[1")]
    ledger, model = Ledger(), ScriptedModel(calls, "ok", repeat=True)
    await Agent(model, tools=[ledger.book]).run("go")
    unknown, wrong, broken = [message.text for message in model.requests[1].messages[2:]]
    assert ("are: book" in unknown, "$.item" in wrong, "[1" in broken) == (True, True, True)

    def fail(error, call):
        raise error

    with pytest.raises(ToolArgumentsError):
        await Agent(model, tools=[ledger.book], on_argument_error=fail).run("go")
    assert not ledger.ran


@pytest.mark.parametrize(("depth", "status"), [(200, "ok"), (201, "error"), (1488, "error")])
async def test_arguments_too_deep_to_write_again_go_back_to_the_model(depth, status):
    async def take(value: object) -> None: ...

    text = '{"value":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    agent = Agent(ScriptedModel(ToolCall("1", "take", None, text), "Done."), tools=[take])
    [execution] = (await agent.run("go")).tool_executions
    assert execution.message.status == status


async def test_a_timeout_fails_the_call_unless_it_is_handled(autojump_clock):
    async def explain(error, call):
        return f"{call.name}: {type(error).__name__}"

    slow, model = tool(trio.sleep_forever, name="slow", timeout=2), ScriptedModel(tool_call("slow"))
    with pytest.raises(ToolTimeoutError):
        await Agent(model, tools=[slow]).run("go")
    model = ScriptedModel(tool_call("slow"), "ok")
    result = await Agent(model, tools=[slow], on_tool_error=explain).run("go")
    assert (result.messages[2].text, trio.current_time()) == ("slow: ToolTimeoutError", 4)
