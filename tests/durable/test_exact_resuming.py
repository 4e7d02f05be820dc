"""Details of going on from a journal, that a small change would break unseen."""

import enum

import pytest
import trio

from tests.durable.test_exact_records import BOOK, PAY, Remains, park, parked, pay
from tests.durable.world import by_round, plain_key
from tests.support.trips import Ledger, by_text, said, statuses
from trio_agents import (
    Agent,
    Allow,
    Calls,
    ChatChunk,
    CompensationError,
    LimitError,
    Limits,
    ModelError,
    ToolCall,
    Usage,
    UsageError,
    tool,
)
from trio_agents.deltas import ToolCallDelta
from trio_agents.testing import Pause, ScriptedModel, tool_call


class Gated(ScriptedModel):
    """Its answer stands still at each `Pause`, until a tool lets it go on."""

    def __init__(self, monkeypatch, *answers):
        super().__init__(*answers)
        self.gate, sleep = trio.Semaphore(0), trio.sleep
        monkeypatch.setattr(
            trio, "sleep", lambda it: self.gate.acquire() if it == 999 else sleep(it)
        )


GATE = Pause(999)


async def test_what_a_response_said_after_its_first_tool_started_is_kept(file, monkeypatch):
    @tool(read_only=True)
    async def look() -> str:
        model.gate.release()
        return "seen"

    remains, start = Remains(file), ChatChunk([ToolCallDelta(0, "{}", "x", "look"), "Then"])
    first = [start, GATE, " more.", BOOK]
    model = Gated(monkeypatch, first, remains.then("lost"))
    async with file.store() as store:
        agent = Agent(model, tools=[look, Ledger().book], store=store)
        before = await by_text(agent, "go", [], call_id="id")
    async with remains.store() as store:
        after = await Agent(ScriptedModel("ok"), tools=[Ledger().book], store=store).resume("id")
    assert after.messages[:-1] == before.messages[:-1]
    assert said(after.messages) == "Then more.ok"


async def test_tool_calls_that_came_with_one_id_are_resumed_with_their_own(file, monkeypatch):
    @tool(read_only=True)
    async def look(last: bool) -> str:
        if last:
            remains.take()
            model.gate.release()
        return "seen"

    remains, twins = Remains(file), [ToolCall("x", "look", {"last": it}) for it in (False, True)]
    model = Gated(monkeypatch, [*twins, GATE], "lost")
    async with file.store() as store:
        before = await by_text(Agent(model, tools=[look], store=store), "go", [], call_id="id")
    async with remains.store() as store:
        after = await Agent(ScriptedModel("ok"), store=store).resume("id")
    assert after.messages[1].tool_calls == before.messages[1].tool_calls


async def test_history_keeps_the_text_that_a_dead_stream_had_delivered(file):
    remains = Remains(file)
    mail = tool(lambda: "sent", name="mail")
    model = by_round(["Mailing.", tool_call("mail")], remains.then("lost"))
    async with file.store() as store:
        await by_text(Agent(model, tools=[mail], store=store), "go", [], conversation="c")
    async with remains.store() as store:
        await Agent(ScriptedModel(), store=store).recover()
        assert said(await store.read("c")) == "Mailing."


async def test_history_gains_no_unread_text_from_a_stream_that_resumes_and_fails(file):
    model = by_round(["Unread.", PAY], ["Read.", ModelError("down")])
    async with file.store() as store:
        agent = Agent(model, tools=[pay], store=store, approver=park)
        await parked(agent, conversation="c")
        await Calls(store).decide("id", Allow())
        with pytest.raises(ModelError):
            await by_text(agent, "go", [], call_id="id", conversation="c")
        assert said(await store.read("c")) == "Read."


async def test_a_resumed_stream_lets_its_reader_in_before_its_tools_end(file):
    @tool(approval=True, idempotent=True)
    async def pay() -> str:
        await entered.wait()
        return "paid"

    entered = trio.Event()
    async with file.store() as store:
        agent = Agent(by_round(PAY, "ok"), tools=[pay], store=store, approver=park)
        await parked(agent)
        await Calls(store).decide("id", Allow())
        with trio.fail_after(10):
            async with agent.stream_text("go", call_id="id") as pieces:
                entered.set()
                assert [piece async for piece in pieces] == ["ok"]


async def test_usage_and_the_count_of_tool_calls_carry_over(file):
    model = by_round([PAY, Usage(3, 4)], ["ok", Usage(10, 20)])
    async with file.store() as store:
        agent = Agent(model, tools=[pay], store=store, approver=park)
        await parked(agent)
        assert (await agent.resume("id", Allow())).usage == Usage(13, 24)
        agent = Agent(by_round(PAY, PAY), tools=[pay], store=store, approver=park)
        await parked(agent, call_id="twice")
        with pytest.raises(LimitError, match="tool_calls"):
            await agent.resume("twice", Allow(), limits=Limits(tool_calls=1))


def in_doubt(remains):
    """A tool that cannot be undone unless it has returned, and in which the crash comes."""

    @tool
    async def charge() -> str:
        remains.take()
        return "charged"

    @charge.compensate
    async def refund(result: str) -> None:
        raise AssertionError("its outcome is unknown")

    return charge


