"""The promises, at every point where a call can be stopped."""

import pytest
import trio

from tests.support.crashes import hanging
from tests.support.openai_chat import answer
from tests.support.server import serve
from tests.support.shop import Shop
from tests.support.trips import MODES, Ledger, assert_valid, by_run, by_text, said, statuses
from tests.support.world import World, booking, by_round, die_during
from trio_agents import Agent, CallParkedError, Calls, CompensationError, Limits, ModelError, tool
from trio_agents.events import FinalResponse, PartialResponse, ToolCompensated
from trio_agents.providers import OpenAIChat
from trio_agents.stores import MemoryStore
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call


class SlowStore(MemoryStore):
    async def add(self, conversation, messages):
        await trio.lowlevel.checkpoint()
        await super().add(conversation, messages)
        await trio.lowlevel.checkpoint()


async def explode() -> str:
    """Fail."""
    await trio.lowlevel.checkpoint()
    raise ZeroDivisionError


def trip(last):
    first = ["One ", "moment. ", tool_call("book", item="a"), tool_call("book", item="b")]
    return ScriptedModel(first, ["More. ", tool_call("book", item="c")], last)


async def check(agent, ledger, result, received):
    history = await agent.store.read("c")
    assert_valid(history)
    if result is not None:
        assert sorted(ledger.standing) == ["a", "b", "c"]
        assert history == list(result.messages)
    else:
        ledger.assert_all_undone()
        assert statuses(history).count("undone") == len(ledger.booked)
        assert "ok" not in statuses(history)
        assert said(history) == "".join(received)
        assert history or not (ledger.ran or received)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("limits", [Limits(), Limits(buffer=1, tool_concurrency=1)])
@pytest.mark.parametrize("fault", [None, "model", "tool"])
async def test_a_call_happens_wholly_or_is_undone(mode, limits, fault):
    async def scenario(point):
        last = {
            None: ["All ", "done."],
            "model": ["All ", ModelError("down")],
            "tool": [tool_call("book", item="d"), tool_call("explode")],
        }
        ledger, model, received, result = Ledger(), trip(last[fault]), [], None
        agent = Agent(model, tools=[ledger.book, explode], store=SlowStore(), limits=limits)
        tasks = trio.lowlevel.current_statistics().tasks_living
        try:
            with point:
                result = await mode(agent, "go", received, conversation="c")
        except (ModelError, ZeroDivisionError):
            assert fault
        assert point.fired or (result is None) == bool(fault)
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        assert model.open_streams == 0
        await check(agent, ledger, result, received)

    assert await cancellation_sweep(scenario) > 20


@pytest.mark.parametrize("mode", MODES)
async def test_a_failed_undo_is_named_wherever_the_call_stops(mode):
    async def scenario(point):
        ledger, named = Ledger(undo_fails=["a"]), []
        agent = Agent(trip(ModelError("down")), tools=[ledger.book])
        try:
            with point:
                await mode(agent, "go", [], conversation="c")
        except CompensationError as error:
            named = [effect.call.arguments["item"] for effect in error.effects]
            assert isinstance(error.__cause__, ModelError | trio.Cancelled)
        assert named == ledger.standing
        history = await agent.store.read("c")
        assert statuses(history).count("undo_failed") == len(named)
        assert statuses(history).count("undone") == len(ledger.undone)

    assert await cancellation_sweep(scenario) > 20


async def test_stop_shows_each_undo():
    async def scenario(point):
        ledger, received, shown, result = Ledger(), [], [], None
        agent = Agent(trip(["All ", "done."]), tools=[ledger.book], store=SlowStore())
        events = agent.stream("go", conversation="c")
        with point:
            async with events:
                point.action = events.cancel
                async for event in events:
                    match event:
                        case PartialResponse(text):
                            received.append(text)
                        case ToolCompensated(call):
                            shown.append(call.arguments["item"])
                        case FinalResponse():
                            result = event.result
        assert events.committed == (result is not None)
        assert shown == ledger.undone or point.scope.cancel_called
        await check(agent, ledger, result, received)

    assert await cancellation_sweep(scenario) > 20


