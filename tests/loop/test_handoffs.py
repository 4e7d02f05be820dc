"""One agent hands a call to another."""

import pytest

from tests.support.bank import APPROVAL, Bank, ask_later, charging
from tests.support.trips import MODES, assert_valid, statuses
from tests.support.world import die_during
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    DefinitionError,
    InputRejectedError,
    ModelError,
    ToolContext,
    tool,
    transaction,
)
from trio_agents.events import Handoff
from trio_agents.guardrails import Reject, Reprompt, Rewrite
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call

TRANSFER = tool_call("transfer_to_billing")


def pair(bank, first, second, **options):
    billing = Agent(
        ScriptedModel(*second),
        name="billing",
        system="You bill.",
        tools=bank.tools,
        approver=ask_later,
    )
    options = {"handoffs": [billing], "tools": [bank.charge]} | options
    return Agent(ScriptedModel(*first), name="triage", system="You sort.", **options), billing


async def test_the_other_agent_goes_on_with_the_history_and_starts_the_next_turn(store, bank):
    async def polite(text, context):
        return Reject("rude") if "idiot" in text else None

    triage, billing = pair(
        bank, [TRANSFER], [charging(5), "Paid.", "Yes."], store=store, input_guardrails=[polite]
    )
    async with triage.stream("Pay", conversation="c") as events:
        assert Handoff("billing") in [event async for event in events]
    assert (events.result.agent, events.output) == ("billing", "Paid.")
    assert [it.text for it in billing.model.requests[0].messages[:2]] == ["You bill.", "Pay"]
    assert [it.name for it in billing.model.requests[0].tools] == ["charge", "wire", "mail"]
    with pytest.raises(InputRejectedError):
        await triage.run("You idiot", conversation="c")
    assert (await triage.run("Really?", conversation="c")).agent == "billing"
    alone = Agent(ScriptedModel("Me again."), name="triage", store=store)
    assert (await alone.run("And?", conversation="c")).agent == "triage"


async def test_a_history_of_ones_own_tells_who_has_the_conversation(bank):
    triage, _ = pair(bank, [TRANSFER], ["Here.", "Still here."])
    first = await triage.run("Hi")
    assert (await triage.run("And?", history=first.messages)).output == "Still here."


async def test_one_failure_undoes_both_and_the_first_agent_keeps_the_conversation(store, bank):
    triage, _ = pair(
        bank, [[charging(1), TRANSFER], "Sorry."], [charging(2), ModelError("down")], store=store
    )
    with pytest.raises(ModelError):
        await triage.run("Pay", conversation="c")
    assert (bank.standing, len(bank.charges)) == ([], 2)
    assert (await triage.run("Well?", conversation="c")).agent == "triage"


async def test_agents_may_hand_to_each_other_and_the_firsts_output_checks_stay():
    async def redact(text, context):
        return Rewrite(text.replace("4111", "****"))

    back = ScriptedModel(tool_call("transfer_to_front_desk"), "Card 4111.")
    front = Agent(
        ScriptedModel(TRANSFER, repeat=True),
        name="front desk",
        handoffs=lambda: [billing],
        output_guardrails=[redact],
    )
    billing = Agent(back, name="billing", handoffs=[front])
    assert (await front.run("go")).output == "Card ****."
    with pytest.raises(DefinitionError, match="have names"):
        Agent(back, handoffs=[Agent(back)])


async def test_the_other_agent_has_its_own_output_type_and_dependencies():
    @tool
    async def whose(context: ToolContext[str]) -> str:
        return context.dependencies

    model = ScriptedModel(tool_call("whose"), lambda request: f'["{request.messages[-1].text}"]')
    billing = Agent(model, name="billing", tools=[whose], dependencies="ledger", output=list[str])
    assert (await Agent(ScriptedModel(TRANSFER), handoffs=[billing]).run("go")).output == ["ledger"]


