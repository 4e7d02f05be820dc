"""Calls that die in mid-tool or mid-response, and those that meet another on their record."""

import pytest
import trio

from tests.durable.test_corners import HANG, leave_dead
from tests.durable.world import booking, by_round, die_during
from tests.support.trips import Ledger, assert_valid, by_events, statuses
from trio_agents import (
    Agent,
    CallParkedError,
    Calls,
    CallStoppedError,
    CommitUnknownError,
    CompensationError,
    Limits,
    ModelError,
    Park,
    Thinking,
    ToolContext,
    UsageError,
    VisibleToolError,
    tool,
)
from trio_agents.deltas import PartialThinking, ThinkingEnd, ToolCallDelta
from trio_agents.guardrails import Rewrite
from trio_agents.testing import Pause, ScriptedModel, tool_call


class Till:
    """Its first charge is made, and then its process dies before the tool returns."""

    def __init__(self, file, *, idempotent, when_unknown=False, again=lambda: "charged"):
        self.file, self.keys, self.refunds = file, [], []
        self.model = by_round(tool_call("charge"), "Done.")

        @tool(idempotent=idempotent)
        async def charge(context: ToolContext) -> str:
            self.keys.append(context.idempotency_key)
            if len(self.keys) == 1:
                self.model.requests.append(None)
                await trio.sleep_forever()
            return again()

        charge.compensate(lambda result: self.refunds.append(result), when_unknown=when_unknown)
        self.tools = [charge]

    def agent(self, store):
        return Agent(self.model, tools=self.tools, store=store, limits=Limits(grace=0.001))

    async def die(self):
        async with die_during(self.agent(self.file.store()), call_id="id"):
            pass


async def test_an_idempotent_tool_runs_again_and_that_settles_its_doubt(file):
    await (till := Till(file, idempotent=True)).die()
    async with file.store() as store:
        result = await till.agent(store).run("go", call_id="id")
    assert (till.keys, till.refunds) == (["id:1:1.0"] * 2, [])
    assert (statuses(result.messages), file.open_rows()) == (["ok"], 0)


@pytest.mark.parametrize("when_unknown", [False, True])
async def test_a_second_run_that_does_nothing_leaves_the_first_in_doubt(file, when_unknown):
    def refuse():
        raise VisibleToolError("The bank is closed.")

    await (till := Till(file, idempotent=True, when_unknown=when_unknown, again=refuse)).die()
    async with file.store() as store:
        if when_unknown:
            assert (await till.agent(store).run("go", call_id="id")).output == "Done."
            assert (till.refunds, file.open_rows()) == ([None], 0)
        else:
            with pytest.raises(CompensationError):
                await till.agent(store).run("go", call_id="id")
            assert [it.state for it in (await Calls(store).get("id")).tools] == ["in_doubt"]


async def test_a_second_run_that_is_stopped_before_it_starts_leaves_the_first_in_doubt(file):
    async def cancelling(change, *arguments, **options):
        if b"in_doubt" in (getattr(change, "steps", None) or b""):
            scope.cancel()
        return await write(change, *arguments, **options)

    await (till := Till(file, idempotent=True, when_unknown=True)).die()
    async with file.store() as store:
        write, store.database.writer.write = store.database.writer.write, cancelling
        with trio.CancelScope() as scope:
            await till.agent(store).run("go", call_id="id")
    assert (len(till.keys), till.refunds, file.open_rows()) == (1, [None], 0)


async def test_a_doubt_that_nothing_can_settle_fails_the_resumed_call(file):
    await (till := Till(file, idempotent=False)).die()
    async with file.store() as store:
        with pytest.raises(CompensationError) as caught:
            await till.agent(store).run("go", call_id="id")
        assert (await Calls(store).get("id")).state == "unsettled"
    assert [it.state for it in caught.value.effects] == ["in_doubt"]
    assert (len(till.keys), till.refunds) == (1, [])


async def die_in_mid_response(file, world, response, **options):
    async def stream(prompt, **options):
        await by_events(agent, prompt, [], **options)

    agent = Agent(by_round([*response, HANG]), store=file.store(), **options)
    world.moment = lambda name: agent.model.requests.append(None)
    async with die_during(agent, run=stream, call_id="id"):
        with trio.fail_after(30):
            while "standing" not in str(await Calls(agent.store).get("id")):  # noqa: ASYNC110
                await trio.sleep(0.005)


async def test_a_response_that_was_arriving_ends_with_the_tools_that_had_started(file, world):
    mail = tool(lambda: pytest.fail("it was never started"), name="mail")
    thoughts = [PartialThinking("signed"), ThinkingEnd("s"), PartialThinking("unsigned")]
    response = [*thoughts, "Booking.", tool_call("mail"), booking("a")]
    response.append(ToolCallDelta(0, '{"item', "half", "book"))
    await die_in_mid_response(file, world, response, tools=[world.book, mail])
    async with file.store() as store:
        agent = Agent(ScriptedModel("Done."), tools=[world.book, mail], store=store)
        result = await agent.resume("id")
    assert_valid(result.messages)
    asked = result.messages[1]
    assert [it.text for it in asked.parts if type(it) is Thinking] == ["signed"]
    assert (asked.text, [it.name for it in asked.tool_calls]) == ("Booking.", ["book"])
    assert len(world.lines("book")) == 1


