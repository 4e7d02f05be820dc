"""The activities' bodies, cancelled at every point. They need no server."""

import pytest

from tests.support.bank import APPROVAL, Bank, charging, mailing
from tests.support.trips import assert_valid
from trio_agents import Calls
from trio_agents.testing import cancellation_sweep

pytest.importorskip("temporalio")

from trio_agents.temporal import AgentTask
from trio_agents.temporal._activities import Activities
from trio_agents.temporal._payloads import Order


@pytest.mark.parametrize(
    ("place", "phase"),
    [("sqlite", "parking"), ("postgres", "approving"), ("sqlite", "abandoning")],
    indirect=["place"],
)
async def test_a_cancelled_activity_and_the_abandoning_after_it_leave_all_or_nothing(place, phase):
    async def scenario(point):
        bank, id, outcome = Bank(), f"id{point.step}", None
        agent = bank.agent([charging(1), mailing("ada")], APPROVAL, "Done.", store=store)
        activities, task = Activities([agent], {}), AgentTask("shop", "go", conversation=id)
        order = Order(task, id)
        if phase != "parking":
            parked = await activities.run(order)
            order = Order(task, id, {parked.awaiting[0].id: True}, parked.parked_at)
        with point:
            outcome = await (activities.abandon if phase == "abandoning" else activities.run)(order)
        committed, record = bool(outcome and outcome.reply), await Calls(store).get(id)
        state = record.state if record else "undone"
        assert state in (["committed"] if committed else ["undone", "parked"])
        assert bank.standing == {"undone": [], "parked": [1], "committed": [1, 9000]}[state]
        # The workflow does this after any activity that did not reply.
        assert (await activities.abandon(order)).reply == (outcome and outcome.reply)
        assert (bank.standing, bank.mails) == ([1, 9000] * committed, ["ada"] * committed)
        assert len(bank.refunds) == len(set(bank.refunds))
        assert_valid(await store.read(id))

    async with place.store() as store:
        assert await cancellation_sweep(scenario) > 10
    assert place.open_rows() == 0
