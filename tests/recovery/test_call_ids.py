"""A `call_id` is run once, and then gives its stored result."""

import enum

import pytest
import trio

from tests.support.trips import by_text
from tests.support.world import Booking, booking, by_round
from trio_agents import Agent, Calls, OutputError, Usage, UsageError
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def test_after_a_commit_the_same_id_gives_the_stored_result(place, world):
    model = by_round(booking("a"), [Usage(3, 4), '{"item": "a", "day": "2030-01-02"}'])
    results = []

    async def ask():
        async with place.store() as store:
            agent = Agent(model, tools=[world.book], store=store)
            results.append(await agent.run("go", output=Booking, conversation="c", call_id="id"))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        nursery.start_soon(ask)
    await ask()
    assert results[0] == results[1] == results[2]
    assert sorted(it.replayed for it in results) == [False, True, True]
    assert (len(model.requests), len(world.lines("book")), results[2].usage) == (2, 1, Usage(3, 4))
    assert place.sql("SELECT count(*) FROM trio_agents_history") == [(1,)]


async def test_an_id_belongs_to_one_prompt_conversation_and_agent(file, world):
    async with file.store() as store:
        agent, received = world.trip(store), []
        await agent.run("go", conversation="c", call_id="id")
        await by_text(agent, "go", received, conversation="c", call_id="id")
        assert received == ["Done."]
        for prompt, conversation in [("stop", "c"), ("go", "d"), ("go", None)]:
            with pytest.raises(UsageError, match="another prompt or conversation"):
                await agent.run(prompt, conversation=conversation, call_id="id")
        with pytest.raises(UsageError, match="belongs to the agent"):
            await world.trip(store, name="other").run("go", conversation="c", call_id="id")
        await store.delete("c")
        with pytest.raises(UsageError, match="deleted with its conversation"):
            await agent.run("go", conversation="c", call_id="id")
    assert len(world.lines("book")) == 3


async def test_an_answer_that_was_stopped_and_kept_is_given_again_as_it_was(file):
    async with file.store() as store:
        agent = Agent(ScriptedModel(["Half", Pause(1000)]), store=store)
        async with agent.stream_text("go", call_id="id") as pieces:
            async for _ in pieces:
                await pieces.finish()
        again = await agent.run("go", call_id="id", output=int)
    assert (again.output, again.finish_reason) == ("Half", "interrupted")


async def test_what_cannot_be_done_with_an_id_is_named(file):
    async with file.store() as store:
        agent = Agent(ScriptedModel("hi"), store=store)
        assert await agent.abandon("absent") is None
        with pytest.raises(UsageError, match="no call 'absent'"):
            await agent.resume("absent")
        with pytest.raises(UsageError, match="no call 'absent'"):
            await Calls(store).resolve("absent")
        await agent.run("go", call_id="id")
        assert (await agent.abandon("id")).state == "committed"
        with pytest.raises(OutputError, match="of the stored call"):
            await agent.run("go", call_id="id", output=int)

        async def inside() -> str:
            return (await agent.resume("id")).output

        with pytest.raises(UsageError, match="inside another call"):
            await Agent(ScriptedModel(tool_call("inside")), tools=[inside]).run("go")


@pytest.mark.parametrize("resumes", [False, True])
async def test_a_record_that_is_pruned_as_its_id_is_used_again(file, resumes):
    async def pruned_meanwhile(ids):
        if looks.pop():
            file.sql("DELETE FROM trio_agents_headers")
        return await look(ids)

    async with file.store() as store:
        agent, looks = Agent(ScriptedModel("one", "two"), store=store), [True] + [False] * resumes
        await agent.run("go", call_id="id")
        look, store.load = store.load, pruned_meanwhile
        if resumes:
            with pytest.raises(UsageError, match="no call 'id'"):
                await agent.resume("id")
        else:
            assert (await agent.run("go", call_id="id")).output == "two"


async def test_finished_calls_are_pruned(place, world):
    async with place.store(keep_results_for=0) as store:
        await world.trip(store).run("go", call_id="id")
        await world.trip(store).run("go")
    assert (place.sql("SELECT id FROM trio_agents_headers"), place.open_rows()) == ([("id",)], 0)
    async with place.store() as store:
        await world.trip(store).recover()
    assert place.sql("SELECT id FROM trio_agents_headers") == []


@pytest.mark.parametrize("name", ["call_id", "conversation"])
async def test_an_id_that_cannot_be_stored_is_refused_before_any_record_is_made(file, name):
    async with file.store() as store:
        with pytest.raises(UsageError, match="no NUL"):
            await Agent(ScriptedModel("hi"), store=store).run("go", **{"call_id": "id", name: "\0"})
    assert file.sql("SELECT id FROM trio_agents_headers") == []


async def test_an_id_that_is_a_member_of_a_text_enum_counts_as_its_value(place, world):
    ids = enum.Enum("Ids", {"ORDER": "order", "DESK": "desk"}, type=str)
    async with place.store() as store:
        result = await world.trip(store).run("go", call_id=ids.ORDER, conversation=ids.DESK)
        assert await store.read("desk") == list(result.messages)
        assert (await world.trip(store).run("go", call_id="order", conversation="desk")).replayed
    assert world.keys()[-1] == "order:1:2.0"


async def test_another_tenants_metadata_does_not_get_the_stored_result(store):
    agent = Agent(ScriptedModel("Paid."), store=store)
    await agent.run("Pay", call_id="17", metadata={"tenant": "acme"})
    with pytest.raises(UsageError, match="other metadata"):
        await agent.run("Pay", call_id="17", metadata={"tenant": "globex"})
