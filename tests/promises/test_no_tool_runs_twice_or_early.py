"""Promise 7: when a tool may start, and that it starts once."""

import pytest
import trio
import trio.testing

from tests.support.faults import fail_once, tells_of
from tests.support.scripts import BOOK
from tests.support.trips import MODES, Ledger
from trio_agents import Agent, ChatChunk, CommitUnknownError, Limits, ModelError, StoreError, tool
from trio_agents.deltas import Finish, ToolCallDelta
from trio_agents.events import CompleteToolCall
from trio_agents.testing import Pause, ScriptedModel, tool_call


@pytest.mark.parametrize(
    ("kind", "eager", "starts"),
    [("read_only", False, 1), ("undoable", False, 1), ("plain", False, 6), ("plain", True, 1)],
)
async def test_when_a_tool_starts(kind, eager, starts, autojump_clock):
    times = []

    @tool(read_only=kind == "read_only")
    async def work(text: str) -> str:
        times.append(trio.current_time())

    if kind == "undoable":
        work.compensate(lambda result: None)
    half, rest = ToolCallDelta(0, '{"text": "\\"}', "id", "work"), ToolCallDelta(0, '"}')
    model = ScriptedModel([half, Pause(1), rest, Pause(5)], "ok")
    await MODES[1](Agent(model, tools=[work], eager_tools=eager), "go", [])
    assert times == [starts]


async def plain() -> None:
    await trio.sleep(9)


@pytest.mark.parametrize(
    ("concurrency", "calls"), [(None, [tool_call("plain"), BOOK]), (1, [BOOK, tool_call("plain")])]
)
async def test_a_safe_tool_starts_early_if_it_need_not_wait_its_turn(
    concurrency, calls, autojump_clock
):
    ledger, limits = Ledger(), Limits(tool_concurrency=concurrency)
    agent = Agent(ScriptedModel([*calls, Pause(9)]), tools=[plain, ledger.book], limits=limits)
    async with agent.stream("go"):
        await trio.sleep(1)
        assert ledger.booked == ["a"]


@pytest.mark.parametrize(
    ("concurrency", "ends"), [(None, [1, 2, 3]), (1, [3, 5, 6]), (2, [2, 3, 3])]
)
async def test_tool_concurrency(concurrency, ends, autojump_clock):
    ended = []

    async def wait(seconds: int) -> int:
        await trio.sleep(seconds)
        ended.append(trio.current_time())
        return seconds

    model = ScriptedModel([tool_call("wait", seconds=n) for n in (3, 2, 1)], "ok")
    await Agent(model, tools=[wait], limits=Limits(tool_concurrency=concurrency)).run("go")
    assert ended == ends
    assert [message.text for message in model.requests[1].messages[-3:]] == ["3", "2", "1"]


async def test_in_order_means_that_an_early_tool_waits_its_turn():
    ledger = Ledger()

    async def plain() -> str:
        ledger.ran.append("plain")

    model = ScriptedModel([tool_call("plain"), BOOK, "..."], "ok")
    agent = Agent(model, tools=[plain, ledger.book], limits=Limits(tool_concurrency=1))
    await MODES[2](agent, "go", [])
    assert ledger.ran == ["plain", "a"]


async def test_workers_that_meet_at_the_last_waiting_tool_run_it_once():
    ledger = Ledger()
    model = ScriptedModel([tool_call("book", item=item) for item in "abc"], "ok")
    await Agent(model, tools=[ledger.book], limits=Limits(tool_concurrency=2)).run("go")
    assert sorted(ledger.ran) == ["a", "b", "c"]


async def test_arguments_that_go_on_after_their_end_fail_the_call():
    ledger = Ledger()
    steps = [ToolCallDelta(0, '{"item": "a"}', "id", "book"), "...", ToolCallDelta(0, '{"x": 1}')]
    with pytest.raises(ModelError, match="went on"):
        await MODES[2](Agent(ScriptedModel(steps), tools=[ledger.book]), "go", [])
    assert not ledger.standing


async def test_a_cut_off_round_completes_no_tool_call():
    async def ping() -> None: ...

    script = ScriptedModel([ChatChunk([ToolCallDelta(0, "", "1", "ping"), Finish("length")])])
    async with Agent(script, tools=[ping], accept_incomplete=True).stream("go") as events:
        assert [event async for event in events if type(event) is CompleteToolCall] == []


async def test_a_call_with_no_arguments_is_complete_at_the_rounds_end():
    async def ping() -> None: ...

    model = ScriptedModel([ToolCallDelta(0, "", "id", "ping"), tool_call("nope")], "ok")
    async with Agent(model, tools=[ping]).stream("go") as events:
        names = [event.call.name async for event in events if isinstance(event, CompleteToolCall)]
    assert sorted(names) == ["nope", "ping"]
    assert [execution.name for execution in events.result.tool_executions] == ["ping", "nope"]


@pytest.mark.parametrize("call_id", [None, "id"])
@pytest.mark.parametrize("lands", [False, True])
async def test_an_intent_that_may_have_landed_starts_no_tool_and_leaves_nothing(
    file, world, call_id, lands
):
    async with file.store() as store:
        fail_once(store, lambda it: tells_of(it, "ToolStarted"), CommitUnknownError, lands=lands)
        with pytest.raises(StoreError, match="no reply") as caught:
            await world.trip(store).run("go", call_id=call_id)
    assert (type(caught.value), world.lines("book"), file.open_rows()) == (StoreError, [], 0)
