"""Calls that die in mid-tool or mid-response, and those that meet another on their record."""

from contextlib import suppress

import pytest
import trio

from tests.durable.test_corners import HANG, leave_dead
from tests.durable.test_exact_records import Remains
from tests.durable.test_resuming import Shop
from tests.durable.world import booking, by_round, die_during
from tests.support.faults import before_each_write, fail_once, tells_of
from tests.support.trips import Ledger, assert_valid, by_events, said, statuses
from trio_agents import (
    Agent,
    CallParkedError,
    Calls,
    CommitUnknownError,
    CompensationError,
    Limits,
    ModelError,
    StoreError,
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
    assert (till.keys, till.refunds) == (till.keys[:1] * 2, [])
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
    await (till := Till(file, idempotent=True, when_unknown=True)).die()
    async with file.store() as store:
        before_each_write(store, lambda it: tells_of(it, "ToolStarted") and scope.cancel())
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
    assert "ToolEnded" in steps and "4111x" not in steps


async def test_a_response_with_no_tool_started_is_asked_for_again(file):
    @tool(read_only=True)
    async def look() -> None: ...

    remains, model = Remains(file), ScriptedModel("Done.")
    async with file.store() as store:
        first = by_round(tool_call("look"), ["Half", Pause(1000)])
        async with Agent(first, tools=[look], store=store).stream_text(
            "go", call_id="id"
        ) as pieces:
            await anext(pieces)
            remains.take()
    async with remains.store() as store:
        result = await Agent(model, tools=[look], store=store).resume("id")
    assert (said(result.messages), len(result.messages), len(model.requests)) == ("Done.", 4, 1)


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
    assert (world.keys("unbook"), world.standing) == (["id:1:1.0"], ["a", "b", "c"])


@pytest.mark.parametrize("state", ["undone", "resumable"])
async def test_a_call_that_loses_the_race_for_its_id_gets_the_winners_result(file, world, state):
    async def claim_late(lease, header):
        seen.set()
        await won.wait()
        return await claim(lease, header)

    async def lose():
        results.append(await world.trip(ours).run("go", call_id="id"))

    seen, won = trio.Event(), trio.Event()
    await leave_dead(file, world, call_id="id")
    async with file.store() as ours, file.store() as theirs, trio.open_nursery() as nursery:
        if state == "undone":
            await world.trip(theirs).abandon("id")
        results, claim, ours.claim = [], ours.claim, claim_late
        nursery.start_soon(lose)
        await seen.wait()
        result = await world.trip(theirs).run("go", call_id="id")
        won.set()
    assert [(it.messages, it.replayed) for it in results] == [(result.messages, True)]
    assert [item for item, _ in world.lines("book")].count("c") == 1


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


async def test_abandoning_waits_for_a_live_call(file, nursery):
    async def run():
        await agent.run("go", call_id="id")

    async with file.store() as store:
        agent = Agent(ScriptedModel([Pause(0.1), "hi"]), store=store)
        nursery.start_soon(run)
        while not agent.model.requests:  # noqa: ASYNC110
            await trio.sleep(0.001)
        assert (await agent.abandon("id")).state == "committed"


async def test_an_abandoned_call_whose_tools_cannot_be_listed_is_left_for_recovery(file):
    async def unlisted(invocation):
        raise OSError("no tools today")

    async with file.store() as store:
        shop = Shop(store)
        with pytest.raises(CallParkedError):
            await shop.agent.run("go", call_id="id")
        record = await Agent(ScriptedModel(), tools=unlisted, store=store).abandon("id")
        assert (record.state, "no tools today" in record.unsettled[0].error) == ("dead", True)
        assert (await shop.agent.recover()).undone
    assert (shop.ledger.undone, shop.paid) == (["b", "a"], [])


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


@pytest.mark.parametrize("fails", [False, True])
async def test_a_call_that_outlives_the_one_that_started_it_has_its_own_record_and_id(file, fails):
    async def wait() -> None:
        booked.set()
        await ended.wait()
        if fails:
            raise OSError("down")

    async def stray():
        with suppress(OSError):
            await inner.run("go", call_id="stray")

    async def launch() -> None:
        nursery.start_soon(stray)
        await booked.wait()

    ledger, booked, ended = Ledger(), trio.Event(), trio.Event()
    async with file.store() as store:
        model = by_round(tool_call("book", item="a"), tool_call("wait"), "ok")
        inner = Agent(model, tools=[ledger.book, wait], store=store)
        async with trio.open_nursery() as nursery:
            await Agent(by_round(tool_call("launch"), "ok"), tools=[launch], store=store).run("go")
            assert [it.id for it in await Calls(store).list("running")] == ["stray"]
            ended.set()
        assert (await Calls(store).get("stray")).state == ("undone" if fails else "committed")
    assert (ledger.undone, file.open_rows()) == (["a"] * fails, 0)


async def test_an_undo_whose_last_write_has_no_reply_is_not_called_a_commit(file, world):
    async with file.store() as store:
        fail_once(store, lambda it: it.then != "keep", CommitUnknownError, lands=True)
        with pytest.raises(ModelError) as caught:
            await world.trip(store, fails=True).run("go")
    assert [type(error) for error in caught.value.other_errors] == [StoreError]
    assert (world.standing, file.open_rows()) == ([], 0)
