"""Details of undoing, and of calls inside calls, that a small change would break unseen."""

import gc
import weakref
from contextlib import suppress

import pytest
import trio
import trio.testing

from tests.support.trips import MODES, Ledger, statuses
from trio_agents import (
    Agent,
    CompensationError,
    Edit,
    Image,
    LimitError,
    Limits,
    Listener,
    ModelError,
    StoreError,
    Usage,
    VisibleToolError,
    tool,
)
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, tool_call

BOOK = tool_call("book", item="a")
DOWN = ModelError("down")


class Parents(Listener):
    def __init__(self):
        self.seen = []

    def on_call_start(self, invocation):
        self.seen.append(invocation.parent_id)


class FullStore(MemoryStore):
    async def add(self, conversation, messages):
        raise StoreError("full")


def booker(ledger, *then, **options):
    return Agent(ScriptedModel(BOOK, *then or ["ok"]), tools=[ledger.book], **options)


def outer(function, *then, **options):
    script = ScriptedModel(tool_call(function.__name__), *then or ["ok"])
    return Agent(script, tools=[function], **options)


async def test_what_a_failed_tool_had_undone_is_not_undone_again():
    ledger, store = Ledger(), MemoryStore()

    async def delegate() -> None:
        await booker(ledger, store=store).run("go", conversation="inner")
        raise VisibleToolError("no")

    with pytest.raises(ModelError):
        await outer(delegate, DOWN).run("go")
    assert ledger.undone == ["a"]


async def test_a_failed_tools_inner_turn_is_not_stored_as_finished():
    store = MemoryStore()

    async def delegate() -> None:
        await Agent(ScriptedModel("ok"), store=store).run("go", conversation="inner")
        raise VisibleToolError("no")

    await outer(delegate).run("go")
    assert await store.read("inner") == []


async def test_inner_history_says_undone_when_the_tools_own_compensator_did_it():
    ledger, store = Ledger(), MemoryStore()

    @tool
    async def trip() -> None:
        await booker(ledger, store=store).run("go", conversation="inner")

    @trip.compensate
    async def cancel_trip(result): ...

    with pytest.raises(ModelError):
        await Agent(ScriptedModel(tool_call("trip"), DOWN), tools=[trip]).run("go")
    assert (statuses(await store.read("inner")), ledger.undone) == (["undone"], [])


async def test_a_failed_undo_is_logged_and_listeners_hear_how_everything_ended(caplog):
    heard = []

    class Ends(Listener):
        def on_undo_end(self, invocation, call, error):
            heard.append(type(error))

        def on_call_end(self, invocation, result):
            heard.append(result)

    result = await booker(Ledger(), listeners=[Ends()]).run("go")
    with pytest.raises(CompensationError):
        await booker(Ledger(undo_fails=["a"]), DOWN, listeners=[Ends()]).run("go")
    assert heard == [result, OSError, None]
    assert "was not undone" in caplog.text


async def test_finishing_does_not_commit_while_a_tool_is_in_doubt(autojump_clock):
    slow = Ledger(seconds=99)

    async def finish():
        async with stream:
            await trio.sleep(1)
            await stream.finish()

    stream = booker(slow).stream("go")
    with pytest.raises(CompensationError):
        await finish()
    assert not stream.committed


async def test_a_tool_cannot_hide_that_its_cancelled_inner_call_was_not_undone(autojump_clock):
    async def delegate() -> None:
        with suppress(CompensationError), trio.move_on_after(1):
            await booker(Ledger(undo_fails=["a"]), Pause(9)).run("go")

    agent = outer(delegate)
    with pytest.raises(CompensationError):
        await agent.run("go")
    assert len(agent.model.requests) == 1


async def test_a_doubt_carries_the_tools_error_and_no_handler_is_asked():
    @tool
    async def charge() -> None:
        raise OSError("timed out")

    @charge.compensate
    async def refund(result): ...

    asked = []
    agent = Agent(
        ScriptedModel(tool_call("charge")), tools=[charge], on_tool_error=lambda *a: asked.append(a)
    )
    with pytest.raises(CompensationError) as caught:
        await agent.run("go")
    assert (type(caught.value.effects[0].error), asked) == (OSError, [])


async def test_a_store_that_fails_after_the_undo_is_reported():
    with pytest.raises(ModelError) as caught:
        await booker(Ledger(), DOWN, store=FullStore()).run("go", conversation="c")
    assert [type(error) for error in caught.value.other_errors] == [StoreError]


async def test_a_write_is_read_back_although_the_caller_is_cancelled():
    class LosesItsReply(MemoryStore):
        async def add(self, conversation, messages):
            await super().add(conversation, messages)
            scope.cancel()
            raise StoreError("no reply")

    ledger = Ledger()
    with trio.CancelScope() as scope:
        await booker(ledger, store=LosesItsReply()).run("go", conversation="c")
    assert (scope.cancelled_caught, ledger.standing) == (False, ["a"])


async def test_waiting_for_a_conversation_leaves_nothing_behind(autojump_clock):
    async def call(seconds):
        held.append(weakref.ref(heavy := Heavy()))
        with trio.move_on_after(seconds):
            await agent.run("go", conversation="c", dependencies=heavy)

    class Heavy: ...

    held, agent = [], Agent(ScriptedModel([Pause(1), "ok"], repeat=True))
    async with trio.open_nursery() as nursery:
        for seconds in (9, 0.5, 9, 9):
            nursery.start_soon(call, seconds)
    store, agent = weakref.ref(agent.store), None
    await trio.lowlevel.checkpoint()
    gc.collect()
    assert [it() for it in (*held, store)] == [None] * 5


async def test_a_call_that_outlives_a_stream_is_undone_by_itself(nursery, autojump_clock):
    ledger = Ledger()

    async def background():
        with pytest.raises(ModelError):
            await booker(ledger, [Pause(5), DOWN]).run("go")

    agent = Agent(ScriptedModel([Pause(1), "ok"]), system=lambda _: nursery.start_soon(background))
    await MODES[1](agent, "go", [])
    await trio.sleep(9)
    assert ledger.undone == ["a"]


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
        await Agent(ScriptedModel(tool_call("work"), [Pause(5), DOWN]), tools=[work]).run("go")
    await trio.sleep(5)
    assert parents.seen == [None]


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


async def test_the_limits_of_depth_and_of_tool_calls_are_themselves_allowed():
    async def delegate() -> None:
        await booker(Ledger()).run("go")

    assert (await outer(delegate).run("go", limits=Limits(depth=1, tool_calls=2))).output == "ok"
    for limits in (Limits(depth=0), Limits(tool_calls=1)):
        with pytest.raises(LimitError):
            await outer(delegate).run("go", limits=limits)


async def test_no_round_starts_once_an_inner_call_has_used_up_the_tokens():
    async def delegate() -> None:
        with suppress(LimitError):
            await Agent(ScriptedModel(["ok", Usage(9, 9)])).run("go")

    agent = outer(delegate, limits=Limits(tokens=10))
    with pytest.raises(LimitError):
        await agent.run("go")
    assert len(agent.model.requests) == 1


@pytest.mark.parametrize("result", ["done", ["done", Image(b"x", "image/png")]])
async def test_the_model_hears_of_an_edit_and_then_of_the_whole_result(result):
    @tool(approval=True)
    async def work(size: int) -> object:
        return result

    async def approver(request):
        return Edit({"size": 2})

    agent = Agent(ScriptedModel(tool_call("work", size=1), "ok"), tools=[work], approver=approver)
    [execution] = (await agent.run("go")).tool_executions
    assert list(execution.message.parts[1:]) == ([result] if result == "done" else result)
