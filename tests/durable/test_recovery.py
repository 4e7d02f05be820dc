"""Who recovers which call, when, and with what."""

import logging
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from typing import NamedTuple

import pytest
import trio

from tests.durable.world import Booking, World, booking, by_round, die_during, plain_key
from tests.support.trips import MODES, Ledger, assert_valid, said, statuses
from trio_agents import (
    Agent,
    Calls,
    CompensationError,
    DefinitionError,
    Limits,
    ModelError,
    RecoveryReport,
    ToolContext,
    UsageError,
    UserMessage,
    tool,
)
from trio_agents.pipeline import step
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call

HANG = Pause(1000)


def hanging(store, tools, *calls, **options):
    return Agent(by_round(list(calls), HANG), tools=tools, store=store, **options)


async def test_a_live_call_is_left_alone_and_a_dead_one_is_known_at_once(place, world):
    async with place.store() as theirs, place.store() as ours:
        agent = hanging(theirs, [world.book], booking("a"))
        async with die_during(agent, conversation="c"):
            assert await world.trip(ours).recover() == RecoveryReport()
            assert [record.state for record in await Calls(ours).list()] == ["running"]
        [record] = (await world.trip(ours).recover()).undone
        assert (record.conversation, record.tools[0].state) == ("c", "undone")
        assert len(world.lines("unbook")) == 1
        assert statuses(await ours.read("c")) == ["undone"]


async def test_each_dead_call_goes_to_one_of_many_workers(place, world):
    async with die_during(hanging(place.store(), [world.book], booking("a")), calls=60):
        pass
    reports = []

    async def recover():
        async with place.store() as store:
            reports.append(await world.trip(store).recover())

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(recover)
    assert sum(len(report.undone) for report in reports) == 60
    assert sorted(world.lines("unbook")) == sorted(world.lines("book"))


async def test_an_agent_recovers_before_its_first_call(file, world):
    async with die_during(hanging(file.store(), [world.book], booking("x")), conversation="c"):
        pass
    async with file.store() as store:
        agent = world.trip(store)
        await agent.run("again", conversation="c")
    assert world.standing == ["a", "b", "c"]
    assert statuses(agent.model.requests[0].messages) == ["undone"]


async def test_a_dead_calls_turn_is_stored_before_the_next_on_its_conversation(place, world):
    async with place.store() as store:
        agent = Agent(by_round("Hello."), tools=[world.book], store=store)
        await agent.recover()
        dying = hanging(place.store(), [world.book], booking("x"))
        async with die_during(dying, conversation="c"):
            pass
        await agent.run("again", conversation="c")
        assert statuses(agent.model.requests[0].messages) == ["undone"]
        assert (world.standing, (await store.read("c"))[-1].text) == ([], "Hello.")


async def test_recovery_goes_on_in_the_background(file, world, nursery):
    async with file.store() as store:
        nursery.start_soon(lambda: world.trip(store).keep_recovering(every=0.01))
        async with die_during(hanging(file.store(), [world.book], booking("a"))):
            pass
        with trio.fail_after(20):
            while await Calls(store).list():
                await trio.sleep(0.01)
                assert len(world.lines("unbook")) <= 1
        nursery.cancel_scope.cancel()
    assert world.standing == []


async def test_another_agents_call_is_left_and_a_tool_that_is_gone_stays(file, world, caplog):
    agent = hanging(file.store(), [world.book], booking("a"), name="trips")
    async with die_during(agent, conversation="c"):
        pass
    async with file.store() as store:
        assert await world.trip(store, name="other").recover() == RecoveryReport()
        same_tool_name = Agent(ScriptedModel(), name="trips", tools=[Ledger().book], store=store)
        for _ in range(2):
            [record] = (await same_tool_name.recover()).unsettled
            assert "has no tool book with the compensator" in record.tools[0].error
        assert [entry.levelno for entry in caplog.records] == [logging.ERROR]
        assert (world.standing, await store.read("c")) == (["a"], [])
        assert (await same_tool_name.recover(tools=[world.book])).undone
    assert world.standing == []


