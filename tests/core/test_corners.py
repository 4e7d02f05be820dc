"""The runtime's rarer paths."""

import pytest
import trio
import trio.testing

from tests.support.trips import MODES, Ledger, by_events, by_text, statuses
from trio_agents import (
    Agent,
    CallStoppedError,
    ChatChunk,
    CompensationError,
    Content,
    Image,
    IncompleteResponseError,
    Limits,
    ModelError,
    OnCommitError,
    RoundLimitError,
    ToolContext,
    UsageError,
    VisibleToolError,
    tool,
)
from trio_agents.events import ToolCompensated, ToolProgress
from trio_agents.rag import Retrieval
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call

BOOK = tool_call("book", item="a")


class Broken(MemoryStore):
    """It gives one read, and then fails."""

    async def add(self, conversation, messages):
        self.read = self.add_again
        raise OSError("disk")

    async def add_again(self, *details):
        raise OSError("gone")


async def test_finishing_a_failed_or_cancelled_stream_raises():
    async with Agent(ScriptedModel(["a", ModelError("down")])).stream_text("go") as pieces:
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(ModelError):
            await pieces.finish()
    async with Agent(ScriptedModel("a")).stream_text("go") as pieces:
        pieces.cancel()
        with pytest.raises(CallStoppedError):
            await pieces.finish()


async def test_after_the_commit_cancel_and_finish_change_nothing():
    async with Agent(ScriptedModel("a")).stream_text("go") as pieces:
        with pytest.raises(UsageError, match="open already"):
            await pieces.__aenter__()
        assert [piece async for piece in pieces] == ["a"]
        pieces.cancel()
        assert (await pieces.finish()).finish_reason == "stop"
    assert [message.text for message in pieces.messages] == ["go", "a"]


async def test_finishing_undoes_only_what_a_cut_off_tool_left(autojump_clock):
    ledger = Ledger()

    async def delegate() -> None:
        await Agent(ScriptedModel(tool_call("book", item="b"), "ok"), tools=[ledger.book]).run("in")
        await trio.sleep_forever()

    agent = Agent(ScriptedModel(BOOK, tool_call("delegate")), tools=[ledger.book, delegate])
    async with agent.stream("go") as events:
        await trio.sleep(1)
        result = await events.finish()
    assert (ledger.standing, statuses(result.messages)) == (["a"], ["ok", "undone"])


async def test_stop_after_a_failure_shows_the_undoing_and_logs_the_error(caplog):
    agent = Agent(ScriptedModel(BOOK, ModelError("down")), tools=[Ledger().book])
    async with agent.stream("go") as events:
        await trio.testing.wait_all_tasks_blocked()
        events.cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert [type(event) async for event in events] == [ToolCompensated]
    assert "down" in caplog.text


async def test_a_shielded_reader_never_takes_a_stopped_call_for_a_whole_one():
    with trio.CancelScope() as scope:
        async with Agent(ScriptedModel(["a", Pause(99)])).stream_text("go") as pieces:
            await anext(pieces)
            scope.cancel()
            with trio.CancelScope(shield=True), pytest.raises(CallStoppedError):
                await anext(pieces)
    assert scope.cancelled_caught


async def test_an_inner_turn_that_cannot_be_stored_is_raised_and_does_not_undo_the_commit():
    async def delegate() -> str:
        return (await Agent(ScriptedModel("in"), store=Broken()).run("", conversation="i")).output

    ledger, model = Ledger(), ScriptedModel([tool_call("delegate"), BOOK], "ok")
    agent = Agent(model, tools=[delegate, ledger.book])
    with pytest.raises(OnCommitError, match="was not stored") as caught:
        await agent.run("go", conversation="c")
    assert (caught.value.result.output, ledger.standing) == ("ok", ["a"])
    assert await agent.store.read("c") == list(caught.value.result.messages)


async def test_a_stopped_turn_that_cannot_be_stored_is_reported_as_undone():
    ledger = Ledger()
    agent = Agent(ScriptedModel(BOOK, ModelError("down")), tools=[ledger.book], store=Broken())
    with pytest.raises(ModelError) as caught:
        await agent.run("go", conversation="c")
    assert ([type(e) for e in caught.value.other_errors], ledger.undone) == ([OSError], ["a"])


async def test_an_exit_in_a_compensator_is_not_replaced():
    ledger = Ledger()

    @tool
    async def hold() -> None: ...

    @hold.compensate
    async def release(result):
        raise SystemExit(3)

    model = ScriptedModel(BOOK, tool_call("hold"), ModelError("down"))
    with pytest.raises(SystemExit) as caught:
        await Agent(model, tools=[ledger.book, hold]).run("go")
    assert ("hold" in str(caught.value.__notes__), ledger.undone) == (True, ["a"])


async def test_doubt_that_its_compensator_fails_to_settle_fails_the_call():
    @tool
    async def charge() -> None:
        raise OSError("reset")

    @charge.compensate(when_unknown=True)
    async def refund(result):
        raise OSError("still down")

    model = ScriptedModel(tool_call("charge"), "ok")
    with pytest.raises(CompensationError, match="in doubt"):
        await Agent(model, tools=[charge], on_tool_error=lambda error, call: "sorry").run("go")
    assert len(model.requests) == 1


async def test_a_tool_that_declines_in_its_grace_did_nothing(autojump_clock):
    @tool
    async def charge() -> None:
        await trio.sleep(2)
        raise VisibleToolError("declined")

    charge.compensate(lambda result: 1 / 0, when_unknown=True)
    agent = Agent(ScriptedModel(tool_call("charge")), tools=[charge])
    with trio.move_on_after(1):
        await agent.run("go", conversation="c")
    assert (await agent.store.read("c"))[-1].text == "declined"


