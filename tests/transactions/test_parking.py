"""A parked call is whole: in sub-agents, in its conversation, on record, and across deploys."""

from dataclasses import make_dataclass

import pytest
import trio

from tests.support.bank import APPROVAL, Bank, ask_later, charging, eventually
from tests.support.trips import MODES, assert_valid, statuses
from tests.support.world import by_round
from trio_agents import (
    Agent,
    Allow,
    Answer,
    CallParkedError,
    Calls,
    CompensationError,
    Deny,
    Edit,
    Listener,
    Park,
    ToolCall,
    ToolContext,
    ToolSpec,
    UsageError,
    UserMessage,
    tool,
    transaction,
)
from trio_agents.stores import MemoryStore
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call


async def parked(call):
    with pytest.raises(CallParkedError) as caught:
        await call
    return caught.value


def desk(bank, store, **options):
    """Two clerks each charge, and then need an approval."""
    clerks = [
        bank.agent(charging(cents), APPROVAL, "Wired.", name=name, **options).as_tool()
        for name, cents in (("ann", 1), ("bob", 2))
    ]
    rounds = [tool_call(it.name, task="Pay") for it in clerks], "Done."
    return bank.agent(*rounds, tools=clerks, store=store)


@pytest.mark.parametrize("mode", MODES)
async def test_a_sub_agents_approval_parks_the_outermost_call(new_store, bank, mode):
    error = await parked(mode(desk(bank, new_store()), "go", [], conversation="c", call_id="id"))
    first, second = error.tool_calls
    assert (error.call_id, first.name, bank.standing) == ("id", "wire", [1, 2])
    assert statuses(await new_store().read("c")) == ["waiting", "waiting"]
    again = await parked(desk(bank, new_store()).resume("id", {first.id: Edit({"cents": 30})}))
    assert (again.tool_calls, bank.standing) == ((second,), [1, 2, 30])
    result = await desk(bank, new_store()).resume("id", Deny())
    assert (bank.standing, len(bank.charges)) == ([1, 2, 30], 3)
    assert (statuses(result.messages), await new_store().read("c")) == (
        ["ok"] * 2,
        [*result.messages],
    )


async def test_abandoning_it_undoes_what_the_sub_agents_did(store, bank):
    error = await parked(desk(bank, store).run("go", conversation="c"))
    assert (await desk(bank, store).abandon(error.call_id)).state == "undone"
    assert (bank.standing, statuses(await store.read("c"))) == ([], ["undone"] * 2)


async def test_a_durable_sub_agent_parks_a_call_that_is_kept_in_memory(file, bank):
    async with file.store() as inner_store:
        agent = bank.agent(
            tool_call("clerk", task="Pay"),
            "Done.",
            tools=[bank.agent(charging(1), APPROVAL, "Wired.", store=inner_store).as_tool("clerk")],
        )
        error = await parked(agent.run("go", conversation="c"))
        assert [it.state for it in await Calls(inner_store).list()] == ["running"]
        await agent.resume(error.call_id, Allow())
        assert (bank.standing, await Calls(inner_store).list()) == ([1, 9000], [])
        assert statuses(await agent.store.read("c")) == ["ok"]


@pytest.mark.parametrize("idempotent", [True, False])
async def test_a_tool_of_ones_own_runs_again_only_if_it_is_idempotent(store, bank, idempotent):
    @tool(idempotent=idempotent)
    async def both() -> str:
        await bank.agent(charging(1), "Paid.").run("First")
        return (await bank.agent(APPROVAL, "Wired.").run("Second")).output

    agent = bank.agent(tool_call("both"), "Done.", tools=[both], store=store)
    if idempotent:
        result = await agent.resume((await parked(agent.run("go"))).call_id, Allow())
        assert (result.tool_executions[0].result, len(bank.charges)) == ("Wired.", 2)
    else:
        with pytest.raises(UsageError, match="would run twice"):
            await agent.run("go")
    assert bank.standing == [1, 9000] * idempotent


async def test_a_new_turn_is_told_what_stands_and_what_waits(store, bank):
    agent = bank.agent(charging(5), APPROVAL, "Wired.", store=store)
    error = await parked(agent.run("Pay", conversation="c"))
    await agent.run("Well?", conversation="c", model=(model := ScriptedModel("It waits.")))
    shown = model.requests[0].messages
    assert_valid(shown)
    assert statuses(shown) == ["ok", "waiting"] and "for approval" in shown[-2].text
    await agent.resume(error.call_id, Allow())
    history = await store.read("c")
    assert [it.text for it in history if type(it) is UserMessage] == ["Well?", "Pay"]
    assert statuses(history) == ["ok", "ok"]


