"""Taking committed turns back."""

import pytest
import trio

from tests.support.bank import APPROVAL, Bank, ask_later, charging, mailing
from tests.support.trips import statuses
from trio_agents import (
    Agent,
    AssistantMessage,
    CallParkedError,
    Calls,
    CannotRewindError,
    CompensationError,
    ToolCall,
    ToolContext,
    ToolResultMessage,
    UsageError,
    UserMessage,
    tool,
    transaction,
)
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call


@tool(read_only=True)
async def look() -> str:
    return "seen"


async def ship() -> str:
    return "shipped"


def shop(bank, store):
    """It does what the prompt says: each word is a tool, or the cents of a charge."""

    def answer(request):
        if type(last := request.messages[-1]) is not UserMessage:
            return "Done."
        calls = {"mail": mailing("ann"), "wire": APPROVAL, "clerk": tool_call("clerk", task="3")}
        words = last.text.split()
        return [charging(int(it)) if it.isdigit() else calls.get(it, tool_call(it)) for it in words]

    model, tools = ScriptedModel(answer, repeat=True), [*bank.tools, look, ship]
    clerk = Agent(model, tools=[bank.charge]).as_tool("clerk")
    return Agent(model, name="shop", tools=[*tools, clerk], store=store, approver=ask_later)


async def asked(store):
    return [it.text for it in await store.read("c") if type(it) is UserMessage]


async def test_it_undoes_the_last_turns_newest_first_on_any_worker(new_store, bank):
    for prompt in "1", "2 look", "clerk", "look", "4":
        await shop(bank, new_store()).run(prompt, conversation="c")
    rewound = await shop(bank, store := new_store()).rewind("c", turns=4)
    assert [it.result for it in rewound.undone] == ["paid 4", "paid 3", "paid 2"]
    assert [bank.charges[key] for key in bank.refunds] == [4, 3, 2]
    assert (rewound.standing, bank.standing, await asked(store)) == ([], [1], ["1"])
    assert await Calls(store).list() == []
    await shop(bank, store).rewind("c")
    assert (bank.standing, await store.read("c")) == ([], [])


@pytest.mark.parametrize("prompt", ["5 ship", "5 mail"])
async def test_what_cannot_be_taken_back_refuses_it_unless_forced(store, bank, prompt):
    agent, name = shop(bank, store), prompt.split()[1]
    await agent.run("1", conversation="c")
    await agent.run(prompt, conversation="c")
    before = await store.read("c")
    with pytest.raises(CannotRewindError, match=name):
        await agent.rewind("c")
    assert (bank.standing, await store.read("c")) == ([1, 5], before)
    rewound = await agent.rewind("c", force=True)
    assert ([it.name for it in rewound.standing], bank.standing) == ([name], [1])
    first, note = await asked(store)
    assert first == "1" and name in note and "still stand" in note and prompt not in note
    await agent.rewind("c")
    assert (await asked(store), bank.standing) == ([note], [])


async def test_an_effect_with_no_rewind_for_or_past_it_stays(store):
    for seconds in None, 0.05:
        bank = Bank(rewind_for=seconds)
        await (agent := shop(bank, store)).run("5", conversation="c")
        await trio.sleep(0.06)
        with pytest.raises(CannotRewindError, match="charge"):
            await agent.rewind("c")
        await agent.recover()
        assert await store.calls(["rewindable"]) == []
        assert len((await agent.rewind("c", force=True)).standing) == 1
        assert bank.standing == [5]


async def test_it_changes_nothing_while_a_call_waits_or_another_turn_has_come(store, bank):
    agent = shop(bank, store)
    first, second = [await agent.run(it, conversation="c") for it in "12"]
    for options in {"last": first.call_id}, {"turns": 3}:
        with pytest.raises(CannotRewindError):
            await agent.rewind("c", force=True, **options)
    with pytest.raises(CallParkedError) as parked:
        await agent.run("wire", conversation="c")
    with pytest.raises(CannotRewindError, match="parked"):
        await agent.rewind("c", force=True)
    await agent.abandon(parked.value.call_id)
    await agent.rewind("c", last=second.call_id)
    assert bank.standing == [1]


async def test_a_failed_undo_keeps_its_turn_until_a_retry_succeeds(store, bank):
    agent = shop(bank, store)
    for prompt in "12":
        await agent.run(prompt, conversation="c")
    bank.down = ["refund"]
    with pytest.raises(CompensationError, match="refund is down"):
        await agent.rewind("c", turns=2)
    history = await store.read("c")
    assert (statuses(history), history[-1].text, bank.standing) == (["undo_failed"], "Done.", [2])
    with pytest.raises(CannotRewindError, match="unsettled"):
        await agent.rewind("c", force=True)
    [record] = await Calls(store).list()
    await agent.retry(record.id)
    assert (await store.read("c"), bank.standing) == ([], [])


