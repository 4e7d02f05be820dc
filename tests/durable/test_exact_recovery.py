"""Details of recovery that a small change would break unseen."""

import itertools

import pytest
import trio

from tests.durable.test_corners import leave_dead
from tests.durable.test_exact_records import BOOK, PAY, Remains, park, parked, pay
from tests.durable.world import by_round, die_during
from tests.support.bank import eventually
from tests.support.faults import at_a_pause, before_each_write, fail_once, skip_time
from tests.support.trips import Ledger, statuses
from trio_agents import (
    Agent,
    Calls,
    FormatError,
    Listener,
    ModelError,
    StoreError,
    UsageError,
    tool,
)
from trio_agents.testing import Pause, ScriptedModel, tool_call

HI = ScriptedModel("hi", repeat=True)


async def dead_booking(file, **options):
    remains = Remains(file)
    async with file.store() as store:
        agent = Agent(by_round(BOOK, remains.then("ok")), tools=[Ledger().book], store=store)
        await agent.run("go", **options)
    return remains


async def test_a_recovery_says_how_many_calls_it_undid(file, caplog):
    async with (await dead_booking(file)).store() as store:
        await Agent(HI, tools=[Ledger().book], store=store).recover()
    assert caplog.messages == ["undid 1 calls that had died or expired"]


async def test_an_unsettled_call_is_logged_once_with_its_reason(file, caplog):
    async with file.store() as store:
        agent = Agent(HI, store=store)
        await agent.recover()
        dying = Agent(by_round(BOOK, Pause(1000)), tools=[Ledger().book], store=file.store())
        async with die_during(dying, conversation="c"):
            pass
        await agent.run("go", conversation="c")
        await agent.recover()
    [message] = caplog.messages
    assert "book is standing the recovering agent has no tool book" in message


async def test_a_call_that_cannot_be_recovered_is_logged_with_the_cause(file, caplog):
    remains = await dead_booking(file)
    remains.sql("UPDATE trio_agents_facts SET data = '{'")
    async with remains.store() as store:
        await Agent(HI, store=store).recover()
    assert [it.exc_info[0] for it in caplog.records if it.exc_info] == [FormatError]


async def test_an_agent_looks_for_dead_calls_again_only_when_one_expires(file, monkeypatch):
    async def calls(*arguments, **options):
        looks.append(None)
        return await look(*arguments, **options)

    looks, ledger = [], Ledger()
    async with (await dead_booking(file, call_id="id")).store() as store:
        look, store.calls = store.calls, calls
        agent = Agent(HI, tools=[ledger.book], store=store)
        for seconds, expected in [(0, (1, [])), (60, (1, [])), (3600, (2, ["a"]))]:
            skip_time(monkeypatch, seconds)
            await agent.run("go")
            assert (len(looks), ledger.undone) == expected


async def test_a_worker_that_another_was_quicker_than_reports_nothing(file, caplog):
    async def late_claim(lease, header):
        await Agent(HI, tools=[ledger.book], store=other).recover()
        caplog.clear()
        return await claim(lease, header)

    remains, ledger = await dead_booking(file), Ledger()
    async with remains.store() as store, remains.store() as other:
        claim, store.claim = store.claim, late_claim
        report = await Agent(HI, tools=[ledger.book], store=store).recover()
    assert (report.undone, report.unsettled, caplog.messages) == ([], [], [])
    assert ledger.undone == ["a"]


async def test_a_cancelled_recovery_starts_on_no_further_call(file):
    class Starts(Listener):
        def on_call_start(self, invocation):
            started.append(invocation)

    async def load(calls):
        found = await read(calls)
        scope.cancel()
        return found

    started = []
    async with (await dead_booking(file)).store() as store:
        read, store.load = store.load, load
        with trio.CancelScope() as scope:
            await Agent(HI, tools=[Ledger().book], store=store, listeners=[Starts()]).recover()
    assert (scope.cancelled_caught, started) == (True, [])


async def test_a_cancelled_recovery_finishes_the_call_that_it_has_taken_over(file):
    remains, ledger = await dead_booking(file), Ledger()
    async with remains.store() as store:
        before_each_write(store, lambda change: scope.cancel())
        with trio.CancelScope() as scope:
            await Agent(HI, tools=[ledger.book], store=store).recover()
    assert (scope.cancel_called, ledger.undone, remains.open_rows()) == (True, ["a"], 0)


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


async def test_a_call_that_died_before_any_tool_has_its_result_kept_when_it_goes_on(file):
    remains = Remains(file)
    async with file.store() as store:
        await Agent(ScriptedModel(remains.then("lost")), store=store).run("go", call_id="id")
    async with remains.store() as store:
        agent = Agent(ScriptedModel("first", "second"), store=store)
        assert [(await agent.run("go", call_id="id")).output for _ in range(2)] == ["first"] * 2


async def test_an_agent_cannot_abandon_the_call_of_another(file):
    async with file.store() as store:
        await parked(Agent(by_round(PAY), name="ours", tools=[pay], store=store, approver=park))
        with pytest.raises(UsageError, match="belongs to the agent named 'ours'"):
            await Agent(HI, name="theirs", store=store).abandon("id")
        assert (await Calls(store).get("id")).state == "parked"