async def test_its_record_has_all_that_an_approver_needs(store, bank):
    async def ask_finance(request):
        return Park(approver="finance")

    agent, calls = bank.agent(APPROVAL, "Wired.", store=store, approver=ask_finance), Calls(store)
    for id in "ab":
        await parked(agent.run(f"Pay {id}", call_id=id, metadata={"user": id}))
    [waiting] = (await calls.get("a")).waiting
    assert (waiting.call.arguments, waiting.approver) == ({"cents": 9000}, "finance")
    await calls.decide("b", Allow(), by="boss")
    [record] = await calls.list("decided")
    assert (record.prompt, record.metadata, record.expires) == ("Pay b", {"user": "b"}, None)
    assert [(it.decision, it.decided_by) for it in record.tools] == [("allow", "boss")]
    assert [len(await calls.list(it)) for it in ("parked", "running", "committed")] == [2, 0, 0]


async def test_a_worker_goes_on_with_a_decided_call_that_would_have_expired(new_store, nursery):
    async def briefly(request):
        return Park(expires_in=0.3)

    bank, calls = Bank(), Calls(new_store())
    agent = bank.agent(APPROVAL, "Wired.", store=new_store(), approver=briefly)
    await parked(agent.run("Pay", call_id="id"))
    await calls.decide("id", Allow())
    await trio.sleep(0.3)
    assert not (await agent.recover()).undone
    nursery.start_soon(lambda: agent.keep_recovering(every=0.01))
    await eventually(lambda: calls.list("committed"))
    nursery.cancel_scope.cancel()
    assert bank.standing == [9000]


async def test_no_worker_goes_on_with_one_whose_options_it_lacks(bank, autojump_clock, caplog):
    agent = bank.agent(APPROVAL, "7")
    await parked(agent.run("Pay", call_id="id", output=int))
    await Calls(agent.store).decide("id", Allow())
    with trio.move_on_after(20):
        await agent.keep_recovering()
    assert (bank.standing, caplog.text.count("cannot go on by itself")) == ([], 1)
    assert (await agent.resume("id", output=int)).output == 7


async def test_an_external_tool_parks_until_it_is_answered(new_store):
    @tool(external=True)
    async def locate(precise: bool) -> dict:
        raise AssertionError("its body ran")

    def agent():
        rounds = [tool_call("locate", precise=True), tool_call("pick")], "Here."
        return Agent(by_round(*rounds), tools=[locate], store=new_store())

    extra = [ToolSpec("pick", "Pick a file.", {"type": "object"}), ToolSpec("locate", "", {})]
    error = await parked(agent().run("Where?", external_tools=extra))
    id, (here, pick) = error.call_id, error.tool_calls
    for wrong in Allow(), Answer(1), {here.id: Allow()}:
        with pytest.raises(UsageError, match=r"awaits Answer|each by its id"):
            await agent().resume(id, wrong)
    result = await agent().resume(id, {here.id: Answer({"city": "Ulm"}), pick.id: Deny("No file.")})
    assert [it.result for it in result.tool_executions] == [{"city": "Ulm"}, None]
    assert [it.text[-14:] for it in result.messages[2:4]] == ['{"city":"Ulm"}', " run. No file."]


async def test_a_predicate_may_take_the_context():
    @tool(approval=lambda arguments, context: arguments["cents"] > context.dependencies)
    async def wire(cents: int) -> None: ...

    agent = Agent(by_round(APPROVAL, "Wired."), tools=[wire], approver=ask_later)
    assert (await agent.run("go", dependencies=10_000)).output == "Wired."
    await parked(agent.run("go", dependencies=10))


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("change", ["tool", "argument", "field"])
async def test_after_a_deploy_it_waits_is_counted_and_goes_on_when_the_code_is_back(
    file, change, inner
):
    paid, alerts = [], []

    class Alerts(Listener):
        def on_error(self, invocation, error):
            if isinstance(error, CompensationError):
                alerts.extend(it.call.name for it in error.effects)

    def deploy(store, change=None):
        order = make_dataclass("Order", [("sum" if change == "field" else "cents", int)])

        async def pay(order: order) -> None:
            paid.append(order.cents)

        async def pay_other(it: order) -> None: ...

        function, name = (
            pay_other if change == "argument" else pay,
            "new" if change == "tool" else "pay",
        )
        rounds = tool_call("pay", order={"cents": 5}), "Paid."
        options = {"store": store, "approver": ask_later, "listeners": [Alerts()]}
        agent = Agent(
            by_round(*rounds), tools=[tool(function, name=name, approval=True)], name="a", **options
        )
        outer = by_round(tool_call("a", task="Pay"), "Paid.")
        return Agent(outer, tools=[agent.as_tool()], **options) if inner else agent

    async with file.store() as store:
        await parked(deploy(store).run("go", call_id="id"))
        with pytest.raises(UsageError, match="stays as it is"):
            await deploy(store, change).resume("id", Allow())
        for _ in range(2):
            assert len((await deploy(store, change).recover()).unsettled) == 1
        assert alerts == ["pay"]
        await deploy(store).resume("id", Allow())
    assert paid == [5]


