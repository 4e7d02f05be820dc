"""Promises 2 to 5 and 10: stopping, undoing, doubt, the commit and its errors."""

import signal
import threading

import pytest
import trio
import trio.testing

from tests.support.trips import MODES, Ledger, assert_valid, statuses
from trio_agents import (
    Agent,
    CommitUnknownError,
    CompensationError,
    Limits,
    ModelError,
    RoundLimitError,
    StoreError,
    ToolContext,
    ToolTimeoutError,
    VisibleToolError,
    tool,
)
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, tool_call


def book(item):
    return tool_call("book", item=item)


def charging(behave, *, when_unknown=False, **options):
    refunds = []

    @tool(**options)
    async def charge() -> str:
        return await behave()

    @charge.compensate(when_unknown=when_unknown)
    async def refund(result):
        refunds.append(result)

    return charge, refunds


def raising(error):
    async def behave():
        raise error

    return behave


@pytest.mark.parametrize("mode", MODES)
async def test_effects_are_undone_newest_first_across_rounds(mode, autojump_clock):
    ledger = Ledger()
    model = ScriptedModel([book("a"), Pause(1), book("b")], book("c"), ModelError("down"))
    with pytest.raises(ModelError):
        await mode(Agent(model, tools=[ledger.book], limits=Limits(tool_concurrency=1)), "go", [])
    assert ledger.undone == ["c", "b", "a"]
    assert len(model.requests) == 3


async def test_the_round_limit_undoes_and_starts_no_tool_in_vain():
    ledger = Ledger()
    model = ScriptedModel(book("a"), book("b"), book("c"))
    with pytest.raises(RoundLimitError):
        await Agent(model, tools=[ledger.book], limits=Limits(rounds=3)).run("go")
    assert (ledger.ran, ledger.undone) == (["a", "b"], ["b", "a"])


async def test_only_a_compensable_tool_gets_grace(autojump_clock):
    ledger, cut_at = Ledger(seconds=4), []

    async def look() -> str:
        try:
            await trio.sleep(4)
        finally:
            cut_at.append(trio.current_time())

    agent = Agent(ScriptedModel([book("a"), tool_call("look")]), tools=[ledger.book, look])
    with trio.move_on_after(1) as scope:
        await agent.run("go", conversation="c")
    assert scope.cancelled_caught
    assert (cut_at, trio.current_time(), ledger.undone) == ([1], 4, ["a"])
    assert statuses(await agent.store.read("c")) == ["undone", "interrupted"]


async def test_a_tool_that_overruns_its_grace_is_in_doubt(autojump_clock):
    charge, refunds = charging(trio.sleep_forever)
    agent = Agent(ScriptedModel(tool_call("charge")), tools=[charge])
    with pytest.raises(CompensationError, match=r"charge .* in doubt") as caught:
        with trio.move_on_after(1):
            await agent.run("go", conversation="c")
    assert isinstance(caught.value.__cause__, trio.Cancelled)
    assert (trio.current_time(), refunds) == (6, [])
    assert statuses(await agent.store.read("c")) == ["in_doubt"]


@pytest.mark.parametrize("behave", [raising(OSError("reset")), trio.sleep_forever])
@pytest.mark.parametrize("when_unknown", [False, True])
async def test_doubt_fails_the_call_unless_it_is_settled(behave, when_unknown, autojump_clock):
    charge, refunds = charging(behave, when_unknown=when_unknown, timeout=3)
    model = ScriptedModel(tool_call("charge"), "Sorry.")
    agent = Agent(model, tools=[charge], on_tool_error=lambda error, call: "try later")
    if when_unknown:
        assert (await agent.run("go")).output == "Sorry."
        assert refunds == [None]
        assert model.requests[1].messages[-1].text == "try later"
    else:
        with pytest.raises(CompensationError) as caught:
            await agent.run("go")
        assert isinstance(caught.value.__cause__, OSError | ToolTimeoutError)
        assert (len(model.requests), refunds) == (1, [])


async def test_a_visible_error_goes_to_the_model_and_undoes_nothing():
    ledger = Ledger()
    charge, refunds = charging(raising(VisibleToolError("declined")), when_unknown=True)
    model = ScriptedModel([book("a"), tool_call("charge")], "No.")
    await Agent(model, tools=[ledger.book, charge]).run("go")
    told = model.requests[1].messages[-1]
    assert (told.text, told.status, refunds, ledger.standing) == ("declined", "error", [], ["a"])


