"""What a call that parks tells its reader, and does not do again."""

import pytest

from tests.durable.test_exact_records import park, pay
from trio_agents import Agent, Allow, CallParkedError
from trio_agents.events import AfterToolExecution
from trio_agents.testing import ScriptedModel, tool_call


async def test_a_parked_tool_has_not_ended_and_its_input_is_checked_once(file):
    checked, ended = [], []

    async def guardrail(text, context):
        checked.append(text)

    async def read():
        async with agent.stream("go", call_id="trip") as events:
            async for event in events:
                ended.extend([event] * isinstance(event, AfterToolExecution))

    async with file.store() as store:
        model = ScriptedModel(tool_call("pay"), "Paid.")
        agent = Agent(model, tools=[pay], approver=park, input_guardrails=[guardrail], store=store)
        with pytest.raises(CallParkedError):
            await read()
        assert (await agent.resume("trip", Allow())).output == "Paid."
    assert (checked, ended) == (["go"], [])