async def test_resuming_without_its_dependencies_leaves_it_as_it_was(store):
    got = []

    @tool(approval=True)
    async def wire(cents: int, context: ToolContext) -> None:
        got.append(context.dependencies)

    options = {"tools": [wire], "store": store, "approver": ask_later, "dependencies": "shared"}
    agent = Agent(by_round(APPROVAL, "Wired."), **options)
    await parked(agent.run("go", call_id="own"))
    await parked(agent.run("go", call_id="ann", dependencies="ann"))
    with pytest.raises(UsageError, match="needs the dependencies"):
        await agent.resume("ann", Allow())
    assert (await Calls(store).get("ann")).waiting
    await agent.resume("ann", Allow(), dependencies="ann")
    await agent.resume("own", Allow())
    assert got == ["ann", "shared"]


async def test_a_memory_store_evicts_finished_calls_and_never_an_open_one(bank):
    store = MemoryStore(max_finished=2)
    agent = bank.agent(APPROVAL, "Wired.", store=store)
    await parked(agent.run("go", call_id="open"))
    for id in "abcd":
        await agent.run("go", call_id=id, model=ScriptedModel("Hello."))
    assert [it.id for it in await Calls(store).list("committed")] == ["c", "d"]
    assert (await agent.resume("open", Allow())).output == "Wired."


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelled_at_any_point_of_parking_or_resuming(autojump_clock, streamed):
    async def scenario(point):
        agent, result = desk(bank := Bank(), None), None
        with point:
            try:
                await agent.run("go", call_id="id", conversation="c")
            except CallParkedError:
                if streamed:
                    async with agent.resume_stream("id", Allow()) as events:
                        result = [event async for event in events][-1].result
                else:
                    result = await agent.resume("id", Allow())
        record = await Calls(agent.store).get("id")
        expected = {"committed": [1, 2, 9000, 9000], "parked": [1, 2], "undone": []}
        assert bank.standing == expected[record.state if record else "undone"]
        assert (result is not None) == (record is not None and record.state == "committed")
        assert_valid(await agent.store.read("c"))

    assert await cancellation_sweep(scenario) > 50


@pytest.mark.parametrize("goes_on", [True, False])
async def test_what_a_tool_did_through_tools_that_no_agent_has_outlasts_parking(store, goes_on):
    bank, till = Bank(), []

    @tool
    async def ring_up(cents: int) -> None:
        till.append(cents)

    @ring_up.compensate
    async def void(result, cents: int, context: ToolContext[list]) -> None:
        context.dependencies.remove(cents)

    async def check_out() -> str:
        async with transaction(dependencies=till) as tx:
            await tx.run(ring_up, cents=5)
            return await tx.run(bank.mail, to="ann")

    tools = [check_out, bank.wire]
    agent = bank.agent(tool_call("check_out"), APPROVAL, "Paid.", tools=tools, store=store)
    with pytest.raises(CallParkedError):
        await agent.run("Pay", call_id="id")
    await (agent.resume("id", True) if goes_on else agent.abandon("id"))
    assert (till, bank.mails) == (([5], ["ann"]) if goes_on else ([], []))


async def test_a_decision_that_cannot_be_used_leaves_the_call_waiting(store, bank, caplog):
    agent = bank.agent(charging(5), APPROVAL, "Paid.", store=store)
    with pytest.raises(CallParkedError):
        await agent.run("Pay", call_id="id")
    with pytest.raises(UsageError, match="edit does not fit"):
        await agent.resume("id", Edit({"cents": "many"}))
    with pytest.raises(UsageError, match="answer cannot"):
        await agent.resume("id", Answer(object()))
    await Calls(store).decide("id", Edit({"cents": "many"}))
    with pytest.raises(CallParkedError):
        await agent.resume("id")
    assert len((await Calls(store).get("id")).waiting) == 1
    await agent.resume("id", Edit({"cents": 7}))
    assert bank.standing == [5, 7]


@pytest.mark.parametrize("by_id", [False, True])
async def test_a_double_click_does_not_approve_the_next_tool_too(store, bank, by_id):
    wires = [ToolCall("same", "wire", {"cents": cents}) for cents in (6, 1000)]
    agent = bank.agent(*wires, "Paid.", store=store)
    with pytest.raises(CallParkedError):
        await agent.run("Pay", call_id="id")

    async def click():
        with pytest.raises(CallParkedError):
            await agent.resume("id", {"same": True} if by_id else True)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(click)
        nursery.start_soon(click)
    assert bank.standing == [6]