async def test_results_with_files_and_results_that_cannot_be_written():
    picture, circle = Image(b"x", "image/png"), []
    circle.append(circle)

    async def look() -> list:
        return ["see", picture, {"n": 1}]

    async def loop() -> list:
        return circle

    agent = Agent(ScriptedModel(tool_call("look"), tool_call("loop")), tools=[look, loop])
    with pytest.raises(ValueError, match="holds itself"):
        await agent.run("go", conversation="c")
    history = await agent.store.read("c")
    assert history[2].parts == ("see", picture, '{"n":1}')
    assert "could not be recorded" in history[4].text


async def test_an_approver_or_a_moderator_that_gives_no_verdict_lets_nothing_run():
    class Vague:
        async def moderate(self, message):
            return "fine"

    ledger = Ledger()
    with pytest.raises(UsageError, match="no verdict"):
        await Agent(ScriptedModel(BOOK), tools=[ledger.book], moderation=Vague()).run("go")
    ledger.book.approval = True
    with pytest.raises(UsageError, match="approver"):
        await Agent(ScriptedModel(BOOK), tools=[ledger.book], approver=Vague().moderate).run("go")
    assert not ledger.ran


async def test_a_stream_of_ones_own_that_just_ends_is_cut_off():
    class Abrupt(ScriptedModel):
        def stream(self, request):
            return self

        def __aiter__(self):
            self.chunks = [ChatChunk("half")]
            return self

        async def __anext__(self):
            if not self.chunks:
                raise StopAsyncIteration
            return self.chunks.pop()

    with pytest.raises(IncompleteResponseError):
        await by_text(Agent(Abrupt()), "go", [])


async def test_invalid_answers_count_as_rounds():
    with pytest.raises(RoundLimitError):
        await Agent(ScriptedModel("no", "no"), limits=Limits(rounds=2)).run("go", output=int)


async def test_workers_that_meet_at_the_last_waiting_tool_run_it_once():
    ledger = Ledger()
    model = ScriptedModel([tool_call("book", item=item) for item in "abc"], "ok")
    await Agent(model, tools=[ledger.book], limits=Limits(tool_concurrency=2)).run("go")
    assert sorted(ledger.ran) == ["a", "b", "c"]


@pytest.mark.parametrize("mode", MODES)
async def test_retrieved_text_is_sent_and_not_stored(mode):
    async def find(query):
        return [Content("a passage")]

    model = ScriptedModel("ok")
    result = await mode(Agent(model, retrieval=Retrieval([find])), "go", [])
    assert "a passage" in model.requests[0].messages[0].text
    assert (result.messages[0].text, result.sources[0].text) == ("go", "a passage")


async def test_a_conversation_is_passed_on_wherever_its_waiter_is_cancelled():
    async def scenario(point):
        agent = Agent(ScriptedModel("a", repeat=True))
        async with trio.open_nursery() as nursery:
            await nursery.start(hold_for_a_moment, agent)
            with point:
                await agent.run("waiter", conversation="c")
        with trio.fail_after(5):
            assert (await agent.run("last", conversation="c")).output == "a"

    async def hold_for_a_moment(agent, task_status):
        async with agent.stream_text("holder", conversation="c") as pieces:
            task_status.started()
            async for _ in pieces:
                await trio.testing.wait_all_tasks_blocked()

    assert await cancellation_sweep(scenario) > 5


async def test_many_inner_calls_wait_for_one_conversation():
    inner = Agent(ScriptedModel("a", repeat=True))

    async def delegate() -> None:
        await inner.run("question", conversation="i")

    await Agent(ScriptedModel([tool_call("delegate")] * 4, "ok"), tools=[delegate]).run("go")
    assert len(await inner.store.read("i")) == 8


async def test_progress_from_a_thread():
    def work(context: ToolContext) -> None:
        context.progress_from_thread({"done": 1})

    agent = Agent(ScriptedModel(tool_call("work"), "ok", repeat=True), tools=[work])
    async with agent.stream("go") as events:
        assert [e.progress async for e in events if isinstance(e, ToolProgress)] == [{"done": 1}]
    assert (await by_events(agent, "go", [])).output == (await agent.run("go")).output


async def test_room_that_one_producer_leaves_goes_to_the_next(autojump_clock):
    async def work(context: ToolContext) -> None:
        await trio.sleep(2)
        await context.progress(None)
        reported.append(None)
        await trio.sleep(9)

    reported, model = [], ScriptedModel([tool_call("work")] * 9, "ok")
    async with Agent(model, tools=[work], limits=Limits(buffer=4)).stream("go") as events:
        with trio.move_on_after(1):
            async for _ in events:
                pass
        await trio.sleep(2)
        assert len(reported) == 4
        for _ in range(3):
            await anext(events)
        await trio.sleep(1)
        assert len(reported) == 7


@pytest.mark.parametrize("inside", [False, True])
async def test_progress_counts_against_the_buffer_from_a_sub_agent_too(inside, autojump_clock):
    async def work(context: ToolContext) -> None:
        for _ in range(50):
            await context.progress({"text": "x" * 1000})
            reported.append(None)

    reported, limits = [], Limits(buffer_bytes=2000)
    agent = Agent(ScriptedModel(tool_call("work")), tools=[work], limits=limits)
    if inside:
        model = ScriptedModel(tool_call("help", task="x"))
        agent = Agent(model, tools=[agent.as_tool("help")], limits=limits)
    async with agent.stream("go"):
        await trio.sleep(1)
        assert len(reported) == (5 if inside else 2)
