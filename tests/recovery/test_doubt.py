"""A call that died inside a tool, and is resumed."""

import pytest
import trio

from tests.support.crashes import in_doubt, left_in_doubt
from tests.support.faults import before_each_write, tells_of
from tests.support.trips import statuses
from tests.support.world import by_round, die_during, plain_key
from trio_agents import Agent, Calls, CompensationError, Limits, ToolContext, VisibleToolError, tool
from trio_agents.testing import ScriptedModel, tool_call


class Till:
    """Its first charge is made, and then its process dies before the tool returns."""

    def __init__(self, file, *, idempotent, when_unknown=False, again=lambda: "charged"):
        self.file, self.keys, self.refunds = file, [], []
        self.model = by_round(tool_call("charge"), "Done.")

        @tool(idempotent=idempotent)
        async def charge(context: ToolContext) -> str:
            self.keys.append(context.idempotency_key)
            if len(self.keys) == 1:
                self.model.requests.append(None)
                await trio.sleep_forever()
            return again()

        charge.compensate(lambda result: self.refunds.append(result), when_unknown=when_unknown)
        self.tools = [charge]

    def agent(self, store):
        return Agent(self.model, tools=self.tools, store=store, limits=Limits(grace=0.001))

    async def die(self):
        async with die_during(self.agent(self.file.store()), call_id="id"):
            pass


async def test_an_idempotent_tool_runs_again_and_that_settles_its_doubt(file):
    await (till := Till(file, idempotent=True)).die()
    async with file.store() as store:
        result = await till.agent(store).run("go", call_id="id")
    assert (till.keys, till.refunds) == (till.keys[:1] * 2, [])
    assert (statuses(result.messages), file.open_rows()) == (["ok"], 0)


@pytest.mark.parametrize("when_unknown", [False, True])
async def test_a_second_run_that_does_nothing_leaves_the_first_in_doubt(file, when_unknown):
    def refuse():
        raise VisibleToolError("The bank is closed.")

    await (till := Till(file, idempotent=True, when_unknown=when_unknown, again=refuse)).die()
    async with file.store() as store:
        if when_unknown:
            assert (await till.agent(store).run("go", call_id="id")).output == "Done."
            assert (till.refunds, file.open_rows()) == ([None], 0)
        else:
            with pytest.raises(CompensationError):
                await till.agent(store).run("go", call_id="id")
            assert [it.state for it in (await Calls(store).get("id")).tools] == ["in_doubt"]


async def test_a_second_run_that_is_stopped_before_it_starts_leaves_the_first_in_doubt(file):
    await (till := Till(file, idempotent=True, when_unknown=True)).die()
    async with file.store() as store:
        before_each_write(store, lambda it: tells_of(it, "ToolStarted") and scope.cancel())
        with trio.CancelScope() as scope:
            await till.agent(store).run("go", call_id="id")
    assert (len(till.keys), till.refunds, file.open_rows()) == (1, [None], 0)


async def test_a_call_that_is_in_doubt_goes_no_further_and_says_how_to_settle_it(file):
    remains, model, prompted = await left_in_doubt(file), ScriptedModel("ok"), []
    async with remains.store() as store:
        agent = Agent(model, tools=[in_doubt(remains)], store=store, system=prompted.append)
        for _ in range(2):
            with pytest.raises(CompensationError) as caught:
                await agent.run("go", call_id="id")
            [effect] = caught.value.effects
            assert (effect.state, plain_key(effect.idempotency_key)) == ("in_doubt", "id:1:1.0")
        assert (await Calls(store).get("id")).state == "unsettled"
    assert "until `trio-agents calls` resolves it" in caught.value.__notes__[0]
    assert (prompted, model.requests) == ([], [])