async def test_history_follows_as_each_compensator_is_found(file, world):
    ledger = Ledger()
    tools = [world.book, tool(ledger.book.function, name="hold")]
    tools[1].compensator = ledger.book.compensator
    agent = hanging(file.store(), tools, booking("a"), tool_call("hold", item="b"))
    async with die_during(agent, conversation="c"):
        pass
    async with file.store() as store:
        [record] = (await world.trip(store).recover()).unsettled
        assert [it.call.name for it in record.unsettled] == ["hold"]
        assert sorted(statuses(await store.read("c"))) == ["ok", "undone"]
        await hanging(store, tools).recover()
        assert statuses(await store.read("c")) == ["undone", "undone"]
    assert (len(world.lines("unbook")), ledger.undone) == (1, ["b"])


async def test_a_failed_undo_stays_on_record_until_it_is_resolved(place):
    ledger = Ledger(undo_fails=["a"])
    model = by_round(tool_call("book", item="a"), ModelError("down"))
    async with place.store() as store:
        agent, calls = Agent(model, tools=[ledger.book], store=store), Calls(store)
        for _ in range(2):
            with pytest.raises(CompensationError, match="cannot unbook a"):
                await agent.run("go", call_id="id")
        assert ledger.ran == ["a"]
        [record] = (await agent.recover()).unsettled
        assert (record.tools[0].state, record.tools[0].result) == ("undo_failed", "booked a")
        await calls.resolve("id")
        assert await calls.list() == []
        with pytest.raises(UsageError, match="is undone, not unsettled"):
            await calls.resolve("id")


async def test_a_compensator_that_uses_no_dependencies_needs_none(file, world):
    async with die_during(hanging(file.store(), [world.book], booking("a")), dependencies="Ann"):
        pass
    async with file.store() as store:
        assert (await world.trip(store).recover()).undone
    assert world.standing == []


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


class Receipt(NamedTuple):
    amount: Decimal
    signature: bytes


async def test_a_compensator_gets_types_and_only_dependencies_that_are_lent(file):
    got = []

    @tool
    def charge(trip: Booking, tip: int = 2) -> Receipt:
        """Charge."""
        return Receipt(Decimal("9.90"), b"\xff")

    @charge.compensate
    def refund(result, trip, tip, context: ToolContext):
        got.extend([result, trip, tip, context.dependencies, plain_key(context.idempotency_key)])

    call = tool_call("charge", trip={"item": "a", "day": "2030-01-02"})
    agent = hanging(file.store(resumable_for=0), [charge], call)
    async with die_during(agent, dependencies="Ann's secret", call_id="id"):
        pass
    assert all(
        b"secret" not in path.read_bytes() for path in file.folder.glob("*.db*") if path.is_file()
    )
    async with file.store() as store:
        other = Agent(ScriptedModel("hello"), tools=[charge], store=store)
        await other.run("hi", dependencies="Bob's secret")
        assert (
            "needs the call's dependencies" in (await other.recover()).unsettled[0].tools[0].error
        )
        ours = Agent(ScriptedModel(), tools=[charge], store=store, dependencies="the agent's")
        assert (await ours.recover()).unsettled
        await ours.recover(dependencies="ours")
    receipt, trip = Receipt(Decimal("9.90"), b"\xff"), Booking("a", date(2030, 1, 2))
    assert got == [receipt, trip, 2, "ours", "id:1:1.0"]
    assert type(got[0]) is Receipt


def test_a_result_that_could_not_come_back_is_refused_at_once(file):
    @tool
    async def connect() -> Callable[[], int]:
        """Connect."""

    connect.compensate(lambda result: None)
    with pytest.raises(DefinitionError, match="result of connect would not outlast a crash"):
        Agent(ScriptedModel(), tools=[connect], store=file.store())


