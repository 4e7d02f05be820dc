"""Promise 1: no task, connection or reference is left of a call that has ended."""

import gc
import threading
import weakref
from contextlib import suppress

import pytest
import trio
import trio.testing

from tests.support.scripts import BOOK, Heavy, booker
from tests.support.trips import MODES, Ledger
from trio_agents import (
    Agent,
    CallStoppedError,
    CompensationError,
    Limits,
    Listener,
    ToolContext,
    ToolTimeoutError,
    tool,
)
from trio_agents.rag import Retrieval
from trio_agents.testing import Pause, ScriptedModel, tool_call


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("inner", [None, "by hand", "as a tool"])
@pytest.mark.parametrize("conversation", [None, "c"])
async def test_a_finished_call_is_freed_without_the_cycle_collector(mode, inner, conversation):
    async def delegate(task: str, context: ToolContext) -> None:
        await helper.run(task, dependencies=context.dependencies)

    helper = Agent(ScriptedModel(BOOK, "ok"), tools=[Ledger().book], listeners=[Listener()])
    tools = [Ledger().book, helper.as_tool("delegate") if inner == "as a tool" else delegate]
    agent = Agent(
        ScriptedModel(tool_call("delegate", task="x") if inner else BOOK, "ok"), tools=tools
    )
    gc.disable()
    try:
        held = weakref.ref(heavy := Heavy())
        await mode(agent, "go", [], dependencies=heavy, conversation=conversation)
        del heavy
        await trio.lowlevel.checkpoint()
        assert held() is None
    finally:
        gc.enable()


async def test_waiting_for_a_conversation_leaves_nothing_behind(autojump_clock):
    async def call(seconds):
        held.append(weakref.ref(heavy := Heavy()))
        with trio.move_on_after(seconds):
            await agent.run("go", conversation="c", dependencies=heavy)

    held, agent = [], Agent(ScriptedModel([Pause(1), "ok"], repeat=True))
    async with trio.open_nursery() as nursery:
        for seconds in (9, 0.5, 9, 9):
            nursery.start_soon(call, seconds)
    store, agent = weakref.ref(agent.store), None
    await trio.lowlevel.checkpoint()
    gc.collect()
    assert [it() for it in (*held, store)] == [None] * 5


async def test_the_call_does_not_wait_for_a_thread_that_it_abandons():
    release, finished = threading.Event(), []

    @tool(timeout=0.01)
    def stuck() -> None:
        finished.append(release.wait(5))

    with pytest.raises(ToolTimeoutError):
        await Agent(ScriptedModel(tool_call("stuck")), tools=[stuck]).run("go")
    assert not finished
    release.set()


@pytest.mark.parametrize("case", ["doubt", "slow undo"])
async def test_an_abandoned_threads_inner_call_is_waited_for_and_named(case):
    scope, limits = trio.CancelScope(), Limits(grace=0.01)

    @tool
    async def charge() -> str:
        scope.cancel()
        if case == "doubt":
            await trio.sleep_forever()
        return "charged"

    @charge.compensate
    async def refund(result):
        await trio.sleep(0.05)
        raise OSError

    inner = Agent(ScriptedModel(tool_call("charge"), Pause(99)), tools=[charge], limits=limits)

    def delegate() -> str:
        return inner.run_sync("go").output

    agent = Agent(ScriptedModel(tool_call("delegate")), tools=[delegate], limits=limits)
    with pytest.raises(CompensationError) as caught, scope:
        await agent.run("go")
    assert [effect.call.name for effect in caught.value.effects] == ["charge"]


async def test_progress_after_the_commit_goes_nowhere():
    kept = []

    async def keep(context: ToolContext) -> None:
        kept.append(context)

    result = await MODES[1](Agent(ScriptedModel(tool_call("keep"), "ok"), tools=[keep]), "go", [])
    await kept[0].progress("late")
    assert result.output == "ok"


@pytest.mark.parametrize("mode", MODES)
async def test_retrieval_each_round_and_each_tool_is_a_child_task_of_the_call(mode):
    def note(value=None):
        tasks.append(trio.lowlevel.current_task())
        nurseries.add(tasks[-1].parent_nursery)
        return value

    async def find(query):
        return note([])

    async def look() -> None:
        note()

    tasks, nurseries = [], set()
    model = ScriptedModel(lambda _: note([tool_call("look")] * 2), lambda _: note("Done."))
    await mode(Agent(model, tools=[look], retrieval=Retrieval([find])), "go", [])
    [nursery] = nurseries
    assert (len(set(tasks)), nursery.child_tasks) == (5, frozenset())


@pytest.mark.parametrize("ended_by", ["cancellation", "its timeout"])
async def test_a_thread_past_its_grace_can_make_no_call(ended_by):
    @tool(timeout=0.01 if ended_by == "its timeout" else None)
    def plan() -> None:
        if ended_by == "cancellation":
            trio.from_thread.run_sync(scope.cancel)
        abandoned.wait(20)
        try:
            booker(ledger).run_sync("go")
        except CallStoppedError as error:
            raised.append(error)
        finally:
            done.set()

    ledger, raised, abandoned, done = Ledger(), [], threading.Event(), threading.Event()
    agent = Agent(ScriptedModel(tool_call("plan")), tools=[plan], limits=Limits(grace=0))
    with trio.CancelScope() as scope, suppress(ToolTimeoutError):
        await agent.run("go")
    abandoned.set()
    await trio.to_thread.run_sync(done.wait, 20)
    assert (len(raised), ledger.ran) == (1, [])
