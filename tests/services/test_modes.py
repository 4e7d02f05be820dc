"""Every mode of a service gives the same answer, history and undoing."""

import signal
import threading
from typing import Annotated, Protocol

import pytest
import trio

from tests.support.trips import Ledger, assert_valid, statuses
from trio_agents import (
    Agent,
    CompensationError,
    Conversation,
    EventStream,
    ModelError,
    ReentrantCallError,
    Result,
    TextStream,
    TokenStream,
    tool,
)
from trio_agents._calling import blocking
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call

Chat = Annotated[str, Conversation]


class Trips(Protocol):
    def blocking(self, text: str, chat: Chat) -> str: ...
    def callbacks(self, text: str, chat: Chat) -> TokenStream: ...
    async def answer(self, text: str, chat: Chat) -> Result[str]: ...
    def text(self, text: str, chat: Chat) -> TextStream: ...
    def events(self, text: str, chat: Chat) -> EventStream[str]: ...


async def by_blocking(service):
    return await trio.to_thread.run_sync(service.blocking, "go", "c")


async def by_callbacks(service):
    return (await service.callbacks("go", "c").run()).output


async def by_blocking_callbacks(service):
    return (await trio.to_thread.run_sync(service.callbacks("go", "c").run_sync)).output


async def by_answer(service):
    return (await service.answer("go", chat="c")).output


async def read(stream):
    async with stream:
        async for _ in stream:
            pass
    return stream.output


async def by_text(service):
    return await read(service.text("go", "c"))


async def by_events(service):
    return await read(service.events("go", "c"))


ON_THE_LOOP = [by_callbacks, by_answer, by_text, by_events]


def trip(last):
    ledger = Ledger()
    model = ScriptedModel(tool_call("book", item="a"), tool_call("book", item="b"), last)
    return Agent(model, tools=[ledger.book]), ledger


@pytest.mark.parametrize("mode", [by_blocking, by_blocking_callbacks, *ON_THE_LOOP])
async def test_every_mode_gives_the_same_answer_history_and_undoing(mode):
    agent, _ = trip(["All ", "done."])
    expected = await agent.run("go")
    agent, ledger = trip(["All ", "done."])
    assert await mode(agent.implement(Trips)) == expected.output
    assert (await agent.store.read("c"), ledger.undone) == (list(expected.messages), [])

    agent, ledger = trip(ModelError("down"))
    with pytest.raises(ModelError):
        await mode(agent.implement(Trips))
    assert (statuses(await agent.store.read("c")), ledger.undone) == (["undone"] * 2, ["b", "a"])


async def assert_all_or_nothing(agent, ledger, committed):
    history = await agent.store.read("c")
    assert_valid(history)
    assert ledger.standing == (["a", "b"] if committed else [])
    assert statuses(history).count("ok") == len(ledger.standing)


@pytest.mark.parametrize("mode", ON_THE_LOOP)
async def test_sweep(mode):
    async def scenario(point):
        (agent, ledger), output = trip("Done."), None
        with point:
            output = await mode(agent.implement(Trips))
        await assert_all_or_nothing(agent, ledger, output is not None)

    assert await cancellation_sweep(scenario) > 15


async def test_sweep_of_a_token_streams_own_cancel():
    async def scenario(point):
        agent, ledger = trip("Done.")
        stream = agent.implement(Trips).callbacks("go", "c")
        point.action = stream.cancel
        with point:
            result = await stream.run()
        await assert_all_or_nothing(agent, ledger, result is not None)

    assert await cancellation_sweep(scenario) > 15


def test_sweep_of_the_blocking_mode_by_ctrl_c():
    """A real SIGINT reaches the caller at each scheduling point of the background thread."""
    caller, token = threading.get_ident(), blocking._background.token()

    class Interrupter(trio.abc.Instrument):
        def __init__(self, steps):
            self.steps, self.heard, self.armed = steps, threading.Event(), True

        def before_task_step(self, task):
            if task.name.startswith(("trio_agents", "round", "book")):
                self.steps -= 1
                while self.steps == -1 and not self.heard.is_set():
                    signal.pthread_kill(caller, signal.SIGINT)
                    self.heard.wait(0.05)

        def on_signal(self, *details):
            if not self.heard.is_set():
                self.heard.set()
                raise KeyboardInterrupt

    previous = signal.getsignal(signal.SIGINT)
    for point in range(200):
        (agent, ledger), interrupter = trip("Done."), Interrupter(point)
        signal.signal(signal.SIGINT, interrupter.on_signal)
        trio.from_thread.run_sync(trio.lowlevel.add_instrument, interrupter, trio_token=token)
        try:
            committed = agent.implement(Trips).blocking("go", "c") == "Done."
        except KeyboardInterrupt as interrupt:
            committed = "had committed" in str(getattr(interrupt, "__notes__", ""))
        finally:
            trio.from_thread.run_sync(
                trio.lowlevel.remove_instrument, interrupter, trio_token=token
            )
            signal.signal(signal.SIGINT, previous)
        trio.run(assert_all_or_nothing, agent, ledger, committed)
        if not interrupter.heard.is_set():
            break
    assert 15 < point < 199


async def test_the_intermediate_response_comes_before_an_early_tool(autojump_clock):
    log = []
    model = ScriptedModel([tool_call("book", item="a"), Pause(1), "late"], "Done.")
    stream = Agent(model, tools=[Ledger().book]).implement(Trips).callbacks("go", "c")
    await (
        stream.on_partial_response(log.append)
        .on_intermediate_response(lambda response: log.append("intermediate"))
        .before_tool_execution(lambda call: log.append("before"))
        .on_tool_executed(lambda execution: log.append(execution.result))
        .on_complete_response(lambda result: log.append("complete"))
        .run()
    )
    assert log == ["late", "intermediate", "before", "booked a", "Done.", "complete"]


async def test_on_error_takes_errors_but_a_failed_undo_is_still_raised():
    errors = []
    agent, ledger = trip("Done.")
    stream = agent.implement(Trips).callbacks("go", "c").on_error(errors.append)
    assert await stream.on_partial_response(lambda text: 1 / 0).run() is None
    assert (type(errors[0]), ledger.standing) == (ZeroDivisionError, [])

    model = ScriptedModel(tool_call("book", item="a"), ModelError("down"))
    service = Agent(model, tools=[Ledger(undo_fails=["a"]).book]).implement(Trips)
    with pytest.raises(CompensationError):
        await service.callbacks("go", "c").on_error(errors.append).run()
    assert type(errors[1]) is CompensationError


async def test_an_early_tool_is_reported_although_its_round_fails(autojump_clock):
    log = []
    look = tool(trio.lowlevel.checkpoint, name="look", read_only=True)
    model = ScriptedModel([tool_call("look"), Pause(1), ModelError("down")])
    stream = Agent(model, tools=[look]).implement(Trips).callbacks("go", "c")
    await stream.on_tool_executed(log.append).on_error(log.append).run()
    assert [type(entry).__name__ for entry in log] == ["ToolExecution", "ModelError"]


async def test_blocking_inside_trio_raises():
    with pytest.raises(ReentrantCallError, match="inside Trio"):
        Agent(ScriptedModel()).implement(Trips).blocking("go", "c")
