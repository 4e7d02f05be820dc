"""A call inside a tool commits, or is undone, with the outermost call."""

from contextlib import suppress

import pytest
import trio
import trio.testing

from tests.support.faulty_stores import Broken, FaultyStore
from tests.support.scripts import BOOK, DELEGATE, booker, outer
from tests.support.trips import MODES, Ledger, statuses
from tests.support.world import by_round
from trio_agents import (
    Agent,
    Calls,
    ChatChunk,
    LimitError,
    Limits,
    Listener,
    ModelError,
    OnCommitError,
    SlowConsumerError,
    ToolContext,
    ToolTimeoutError,
    Usage,
    VisibleToolError,
    events,
    tool,
)
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, tool_call


@pytest.mark.parametrize("fails", [False, True])
async def test_inner_turns_and_effects_end_with_the_outermost_call(fails):
    ledger = Ledger()
    inner = booker(ledger)

    async def delegate() -> str:
        output = (await inner.run("inner", conversation="i")).output
        assert await inner.store.read("i") == []
        return output

    outer = Agent(ScriptedModel(DELEGATE, ModelError("x") if fails else "ok"), tools=[delegate])
    try:
        await outer.run("go", conversation="o")
    except ModelError:
        assert fails
    status = ["undone" if fails else "ok"]
    assert statuses(await inner.store.read("i")) == statuses(await outer.store.read("o")) == status
    assert ledger.standing == ([] if fails else ["a"])


async def test_a_tools_own_compensator_replaces_the_inner_ones():
    ledger, store, own = Ledger(), MemoryStore(), []

    @tool
    async def trip() -> str:
        return (await booker(ledger, store=store).run("go", conversation="inner")).output

    trip.compensate(own.append)
    with pytest.raises(ModelError):
        await Agent(ScriptedModel(tool_call("trip"), ModelError("down")), tools=[trip]).run("go")
    assert (own, ledger.undone, statuses(await store.read("inner"))) == (["ok"], [], ["undone"])


async def test_a_tool_that_raises_undoes_its_inner_calls():
    ledger = Ledger()

    async def delegate() -> str:
        await booker(ledger).run("inner")
        raise VisibleToolError("changed my mind")

    result = await Agent(ScriptedModel(DELEGATE, "ok"), tools=[delegate]).run("go")
    assert (result.messages[2].text, ledger.undone) == ("changed my mind", ["a"])


async def test_a_failed_tools_inner_turn_is_not_stored_as_finished():
    store = MemoryStore()

    async def delegate() -> None:
        await Agent(ScriptedModel("ok"), store=store).run("go", conversation="inner")
        raise VisibleToolError("no")

    await outer(delegate).run("go")
    assert await store.read("inner") == []


async def test_a_doubt_is_settled_after_the_effects_inside_it():
    ledger, seen = Ledger(), []
    inner = Agent(ScriptedModel(tool_call("book", item="a"), "ok"), tools=[ledger.book])

    @tool
    async def trip() -> str:
        await inner.run("go")
        raise OSError

    trip.compensate(lambda result: seen.append(ledger.standing), when_unknown=True)
    with pytest.raises(OSError):
        await Agent(ScriptedModel(tool_call("trip")), tools=[trip]).run("go")
    assert (seen, ledger.undone) == ([[]], ["a"])


async def test_cancellation_reaches_an_inner_call_through_the_grace(autojump_clock):
    ledger = Ledger()

    @tool
    async def delegate() -> str:
        return (await booker(ledger, Pause(99)).run("inner")).output

    @delegate.compensate(when_unknown=True)
    async def settle(result):
        assert result is None

    with trio.move_on_after(1) as scope:
        await Agent(ScriptedModel(DELEGATE), tools=[delegate]).run("go")
    assert (scope.cancelled_caught, trio.current_time(), ledger.undone) == (True, 1, ["a"])


async def test_a_threads_timeout_stops_and_undoes_the_call_inside_it(mock_clock):
    ledger = Ledger()

    def stall(request):
        mock_clock.jump(2)
        return Pause(1000)

    @tool(timeout=1)
    def delegate() -> None:
        Agent(ScriptedModel(BOOK, stall), tools=[ledger.book]).run_sync("inner")

    with pytest.raises(ToolTimeoutError):
        await Agent(ScriptedModel(tool_call("delegate")), tools=[delegate]).run("go")
    assert ledger.undone == ["a"]


async def test_an_inner_streams_reader_gets_no_text_once_the_outer_call_stops(autojump_clock):
    read = []

    @tool
    async def relay() -> None:
        inner = Agent(ScriptedModel([ChatChunk(["a", "b"]), Pause(99)]), tools=[])
        async with inner.stream_text("go") as pieces:
            async for piece in pieces:
                read.append(piece)
                await trio.sleep(2)

    @relay.compensate(when_unknown=True)
    async def nothing(result): ...

    with trio.move_on_after(1):
        await Agent(ScriptedModel(tool_call("relay")), tools=[relay]).run("go")
    assert read == ["a"]


class Parents(Listener):
    def __init__(self):
        self.seen = []

    def on_call_start(self, invocation):
        self.seen.append(invocation.parent_id)


async def test_an_approvers_call_is_inside_the_call_whatever_ran_before_it():
    parents = Parents()

    async def fails() -> None:
        await booker(Ledger()).run("go")
        raise VisibleToolError("no")

    @tool(approval=True)
    async def guarded() -> None: ...

    async def approver(request):
        await Agent(ScriptedModel("ok"), listeners=[parents]).run("go")
        return True

    agent = Agent(
        ScriptedModel([tool_call("fails"), tool_call("guarded")], "ok"),
        tools=[fails, guarded],
        approver=approver,
        limits=Limits(tool_concurrency=1),
    )
    await agent.run("go", call_id="outer")
    assert parents.seen == ["outer"]


