"""Several calls and tools as one operation."""

from decimal import Decimal

import pytest
import trio

from tests.support.bank import APPROVAL, Bank, charging, mailing
from tests.support.trips import statuses
from trio_agents import (
    Calls,
    CallStoppedError,
    CompensationError,
    DefinitionError,
    Edit,
    ModelError,
    OnCommitError,
    ToolArgumentsError,
    ToolDeniedError,
    UsageError,
    outcome_of,
    tool,
    transaction,
)
from trio_agents.testing import cancellation_sweep


async def test_a_clean_exit_commits_all_of_it_at_once(store, bank):
    agent = bank.agent([charging(5), mailing("ann")], "Paid.", store=store)
    async with transaction() as tx:
        assert await tx.run(bank.charge, cents=1) == "paid 1"
        for conversation in "cdc":
            await agent.run("Pay", conversation=conversation)
        assert (await store.read("c"), bank.mails, tx.committed) == ([], [], False)
    assert (bank.standing, bank.mails, tx.committed) == ([1, 5, 5, 5], ["ann"] * 3, True)
    assert [len(await store.read(it)) for it in "cd"] == [10, 5]
    assert len(agent.model.requests[-1].messages) == 9, "it did not see its own earlier turn"


async def test_any_other_exit_undoes_all_of_it_newest_first(store, bank):
    with pytest.raises(KeyError) as caught:
        async with transaction() as tx:
            await bank.agent([charging(5), mailing("ann")], "Paid.", store=store).run(
                "Pay", conversation="c"
            )
            await tx.run(bank.charge, cents=7)
            raise KeyError("ours")
    assert ([bank.charges[key] for key in bank.refunds], bank.mails) == ([7, 5], [])
    assert statuses(await store.read("c")) == ["undone", "undone"]
    assert len(outcome_of(caught.value).undone) == 3


async def test_a_failure_that_the_block_catches_undoes_only_itself(bank):
    async with transaction() as tx:
        await tx.run(bank.charge, cents=1)
        with pytest.raises(ModelError):
            await bank.agent(charging(5), ModelError("down")).run("Pay")
        with pytest.raises(ToolArgumentsError):
            await tx.run(bank.charge, euros=1)
        with pytest.raises(KeyError):
            async with transaction() as inner:
                await inner.run(bank.charge, cents=2)
                raise KeyError
    assert bank.standing == [1]


async def test_doubt_fails_it_whatever_the_block_catches(bank):
    with pytest.raises(CompensationError, match="in doubt"):
        async with transaction() as tx:
            await tx.run(bank.charge, cents=1)
            bank.down = ["charge"]
            with pytest.raises(CompensationError):
                await tx.run(bank.charge, cents=2)
            with pytest.raises(CallStoppedError):
                await bank.agent(charging(3), "Paid.").run("Pay")
            with pytest.raises(CallStoppedError):
                await tx.run(bank.charge, cents=4)
    assert bank.standing == [2]


async def test_it_obeys_approval_and_cannot_park(store, bank):
    async def approver(request):
        return Edit({"cents": 10}) if request.call.arguments["cents"] < 1000 else False

    async with transaction(approver=approver) as tx:
        assert await tx.run(bank.wire, cents=99) == "paid 10"
        with pytest.raises(ToolDeniedError):
            await tx.run(bank.wire, cents=5000)
    with pytest.raises(DefinitionError, match="approver"):
        async with transaction() as tx:
            await tx.run(bank.wire, cents=1)
    with pytest.raises(UsageError, match="cannot park"):
        async with transaction():
            await bank.agent(charging(5), APPROVAL, store=store).run("Pay")
    assert (bank.standing, await Calls(store).list()) == ([10], [])


async def test_a_tool_gets_its_arguments_as_they_were_given():
    @tool
    def pay(amount: Decimal, tags: set[str]) -> tuple:
        return amount, tags

    async with transaction() as tx:
        assert await tx.run(pay, amount=Decimal("1.10"), tags={"a"}) == (Decimal("1.10"), {"a"})


async def test_a_failed_commit_action_is_raised_by_its_exit(store, bank):
    bank.down = ["mail ann"]
    with pytest.raises(OnCommitError):
        async with transaction(store=store) as tx:
            await tx.run(bank.mail, to="ann")
    await bank.agent(store=store).retry(tx.id)
    assert (tx.committed, bank.mails) == (True, ["ann"])


@pytest.mark.parametrize("named", [True, False])
async def test_a_crash_in_the_block_is_undone_by_recovery(place, bank, named):
    dying = place.store()
    with pytest.raises(CompensationError):
        async with transaction(store=dying if named else None) as tx:
            await tx.run(bank.charge, cents=1)
            await bank.agent(charging(5), "Paid.", store=dying).run("Pay", conversation="c")
            await dying.aclose()
    async with place.store() as store:
        assert (bank.standing, len((await bank.agent(store=store).recover()).undone)) == ([1, 5], 1)
        assert (bank.standing, statuses(await store.read("c"))) == ([], ["undone"])


async def test_cancelled_at_any_point_it_is_all_or_nothing(autojump_clock):
    async def scenario(point):
        bank, returned = Bank(), False
        agent = bank.agent([charging(5), mailing("ann")], "Paid.")
        with point:
            async with transaction() as tx, trio.open_nursery() as nursery:
                nursery.start_soon(lambda: tx.run(bank.charge, cents=1))
                await agent.run("Pay", conversation="c")
            returned = True
        assert (bank.standing, bank.mails) == (([1, 5], ["ann"]) if returned else ([], []))
        assert ("ok" in statuses(await agent.store.read("c"))) == returned

    assert await cancellation_sweep(scenario) > 20


async def test_history_is_corrected_when_a_blocks_undo_succeeds_later(store, bank):
    agent, bank.down = bank.agent(charging(5), "Paid.", store=store), ["refund"]
    with pytest.raises(CompensationError) as caught:
        async with transaction(store=store):
            await agent.run("Pay", conversation="c")
            raise LookupError
    await agent.retry(caught.value.call_id)
    assert statuses(await store.read("c")) == ["undone"]
