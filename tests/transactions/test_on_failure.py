"""A call that fails can be undone, kept or parked, and its error says what came of it."""

import copy
import pickle

import pytest
import trio

from tests.support.bank import APPROVAL, Bank, charging, mailing
from tests.support.trips import MODES, assert_valid, said, statuses
from tests.support.world import by_round
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    Calls,
    CallStoppedError,
    CompensationError,
    Keep,
    Limits,
    OutputRejectedError,
    Park,
    RateLimitError,
    RoundLimitError,
    Usage,
    UsageError,
    outcome_of,
    tool,
    transaction,
)
from trio_agents.events import PartialResponse, RoundRestarted
from trio_agents.guardrails import Reject
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call


def busy():
    return RateLimitError("busy", status=429)


async def note(text: str) -> str:
    return "noted"


@tool(read_only=True)
async def look() -> str:
    return "seen"


@pytest.mark.parametrize("mode", MODES)
async def test_the_error_tells_what_was_undone_and_what_stands(bank, mode):
    first = [
        charging(5),
        tool_call("note", text="x"),
        tool_call("look"),
        mailing("ann"),
        Usage(7, 3),
    ]
    agent = bank.agent(first, busy(), tools=[*bank.tools, note, look])
    with pytest.raises(RateLimitError) as caught:
        await mode(agent, "Pay", [], conversation="c")
    outcome = outcome_of(caught.value)
    assert [it.name for it in outcome.undone] == ["charge", "mail"]
    assert [(it.name, it.result) for it in outcome.standing] == [("note", "noted")]
    assert (outcome.usage.total_tokens, outcome.committed) == (10, False)
    assert list(outcome.messages) == await agent.store.read("c")
    assert outcome_of(ValueError()) is None
    assert pickle.loads(pickle.dumps(caught.value)).status == copy.deepcopy(caught.value).status


@pytest.mark.parametrize("mode", MODES)
async def test_keeping_commits_what_was_done_and_raises_the_error(store, bank, mode):
    async def keep(error):
        assert [it.name for it in outcome_of(error).standing] == ["charge", "mail"]
        return Keep()

    agent = bank.agent([charging(5), mailing("ann")], ["Pai", busy()], store=store, on_failure=keep)
    with pytest.raises(RateLimitError) as caught:
        await mode(agent, "Pay", received := [], conversation="c", call_id="id")
    assert (bank.standing, bank.mails, outcome_of(caught.value).committed) == ([5], ["ann"], True)
    history = await store.read("c")
    assert (statuses(history), said(history)) == (["ok", "ok"], "".join(received))
    with pytest.raises(CallStoppedError, match=r"was kept.*RateLimitError") as again:
        await agent.run("Pay", conversation="c", call_id="id")
    assert [it.name for it in outcome_of(again.value).standing] == ["charge", "mail"]
    assert len(bank.charges) == 1


async def test_the_round_limit_need_not_revert_the_work(bank):
    agent = bank.agent(*map(charging, (1, 2, 3)), limits=Limits(rounds=3))
    with pytest.raises(RoundLimitError):
        await agent.run("go", conversation="c", on_failure=lambda error: Keep())
    assert bank.standing == [1, 2]
    assert_valid(await agent.store.read("c"))


async def test_parking_keeps_a_charge_and_an_approval_and_resumes_at_the_failed_round(new_store):
    bank, model = Bank(), ScriptedModel(charging(5), APPROVAL, ["Pai", busy()], "Paid.")

    def agent():
        return bank.agent(store=new_store(), on_failure=lambda error: Park(expires_in=60))

    with pytest.raises(CallParkedError):
        await agent().run("Pay", call_id="id", conversation="c", model=model)
    with pytest.raises(CallParkedError) as parked:
        async with agent().resume_stream("id", Allow(), model=model) as events:
            async for _ in events:
                pass
    assert (type(parked.value.__cause__), parked.value.tool_calls) == (RateLimitError, ())
    assert "RateLimitError" in (await Calls(new_store()).get("id")).error
    with pytest.raises(UsageError, match=r"awaits no decision|not parked"):
        await Calls(new_store()).decide("id", False)
    async with agent().resume_stream("id", model=model) as events:
        seen = [event async for event in events]
    assert seen[:2] == [RoundRestarted(), PartialResponse("Paid.")]
    assert (bank.standing, len(bank.charges)) == ([5, 9000], 2)
    assert await new_store().read("c") == list(events.result.messages)
    assert said(events.result.messages) == "Paid."