@pytest.mark.parametrize("reads", range(6))
@pytest.mark.parametrize("keep", [False, True])
async def test_leaving_undoes_and_finishing_keeps(reads, keep):
    async def scenario(point):
        ledger, received, result = Ledger(), [], None
        agent = Agent(trip(["All ", "done."]), tools=[ledger.book], store=SlowStore())
        pieces = agent.stream_text("go", conversation="c")
        with point:
            async with pieces:
                for _ in range(reads):
                    received.append(await anext(pieces))
                if keep:
                    result = await pieces.finish()
        assert pieces.committed == (result is not None)
        if result is None:
            return await check(agent, ledger, None, received)
        history = await agent.store.read("c")
        assert_valid(history)
        assert not ledger.undone
        assert statuses(history).count("ok") == len(ledger.booked)
        assert said(history) == "".join(received)

    assert await cancellation_sweep(scenario) > 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", ["as_tool", "shielded"])
async def test_calls_inside_tools(mode, how):
    async def scenario(point):
        ledger, store, result = Ledger(), SlowStore(), None
        script = [tool_call("book", item="a"), tool_call("book", item="b")], "ok"
        inner = Agent(ScriptedModel(*script), tools=[ledger.book], store=store)

        def helper(task: str) -> str:
            return inner.run_sync(task, conversation="inner").output

        outer = ScriptedModel(tool_call("helper", task="x"), tool_call("book", item="c"), "done")
        delegate = inner.as_tool("helper") if how == "as_tool" else tool(helper)
        agent, received = Agent(outer, tools=[delegate, ledger.book], store=store), []
        with point:
            result = await mode(agent, "go", received, conversation="c")
        for name in ("c", "inner"):
            assert_valid(await store.read(name))
        if result is None:
            ledger.assert_all_undone()
            assert "ok" not in statuses(await store.read("inner"))
        else:
            assert sorted(ledger.standing) == ["a", "b", "c"]

    assert await cancellation_sweep(scenario) > 20


@pytest.mark.parametrize("mode", MODES)
async def test_over_real_sockets(mode):
    def respond(request):
        script = {
            1: answer("One ", "moment. ", calls=[("book", {"item": "a"}), ("book", {"item": "b"})]),
            4: answer(calls=[("book", {"item": "c"})]),
            6: answer("All ", "done."),
        }
        return script[len(request.json["messages"])](request)

    async def scenario(point):
        ledger, received, result = Ledger(), [], None
        async with OpenAIChat("m", base_url=server.url) as model:
            agent = Agent(model, tools=[ledger.book])
            with point:
                result = await mode(agent, "go", received, conversation="c")
        await server.all_closed()
        await check(agent, ledger, result, received)

    async with serve(respond) as server:
        assert await cancellation_sweep(scenario) > 20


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


@pytest.mark.parametrize("phase", ["parking", "resuming"])
async def test_the_cancellation_sweep_holds_around_a_parked_call(slow, file, phase):
    async def scenario(point):
        shop, id, ended = Shop(store), f"id{point.step}", None
        options = {"conversation": id, "call_id": id}
        if phase == "resuming":
            with pytest.raises(CallParkedError):
                await shop.agent.run("go", **options)
            await Calls(store).decide(id, True)
        try:
            with point:
                await by_text(shop.agent, "go", [], **options)
                ended = "committed"
        except CallParkedError:
            ended = "parked"
        record = await Calls(store).get(id)
        state = record.state if record else "undone"
        assert state == ended or (
            not ended and state in ("undone", phase == "resuming" and "parked")
        )
        assert sorted(shop.ledger.standing) == ([] if state == "undone" else ["a", "b"])
        assert_valid(await store.read(id))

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


async def test_the_sweep_catches_a_planted_fault():
    async def scenario(point):
        seats = []

        async def book(item: str) -> str:
            """It has an effect, and nothing to undo it."""
            seats.append(item)
            return "booked"

        agent, result = Agent(ScriptedModel(tool_call("book", item="a"), "ok"), tools=[book]), None
        with point:
            result = await by_run(agent, "go", [])
        assert bool(seats) == (result is not None)

    with pytest.raises(AssertionError) as caught:
        await cancellation_sweep(scenario)
    assert "cancelled at point" in caught.value.__notes__[-1]


async def test_the_sweep_catches_a_fault_planted_in_the_runtime(monkeypatch):
    from trio_agents._ledger import ledger

    to_undo = ledger.Ledger.to_undo
    monkeypatch.setattr(ledger.Ledger, "to_undo", lambda *arguments: to_undo(*arguments)[1:])
    with pytest.raises(AssertionError):
        await test_a_call_happens_wholly_or_is_undone(by_run, Limits(), None)


async def test_a_scenario_must_use_its_point():
    async def scenario(point):
        pass

    with pytest.raises(AssertionError, match="with point"):
        await cancellation_sweep(scenario)
