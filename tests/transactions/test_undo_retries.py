"""An undo that failed is tried again: by itself where that is safe, and else when asked."""

import pytest
import trio

from tests.support.bank import Bank, charging
from tests.support.trips import statuses
from tests.support.world import die_during
from trio_agents import (
    Agent,
    Calls,
    CompensationError,
    Limits,
    ModelError,
    ToolContext,
    UsageError,
    tool,
)
from trio_agents.testing import Pause, ScriptedModel, tool_call

DOWN = ModelError("down")


async def test_an_idempotent_compensator_outlasts_a_short_outage(autojump_clock):
    bank = Bank(idempotent=True)
    bank.down = ["refund"] * 4
    with pytest.raises(ModelError):
        await bank.agent(charging(5), DOWN).run("go")
    assert (bank.standing, len(bank.refunds)) == ([], 1)


async def test_each_recovery_tries_it_again_and_history_follows(store):
    bank = Bank(idempotent=True)
    bank.down = ["refund"] * 3
    agent = bank.agent(charging(5), DOWN, store=store, limits=Limits(undo_timeout=0.05))
    with pytest.raises(CompensationError):
        await agent.run("go", conversation="c")
    await store.add("c", (await store.read("c"))[:1])
    assert statuses(await store.read("c")) == ["undo_failed"]
    reports = [await agent.recover() for _ in range(3)]
    assert [(len(it.unsettled), len(it.undone)) for it in reports] == [(1, 0), (1, 0), (0, 1)]
    history = await store.read("c")
    assert (bank.standing, statuses(history), history[-1].text) == ([], ["undone"], "go")


async def test_any_other_is_repeated_only_by_retry(store, bank):
    bank.down = ["refund"] * 2
    agent = bank.agent(charging(5), charging(7), DOWN, store=store)
    with pytest.raises(CompensationError):
        await agent.run("go", call_id="id")
    bank.down = ["refund"]
    await agent.recover()
    assert bank.standing == [5, 7]
    with pytest.raises(CompensationError, match="refund is down"):
        await agent.retry("id")
    assert bank.standing == [7]
    assert (await agent.retry("id", by="ops")).state == "undone"
    assert (bank.standing, len(bank.refunds)) == ([], 2)
    assert "ops" in [it.by for it in (await Calls(store).get("id")).timeline]
    with pytest.raises(UsageError, match="has no call"):
        await agent.retry("other")


@pytest.mark.parametrize("how", ["raises", "dies"])
async def test_what_a_tool_remembers_is_there_when_it_is_in_doubt(place, how):
    got = []

    @tool
    async def write(context: ToolContext) -> str:
        await context.remember(old := {"text": b"\xffold", "mode": (6, 4)})
        old["text"] = "changed afterwards"
        agent.model.requests.append("as good as a second request")
        await trio.sleep(1000 * (how == "dies"))
        raise OSError("half written")

    @write.compensate(when_unknown=True)
    async def restore(result, context: ToolContext):
        got.append((result, context.remembered))

    def build():
        options = {"tools": [write], "store": place.store(), "limits": Limits(grace=0)}
        return Agent(ScriptedModel(tool_call("write"), Pause(1000)), **options)

    agent = build()
    if how == "dies":
        async with die_during(agent, conversation="c"):
            pass
    else:
        with pytest.raises(OSError, match="half written"):
            await agent.run("go", conversation="c")
    await agent.store.aclose()
    async with (agent := build()).store as store:
        await agent.recover()
        assert "old" not in repr(await store.read("c"))
    assert got == [(None, {"text": b"\xffold", "mode": (6, 4)})]


async def test_a_value_that_cannot_be_stored_is_refused_before_the_tool_goes_on(file):
    @tool
    async def write(context: ToolContext) -> None:
        await context.remember(object())
        raise AssertionError("it went on")

    async with file.store() as store:
        with pytest.raises(UsageError, match="would not outlast a crash"):
            await Agent(ScriptedModel(tool_call("write")), tools=[write], store=store).run("go")


async def test_the_error_names_the_record_to_retry(store, bank):
    agent, bank.down = bank.agent(charging(5), ModelError("down"), store=store), ["refund"]
    with pytest.raises(CompensationError) as caught:
        await agent.run("Pay")
    assert ((await agent.retry(caught.value.call_id)).state, bank.standing) == ("undone", [])
