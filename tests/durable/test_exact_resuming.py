"""Details of going on from a journal, that a small change would break unseen."""

import trio

from tests.durable.test_exact_records import BOOK, PAY, Remains, park, parked, pay, steps
from tests.durable.world import by_round
from tests.support.trips import Ledger, by_text, said
from trio_agents import Agent, Allow, Calls, ToolCall, tool
from trio_agents.testing import Pause, ScriptedModel, tool_call


class Gated(ScriptedModel):
    """Its answer stands still at each `Pause`, until a tool lets it go on."""

    def __init__(self, monkeypatch, *answers):
        super().__init__(*answers)
        self.gate, sleep = trio.Semaphore(0), trio.sleep
        monkeypatch.setattr(
            trio, "sleep", lambda it: self.gate.acquire() if it == 999 else sleep(it)
        )


GATE = Pause(999)


async def test_what_a_response_said_after_its_first_tool_started_is_kept(file, monkeypatch):
    @tool(read_only=True)
    async def look() -> str:
        model.gate.release()
        return "seen"

    remains, first = Remains(file), [tool_call("look"), "Then", GATE, " more.", BOOK]
    model = Gated(monkeypatch, first, remains.then("lost"))
    async with file.store() as store:
        agent = Agent(model, tools=[look, Ledger().book], store=store)
        before = await by_text(agent, "go", [], call_id="id")
    async with remains.store() as store:
        after = await Agent(ScriptedModel("ok"), tools=[Ledger().book], store=store).resume("id")
    assert after.messages[:-1] == before.messages[:-1]
    assert said(after.messages) == "Then more.ok"


async def test_tool_calls_that_came_with_one_id_are_resumed_with_their_own(file, monkeypatch):
    @tool(read_only=True)
    async def look(last: bool) -> str:
        if last:
            remains.take()
            model.gate.release()
        return "seen"

    remains, twins = Remains(file), [ToolCall("x", "look", {"last": it}) for it in (False, True)]
    model = Gated(monkeypatch, [*twins, GATE], "lost")
    async with file.store() as store:
        before = await by_text(Agent(model, tools=[look], store=store), "go", [], call_id="id")
    async with remains.store() as store:
        after = await Agent(ScriptedModel("ok"), store=store).resume("id")
    assert after.messages[1].tool_calls == before.messages[1].tool_calls


async def test_history_keeps_the_text_that_a_dead_stream_had_delivered(file):
    remains = Remains(file)
    mail = tool(lambda: "sent", name="mail")
    model = by_round(["Mailing.", tool_call("mail")], remains.then("lost"))
    async with file.store() as store:
        await by_text(Agent(model, tools=[mail], store=store), "go", [], conversation="c")
    async with remains.store() as store:
        await Agent(ScriptedModel(), store=store).recover()
        assert said(await store.read("c")) == "Mailing."


async def test_a_resumed_call_does_not_write_its_earlier_rounds_again(file):
    async with file.store() as store:
        agent = Agent(by_round(PAY, PAY), tools=[pay], store=store, approver=park)
        await parked(agent)
        await Calls(store).decide("id", Allow())
        await parked(agent)
    assert sum("0/1" in step for step in steps(file)) == 1
