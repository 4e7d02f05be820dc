"""The journal's rarer ways: misuse, damage, and races that are made to happen."""

import pytest
import trio

from tests.durable.test_exact_records import PAY, park, parked, pay
from tests.durable.world import booking, by_round, die_during
from tests.support.faults import fail_once, tells_of
from tests.support.trips import Ledger, by_events, statuses
from trio_agents import (
    Agent,
    Calls,
    CommitUnknownError,
    CompensationError,
    Edit,
    FormatError,
    Limits,
    OutputError,
    StoreError,
    ToolTimeoutError,
    UsageError,
    tool,
)
from trio_agents.deltas import Finish
from trio_agents.pipeline import step
from trio_agents.testing import Pause, ScriptedModel, tool_call

HANG = Pause(1000)


async def leave_dead(file, world, **options):
    agent = Agent(by_round(booking("a"), HANG), tools=[world.book], store=file.store())
    async with die_during(agent, **options):
        pass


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


async def test_only_a_decision_decides(file):
    async with file.store() as store:
        await parked(agent := Agent(by_round(PAY), tools=[pay], store=store, approver=park))
        with pytest.raises(UsageError, match="Allow, Edit, Deny or Answer"):
            await agent.resume("id", "no")
        assert (await Calls(store).get("id")).waiting


async def test_a_call_that_died_before_any_tool_needs_its_prompt(file):
    agent = Agent(ScriptedModel(HANG), store=file.store())
    agent.model.requests.append(None)  # So that it dies in its first round.
    async with die_during(agent, call_id="id"):
        pass
    async with file.store() as store:
        agent = Agent(ScriptedModel("hi"), store=store)
        with pytest.raises(UsageError, match="run it with its prompt"):
            await agent.resume("id")
        assert (await agent.run("go", call_id="id")).output == "hi"


@pytest.mark.parametrize("damage", ["'{'", "replace(data, 'ToolEnded', 'FromLater')"])
async def test_a_damaged_journal_is_named_and_stays(file, world, damage):
    await leave_dead(file, world, call_id="id")
    file.sql(f"UPDATE trio_agents_facts SET data = {damage}")
    async with file.store() as store:
        with pytest.raises(FormatError, match="damaged"):
            await world.trip(store).run("go", call_id="id")
        with pytest.raises(FormatError, match="damaged"):
            await world.trip(store).resume("id")
        assert [record.state for record in await Calls(store).list()] == ["resumable"]
    assert world.standing == ["a"]


async def test_a_result_that_no_longer_fits_blocks_a_new_attempt(file, world):
    await leave_dead(file, world, call_id="id")
    file.sql("UPDATE trio_agents_facts SET data = replace(data, '2030-01-02', 'soon')")
    async with file.store() as store:
        agent = world.trip(store)
        await agent.recover()
        file.sql("UPDATE trio_agents_headers SET expires = 1")
        with pytest.raises(CompensationError, match="do not fit book"):
            await agent.run("go", call_id="id")
    assert world.standing == ["a"]


@pytest.mark.parametrize("error", [ToolTimeoutError, OSError])
async def test_tools_that_cannot_be_listed_leave_the_call_as_it_was(file, world, error):
    async def tools(invocation):
        if error is ToolTimeoutError:
            await trio.sleep_forever()
        raise OSError("no tools today")

    await leave_dead(file, world, call_id="id")
    async with file.store() as store:
        agent, before = (
            Agent(by_round(None, "Done."), tools=[world.book], store=store),
            await Calls(store).get("id"),
        )
        with pytest.raises(error, match=r"not listed in 0\.05 s|no tools today"):
            await agent.run("go", call_id="id", tools=tools, limits=Limits(store_timeout=0.05))
        assert await Calls(store).get("id") == before
        assert (await agent.resume("id")).output == "Done."
    assert world.standing == ["a"]


async def test_a_source_that_goes_down_as_the_call_is_claimed_does_not_undo_it(file, world):
    async def tools(invocation):
        assert (await Calls(store).get("id")).state == "resumable"
        return [world.book]

    await leave_dead(file, world, call_id="id")
    async with file.store() as store:
        await Agent(ScriptedModel("Done."), tools=tools, store=store).resume("id")
    assert world.standing == ["a"]


@pytest.mark.parametrize("call_id", [None, "id"])
@pytest.mark.parametrize("lands", [False, True])
async def test_an_intent_that_may_have_landed_starts_no_tool_and_leaves_nothing(
    file, world, call_id, lands
):
    async with file.store() as store:
        fail_once(store, lambda it: tells_of(it, "ToolStarted"), CommitUnknownError, lands=lands)
        with pytest.raises(StoreError, match="no reply") as caught:
            await world.trip(store).run("go", call_id=call_id)
    assert (type(caught.value), world.lines("book"), file.open_rows()) == (StoreError, [], 0)


async def test_a_store_error_ends_a_recovery(file, world):
    async def claim(lease, header):
        raise StoreError("gone")

    await leave_dead(file, world)
    async with file.store() as store:
        store.claim = claim
        with pytest.raises(StoreError, match="gone"):
            await world.trip(store).recover()


async def test_a_stream_resumes_with_paused_rounds_edits_and_an_unfinished_tool(file):
    def build(store, wait):
        @tool(approval=True, read_only=True)
        async def look(at: str) -> object:
            model.requests.append(None)
            await trio.sleep(wait)
            return at

        async def edit(request):
            assert wait, "it was approved before the crash"
            return Edit({"at": "b"})

        first = ["Searching.", Finish("paused")]
        model = by_round(first, [tool_call("look", at="a"), tool_call("mail")], "Done.")
        mail = tool(lambda: "sent", name="mail")
        return Agent(model, tools=[look, mail], store=store, approver=edit)

    agent = build(file.store(), 1000)
    async with die_during(agent, call_id="id"):
        with trio.fail_after(30):
            while "state='ran'" not in str(await Calls(agent.store).get("id")):  # noqa: ASYNC110
                await trio.sleep(0.005)
    async with file.store() as store:
        result = await by_events(build(store, 0), "go", [], call_id="id")
    assert result.messages[1].text == "Searching."
    assert [it.result for it in result.tool_executions] == ["b", "sent"]
    assert statuses(result.messages) == ["ok", "ok"]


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