@pytest.mark.parametrize("prompt", ["5", "look"])
async def test_its_call_id_then_runs_again_with_new_keys(store, bank, prompt):
    agent = shop(bank, store)
    await agent.run(prompt, conversation="c", call_id="order")
    await agent.rewind("c", last="order")
    assert not (await agent.run(prompt, conversation="c", call_id="order")).replayed
    assert bank.standing == [5] * (prompt == "5")


async def test_each_turn_of_a_transaction_can_be_taken_back_alone(store, bank):
    agent = shop(bank, store)
    async with transaction():
        for prompt in "12":
            await agent.run(prompt, conversation="c")
    await agent.rewind("c")
    assert (bank.standing, await asked(store)) == ([1], ["1"])


async def test_a_turn_from_outside_is_judged_by_its_messages(store, bank):
    for name in "ship", "look":
        said = AssistantMessage([ToolCall("1", name)])
        await store.add("c", [UserMessage(name), said, ToolResultMessage("1", name, "ok")])
    await shop(bank, store).rewind("c")
    with pytest.raises(CannotRewindError, match="ship"):
        await shop(bank, store).rewind("c")


async def test_it_uses_the_dependencies_of_the_turns_own_call(store):
    holds = []

    @tool
    async def hold(context: ToolContext[str]) -> None:
        holds.append(context.dependencies)

    @hold.compensate(rewind_for=60)
    async def release(result, context: ToolContext[str]):
        holds.remove(context.dependencies)

    def agent(**options):
        return Agent(
            ScriptedModel(tool_call("hold"), "Held."), tools=[hold], store=store, **options
        )

    await agent().run("go", conversation="c", dependencies="ann", metadata={"user": "ann"})
    with pytest.raises(CannotRewindError, match="dependencies"):
        await agent(dependencies="bob").rewind("c")
    await agent(dependencies_for=lambda record: record.metadata["user"]).rewind("c")
    assert holds == []


async def test_cancelled_at_any_point_it_has_done_all_or_nothing(autojump_clock):
    async def scenario(point):
        agent = shop(bank := Bank(), None)
        for prompt in "12":
            await agent.run(prompt, conversation="c")
        returned = False
        with point:
            await agent.rewind("c", turns=2)
            returned = True
        state = bank.standing, await asked(agent.store)
        assert state == ([], []) or (state == ([1, 2], ["1", "2"]) and not returned)

    assert await cancellation_sweep(scenario) > 3


async def test_effects_are_undone_newest_first_though_a_parked_turn_is_stored_last(store, bank):
    with pytest.raises(CallParkedError) as parked:
        await shop(bank, store).run("1 wire", conversation="c")
    await shop(bank, store).run("2", conversation="c")
    await shop(bank, store).resume(parked.value.call_id, True)
    await shop(bank, store).rewind("c", turns=2)
    assert [bank.charges[key] for key in bank.refunds] == [9000, 2, 1]


async def test_an_inner_turn_in_another_conversation_stays_and_says_that_it_was_undone(store, bank):
    @tool(read_only=True)
    async def delegate() -> str:
        return (await inner.run("7", conversation="inner")).output

    inner = shop(bank, store)
    agent = bank.agent(tool_call("delegate"), "Done.", tools=[delegate, bank.charge], store=store)
    await agent.run("Go", conversation="c")
    await agent.rewind("c")
    assert (bank.standing, await store.read("c")) == ([], [])
    assert statuses(await store.read("inner")) == ["undone"]


async def test_a_result_that_no_longer_fits_refuses_it_and_changes_nothing(file):
    def selling(kind, value):
        async def sell():
            return value

        async def refund(result) -> None: ...

        sell.__annotations__["return"] = kind
        (seller := tool(sell)).compensate(refund, rewind_for=60)
        return Agent(ScriptedModel(tool_call("sell"), "Sold."), tools=[seller], store=store)

    async with file.store() as store:
        await selling(str, "r1").run("Go", conversation="c", call_id="id")
        with pytest.raises(CannotRewindError, match="do not fit"):
            await selling(int, 1).rewind("c")
        assert (await Calls(store).get("id")).state == "committed"


async def test_an_id_shows_and_obeys_the_rewind_that_has_not_finished(store, bank):
    agent, bank.down = shop(bank, store), ["refund"]
    await agent.run("5", conversation="c", call_id="id")
    with pytest.raises(CompensationError):
        await agent.rewind("c")
    assert (await Calls(store).get("id")).state == "unsettled"
    with pytest.raises(UsageError, match="unsettled"):
        await agent.run("5", conversation="c", call_id="id")
    assert bank.standing == [5]