async def test_a_damaged_journal_does_not_stop_the_others(file, world):
    async with die_during(hanging(file.store(), [world.book], booking("a")), calls=3):
        pass
    file.sql(
        "UPDATE trio_agents_facts SET data = '{'"
        " WHERE call = (SELECT min(id) FROM trio_agents_headers)"
    )
    async with file.store() as store:
        report = await world.trip(store).recover()
    assert (len(report.undone), len(report.unsettled), world.standing) == (2, 1, ["a"])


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


@pytest.mark.parametrize("conversation", [None, "s"])
async def test_a_compensator_may_make_calls_during_recovery(file, conversation):
    def build(store):
        @tool
        async def book() -> str:
            """Book."""
            return "booked"

        @book.compensate
        async def apologise(result):
            await Agent(ScriptedModel("sorry"), tools=[book], store=store).run(
                "x", conversation="s"
            )

        return book

    store = file.store()
    async with die_during(
        hanging(store, [build(store)], tool_call("book")), conversation=conversation
    ):
        pass
    async with file.store() as store:
        await Agent(ScriptedModel("hi"), tools=[build(store)], store=store).run("hello")
        assert said(await store.read("s")) == "sorry"


async def test_calls_on_one_conversation_take_turns_across_stores(place):
    async def talk():
        async with place.store() as store:
            model = ScriptedModel(lambda it: [Pause(0.002), str(len(it.messages))], repeat=True)
            for _ in range(5):
                await Agent(model, store=store).run("count", conversation="c")

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(talk)
    async with place.store() as store:
        answers = [message.text for message in await store.read("c")][1::2]
    assert answers == [str(number) for number in range(1, 30, 2)]
    assert place.sql("SELECT * FROM trio_agents_conversations WHERE token IS NOT NULL") == []


@pytest.mark.parametrize("turns", [3, 200])
async def test_calls_that_begin_together_each_get_their_own_history(place, turns):
    model = ScriptedModel(lambda request: " ".join(it.text for it in request.messages), repeat=True)

    async def ask(name):
        result = await Agent(model, store=store).run("go", conversation=name)
        assert result.output == " ".join([name] * (turns if name == "a" else 1) + ["go"])

    async with place.store() as store:
        async with trio.open_nursery() as nursery:
            for name in ["a"] * turns + ["B", "c"]:
                nursery.start_soon(store.add, name, [UserMessage(name)])
        async with trio.open_nursery() as nursery:
            for name in "aBc":
                nursery.start_soon(ask, name)


@pytest.mark.parametrize("mode", MODES[:2])
async def test_the_cancellation_sweep_holds_on_a_durable_store(slow, file, mode):
    async def scenario(point):
        ledger, received, result, id = Ledger(), [], None, f"id{point.step}"
        model = by_round(["One. ", *[tool_call("book", item=item) for item in "ab"]], "Done.")
        agent = Agent(model, tools=[ledger.book], store=store, limits=Limits(buffer=1))
        with point:
            result = await mode(agent, "go", received, conversation=id, call_id=id)
        history = await store.read(id)
        assert_valid(history)
        if result is None:
            ledger.assert_all_undone()
            assert statuses(history).count("undone") == len(ledger.booked)
        else:
            assert (sorted(ledger.standing), history) == (["a", "b"], list(result.messages))
        assert await Calls(store).list() == []

    async with file.store() as store:
        assert await cancellation_sweep(scenario) > 20


async def test_cancelling_a_recovery_loses_nothing(slow, file):
    async def scenario(point):
        world = World(file.folder / f"ledger{point.step}")
        async with die_during(hanging(file.store(), [world.book], booking("a"))):
            pass
        agent = world.trip(store)
        with point:
            await agent.recover()
        await agent.recover()
        assert world.lines("unbook") == world.lines("book")

    async with file.store() as store:
        assert await cancellation_sweep(scenario) > 10
