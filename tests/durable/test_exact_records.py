"""Details of what the store says of a call, that a small change would break unseen."""

import threading

import pytest
import trio

from tests.durable.world import Place, by_round
from tests.support.faults import before_each_write, fail_once, leaves_it, tells_of
from tests.support.trips import Ledger
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    Calls,
    CommitUnknownError,
    CompensationError,
    Limits,
    ModelError,
    Park,
    StoreError,
    ToolError,
    tool,
)
from trio_agents.events import ToolCompensated
from trio_agents.testing import Pause, ScriptedModel, tool_call

BOOK, PAY = tool_call("book", item="a"), tool_call("pay")
pay = tool(lambda: "paid", name="pay", approval=True)


async def park(request):
    return Park()


async def parked(agent, **options):
    with pytest.raises(CallParkedError) as caught:
        await agent.run("go", **{"call_id": "id"} | options)
    return caught.value


class Remains(Place):
    """What a crash would have left of a database, at the moment of `take`."""

    def __init__(self, file):
        super().__init__(file.folder, str(file.folder / "remains.db"))
        self._file = file

    def take(self):
        self._file.sql(f"VACUUM INTO '{self.address}'")

    def then(self, answer):
        """A model's answer, just before which the crash comes."""
        return lambda request: self.take() or answer


async def tool_states(store, id="id"):
    return [(it.call.name, it.state) for it in (await Calls(store).get(id)).tools]


async def test_each_tool_call_has_its_state_on_record(file):
    async def look() -> str:
        seen.append(await tool_states(store))
        return "seen"

    async def fail() -> str:
        raise OSError

    async def explain(error, request):
        return "it failed"

    seen, names = [], ["absent", "fail", "look", "pay"]
    async with file.store() as store:
        agent = Agent(
            by_round([tool_call(name) for name in names], PAY),
            tools=[fail, look, pay],
            store=store,
            approver=park,
            on_tool_error=explain,
            limits=Limits(tool_concurrency=1),
        )
        await parked(agent)
        assert seen == [[("absent", "not_run"), ("fail", "ran"), ("look", "started")]]
        assert (await tool_states(store))[2:] == [("look", "ran"), ("pay", "awaiting_approval")]
        await Calls(store).decide("id", Allow())
        assert (await tool_states(store))[3:] == [("pay", "not_run")]
        await parked(agent)
        assert (await tool_states(store))[3:] == [("pay", "ran"), ("pay", "awaiting_approval")]


async def test_an_answer_that_was_stopped_and_kept_is_given_again_as_it_was(file):
    async with file.store() as store:
        agent = Agent(ScriptedModel(["Half", Pause(1000)]), store=store)
        async with agent.stream_text("go", call_id="id") as pieces:
            async for _ in pieces:
                await pieces.finish()
        again = await agent.run("go", call_id="id", output=int)
    assert (again.output, again.finish_reason) == ("Half", "interrupted")


@pytest.mark.parametrize("call_id", [None, "id"])
async def test_a_result_that_cannot_be_stored_fails_the_call_and_is_undone_live(file, call_id):
    undone, value = [], threading.Lock()
    odd = tool(lambda: value, name="odd")
    odd.compensate(lambda result: undone.append(result))
    async with file.store() as store:
        agent = Agent(ScriptedModel(tool_call("odd")), tools=[odd], store=store)
        with pytest.raises(ToolError, match="would not outlast a crash"):
            await agent.run("go", call_id=call_id)
    assert (undone, file.open_rows()) == ([value], 0)


async def test_a_call_with_no_turn_to_store_frees_its_conversation_for_other_stores(file):
    async with file.store() as first, file.store() as second:
        with pytest.raises(ModelError):
            await Agent(ScriptedModel(ModelError("down")), store=first).run("go", conversation="c")
        with trio.fail_after(10):
            result = await Agent(ScriptedModel("hi"), store=second).run("go", conversation="c")
    assert result.output == "hi"


async def test_a_finished_round_is_written_once_however_often_the_call_resumes(file):
    written = []
    async with file.store() as store:
        before_each_write(store, lambda it: written.extend(it.call.facts if it.call else ()))
        model = by_round(["First round.", BOOK], BOOK, PAY, PAY)
        agent = Agent(model, tools=[Ledger().book, pay], store=store, approver=park)
        await parked(agent)
        await Calls(store).decide("id", Allow())
        await parked(agent)
    assert str(written).count("First round.") == 1