async def test_a_failed_undo_stops_no_other_and_history_tells_the_truth():
    ledger, cause = Ledger(undo_fails=["b"]), ModelError("down")
    agent = Agent(ScriptedModel(book("a"), book("b"), book("c"), cause), tools=[ledger.book])
    with pytest.raises(CompensationError) as caught:
        await agent.run("go", conversation="c")
    [effect] = caught.value.effects
    assert (effect.state, effect.result, caught.value.__cause__) == ("standing", "booked b", cause)
    history = await agent.store.read("c")
    assert statuses(history) == ["undone", "undo_failed", "undone"]
    assert "undone" not in history[4].text


async def test_a_compensator_gets_thirty_seconds_and_its_arguments(autojump_clock):
    seen = []

    @tool
    async def hold(seat: str, context: ToolContext, nights: int = 2) -> str:
        return context.idempotency_key

    @hold.compensate
    async def release(result, nights, context: ToolContext):
        seen.append((result == context.idempotency_key, nights))
        await trio.sleep_forever()

    with pytest.raises(CompensationError, match="30 s"):
        await Agent(ScriptedModel(tool_call("hold", seat="1"), ModelError("x")), tools=[hold]).run(
            ""
        )
    assert (seen, trio.current_time()) == ([(True, 2)], 30)


@pytest.mark.parametrize("mode", MODES)
async def test_the_first_tool_failure_comes_out_with_the_rest_attached(mode, autojump_clock):
    async def first() -> str:
        await trio.sleep(1)
        raise KeyError("secret")

    async def second() -> str:
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("cleanup")

    agent = Agent(ScriptedModel([tool_call("first"), tool_call("second")]), tools=[first, second])
    with pytest.raises(KeyError) as caught:
        await mode(agent, "go", [], conversation="c")
    assert [type(error) for error in caught.value.other_errors] == [OSError]
    assert "secret" not in repr(await agent.store.read("c"))


async def test_an_error_in_the_block_comes_out_as_itself_or_as_the_cause():
    for undo_fails, kind in (([], ZeroDivisionError), (["a"], CompensationError)):
        ledger = Ledger(undo_fails)
        agent = Agent(ScriptedModel(book("a"), "Done."), tools=[ledger.book])
        with pytest.raises(kind) as caught:
            async with agent.stream_text("go") as pieces:
                await anext(pieces)
                raise ZeroDivisionError
        assert isinstance(caught.value.__cause__ or caught.value, ZeroDivisionError)
        assert ledger.standing == undo_fails


class TestThreads:
    async def test_a_thread_is_waited_for_and_its_effect_undone(self):
        started, release, log = threading.Event(), threading.Event(), []

        @tool
        def write() -> str:
            started.set()
            release.wait(10)
            return "written"

        write.compensate(lambda result: log.append((result, threading.current_thread())))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Agent(ScriptedModel(tool_call("write")), tools=[write]).run, "go")
            await trio.to_thread.run_sync(started.wait)
            nursery.cancel_scope.cancel()
            release.set()
        [(result, thread)] = log
        assert (result, thread is threading.current_thread()) == ("written", False)

    async def test_an_overrunning_thread_is_abandoned_and_never_raced(self, caplog):
        release, undone = threading.Event(), []

        @tool
        def write() -> str:
            trio.from_thread.run_sync(scope.cancel)
            release.wait(10)

        write.compensate(undone.append, when_unknown=True)
        agent = Agent(ScriptedModel(tool_call("write")), tools=[write], limits=Limits(grace=0))
        with pytest.raises(CompensationError, match="in doubt"), trio.CancelScope() as scope:
            await agent.run("go")
        release.set()
        assert not undone
        assert "abandoned" in caplog.text

    async def test_a_wait_for_a_thread_is_cancelled_at_once(self, autojump_clock):
        limiter, ran = trio.CapacityLimiter(1), []

        @tool
        def write() -> str:
            ran.append(1)

        write.compensate(ran.append)
        agent = Agent(ScriptedModel(tool_call("write")), tools=[write], thread_limiter=limiter)
        async with limiter:
            with trio.move_on_after(1):
                await agent.run("go", conversation="c")
        assert (trio.current_time(), ran, await agent.store.read("c")) == (1, [], [])


