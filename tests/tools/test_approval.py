"""An approver allows, edits or denies a tool call while the call waits."""

import pytest

from tests.support.trips import by_events
from trio_agents import Agent, Allow, DefinitionError, Deny, Edit, Image, tool
from trio_agents.testing import ScriptedModel, tool_call


@pytest.mark.parametrize(
    ("amount", "decision", "paid", "told"),
    [
        (5, None, [5], "5"),
        (50, Allow(), [50], "50"),
        (50, Edit({"amount": 20}), [20], 'changed the arguments to {"amount":20}'),
        (50, Deny("Too much."), [], "Too much."),
        (50, False, [], "denied"),
    ],
)
async def test_approval(amount, decision, paid, told):
    payments = []

    @tool(approval=lambda arguments: arguments["amount"] > 10)
    async def pay(amount: int) -> int:
        payments.append(amount)
        return amount

    async def approver(request):
        assert request.call.arguments == {"amount": 50}
        return decision

    with pytest.raises(DefinitionError, match="approver"):
        Agent(ScriptedModel(), tools=[pay])
    model = ScriptedModel(tool_call("pay", amount=amount), "ok")
    await by_events(Agent(model, tools=[pay], approver=approver, eager_tools=True), "go", [])
    assert payments == paid
    assert told in model.requests[1].messages[-1].text


@pytest.mark.parametrize("result", ["done", ["done", Image(b"x", "image/png")]])
async def test_the_model_hears_of_an_edit_and_then_of_the_whole_result(result):
    @tool(approval=True)
    async def work(size: int) -> object:
        return result

    async def approver(request):
        return Edit({"size": 2})

    agent = Agent(ScriptedModel(tool_call("work", size=1), "ok"), tools=[work], approver=approver)
    [execution] = (await agent.run("go")).tool_executions
    assert list(execution.message.parts[1:]) == ([result] if result == "done" else result)
