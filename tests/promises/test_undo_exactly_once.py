"""Promise 3: finished effects are undone once, newest first, on every way out but success."""

import pytest
import trio
import trio.testing

from tests.support.crashes import Remains
from tests.support.faults import before_each_write, tells_of
from tests.support.faulty_stores import Broken
from tests.support.scripts import BOOK, HI, book, booker, charge_tool, outer, raising
from tests.support.shop import tool_states
from tests.support.trips import MODES, Ledger
from tests.support.world import by_round
from trio_agents import (
    Agent,
    CompensationError,
    Limits,
    Listener,
    ModelError,
    RoundLimitError,
    ToolContext,
    VisibleToolError,
    tool,
)
from trio_agents.events import ToolCompensated
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, tool_call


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


async def test_a_visible_error_goes_to_the_model_and_undoes_nothing():
    ledger = Ledger()
    charge, refunds = charge_tool(raising(VisibleToolError("declined")), when_unknown=True)
    model = ScriptedModel([book("a"), tool_call("charge")], "No.")
    await Agent(model, tools=[ledger.book, charge]).run("go")
    told = model.requests[1].messages[-1]
    assert (told.text, told.status, refunds, ledger.standing) == ("declined", "error", [], ["a"])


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


async def test_what_a_failed_tool_had_undone_is_not_undone_again():
    ledger, store = Ledger(), MemoryStore()

    async def delegate() -> None:
        await booker(ledger, store=store).run("go", conversation="inner")
        raise VisibleToolError("no")

    with pytest.raises(ModelError):
        await outer(delegate, ModelError("down")).run("go")
    assert ledger.undone == ["a"]


async def test_a_stopped_turn_that_cannot_be_stored_is_reported_as_undone():
    ledger = Ledger()
    agent = Agent(ScriptedModel(BOOK, ModelError("down")), tools=[ledger.book], store=Broken())
    with pytest.raises(ModelError) as caught:
        await agent.run("go", conversation="c")
    assert ([type(e) for e in caught.value.other_errors], ledger.undone) == ([OSError], ["a"])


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


async def test_a_dead_calls_effects_are_undone_in_reverse_of_the_order_they_ended_in(file):
    @tool
    async def book(item: str) -> str:
        if item == "a":
            await b_ended.wait()
        return item

    @book.compensate
    async def unbook(result: str) -> None:
        undone.append(result)

    class Ends(Listener):
        def on_tool_end(self, invocation, execution):
            b_ended.set()

    remains, b_ended, undone = Remains(file), trio.Event(), []
    model = by_round([BOOK, tool_call("book", item="b")], remains.then("ok"))
    async with file.store() as store:
        await Agent(model, tools=[book], store=store, listeners=[Ends()]).run("go")
    async with remains.store() as store:
        await Agent(HI, tools=[book], store=store).recover()
    assert undone == ["a", "b"]


async def test_a_tool_that_ran_again_is_undone_once(file):
    @tool(idempotent=True)
    async def book(item: str) -> str:
        if place is file:
            remains.take()
        return item

    @book.compensate(when_unknown=True)
    async def unbook(result: str | None) -> None:
        undone.append(result)

    remains = Remains(file)
    for place in (file, remains):
        undone = []
        async with place.store() as store:
            agent = Agent(by_round(BOOK, ModelError("down")), tools=[book], store=store)
            with pytest.raises(ModelError):
                await agent.run("go", call_id="id")
        assert undone == ["a"]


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
