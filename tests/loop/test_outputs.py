"""What a call's output is, and when the model is asked for another."""

from dataclasses import dataclass

import pytest

from tests.support.bank import charging
from tests.support.trips import MODES, by_run, said, statuses
from trio_agents import (
    Agent,
    AssistantMessage,
    Limits,
    OutputError,
    OutputRejectedError,
    UsageError,
    UserMessage,
    VisibleToolError,
    tool,
)
from trio_agents.guardrails import Reject, Reprompt, Rewrite
from trio_agents.testing import ScriptedModel, tool_call


@dataclass
class Seat:
    row: int


@tool(ends_call=True)
async def choose(row: int) -> dict:
    if row == 13:
        raise VisibleToolError("There is no row 13.")
    return {"row": row}


async def not_at_the_back(seat, invocation):
    return (
        Reject("never") if seat.row > 90 else Reprompt("Further forward.") if seat.row > 9 else None
    )


async def test_a_call_overrides_the_agents_output_model_and_tools(bank):
    ours, theirs = ScriptedModel('{"row": 1}', "plain"), ScriptedModel("[2]")
    agent = Agent(ours, output=Seat, tools=[bank.charge])
    assert (await agent.run("go")).output == Seat(1)
    assert (await agent.run("go", output=str)).output == "plain"
    assert (await agent.run("go", output=list[int], model=theirs, tools=[bank.mail])).output == [2]
    assert [[it.name for it in model.requests[0].tools] for model in (ours, theirs)] == [
        ["charge"],
        ["mail"],
    ]


async def test_a_validator_gets_the_typed_value_and_may_ask_again_or_refuse(bank):
    model = ScriptedModel('{"row": 30}', '{"row": 3}', charging(5), '{"row": 99}')
    agent = Agent(model, output=Seat, output_validator=not_at_the_back, tools=[bank.charge])
    result = await agent.run("go")
    assert (result.output, len(result.messages)) == (Seat(3), 2)
    assert model.requests[1].messages[-1] == UserMessage("Further forward.")
    with pytest.raises(OutputRejectedError, match="never"):
        await agent.run("go")
    assert bank.standing == []


async def test_a_tool_ends_the_call_with_no_further_request(store, bank):
    model = ScriptedModel(tool_call("choose", row=13), [tool_call("choose", row=4), charging(5)])
    agent = Agent(model, output=Seat, tools=[choose, bank.charge], store=store)
    for _ in range(2):
        result = await agent.run("go", call_id="id", limits=Limits(rounds=3))
        assert (result.output, statuses(result.messages)) == (Seat(4), ["error", "ok", "ok"])
    assert (len(model.requests), bank.standing) == (2, [5])


async def test_such_a_result_passes_the_output_checks():
    async def redact(text, context):
        return Rewrite(text.replace("7", "8"))

    model = ScriptedModel(tool_call("choose", row=30), tool_call("choose", row=7))
    options = {"output_validator": not_at_the_back, "output_guardrails": [redact]}
    result = await Agent(model, output=Seat, tools=[choose], **options).run("go")
    assert (result.output, result.messages[-1].text) == (Seat(8), '{"row":8}')
    assert model.requests[1].messages[-1] == UserMessage("Further forward.")
    with pytest.raises(OutputError, match="result of choose does not fit"):
        await Agent(ScriptedModel(tool_call("choose", row=1)), tools=[choose]).run("go", output=int)


async def test_it_may_end_the_call_in_the_last_round():
    agent = Agent(
        ScriptedModel(tool_call("choose", row=1)), tools=[choose], limits=Limits(rounds=1)
    )
    assert (await agent.run("go")).output == '{"row":1}'


@pytest.mark.parametrize("mode", MODES)
async def test_an_empty_answer_is_asked_for_again(bank, mode):
    model = ScriptedModel("", " \n", "Hello.")
    result = await mode(Agent(model), "go", [])
    assert (said(result.messages), model.requests[2].messages[-1].text[:21]) == (
        "Hello.",
        "Your answer was empty",
    )
    with pytest.raises(OutputError, match="empty"):
        await mode(Agent(ScriptedModel("", repeat=True)), "go", [])
    after_work = Agent(ScriptedModel(charging(5), "", "", ""), tools=[bank.charge])
    assert ((await mode(after_work, "go", [])).output, bank.standing) == ("", [5])


@pytest.mark.parametrize(
    "written",
    [
        '{"name": "charge", "arguments": {"cents": 5}}',
        '```json\n{"name": "charge", "parameters": {"cents": 5}}\n```',
        'I will do it.\n<tool_call>\n{"name": "charge", "arguments": {"cents": 5}}\n</tool_call>',
        '[TOOL_CALLS][{"name": "charge", "arguments": "{}"}]',
        '<function=charge>{"cents": 5}</function>',
    ],
)
@pytest.mark.parametrize("mode", MODES)
async def test_a_tool_call_written_as_text_is_too_unless_a_reader_has_had_it(bank, written, mode):
    agent = Agent(ScriptedModel(written, charging(5), "Paid."), tools=[bank.charge])
    assert (await mode(agent, "go", [])).output == ("Paid." if mode is by_run else written)


@pytest.mark.parametrize("text", ['{"name": "Ann", "arguments": 3}', 'Use {"name": "charge"}.'])
async def test_other_json_is_an_answer(bank, text):
    assert (await Agent(ScriptedModel(text), tools=[bank.charge]).run("go")).output == text


async def test_the_same_failing_call_three_times_running_is_pointed_out():
    rows = [13, 13, "x", 13, 13, 13]
    model = ScriptedModel(*[tool_call("choose", row=row) for row in rows], "I cannot.")
    result = await Agent(model, tools=[choose]).run("go")
    pointed = ["3 times running" in it.message.text for it in result.tool_executions]
    assert pointed == [False] * 5 + [True]


async def test_a_call_goes_on_from_a_history_with_no_prompt(store):
    model = ScriptedModel("Hello.", repeat=True)
    result = await Agent(model).run(history=[UserMessage("Hi")])
    assert (list(model.requests[0].messages), said(result.messages)) == (
        [UserMessage("Hi")],
        "Hello.",
    )
    await store.add("c", [UserMessage("Hi")])
    await Agent(model, store=store).run(conversation="c")
    assert [type(it) for it in await store.read("c")] == [UserMessage, AssistantMessage]
    with pytest.raises(UsageError, match="needs a history"):
        await Agent(model).run()


async def test_regenerating_keeps_the_old_answer_unless_it_succeeds(store, bank):
    model = ScriptedModel(charging(5), "Paid.", ["It i", RuntimeError()], "It is paid.")
    agent = Agent(model, tools=[bank.charge], store=store)
    first = await agent.run("Pay", conversation="c")
    with pytest.raises(RuntimeError):
        async with agent.regenerate("c") as events:
            [event async for event in events]
    assert await store.read("c") == list(first.messages)
    async with agent.regenerate("c", last=first.call_id) as events:
        [event async for event in events]
    assert (await store.read("c"), bank.standing) == (
        [*first.messages[:-1], events.result.messages[-1]],
        [5],
    )
    assert (model.requests[-1].tools, model.requests[-1].messages) == ([], first.messages[:-1])
    await agent.rewind("c", last=first.call_id)
    assert (await store.read("c"), bank.standing) == ([], [])