@pytest.mark.parametrize("how", ["abandon", "run"])
async def test_a_live_call_is_waited_for_with_pauses(file, monkeypatch, how):
    async def wait() -> str:
        started.set()
        await may_end.wait()
        return "waited"

    started, may_end = trio.Event(), trio.Event()
    at_a_pause(monkeypatch, may_end.set)
    async with file.store() as store, trio.open_nursery() as nursery:
        agent = Agent(by_round(tool_call("wait"), "ok"), tools=[wait], store=store)
        nursery.start_soon(lambda: agent.run("go", call_id="id"))
        await started.wait()
        with trio.fail_after(10):
            if how == "abandon":
                assert (await agent.abandon("id")).state == "committed"
            else:
                assert (await agent.run("go", call_id="id")).output == "ok"


@pytest.mark.parametrize("at_write", [1, 2, 3])
async def test_a_new_turn_waits_for_the_worker_that_undoes_its_conversations_dead_call(
    place, world, monkeypatch, at_write
):
    async def held(*arguments):
        if next(writes) == at_write:
            started.set()
            await may_end.wait()
        await write(*arguments)

    await leave_dead(place, world, conversation="c")
    started, may_end, writes, model = (
        trio.Event(),
        trio.Event(),
        itertools.count(1),
        ScriptedModel("hi"),
    )
    at_a_pause(monkeypatch, may_end.set)
    async with place.store() as ours, place.store() as theirs, trio.open_nursery() as nursery:
        write, theirs.write = theirs.write, held
        nursery.start_soon(world.trip(theirs).recover)
        await started.wait()
        await Agent(model, tools=[world.book], store=ours).run("go", conversation="c")
        may_end.set()
    assert statuses(model.requests[0].messages) == ["undone"]


async def test_an_exit_during_a_recovery_does_not_say_that_the_call_committed(file):
    class Exiting(list):
        def append(self, item):
            raise SystemExit

    ledger = Ledger()
    ledger.undone = Exiting()
    async with (await dead_booking(file)).store() as store:
        with pytest.raises(SystemExit) as caught:
            await Agent(HI, tools=[ledger.book], store=store).recover()
    assert "committed" not in str(getattr(caught.value, "__notes__", ""))


async def test_a_dead_calls_effects_are_undone_in_reverse_of_the_order_they_ended_in(file):
    @tool
    async def book(item: str) -> str:
        if item == "a":
            await b_ended.wait()
        return item

    @book.compensate
    async def unbook(result: str) -> None:
        undone.append(result)

    class Ends(Listener):
        def on_tool_end(self, invocation, execution):
            b_ended.set()

    remains, b_ended, undone = Remains(file), trio.Event(), []
    model = by_round([BOOK, tool_call("book", item="b")], remains.then("ok"))
    async with file.store() as store:
        await Agent(model, tools=[book], store=store, listeners=[Ends()]).run("go")
    async with remains.store() as store:
        await Agent(HI, tools=[book], store=store).recover()
    assert undone == ["a", "b"]


async def test_another_compensator_of_the_same_module_is_not_taken_for_the_one_on_record(file):
    @tool
    async def book(item: str) -> str:
        return item

    async def other(result: str) -> None:
        undone.append(result)

    undone, remains, changed = [], Remains(file), tool(book.function)
    book.compensate(lambda result: None)
    changed.compensate(other)
    async with file.store() as store:
        await Agent(by_round(BOOK, remains.then("ok")), tools=[book], store=store).run("go")
    async with remains.store() as store:
        report = await Agent(HI, tools=[changed], store=store).recover()
    assert (len(report.unsettled), undone) == (1, [])


async def test_a_result_gets_the_type_that_only_its_compensator_names(file):
    @tool
    async def book(item: str):
        return {7: b"seat"}

    @book.compensate
    async def unbook(result: dict[int, bytes]) -> None:
        undone.append(result)

    undone, remains = [], Remains(file)
    async with file.store() as store:
        await Agent(by_round(BOOK, remains.then("ok")), tools=[book], store=store).run("go")
    async with remains.store() as store:
        await Agent(HI, tools=[book], store=store).recover()
    assert undone == [{7: b"seat"}]


@pytest.mark.parametrize("last", [PAY, ModelError("down")], ids=["approval", "on_failure"])
async def test_a_call_that_parked_and_expired_is_undone_by_the_next_call(store, monkeypatch, last):
    ledger, model = Ledger(), ScriptedModel(BOOK, last, "hi")
    agent = Agent(model, tools=[ledger.book, pay], store=store, approver=park, on_failure=park)
    await parked(agent)
    skip_time(monkeypatch, 8 * 86_400)
    await agent.run("go")
    assert ledger.undone == ["a"]


async def test_an_empty_record_that_could_not_be_closed_is_left_for_the_next_recovery(file):
    remains = Remains(file)
    async with file.store(resumable_for=0) as store:
        await Agent(ScriptedModel(remains.then("lost")), store=store).run("go", call_id="id")
    async with remains.store() as store:
        fail_once(store, lambda change: True)
        with pytest.raises(StoreError, match="no reply"):
            await (agent := Agent(HI, store=store)).recover()
        await eventually(lambda: Calls(store).list("dead"))
        assert [it.id for it in (await agent.recover()).undone] == ["id"]