async def test_an_inner_turn_that_cannot_be_stored_is_raised_and_does_not_undo_the_commit():
    async def delegate() -> str:
        return (await Agent(ScriptedModel("in"), store=Broken()).run("", conversation="i")).output

    ledger, model = Ledger(), ScriptedModel([tool_call("delegate"), BOOK], "ok")
    agent = Agent(model, tools=[delegate, ledger.book])
    with pytest.raises(OnCommitError, match="was not stored") as caught:
        await agent.run("go", conversation="c")
    assert (caught.value.result.output, ledger.standing) == ("ok", ["a"])
    assert await agent.store.read("c") == list(caught.value.result.messages)


class TestAgentsAsTools:
    ASK = tool_call("helper", task="look")

    async def test_ids_usage_dependencies_and_events_cross_over(self):
        seen = []

        async def look(context: ToolContext) -> str:
            seen.append(context.invocation)

        inner = Agent(ScriptedModel(tool_call("look"), ["found", Usage(1, 2)]), tools=[look])
        outer = Agent(
            ScriptedModel(self.ASK, ["ok", Usage(10, 20)]), tools=[inner.as_tool("helper")]
        )
        async with outer.stream("go", call_id="outer", dependencies="db") as stream:
            inside = [e.event async for e in stream if isinstance(e, events.SubAgentEvent)]
        assert (seen[0].parent_id, seen[0].dependencies) == ("outer", "db")
        assert events.PartialResponse("found") in inside
        assert stream.result.usage == Usage(11, 22)

    async def test_its_events_do_not_pile_up(self, autojump_clock):
        inner = Agent(ScriptedModel(["word"] * 10_000), limits=Limits(buffer=5))
        outer = Agent(
            ScriptedModel(self.ASK), tools=[inner.as_tool("helper")], limits=Limits(buffer=9)
        )
        got = []
        with pytest.raises(SlowConsumerError):
            async with outer.stream("go") as stream:
                await trio.sleep(100)
                async for event in stream:
                    got.append(event)
        assert len(got) == 9

    @pytest.mark.parametrize("limits", [Limits(tokens=25), Limits(tool_calls=1), Limits(depth=0)])
    async def test_limits_cover_the_whole_tree(self, limits):
        ledger = Ledger()
        inner = booker(ledger, ["Booked.", Usage(10, 10)])
        model = ScriptedModel([self.ASK, Usage(5, 5)], "ok")
        with pytest.raises(LimitError):
            await Agent(model, tools=[inner.as_tool("helper")], limits=limits).run("go")
        assert not ledger.standing


@pytest.mark.parametrize("then", ["returns", "declines", "fails the call"])
async def test_a_call_that_a_tool_starts_in_an_outside_nursery_is_independent(then, autojump_clock):
    async def begin() -> None:
        nursery.start_soon(booker(ledger, [Pause(5), "ok"]).run, "go")
        await trio.sleep(1)
        if then != "returns":
            raise VisibleToolError("no") if then == "declines" else OSError

    ledger = Ledger()
    async with trio.open_nursery() as nursery:
        with suppress(OSError):
            await outer(begin).run("go")
        assert trio.current_time() == 1
    assert (trio.current_time(), ledger.standing) == (5, ["a"])


@pytest.mark.parametrize("begun_by", ["tool", "compensator"])
async def test_a_task_that_outlives_its_tool_makes_calls_of_its_own(
    begun_by, nursery, autojump_clock
):
    parents = Parents()

    async def later():
        await trio.sleep(1)
        await Agent(ScriptedModel("ok"), listeners=[parents]).run("go")

    @tool
    async def work() -> None:
        if begun_by == "tool":
            nursery.start_soon(later)

    @work.compensate
    async def unwork(result):
        if begun_by == "compensator":
            nursery.start_soon(later)

    with pytest.raises(ModelError):
        await Agent(
            ScriptedModel(tool_call("work"), [Pause(5), ModelError("down")]), tools=[work]
        ).run("go")
    await trio.sleep(5)
    assert parents.seen == [None]


async def test_a_call_that_outlives_a_stream_is_undone_by_itself(nursery, autojump_clock):
    ledger = Ledger()

    async def background():
        with pytest.raises(ModelError):
            await booker(ledger, [Pause(5), ModelError("down")]).run("go")

    agent = Agent(ScriptedModel([Pause(1), "ok"]), system=lambda _: nursery.start_soon(background))
    await MODES[1](agent, "go", [])
    await trio.sleep(9)
    assert ledger.undone == ["a"]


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


async def test_an_inner_turn_that_its_store_did_not_take_is_stored_by_recovery(file):
    async def fail():
        raise OSError("disk full")

    async def note() -> str:
        return (await notes.run("Remember this", conversation="inner")).output

    notes = Agent(ScriptedModel("Noted."), name="notes", store=FaultyStore(fail, lands=False))
    async with file.store() as store:
        agent = outer(note, store=store)
        with pytest.raises(OnCommitError, match="disk full"):
            await agent.run("go", conversation="outer")
        assert (await notes.store.read("inner"), file.open_rows()) == ([], 1)
        for _ in range(2):
            await agent.recover(tools=[notes.as_tool()])
    assert [it.text for it in await notes.store.read("inner")] == ["Remember this", "Noted."]
    assert file.open_rows() == 0
