"""Deleting a conversation also ends and forgets its calls."""

import pytest

from tests.support.parking import parking_agent
from tests.support.shop import parked_shop
from tests.support.world import booking, by_round, die_during
from trio_agents import Agent, Allow, CallParkedError, Calls, CallStoppedError
from trio_agents.testing import Pause


async def test_deleting_a_conversation_has_its_parked_call_undone_and_forgotten(place):
    async with place.store() as store:
        shop = await parked_shop(store)
        await store.delete("c")
        with pytest.raises(CallStoppedError):
            await shop.agent.resume("id", Allow())
        assert await store.read("c") == []
    assert (shop.paid, shop.ledger.undone, place.open_rows()) == ([], ["b", "a"], 0)


async def test_a_parked_call_with_nothing_to_undo_goes_with_its_conversation(place):
    async with place.store() as store:
        agent = parking_agent(store)
        for id in ("c", "other"):
            with pytest.raises(CallParkedError):
                await agent.run(f"the secret of {id}", conversation=id, call_id=id)
        await store.delete("c")
        assert [record.id for record in await Calls(store).list()] == ["other"]
    assert "secret of c" not in str(place.sql("SELECT data FROM trio_agents_facts"))


async def test_deleting_forgets_a_dead_calls_turn_and_leaves_a_live_call_alone(place, world):
    dying = Agent(by_round(booking("a"), Pause(1000)), tools=[world.book], store=place.store())
    async with place.store() as store:
        async with die_during(dying, conversation="c"):
            for it in (store, dying.store):
                await it.delete("c")
            assert [record.state for record in await Calls(store).list()] == ["running"]
        await store.delete("c")
        assert len((await world.trip(store).recover()).undone) == 1
        assert (await store.read("c"), world.standing) == ([], [])