class FaultyStore(MemoryStore):
    def __init__(self, during_add, *, lands, readable=True):
        super().__init__()
        self.during_add, self.lands, self.readable, self.writes = during_add, lands, readable, 0

    async def add(self, conversation, messages):
        self.writes += 1
        if self.lands or self.writes > 1:
            await super().add(conversation, messages)
        if self.writes == 1:
            await self.during_add()

    async def read(self, conversation):
        if self.writes and not self.readable:
            raise OSError("gone")
        return await super().read(conversation)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("behave", "options", "raised", "standing", "stored"),
    [
        (raising(OSError()), {"lands": False}, OSError, [], ["undone"]),
        (trio.sleep_forever, {"lands": False}, StoreError, [], ["undone"]),
        (raising(OSError()), {"lands": True}, None, ["a"], ["ok"]),
        (raising(OSError()), {"lands": True, "readable": False}, CommitUnknownError, ["a"], ["ok"]),
    ],
)
async def test_a_failed_commit(mode, behave, options, raised, standing, stored, autojump_clock):
    ledger, store, error = Ledger(), FaultyStore(behave, **options), None
    agent = Agent(ScriptedModel(book("a"), "Done."), tools=[ledger.book], store=store)
    try:
        await mode(agent, "go", [], conversation="c")
    except Exception as caught:
        error = type(caught)
    history = await MemoryStore.read(store, "c")
    assert_valid(history)
    assert (error, ledger.standing, statuses(history)) == (raised, standing, stored)


@pytest.mark.parametrize("mode", MODES)
async def test_cancellation_during_the_commit_is_too_late(mode):
    async def cancel():
        scope.cancel()
        await trio.lowlevel.checkpoint()

    agent, result = Agent(ScriptedModel("Done."), store=FaultyStore(cancel, lands=True)), None
    with trio.CancelScope() as scope:
        result = await mode(agent, "go", [], conversation="c")
    assert result.output == "Done."


@pytest.mark.parametrize("mode", MODES)
class TestCtrlC:
    """A real signal, in a run whose main task makes the call."""

    @pytest.fixture(autouse=True)
    def _default_handler(self):
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
        signal.signal(signal.SIGINT, previous)

    def interrupted(self, mode, agent):
        with pytest.raises(KeyboardInterrupt) as caught:
            trio.run(lambda: mode(agent, "go", [], conversation="c"))
        return " ".join(getattr(caught.value, "__notes__", []))

    @staticmethod
    async def interrupt() -> str:
        signal.raise_signal(signal.SIGINT)
        await trio.testing.wait_all_tasks_blocked()
        return "carried on"

    def test_in_a_tool_it_undoes_and_notes_what_it_could_not(self, mode):
        ledger = Ledger(undo_fails=["b"])
        model = ScriptedModel(book("a"), book("b"), tool_call("interrupt"))
        notes = self.interrupted(mode, Agent(model, tools=[ledger.book, self.interrupt]))
        assert ledger.standing == ["b"]
        assert "was not undone" in notes

    def test_in_a_compensator_it_waits(self, mode):
        ledger, log = Ledger(), []

        @tool
        async def hold() -> str:
            return "held"

        @hold.compensate
        async def release(result):
            log.append(await self.interrupt())

        model = ScriptedModel(book("a"), tool_call("hold"), ModelError("down"))
        self.interrupted(mode, Agent(model, tools=[ledger.book, hold]))
        assert (log, ledger.undone) == (["carried on"], ["a"])

    @pytest.mark.parametrize("waits", [False, True])
    def test_in_the_commit_it_comes_afterwards(self, mode, waits):
        async def at_once():
            signal.raise_signal(signal.SIGINT)

        ledger, store = Ledger(), FaultyStore(self.interrupt if waits else at_once, lands=True)
        agent = Agent(ScriptedModel(book("a"), "Done."), tools=[ledger.book], store=store)
        assert "had committed" in self.interrupted(mode, agent)
        assert ledger.standing == ["a"]
