"""A missing tool, compensator or field drops nothing: the record waits for its code."""

import logging
from dataclasses import make_dataclass

import pytest
import trio

from tests.support.bank import ask_later
from tests.support.crashes import Remains, hanging, leave_dead, left_in_doubt
from tests.support.faults import before_each_write, skip_time, tells_of
from tests.support.parking import pay
from tests.support.scripts import BOOK, HI, PAY
from tests.support.shop import Shop, parked, parked_shop
from tests.support.trips import Ledger, statuses
from tests.support.world import booking, by_round, die_during
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    Calls,
    CompensationError,
    Limits,
    Listener,
    RecoveryReport,
    ToolTimeoutError,
    UsageError,
    tool,
)
from trio_agents.testing import Pause, ScriptedModel, tool_call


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


async def test_a_doubt_with_no_compensator_here_names_what_is_missing(file):
    async with (await left_in_doubt(file)).store() as store:
        with pytest.raises(CompensationError) as caught:
            await Agent(ScriptedModel(), store=store).resume("id")
    assert "has no tool charge" in str(caught.value.effects[0].error)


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


def release(store, change, done, *rounds, acts=False, **options):
    """An agent as one version of a program has it. `done` gets what its code is run with."""
    seat = make_dataclass("Seat", [("place" if change == "field" else "number", str)])

    async def book() -> seat:
        return seat("12A")

    async def before(result: seat) -> None:
        done.append(result.number)

    async def renamed(result: seat) -> None:
        raise AssertionError("it is not the one on record")

    booking = tool(book, name="reserve" if change == "tool" else "book")
    register = booking.on_commit if acts else booking.compensate
    if change != "no function":
        register(renamed if change == "function" else before)
    return Agent(
        by_round(*rounds), tools=[booking, pay], store=store, approver=ask_later, **options
    )


class Alerts(Listener):
    def __init__(self):
        self.effects = []

    def on_error(self, invocation, error):
        self.effects += [it.call.name for it in getattr(error, "effects", ())]


CHANGES = ["tool", "function", "no function", "field"]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("left", ["an effect", "a commit action"])
async def test_what_has_lost_its_code_waits_raises_one_alert_and_goes_on(
    file, caplog, left, change
):
    def take_it(change):
        if not taken and tells_of(change, "ActionEnded" if acts else "Committed"):
            taken.append(remains.take())

    remains, taken, done, alerts, acts = Remains(file), [], [], Alerts(), left == "a commit action"
    async with file.store() as store:
        before_each_write(store, take_it)
        await release(store, None, [], tool_call("book"), "ok", acts=acts).run("go")
    async with remains.store() as store:
        agent = release(store, change, done, "hi", acts=acts, listeners=[alerts])
        await agent.run("go")
        [record] = (await agent.recover()).unsettled
        assert [(it.call.name, bool(it.error)) for it in record.unsettled] == [("book", True)]
        assert (done, alerts.effects, len(caplog.messages)) == ([], ["book"], 1)
    async with remains.store() as store:
        await release(store, None, done, "hi", acts=acts).run("go")
    assert (done, remains.open_rows()) == (["12A"], 0)


@pytest.mark.parametrize("change", CHANGES)
async def test_the_alerting_metric_counts_an_expired_call_that_cannot_be_undone(
    file, monkeypatch, change
):
    metrics = pytest.importorskip("opentelemetry.sdk.metrics")
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from trio_agents.otel import OpenTelemetry

    reader = InMemoryMetricReader()
    listener = OpenTelemetry(meter_provider=metrics.MeterProvider([reader]))
    async with file.store() as store:
        await parked(release(store, None, [], tool_call("book"), PAY))
    skip_time(monkeypatch, 8 * 86_400)
    async with file.store() as store:
        await release(store, change, [], listeners=[listener]).recover()
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [counter] = [it for it in scope.metrics if it.name == "trio_agents.unsettled_effects"]
    assert sum(point.value for point in counter.data.data_points) == 1


@pytest.mark.parametrize("decided_before", [False, True])
async def test_an_approval_outlasts_a_release_that_lacks_its_tool(store, decided_before):
    shop = await parked_shop(store)
    if decided_before:
        await Calls(store).decide("id", Allow())
    before = await Calls(store).get("id")
    with pytest.raises(UsageError, match="has no tool pay"):
        await Agent(HI, tools=[shop.ledger.book], store=store).resume("id", Allow())
    assert await Calls(store).get("id") == before
    await shop.agent.resume("id", Allow())
    assert (shop.paid, shop.ledger.standing) == ([10], ["a", "b"])


async def test_a_source_that_was_down_is_asked_again_a_minute_later(file, world, monkeypatch):
    async def tools(invocation):
        if invocation.conversation == "dead" and down:
            raise down.pop()
        return [world.book]

    down = [OSError("no tools today")]
    await leave_dead(file, world, conversation="dead")
    async with file.store() as store:
        agent = Agent(HI, tools=tools, store=store)
        for seconds, standing in [(0, ["a"]), (0, ["a"]), (61, [])]:
            skip_time(monkeypatch, seconds)
            await agent.run("go")
            assert world.standing == standing
