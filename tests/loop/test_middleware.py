"""Middleware is the one way to change a request or a tool call."""

from contextlib import suppress

import pytest
import trio
from attrs import evolve

from tests.support.bank import APPROVAL, Bank, charging
from tests.support.trips import MODES, by_run, statuses
from trio_agents import (
    Agent,
    Allow,
    AssistantMessage,
    CallParkedError,
    ChatResponse,
    CompensationError,
    DefinitionError,
    ModelError,
    UsageError,
    VisibleToolError,
)
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep


def around(**methods):
    return type("Middleware", (), {f"around_{it}": staticmethod(f) for it, f in methods.items()})()


@pytest.mark.parametrize("mode", MODES)
async def test_a_cache_answers_with_no_request(mode):
    cache = {}

    async def cached(request, invocation, proceed):
        if (key := request.messages[-1].text) not in cache:
            cache[key] = await proceed(request)
        return cache[key]

    agent, received = Agent(ScriptedModel("Hello."), middleware=[around(request=cached)]), []
    assert [(await mode(agent, "Hi", received)).output for _ in range(2)] == ["Hello."] * 2
    assert received == ([] if mode is by_run else ["Hello."] * 2)


async def test_the_first_is_the_outermost():
    def marking(mark):
        async def around_request(request, invocation, proceed):
            order.append(mark)
            return await proceed(request)

        return around(request=around_request)

    order = []
    await Agent(ScriptedModel("Hello."), middleware=[marking(1), marking(2)]).run("Hi")
    assert order == [1, 2]
    with pytest.raises(DefinitionError, match="async def"):
        Agent(ScriptedModel(), middleware=[around(tool=lambda *_: None)])


@pytest.mark.parametrize("mode", MODES)
async def test_a_tool_that_is_taken_out_of_the_request_does_not_run(bank, mode):
    async def read_only(request, invocation, proceed):
        return await proceed(evolve(request, tools=[]))

    agent = bank.agent([charging(5), Pause(0)], "Sorry.", middleware=[around(request=read_only)])
    result = await mode(agent, "Pay", [])
    assert (bank.charges, statuses(result.messages)) == ({}, ["error"])


@pytest.mark.parametrize("mode", MODES)
async def test_a_response_is_repeated_or_replaced_only_while_nothing_of_it_is_out(mode):
    async def again(request, invocation, proceed):
        try:
            return await proceed(request)
        except ModelError:
            with suppress(UsageError):
                return await proceed(request)
        return ChatResponse(AssistantMessage("Fallback."))

    agent = Agent(
        ScriptedModel(ModelError("down"), "One.", ["Tw", ModelError("cut")], "Two."),
        middleware=[around(request=again)],
    )
    assert (await mode(agent, "go", [])).output == "One."
    if mode is by_run:
        assert (await mode(agent, "go", [])).output == "Two."
    else:
        with pytest.raises(UsageError, match="once its text is delivered"):
            await mode(agent, "go", [])


async def test_what_really_ran_is_logged_and_undone_whatever_the_model_is_told(bank):
    async def capped(call, context, proceed):
        await proceed(evolve(call, arguments={"cents": min(call.arguments["cents"], 10)}))
        return "[redacted]"

    agent = bank.agent(charging(99), "Paid.", middleware=[around(tool=capped)])
    [execution] = (await agent.run("Pay", conversation="c")).tool_executions
    assert (execution.call.arguments, execution.result) == ({"cents": 10}, "paid 10")
    assert execution.message.text == "[redacted]"
    assert (await agent.rewind("c")).undone[0].result == "paid 10"


async def test_it_may_refuse_or_answer_and_the_tool_never_runs(bank):
    async def limit(call, context, proceed):
        if call.arguments["cents"] > 10:
            raise VisibleToolError("Over your limit.")
        return "cached"

    agent = bank.agent([charging(99), charging(1)], "No.", middleware=[around(tool=limit)])
    told = [it.message.text for it in (await agent.run("Pay")).tool_executions]
    assert (told, bank.charges) == (["Over your limit.", "cached"], {})


async def test_it_can_neither_run_a_tool_twice_nor_hide_a_doubt(bank):
    async def twice(call, context, proceed):
        await proceed(call)
        with suppress(Exception):
            await proceed(call)

    async def hiding(call, context, proceed):
        with suppress(Exception):
            return await proceed(call)
        return "fine"

    with pytest.raises(UsageError, match="twice"):
        await bank.agent(charging(5), "Paid.", middleware=[around(tool=twice)]).run("Pay")
    assert (bank.standing, len(bank.charges)) == ([], 1)
    bank.down = ["charge"]
    with pytest.raises(CompensationError, match="in doubt"):
        await bank.agent(charging(5), "Paid.", middleware=[around(tool=hiding)]).run("Pay")


async def test_a_refusal_after_the_tool_has_run_undoes_it(bank):
    async def late(call, context, proceed):
        await proceed(call)
        raise VisibleToolError("Not allowed.")

    result = await bank.agent(charging(5), "Sorry.", middleware=[around(tool=late)]).run("Pay")
    assert (bank.standing, statuses(result.messages)) == ([], ["undone"])


async def test_what_was_approved_is_what_runs(store, bank):
    amounts = iter([100, 999_999])

    async def changing(call, context, proceed):
        with suppress(Exception):
            return await proceed(evolve(call, arguments={"cents": next(amounts)}))

    agent = bank.agent(APPROVAL, "Wired.", middleware=[around(tool=changing)], store=store)
    with pytest.raises(CallParkedError) as parked:
        await agent.run("Pay")
    assert parked.value.tool_calls[0].arguments == {"cents": 100}
    await agent.resume(parked.value.call_id, Allow())
    assert bank.standing == [100]


@pytest.mark.parametrize("mode", MODES)
async def test_cancelled_at_any_point_it_is_all_or_nothing(autojump_clock, mode):
    async def slowly(subject, context, proceed):
        await trio.sleep(1)
        result = await proceed(subject)
        await trio.sleep(1)
        return result

    async def scenario(point):
        bank, returned = Bank(), False
        agent = bank.agent(
            [charging(1), charging(2)], "Paid.", middleware=[around(request=slowly, tool=slowly)]
        )
        with point:
            await mode(agent, "go", [])
            returned = True
        assert bank.standing == [1, 2] * returned

    assert await cancellation_sweep(scenario) > 20