async def left_in_doubt(file):
    remains = Remains(file)
    async with file.store() as store:
        model = by_round(tool_call("charge"), "ok")
        await Agent(model, tools=[in_doubt(remains)], store=store).run("go", call_id="id")
    return remains


async def test_a_call_that_is_in_doubt_goes_no_further_and_says_how_to_settle_it(file):
    remains, model, prompted = await left_in_doubt(file), ScriptedModel("ok"), []
    async with remains.store() as store:
        agent = Agent(model, tools=[in_doubt(remains)], store=store, system=prompted.append)
        for _ in range(2):
            with pytest.raises(CompensationError) as caught:
                await agent.run("go", call_id="id")
            [effect] = caught.value.effects
            assert (effect.state, plain_key(effect.idempotency_key)) == ("in_doubt", "id:1:1.0")
    assert "until `trio-agents calls` resolves it" in caught.value.__notes__[0]
    assert (prompted, model.requests) == ([], [])


async def test_a_doubt_with_no_compensator_here_names_what_is_missing(file):
    async with (await left_in_doubt(file)).store() as store:
        with pytest.raises(CompensationError) as caught:
            await Agent(ScriptedModel(), store=store).resume("id")
    assert "has no tool charge" in str(caught.value.effects[0].error)


async def test_an_unfinished_tool_that_is_listed_for_each_call_runs_again(file):
    @tool(read_only=True)
    async def look() -> str:
        if not runs:
            remains.take()
        runs.append(None)
        return "seen"

    async def tools(invocation):
        return [look]

    remains, runs = Remains(file), []
    for place in (file, remains):
        async with place.store() as store:
            agent = Agent(by_round(tool_call("look"), "ok"), tools=tools, store=store)
            assert statuses((await agent.run("go", call_id="id")).messages) == ["ok"]
    assert len(runs) == 2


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


@pytest.mark.parametrize("name", ["call_id", "conversation"])
async def test_an_id_that_cannot_be_stored_is_refused_before_any_record_is_made(file, name):
    async with file.store() as store:
        with pytest.raises(UsageError, match="no NUL"):
            await Agent(ScriptedModel("hi"), store=store).run("go", **{"call_id": "id", name: "\0"})
    assert file.sql("SELECT id FROM trio_agents_headers") == []


async def test_a_tool_that_ran_again_is_undone_once(file):
    @tool(idempotent=True)
    async def book(item: str) -> str:
        if place is file:
            remains.take()
        return item

    @book.compensate(when_unknown=True)
    async def unbook(result: str | None) -> None:
        undone.append(result)

    remains = Remains(file)
    for place in (file, remains):
        undone = []
        async with place.store() as store:
            agent = Agent(by_round(BOOK, ModelError("down")), tools=[book], store=store)
            with pytest.raises(ModelError):
                await agent.run("go", call_id="id")
        assert undone == ["a"]


async def test_text_that_grew_between_two_early_tools_is_kept_whole(file, monkeypatch):
    @tool(read_only=True)
    async def look() -> str:
        model.gate.release()
        await crashed.wait()
        return "seen"

    @tool(read_only=True)
    async def crash() -> None:
        remains.take()
        crashed.set()

    remains, crashed = Remains(file), trio.Event()
    start = ChatChunk([ToolCallDelta(0, "{}", "x", "look"), "Then"])
    model = Gated(monkeypatch, [start, GATE, " more.", tool_call("crash")], "lost")
    async with file.store() as store:
        await by_text(Agent(model, tools=[look, crash], store=store), "go", [], call_id="id")
    async with remains.store() as store:
        result = await Agent(ScriptedModel("ok"), store=store).resume("id")
    assert said(result.messages) == "Then more.ok"


async def test_history_has_only_the_text_that_each_lifes_reader_got(file):
    remains, read, crashed = Remains(file), trio.Event(), trio.Event()

    async def mail() -> None:
        await read.wait()

    def crash(request):
        remains.take()
        crashed.set()
        return "lost"

    first, ids = ["Seen. ", "Never read", tool_call("mail")], {"call_id": "id", "conversation": "c"}
    async with file.store() as store:
        agent = Agent(by_round(first, crash), tools=[mail], store=store)
        async with agent.stream_text("go", **ids) as pieces:
            await anext(pieces)
            read.set()
            await crashed.wait()
    async with remains.store() as store:
        agent = Agent(by_round(first, ["Again", ModelError("down")]), tools=[mail], store=store)
        with pytest.raises(ModelError):
            await by_text(agent, "go", [], **ids)
        assert said(await store.read("c")) == "Seen. Again"


async def test_an_id_that_is_a_member_of_a_text_enum_counts_as_its_value(place, world):
    ids = enum.Enum("Ids", {"ORDER": "order", "DESK": "desk"}, type=str)
    async with place.store() as store:
        result = await world.trip(store).run("go", call_id=ids.ORDER, conversation=ids.DESK)
        assert await store.read("desk") == list(result.messages)
        assert (await world.trip(store).run("go", call_id="order", conversation="desk")).replayed
    assert world.keys()[-1] == "order:1:2.0"