@pytest.mark.parametrize("then", ["resume", "recover"])
async def test_it_survives_a_crash(place, bank, then):
    options = {"call_id": "id"} if then == "resume" else {}
    dying, billing = pair(
        bank, [TRANSFER], [charging(5), Pause(1000)], store=place.store(), tools=[]
    )
    dying.model = billing.model  # It dies at that model's second request.
    async with die_during(dying, conversation="c", **options):
        pass
    async with place.store() as store:
        triage, _ = pair(bank, [], ["Paid."], store=store, tools=[])
        if then == "resume":
            assert (await triage.resume("id")).agent == "billing"
        await triage.recover()
        assert statuses(await store.read("c"))[1] == ("ok" if then == "resume" else "undone")
    assert (bank.standing, len(bank.charges)) == ([5] * (then == "resume"), 1)


async def test_the_other_agents_approval_parks_it_and_a_transaction_undoes_it(store, bank):
    triage, _ = pair(bank, [TRANSFER], [APPROVAL, "Wired.", charging(5), "Paid."], store=store)
    with pytest.raises(CallParkedError) as parked:
        await triage.run("Pay", conversation="c")
    await triage.resume(parked.value.call_id, Allow())
    with pytest.raises(KeyError):
        async with transaction():
            await triage.run("Again", conversation="c")
            raise KeyError
    assert bank.standing == [9000]


@pytest.mark.parametrize("mode", MODES)
async def test_cancelled_at_any_point_it_is_all_or_nothing(autojump_clock, mode):
    async def scenario(point):
        triage, _ = pair(bank := Bank(), [[charging(1), TRANSFER]], [charging(2), "Paid."])
        returned = False
        with point:
            await mode(triage, "go", [], conversation="c")
            returned = True
        assert bank.standing == [1, 2] * returned
        assert_valid(await triage.store.read("c"))

    assert await cancellation_sweep(scenario) > 20


async def test_the_next_turn_in_a_transaction_starts_with_the_agent_that_took_over(bank):
    triage, _ = pair(bank, [TRANSFER], ["Hello.", "Still me."])
    async with transaction():
        agents = [(await triage.run("Hi", conversation="c")).agent for _ in range(2)]
    assert agents == ["billing", "billing"]


async def test_history_tells_only_of_the_handoff_that_happened():
    @tool(ends_call=True)
    async def close() -> str:
        return "Closed."

    targets = [Agent(ScriptedModel("Hello."), name=name) for name in "bc"]
    to_b, to_c = tool_call("transfer_to_b"), tool_call("transfer_to_c")
    model = ScriptedModel([to_b, to_c], [to_b, tool_call("close")])
    agent = Agent(model, name="a", handoffs=targets, tools=[close])
    results = [await agent.run("Hi") for _ in range(2)]
    assert [(it.agent, statuses(it.messages)) for it in results] == [
        ("b", ["ok", "error"]),
        ("a", ["error", "ok"]),
    ]


async def test_both_agents_validators_apply():
    def refusing(word):
        async def validate(output, invocation):
            return Reprompt("No.") if word in output else None

        return validate

    second = Agent(ScriptedModel("a", "b", "c"), name="billing", output_validator=refusing("b"))
    first = Agent(ScriptedModel(TRANSFER), handoffs=[second], output_validator=refusing("a"))
    async with first.stream_text("Hi") as pieces:
        assert [piece async for piece in pieces] == ["c"]


async def test_middleware_can_refuse_a_handoff(bank):
    class Refuse:
        async def around_tool(self, call, context, proceed):
            return "Not allowed."

    triage, _ = pair(bank, [TRANSFER, "Sorry."], [], middleware=[Refuse()])
    assert (await triage.run("Hi")).agent == "triage"


async def test_agents_that_a_function_makes_anew_may_hand_to_each_other():
    def make(name, other, answer):
        return Agent(ScriptedModel(answer), name=name, handoffs=lambda: [make(other, name, "Hi.")])

    assert (await make("triage", "billing", TRANSFER).run("Hello")).agent == "billing"