async def test_one_write_of_a_call_ends_before_the_next_starts(file):
    async def slowly(lease, change, seconds):
        writing.append(change)
        assert len(writing) == 1
        await trio.sleep(0.005)
        await write(lease, change, seconds)
        writing.clear()

    async def wait(seconds: float) -> None:
        await trio.sleep(seconds)

    writing, model = [], by_round([tool_call("wait", seconds=n / 500) for n in range(6)], "ok")
    async with file.store() as store:
        write, store.write = store.write, slowly
        assert (await Agent(model, tools=[wait], store=store).run("go")).output == "ok"


async def test_an_undo_is_on_record_by_the_time_that_the_reader_hears_of_it(file):
    async def read():
        async with agent.stream("go", call_id="id") as events:
            async for event in events:
                if type(event) is ToolCompensated:
                    seen.extend(await tool_states(store))

    seen = []
    async with file.store() as store:
        agent = Agent(by_round(BOOK, ModelError("down")), tools=[Ledger().book], store=store)
        with pytest.raises(ModelError):
            await read()
    assert seen == [("book", "undone")]


async def test_a_call_with_no_id_can_park_at_its_first_tool(file):
    async with file.store() as store:
        agent = Agent(by_round(PAY, "ok"), tools=[pay], store=store, approver=park)
        id = (await parked(agent, call_id=None)).call_id
        assert (await agent.resume(id, Allow())).output == "ok"


async def test_a_write_gets_the_whole_timeout_unless_the_one_before_it_failed(file):
    async def third_fails(lease, change, seconds):
        waits.append(seconds)
        if len(waits) == 3:
            raise StoreError("full")
        return await write(lease, change, seconds)

    waits = []
    async with file.store() as store:
        write, store.write, tools = store.write, third_fails, [Ledger().book]
        with pytest.raises(StoreError, match="full"):
            await Agent(by_round(BOOK, BOOK), tools=tools, store=store).run("go")
    assert waits[:5] == [30, 30, 30, 1, 30]


async def test_a_tool_that_was_stopped_as_its_intent_was_written_is_not_in_doubt(file):
    model, ledger = by_round(BOOK, tool_call("book", item="b")), Ledger(undo_fails=["a"])
    async with file.store() as store:
        before_each_write(
            store, lambda it: ledger.booked and tells_of(it, "ToolStarted") and scope.cancel()
        )
        with pytest.raises(CompensationError), trio.CancelScope() as scope:
            await Agent(model, tools=[ledger.book], store=store).run("go", call_id="id")
        assert await tool_states(store) == [("book", "undo_failed")]
    assert ledger.ran == ["a"]


async def test_a_step_that_was_not_written_goes_with_the_end_of_the_record(file):
    async with file.store() as store:
        fail_once(store, lambda change: tells_of(change, "UndoEnded"))
        tools = [Ledger(undo_fails=["a"]).book]
        agent = Agent(by_round(BOOK, ModelError("down")), tools=tools, store=store)
        with pytest.raises(CompensationError):
            await agent.run("go", call_id="id")
        assert await tool_states(store) == [("book", "undo_failed")]


async def test_an_undo_that_could_not_be_recorded_is_made_before_the_next_call(file):
    ledger, model = Ledger(), ScriptedModel(BOOK, ModelError("down"), "hi")
    async with file.store() as store:
        fail_once(store, lambda change: leaves_it(change, "undoing"))
        agent = Agent(model, tools=[ledger.book], store=store)
        with pytest.raises(CompensationError):
            await agent.run("go", call_id="id")
        assert ledger.undone == []
        await agent.run("go")
    assert ledger.undone == ["a"]


async def test_a_call_that_may_or_may_not_have_parked_can_be_resumed(file):
    async with file.store() as store:
        fail_once(store, lambda it: leaves_it(it, "parked"), CommitUnknownError)
        agent = Agent(by_round(PAY), tools=[pay], store=store, approver=park)
        with pytest.raises(CommitUnknownError):
            await agent.run("go", call_id="id")
        with trio.fail_after(10):
            await parked(agent)
