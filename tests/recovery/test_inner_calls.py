"""Sub-agents and pipelines inside a call that dies."""

import pytest

from tests.support.crashes import Remains, hanging
from tests.support.scripts import BOOK, HANG
from tests.support.shop import around
from tests.support.trips import Ledger, statuses
from tests.support.world import booking, by_round, die_during
from trio_agents import Agent, Calls, ModelError, tool, transaction
from trio_agents.pipeline import step
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def test_a_tools_own_compensator_replaces_those_of_its_inner_calls(file, world):
    store, undone = file.store(), []
    inner = Agent(by_round(booking("a"), "ok"), tools=[world.book], store=store)

    @tool
    async def package() -> str:
        """Book a package."""
        return (await inner.run("go", conversation="inner")).output

    package.compensate(lambda result: undone.append(result))
    async with die_during(hanging(store, [package], tool_call("package")), conversation="c"):
        pass
    async with file.store() as store:
        assert (await hanging(store, [package]).recover()).undone
        assert statuses(await store.read("c")) == statuses(await store.read("inner")) == ["undone"]
    assert (undone, world.lines("unbook")) == (["ok"], [])


async def test_a_doubt_is_settled_after_the_effects_inside_it(file, world):
    inner, seen = Agent(by_round(booking("a"), HANG), tools=[world.book], store=file.store()), []

    @tool
    async def package() -> str:
        """Book a package."""
        return (await inner.run("go")).output

    package.compensate(lambda result: seen.append(world.standing), when_unknown=True)
    async with die_during(inner, run=hanging(inner.store, [package], tool_call("package")).run):
        pass
    async with file.store() as store:
        assert (await hanging(store, [package]).recover(tools=[world.book])).undone
    assert seen == [[]]


async def test_a_sub_agents_compensator_is_found_behind_a_tool_of_the_same_name(file, world):
    def build(store):
        inner = Agent(by_round(booking("a"), "ok"), tools=[world.book])
        tools = [tool(lambda: "a novel", name="book"), inner.as_tool("help")]
        return Agent(by_round(tool_call("help", task="x"), HANG), tools=tools, store=store)

    async with die_during(build(file.store())):
        pass
    async with file.store() as store:
        assert (await build(store).recover()).undone
    assert (len(world.lines("book")), world.standing) == (1, [])


async def test_a_sub_agent_is_found_among_the_tools_that_its_outer_call_was_given(file):
    def build(store, ledger):
        async def tools(invocation):
            helper = Agent(by_round(BOOK, "ok"), tools=[ledger.book]).as_tool("help")
            return [helper] if invocation.conversation == "c" else []

        model = by_round(tool_call("help", task="x"), remains.then("ok"))
        return Agent(model, tools=tools, store=store)

    remains, ledger = Remains(file), Ledger()
    async with file.store() as store:
        await build(store, Ledger()).run("go", conversation="c")
    async with remains.store() as store:
        await build(store, ledger).recover()
    assert ledger.undone == ["a"]


async def test_a_pipelines_tool_step_inside_a_durable_call_is_recovered(file):
    ledger = Ledger()

    async def plan() -> str:
        return await step(ledger.book).invoke({"item": "a"})

    agent = Agent(by_round(tool_call("plan"), HANG), tools=[plan], store=file.store())
    async with die_during(agent):
        pass
    async with file.store() as store:
        assert (await Agent(ScriptedModel(), store=store).recover(tools=[ledger.book])).undone
    assert ledger.undone == ["a"]


async def test_a_pipeline_of_agents_has_one_record_and_is_undone_newest_first(file, world):
    def agents(store):
        first = Agent(by_round(booking("a"), "ok"), name="one", tools=[world.book], store=store)
        return first, hanging(store, [world.book], booking("b"), name="two")

    first, second = agents(file.store())
    async with die_during(second, run=(step(first) | second).invoke):
        assert len(await Calls(first.store).list()) == 1
    async with file.store() as store:
        first, second = agents(store)
        assert (await first.recover()).undone
    assert [item for item, _ in world.lines("unbook")] == ["b", "a"]


@pytest.mark.parametrize("outer", ["agent", "transaction"])
async def test_a_shared_record_is_that_of_the_first_agent_that_runs_a_tool(file, outer):
    async def work():
        await Agent(ScriptedModel("hi"), name="greeter", store=store).run("go")
        for name, last in [("booker", "ok"), ("later", remains.then("ok"))]:
            await Agent(by_round(BOOK, last), name=name, tools=[Ledger().book], store=store).run(
                "go"
            )

    remains, ledger = Remains(file), Ledger()
    async with file.store() as store:
        if outer == "agent":
            await around(work, None).run("go")
        else:
            async with transaction():
                await work()
    async with remains.store() as store:
        assert [it.agent for it in await Calls(store).list()] == ["booker"]
        await Agent(ScriptedModel(), name="booker", tools=[ledger.book], store=store).recover()
    assert ledger.undone == ["a", "a"]


async def test_a_call_that_is_not_durable_ends_the_record_of_one_inside_it(file, world):
    async def package() -> str:
        return (await inner.run("go")).output

    ledger, undone, wrapper = Ledger(), [], tool(package)
    wrapper.compensate(lambda result: undone.append(result))
    model = by_round(tool_call("book", item="b"), tool_call("package"), ModelError("down"))
    async with file.store() as store:
        inner = Agent(by_round(booking("a"), "ok"), tools=[world.book], store=store)
        with pytest.raises(ModelError):
            await Agent(model, tools=[ledger.book, wrapper]).run("go")
    assert (ledger.undone, undone, world.lines("unbook"), file.open_rows()) == (
        ["b"],
        ["ok"],
        [],
        0,
    )


async def test_a_finished_sub_agents_effects_and_turn_survive_a_resume(file, world):
    def build(store, last):
        inner = Agent(by_round(booking("a"), "ok"), tools=[world.book], store=store)

        async def helper() -> str:
            """Help."""
            return (await inner.run("go", conversation="inner")).output

        return Agent(by_round(tool_call("helper"), last), tools=[helper], store=store)

    for id, last in [("kept", "Done."), ("undone", ModelError("down"))]:
        async with die_during(build(file.store(), Pause(1000)), call_id=id):
            pass
        async with file.store() as store:
            try:
                await build(store, last).run("go", call_id=id)
            except ModelError:
                assert id == "undone"
            history = await store.read("inner")
    assert (statuses(history), history[3].text) == (["ok", "undone"], "ok")
    assert (len(world.lines("book")), world.standing) == (2, ["a"])


async def test_the_turn_of_a_call_inside_an_unfinished_tool_is_not_kept(file):
    async def consult() -> str:
        await Agent(ScriptedModel("hi"), store=store).run("go", conversation="inner")
        crash = tool(remains.take, name="crash")
        return (await Agent(by_round(tool_call("crash"), "ok"), tools=[crash]).run("go")).output

    remains = Remains(file)
    for place, stored in [(file, 2), (remains, 0)]:
        async with place.store() as store:
            agent = Agent(by_round(tool_call("consult"), "ok"), tools=[consult], store=store)
            await agent.run("go", call_id="id")
            assert len(await store.read("inner")) == stored