async def test_a_call_parked_at_its_round_limit_goes_on_with_a_higher_one(store, bank):
    agent = bank.agent(charging(1), charging(2), "Done.", store=store, on_failure=lambda _: Park())
    with pytest.raises(CallParkedError) as parked:
        await agent.run("go", limits=Limits(rounds=2))
    assert bank.standing == [1]
    assert (await agent.resume(parked.value.call_id, limits=Limits(rounds=3))).output == "Done."
    assert bank.standing == [1, 2]


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_tool_that_failed_runs_again_only_if_that_is_safe(store, bank, idempotent):
    runs = []

    @tool(idempotent=idempotent)
    async def flaky() -> str:
        runs.append(1)
        return str(1 // (len(runs) - 1))

    agent = bank.agent(tool_call("flaky"), "Done.", tools=[flaky], store=store)
    with pytest.raises(CallParkedError) as parked:
        await agent.run("go", on_failure=lambda error: Park())
    result = await agent.resume(parked.value.call_id)
    assert (len(runs), statuses(result.messages)) == ((2, ["ok"]) if idempotent else (1, ["error"]))


async def test_it_is_not_asked_where_nothing_is_fit_to_keep(autojump_clock):
    asked, bank = [], Bank()

    def agent(*rounds, **options):
        return bank.agent(
            charging(5), *rounds, on_failure=lambda e: asked.append(e) or Keep(), **options
        )

    async def refuse(text, context):
        return Reject("no")

    with trio.move_on_after(1):
        await agent(Pause(9)).run("go")
    async with agent("Paid.").stream("go"):
        await trio.sleep(1)
    with pytest.raises(OutputRejectedError):
        await agent("Paid.", output_guardrails=[refuse]).run("go")
    with pytest.raises(RateLimitError):
        async with transaction():
            await agent(busy()).run("go")
    with pytest.raises(RateLimitError):
        inner = agent(busy()).as_tool("inner")
        await Agent(ScriptedModel(tool_call("inner", task="go")), tools=[inner]).run("go")
    assert (asked, bank.standing, len(bank.charges)) == ([], [], 5)
    bank.down = ["charge"]
    with pytest.raises(CompensationError):
        await agent().run("go")
    assert not asked


async def test_a_reader_who_leaves_before_the_error_undoes_a_call_that_was_to_be_kept(bank):
    agent = bank.agent(charging(5), ["a", "b", busy()], on_failure=lambda error: Keep())
    with pytest.raises(RateLimitError):
        async with agent.stream_text("go") as pieces:
            await anext(pieces)
            await trio.testing.wait_all_tasks_blocked()
    assert (bank.standing, pieces.committed) == ([], False)


@pytest.mark.parametrize("handler", [lambda error: 1 / 0, lambda error: "keep"])
async def test_a_handler_that_goes_wrong_undoes_the_call(bank, handler):
    with pytest.raises(RateLimitError) as caught:
        await bank.agent(charging(5), busy(), on_failure=handler).run("go")
    assert (bank.standing, len(caught.value.other_errors)) == ([], 1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("choice", [Keep(), Park()])
async def test_cancelled_at_any_point_the_error_agrees_with_the_bank(autojump_clock, mode, choice):
    async def scenario(point):
        bank, error = Bank(), None

        async def choose(error):
            await trio.lowlevel.checkpoint()
            return choice

        agent = bank.agent([charging(5), mailing("ann")], ["Pai", busy()], on_failure=choose)
        try:
            with point:
                await mode(agent, "go", [], conversation="c")
        except (RateLimitError, CallParkedError) as raised:
            error = raised
        kept = error is not None and outcome_of(error).committed
        assert bank.standing == [5] * (kept or isinstance(error, CallParkedError))
        assert bank.mails == ["ann"] * kept
        assert_valid(await agent.store.read("c"))

    assert await cancellation_sweep(scenario) > 15


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("choice", [Park(), Keep(), None])
async def test_a_sub_agents_error_is_asked_about_once_and_parks_its_work_too(
    store, bank, mode, choice
):
    asked = []
    clerk = Agent(ScriptedModel(charging(5), RateLimitError("busy"), "Paid."), tools=[bank.charge])
    tools = [
        Agent(
            by_round(tool_call("clerk", task="Pay"), "Ok."), tools=[clerk.as_tool("clerk")]
        ).as_tool("desk")
    ]
    agent = bank.agent(
        tool_call("desk", task="Pay"),
        "Done.",
        tools=tools,
        store=store,
        on_failure=lambda error: asked.append(error) or choice,
    )
    with pytest.raises(CallParkedError if choice == Park() else RateLimitError) as caught:
        await mode(agent, "Pay", [], call_id="id")
    assert asked == [caught.value.__cause__ or caught.value]
    if choice == Park():
        assert (await agent.resume("id")).output == "Done."
    assert (len(bank.charges), bank.standing) == (1, [5] if choice == Park() else [])
