"""Calls that outlive their callers, from asyncio."""

import asyncio

import pytest

from tests.asyncio_bridge.support import FOREVER, Shop, in_asyncio, until
from tests.support.bank import APPROVAL, charging, mailing
from trio_agents import CallParkedError, CallStoppedError, ToolContext, UsageError
from trio_agents.asyncio import AsyncioAgent
from trio_agents.events import FinalResponse, PartialResponse
from trio_agents.testing import ScriptedModel, tool_call


@in_asyncio
async def test_any_worker_follows_decides_and_gets_the_result(any_store):
    shop, rounds = Shop(), ([charging(1), mailing("ada")], APPROVAL, ["Do", "ne."])
    async with (
        any_store() as one,
        any_store() as other,
        shop.agent(*rounds, store=one).background() as here,
        shop.agent(*rounds, store=other).background() as there,
    ):
        handle = await here.start("go", tools=shop.tools)
        with pytest.raises(CallParkedError):
            await handle.result()
        handle = await there.attach(handle.id)
        await handle.decide(True, by="bo")
        async with handle.events() as events:
            pairs = [pair async for pair in events]
        async with handle.events(after=pairs[-2][0]) as events:
            assert [type(event) async for _, event in events] == [FinalResponse]
        assert "".join([it.text for _, it in pairs if type(it) is PartialResponse]) == "Done."
        assert (await handle.result()).output == "Done."
    assert (shop.standing, shop.mails) == ([1, 9000], ["ada"])


@in_asyncio
async def test_a_cancelled_reader_stops_nothing_and_stop_undoes(any_store):
    shop = Shop()
    async with (
        any_store() as store,
        shop.agent(charging(1), FOREVER, store=store).background() as runner,
    ):
        handle = await runner.start("go")
        await until(lambda: shop.charges)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05), handle.events() as events:
                async for _ in events:
                    pass
        assert (runner.running, shop.standing) == (1, [1])
        assert await handle.stop()
        assert shop.standing == []
        with pytest.raises(CallStoppedError):
            await handle.result()


@in_asyncio
async def test_leaving_hands_a_call_to_the_next_runner_with_its_dependencies(any_store):
    async def dependencies_for(record):
        await shop.use()
        return record.metadata["user"].upper()

    async def whose(context: ToolContext[str]) -> str:
        return context.dependencies

    shop = Shop()
    options = {"tools": [shop.charge, whose], "dependencies_for": dependencies_for}
    async with any_store() as store:
        async with shop.agent(charging(1), FOREVER, store=store, **options).background() as runner:
            handle = await runner.start("go", metadata={"user": "ada"})
            await until(lambda: shop.charges)
        assert shop.standing == [1] * store.persistent
        if store.persistent:
            rounds = charging(1), tool_call("whose"), lambda request: request.messages[-1].text
            async with shop.agent(*rounds, store=store, **options).background() as runner:
                assert (await (await runner.attach(handle.id)).result()).output == "ADA"
            assert shop.standing == [1]


@in_asyncio
async def test_a_call_is_steered_and_regenerated():
    async def wait() -> None:
        await sent.wait()

    sent = asyncio.Event()
    model = ScriptedModel(tool_call("wait"), lambda request: request.messages[-1].text, "Again.")
    async with AsyncioAgent(model, tools=[wait]).background() as runner:
        handle = await runner.start("go", conversation="c")
        await until(lambda: model.requests)
        await handle.send("And this.")
        sent.set()
        assert (await handle.result()).output == "And this."
        assert (await (await runner.regenerate("c")).result()).output == "Again."
        with pytest.raises(UsageError, match="cannot take tools="):
            await runner.start("go", tools=[Shop().charge])


@in_asyncio
async def test_an_error_in_the_block_comes_out_as_itself():
    shop = Shop()
    with pytest.raises(KeyError):
        async with shop.agent(charging(1), FOREVER).background() as runner:
            await runner.start("go")
            await until(lambda: shop.charges)
            raise KeyError
    assert shop.standing == []


@in_asyncio
async def test_a_runner_undoes_with_tools_that_its_agent_no_longer_has(any_store):
    shop = Shop()
    async with any_store() as store:
        with pytest.raises(CallParkedError):
            await (old := shop.agent(charging(1), APPROVAL, store=store)).run("go", call_id="id")
        new = AsyncioAgent(ScriptedModel(), name=old.name, store=store)
        async with new.background(tools=shop.tools) as runner:
            assert await (await runner.attach("id")).stop()
        assert [it.state for it in (await new.abandon("id")).tools] == ["undone", "not_run"]
