"""A worker that leaves just as it has claimed a call undoes nothing that was to stand."""

import pytest
import trio

from tests.support.bank import APPROVAL, Bank, charging, mailing
from trio_agents import CallParkedError, Calls, Limits, OnCommitError
from trio_agents.stores import SQLiteStore


class Leaving(SQLiteStore):
    """It cancels its scope at each claim."""

    def __init__(self, file):
        super().__init__(file.address)
        self.scope = trio.CancelScope()

    async def claim(self, lease, header, /):
        claimed = await super().claim(lease, header)
        self.scope.cancel()
        with trio.CancelScope(shield=True):
            await trio.testing.wait_all_tasks_blocked()
        return claimed


@pytest.mark.parametrize("how", ["recover", "retry", "run"])
async def test_a_committed_call_stays_committed(file, how):
    rounds = ([charging(5), mailing("ann")], "Paid.")
    bank = Bank(idempotent=how != "retry")
    bank.down = ["mail ann"] * 1000
    async with file.store() as store:
        with pytest.raises(OnCommitError):
            await bank.agent(*rounds, store=store, limits=Limits(undo_timeout=0.01)).run(
                "Pay", call_id="id"
            )
    bank.down = []
    async with Leaving(file) as store:
        agent = bank.agent(*rounds, store=store)
        with store.scope:
            await {
                "recover": agent.recover,
                "retry": lambda: agent.retry("id"),
                "run": lambda: agent.run("Pay", call_id="id"),
            }[how]()
        assert store.scope.cancelled_caught
    async with file.store() as store:
        record = await bank.agent(*rounds, store=store).retry("id")
    assert (record.state, bank.standing, bank.mails) == ("committed", [5], ["ann"])


async def test_a_background_call_is_left_for_the_next_worker(file, bank):
    rounds = charging(5), APPROVAL, "Paid."
    async with file.store() as store:
        with pytest.raises(CallParkedError):
            await bank.agent(*rounds, store=store).run("Pay", call_id="id")
        await Calls(store).decide("id", True)
    async with Leaving(file) as store:
        with store.scope:
            async with bank.agent(*rounds, store=store).background():
                await trio.sleep_forever()
    async with file.store() as store, bank.agent(*rounds, store=store).background() as runner:
        assert (await (await runner.attach("id")).result()).output == "Paid."
    assert bank.standing == [5, 9000]
