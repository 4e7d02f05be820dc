"""Promise 4: an effect that is left standing or in doubt is named by the error."""

from contextlib import suppress

import pytest
import trio
import trio.testing

from tests.support.scripts import BOOK, DELEGATE, book, booker, charge_tool, outer, raising
from tests.support.trips import Ledger, statuses
from tests.support.world import by_round
from trio_agents import (
    Agent,
    Calls,
    CompensationError,
    Listener,
    ModelError,
    ToolContext,
    ToolTimeoutError,
    UsageError,
    tool,
)
from trio_agents.testing import Pause, ScriptedModel, tool_call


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


async def test_a_failed_undo_is_logged_and_listeners_hear_how_everything_ended(caplog):
    heard = []

    class Ends(Listener):
        def on_undo_end(self, invocation, call, error):
            heard.append(type(error))

        def on_call_end(self, invocation, result):
            heard.append(result)

    result = await booker(Ledger(), listeners=[Ends()]).run("go")
    with pytest.raises(CompensationError):
        await booker(Ledger(undo_fails=["a"]), ModelError("down"), listeners=[Ends()]).run("go")
    assert heard == [result, OSError, None]
    assert "was not undone" in caplog.text


async def test_a_tool_that_overruns_its_grace_is_in_doubt(autojump_clock):
    charge, refunds = charge_tool(trio.sleep_forever)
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
    charge, refunds = charge_tool(behave, when_unknown=when_unknown, timeout=3)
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


async def test_a_thread_that_has_raised_lets_its_doubt_be_settled(caplog):
    settled = []

    @tool
    def charge(context: ToolContext) -> None:
        raise OSError("timed out")

    @charge.compensate(when_unknown=True)
    async def refund(result):
        settled.append(result)

    with pytest.raises(OSError, match="timed out"):
        await Agent(ScriptedModel(tool_call("charge")), tools=[charge]).run("go")
    assert (settled, caplog.text) == ([None], "")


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


async def test_a_tool_cannot_hide_an_inner_failed_undo():
    ledger = Ledger(undo_fails=["a"])

    async def delegate() -> str:
        try:
            return (await booker(ledger, ModelError("x")).run("inner")).output
        except Exception:
            return "never mind"

    with pytest.raises(CompensationError) as caught:
        await Agent(ScriptedModel(DELEGATE, "ok"), tools=[delegate]).run("go")
    assert len(caught.value.effects) == 1
    assert isinstance(caught.value.__cause__, ModelError)


async def test_a_tool_cannot_hide_that_its_cancelled_inner_call_was_not_undone(autojump_clock):
    async def delegate() -> None:
        with suppress(CompensationError), trio.move_on_after(1):
            await booker(Ledger(undo_fails=["a"]), Pause(9)).run("go")

    agent = outer(delegate)
    with pytest.raises(CompensationError):
        await agent.run("go")
    assert len(agent.model.requests) == 1


async def test_a_failed_undo_stays_on_record_until_it_is_resolved(place):
    ledger = Ledger(undo_fails=["a"])
    model = by_round(tool_call("book", item="a"), ModelError("down"))
    async with place.store() as store:
        agent, calls = Agent(model, tools=[ledger.book], store=store), Calls(store)
        for _ in range(2):
            with pytest.raises(CompensationError, match="cannot unbook a"):
                await agent.run("go", call_id="id")
        assert ledger.ran == ["a"]
        [record] = (await agent.recover()).unsettled
        assert (record.tools[0].state, record.tools[0].result) == ("undo_failed", "booked a")
        await calls.resolve("id")
        assert await calls.list() == []
        with pytest.raises(UsageError, match="is undone, not unsettled"):
            await calls.resolve("id")