async def test_text_that_no_output_guardrail_has_passed_is_not_journaled(file, world):
    async def redact(text, context):
        return Rewrite("redacted")

    options = {"tools": [world.book], "output_guardrails": [redact]}
    await die_in_mid_response(file, world, ["Card 4111x.", booking("a")], **options)
    steps = str(file.sql("SELECT data FROM trio_agents_facts"))
    assert "standing" in steps and "4111x" not in steps


async def test_a_response_with_no_tool_started_is_asked_for_again(file, world):
    await leave_dead(file, world, call_id="id")
    begun = '{"0/2": {"provider": "", "parts": 0, "whole": false}}'
    file.sql(f"INSERT INTO trio_agents_steps (call, entries) VALUES ('id', '{begun}')")
    async with file.store() as store:
        result = await Agent(ScriptedModel("Done."), tools=[world.book], store=store).resume("id")
    assert [bool(it.parts) for it in result.messages[1::2]] == [True, True]
    assert len(result.messages) == 4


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


async def test_an_expired_call_is_undone_before_its_id_runs_again(file, world):
    async with file.store() as store:
        agent = world.trip(store)
        await agent.recover()
        await leave_dead(file, world, call_id="id")
        file.sql("UPDATE trio_agents_headers SET expires = 1")
        await agent.run("go", call_id="id")
    assert (world.lines("unbook"), world.standing) == ([("a", "id:1:1.0")], ["a", "b", "c"])


@pytest.mark.parametrize("state", ["undone", "resumable"])
async def test_a_call_that_loses_the_race_for_its_id_gets_the_winners_result(file, world, state):
    async def claim_late(row, **changes):
        seen.set()
        await won.wait()
        return await claim(row, **changes)

    async def lose():
        results.append(await world.trip(ours).run("go", call_id="id"))

    seen, won = trio.Event(), trio.Event()
    await leave_dead(file, world, call_id="id")
    async with file.store() as ours, file.store() as theirs, trio.open_nursery() as nursery:
        if state == "undone":
            await world.trip(theirs).abandon("id")
        results, claim, ours.database.claim = [], ours.database.claim, claim_late
        nursery.start_soon(lose)
        await seen.wait()
        result = await world.trip(theirs).run("go", call_id="id")
        won.set()
    assert results == [result]
    assert [item for item, _ in world.lines("book")].count("c") == 1


@pytest.mark.parametrize("resumes", [False, True])
async def test_a_record_that_is_pruned_as_its_id_is_used_again(file, resumes):
    async def pruned_meanwhile(id):
        if looks.pop():
            file.sql("DELETE FROM trio_agents_headers")
        return await look(id)

    async with file.store() as store:
        agent, looks = Agent(ScriptedModel("one", "two"), store=store), [True] + [False] * resumes
        await agent.run("go", call_id="id")
        look, store.database.call = store.database.call, pruned_meanwhile
        if resumes:
            with pytest.raises(UsageError, match="no call 'id'"):
                await agent.resume("id")
        else:
            assert (await agent.run("go", call_id="id")).output == "two"


async def test_abandoning_waits_for_a_live_call(file, nursery):
    async def run():
        await agent.run("go", call_id="id")

    async with file.store() as store:
        agent = Agent(ScriptedModel([Pause(0.1), "hi"]), store=store)
        nursery.start_soon(run)
        while not agent.model.requests:  # noqa: ASYNC110
            await trio.sleep(0.001)
        assert (await agent.abandon("id")).state == "committed"


async def test_a_parked_call_stays_parked_if_it_could_not_be_abandoned(file):
    async def park(request):
        return Park()

    async def unlisted(invocation):
        raise OSError("no tools today")

    pay = tool(lambda: "paid", name="pay", approval=True)
    async with file.store() as store:
        agent = Agent(by_round(tool_call("pay")), tools=[pay], store=store, approver=park)
        with pytest.raises(CallParkedError):
            await agent.run("go", call_id="id")
        with pytest.raises(OSError, match="no tools today"):
            await Agent(ScriptedModel(), tools=unlisted, store=store).abandon("id")
    async with file.store() as store:
        assert (await Calls(store).get("id")).state == "parked"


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


async def test_a_call_that_outlives_the_one_around_it_starts_no_tool_off_the_record(file, world):
    class Held:
        async def shape(self, messages, invocation):
            begun.set()
            await ended.wait()
            return messages

    async def stray():
        with pytest.raises(CallStoppedError, match="has ended"):
            await Agent(by_round(booking("a")), tools=[world.book], window=Held()).run("go")

    async def launch() -> str:
        nursery.start_soon(stray)
        await begun.wait()
        return "launched"

    begun, ended = trio.Event(), trio.Event()
    async with file.store() as store, trio.open_nursery() as nursery:
        await Agent(by_round(tool_call("launch"), "ok"), tools=[launch], store=store).run("go")
        ended.set()
    assert (world.lines("book"), file.open_rows()) == ([], 0)


async def test_an_undo_whose_last_write_has_no_reply_is_not_called_a_commit(file, world):
    async def unanswered(change, *arguments, **options):
        result = await write(change, *arguments, **options)
        if options.get("owed"):
            raise CommitUnknownError("no reply")
        return result

    async with file.store() as store:
        write, store.database.writer.write = store.database.writer.write, unanswered
        with pytest.raises(ModelError) as caught:
            await world.trip(store, fails=True).run("go")
    assert "StoreError" in str(caught.value.__notes__)
    assert (world.standing, file.open_rows()) == ([], 0)
