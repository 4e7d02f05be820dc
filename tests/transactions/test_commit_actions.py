"""A commit action runs if and only if its call has committed."""

import pytest
import trio

from tests.support.bank import Bank, charging, mailing
from tests.support.trips import MODES, statuses
from trio_agents import (
    Agent,
    Calls,
    Limits,
    Listener,
    ModelError,
    OnCommitError,
    ToolContext,
    outcome_of,
    tool,
)
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call


@pytest.mark.parametrize("mode", MODES)
async def test_they_run_in_order_after_the_commit_and_before_the_success(store, mode):
    seen = []

    @tool
    def mail(to: str, context: ToolContext, cc: str = "boss") -> str:
        context.remember_from_thread({"draft": to})
        return context.idempotency_key

    @mail.on_commit
    async def send(result, to, cc, context: ToolContext):
        stored = (await store.read("c"))[-1].text
        seen.append((to, cc, context.remembered, result == context.idempotency_key, stored))

    agent = Agent(ScriptedModel(mailing("ann"), mailing("bob"), "Sent."), tools=[mail], store=store)
    await mode(agent, "Write", [], conversation="c")
    assert seen == [(to, "boss", {"draft": to}, True, "Sent.") for to in ("ann", "bob")]
    assert await Calls(store).list() == []


async def test_an_undone_call_never_runs_them_and_history_says_so(store, bank):
    inner = bank.agent(mailing("bob"), "Sent.").as_tool("clerk")
    rounds = [mailing("ann"), tool_call("clerk", task="Write")], ModelError("down")
    agent = bank.agent(*rounds, tools=[bank.mail, inner], store=store)
    with pytest.raises(ModelError):
        await agent.run("Write", conversation="c")
    await agent.recover()
    assert (bank.mails, statuses(await store.read("c"))) == ([], ["undone", "undone"])


async def test_a_sub_agents_wait_for_the_outermost_commit_and_go_if_its_tool_fails(store, bank):
    async def clerk(to: str) -> str:
        await bank.agent(mailing(to), "Sent.").run("Write")
        assert not bank.mails
        return str(1 // (to == "ann"))

    rounds = [tool_call("clerk", to="ann"), tool_call("clerk", to="bob")], "Done."
    await bank.agent(*rounds, tools=[clerk], store=store, on_tool_error=lambda *_: "no").run("go")
    assert bank.mails == ["ann"]


@pytest.mark.parametrize("mode", MODES)
async def test_one_that_fails_is_named_and_the_call_has_committed(store, bank, mode):
    bank.down = ["mail bob"] * 2
    agent = bank.agent([charging(5), *map(mailing, ("ann", "bob", "cat"))], "Sent.", store=store)
    with pytest.raises(OnCommitError, match="mail bob is down") as caught:
        await mode(agent, "go", [], conversation="c", call_id="id")
    assert (caught.value.result.output, outcome_of(caught.value).committed) == ("Sent.", True)
    assert [it.call.arguments for it in caught.value.effects] == [{"to": "bob"}]
    assert (bank.standing, bank.mails) == ([5], ["ann", "cat"])

    [record] = (await agent.recover()).unsettled
    assert (record.state, [it.state for it in record.unsettled]) == ("committed", ["action_failed"])
    assert [it.id for it in await Calls(store).list("unsettled")] == ["id"]
    with pytest.raises(OnCommitError):
        await agent.run("go", conversation="c", call_id="id")
    assert bank.down == ["mail bob"], "it was repeated though nobody asked"
    with pytest.raises(OnCommitError):
        await agent.retry("id")
    assert not (await agent.retry("id", by="ops")).unsettled
    assert (bank.mails, await Calls(store).list()) == (["ann", "cat", "bob"], [])
    assert (await agent.run("go", conversation="c", call_id="id")).replayed


async def test_one_that_failed_can_be_resolved_by_hand(store, bank):
    bank.down = ["mail ann"]
    with pytest.raises(OnCommitError):
        await bank.agent(mailing("ann"), "Sent.", store=store).run("go")
    [record] = await Calls(store).list()
    await Calls(store).resolve(record.id)
    assert (await Calls(store).list(), bank.mails) == ([], [])


async def test_an_idempotent_one_is_retried_with_backoff_and_then_by_recovery(autojump_clock):
    bank = Bank(idempotent=True)
    bank.down = ["mail ann"] * 3
    agent = bank.agent(mailing("ann"), "Sent.", limits=Limits(undo_timeout=2))
    await agent.run("go")
    assert (bank.mails, round(trio.current_time(), 3)) == (["ann"], 0.7)
    bank.down = ["mail ann"] * 6
    with pytest.raises(OnCommitError):
        await agent.run("go")
    assert len((await agent.recover()).unsettled) == 1
    assert len((await agent.recover()).completed) == 1
    assert bank.mails == ["ann", "ann"]


async def test_it_is_shielded_and_has_a_time_limit(autojump_clock):
    @tool
    async def mail(to: str) -> None: ...

    @mail.on_commit
    async def send(result, to):
        scope.cancel()
        await trio.sleep(int(to))

    with trio.CancelScope() as scope:
        await Agent(ScriptedModel(mailing("5"), "Sent."), tools=[mail]).run("go")
        assert trio.current_time() == 5
    with pytest.raises(OnCommitError, match="did not finish in 30 s"), trio.CancelScope() as scope:
        await Agent(ScriptedModel(mailing("99"), "Sent."), tools=[mail]).run("go")


async def test_listeners_hear_of_an_inner_commit_last_and_of_a_replay_as_such(store, bank):
    heard = []

    class Heard(Listener):
        def on_provisional(self, invocation, result):
            heard.append(f"{invocation.name} returned")

        def on_action_end(self, invocation, call, error):
            heard.append(call.name)

        def on_call_end(self, invocation, result):
            heard.append((invocation.name, result and result.replayed))

    inner = bank.agent(mailing("ann"), "Sent.", name="clerk").as_tool()
    agent = bank.agent(
        tool_call("clerk", task="x"), "Done.", tools=[inner], store=store, listeners=[Heard()]
    )
    for _ in range(2):
        await agent.run("go", call_id="id")
    assert heard == ["clerk returned", "mail", ("clerk", False), ("shop", False), ("shop", True)]


@pytest.mark.parametrize("mode", MODES)
async def test_cancelled_at_any_point_it_runs_if_and_only_if_the_call_returned(
    autojump_clock, mode
):
    async def scenario(point):
        bank, returned = Bank(), False
        inner = bank.agent(mailing("bob"), "Sent.").as_tool("clerk")
        rounds = [mailing("ann"), charging(5), Pause(1)], tool_call("clerk", task="x"), "Done."
        with point:
            await mode(bank.agent(*rounds, tools=[*bank.tools, inner]), "go", [])
            returned = True
        assert (bank.mails, bank.standing) == ((["ann", "bob"], [5]) if returned else ([], []))

    assert await cancellation_sweep(scenario) > 30
