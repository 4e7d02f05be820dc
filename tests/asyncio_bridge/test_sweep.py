"""Each way in from asyncio, with its task cancelled at every point."""

import asyncio
from contextlib import suppress

import pytest

from tests.asyncio_bridge.support import Shop, in_asyncio
from tests.support.bank import APPROVAL, charging, mailing
from tests.support.trips import assert_valid
from trio_agents import CallParkedError, CompensationError, ModelError, TokenStream
from trio_agents.asyncio import AsyncioCalls, on_asyncio, run_in_trio, transaction
from trio_agents.testing import cancellation_sweep

WORK = [charging(1), mailing("ada")]


async def sweep(prepare, act, check):
    """`check` is told whether `act` returned."""

    async def scenario(point):
        returned = []

        async def cancellable():
            await act(agent, shop)
            returned.append(True)

        shop, agent = await on_asyncio(prepare)()
        with point:  # It cancels the asyncio task.
            await on_asyncio(cancellable)()
        assert returned or point.fired
        assert agent.model.open_streams == 0
        assert_valid(await agent.store.read("c"))
        await on_asyncio(check)(agent, shop, bool(returned))

    assert await run_in_trio(cancellation_sweep, scenario) > 5
    assert len(asyncio.all_tasks()) <= 2


def making(*rounds, first=None, **options):
    async def prepare():
        shop = Shop()
        agent = shop.agent(*rounds, **options)
        if first is not None:
            first(shop)
            with suppress(CallParkedError, CompensationError):
                await agent.run("go", conversation="c", call_id="id")
        return shop, agent

    return prepare


async def all_or_nothing(agent, shop, returned):
    assert (shop.standing, shop.mails) == ([1] * returned, ["ada"] * returned)


class Around:
    async def around_request(self, request, invocation, proceed):
        await asyncio.sleep(0)
        return await proceed(request)

    async def around_tool(self, call, context, proceed):
        await asyncio.sleep(0)
        return await proceed(call)


class Desk:
    async def ask(self, prompt: str) -> str: ...
    def tokens(self, prompt: str) -> TokenStream: ...


async def by_run(agent, shop):
    await agent.run("go", conversation="c")


async def by_service(agent, shop):
    await agent.implement(Desk).ask("go")


async def by_tokens(agent, shop):
    await agent.implement(Desk).tokens("go").on_partial_response(shop.use).run()


async def by_transaction(agent, shop):
    async with transaction():
        await agent.run("go", conversation="c")


async def by_tools_in_a_transaction(agent, shop):
    async with transaction() as tx:
        await tx.run(shop.charge, cents=1)
        await tx.run(shop.mail, to="ada")


@pytest.mark.parametrize("act", [by_service, by_tokens, by_transaction, by_tools_in_a_transaction])
@in_asyncio
async def test_it_commits_with_its_commit_actions_or_is_undone(act):
    await sweep(making(WORK, "Done."), act, all_or_nothing)


@in_asyncio
async def test_through_middleware():
    await sweep(making(WORK, "Done.", middleware=[Around(), Around()]), by_run, all_or_nothing)


@in_asyncio
async def test_steering():
    async def act(agent, shop):
        async with agent.stream_text("go", conversation="c") as pieces:
            await anext(pieces)
            await pieces.send("More.")
            assert [piece async for piece in pieces] == ["Two."]

    def first_round(request):
        return WORK if len(request.messages) == 1 else "Two."

    await sweep(making(first_round, "One."), act, all_or_nothing)


@pytest.mark.parametrize("streams", [False, True])
@in_asyncio
async def test_resuming_leaves_the_call_parked_committed_or_undone(streams):
    async def act(agent, shop):
        if not streams:
            return await agent.resume("id", True)
        async with agent.resume_stream("id", True) as events:
            async for _ in events:
                pass

    async def check(agent, shop, returned):
        state = (await AsyncioCalls(agent.store).get("id")).state
        assert state in (["committed"] if returned else ["parked", "undone"])
        assert shop.standing == {"committed": [1, 9000], "parked": [1], "undone": []}[state]
        assert shop.mails == ["ada"] * returned

    await sweep(making(WORK, APPROVAL, "Done.", first=id), act, check)


@in_asyncio
async def test_regenerating_never_touches_what_stands():
    async def act(agent, shop):
        async with agent.regenerate("c") as events:
            async for _ in events:
                pass

    async def check(agent, shop, returned):
        last = (await run_in_trio(agent.store.read, "c"))[-1].text
        assert (last, shop.standing) == ("Again." if returned else "Done.", [1])

    def answer(request):
        return "Done." if request.tools else "Again."

    await sweep(making(charging(1), answer, first=id), act, check)


@in_asyncio
async def test_a_rewind_happens_wholly_or_not_at_all():
    async def check(agent, shop, returned):
        history = await run_in_trio(agent.store.read, "c")
        assert shop.standing == ([1, 2] if history else [])
        assert not (returned and history)

    prepare = making([charging(1), charging(2)], "Done.", first=id)
    await sweep(prepare, lambda agent, shop: agent.rewind("c"), check)


@in_asyncio
async def test_a_retry_leaves_a_true_record():
    async def check(agent, shop, returned):
        state = (await AsyncioCalls(agent.store).get("id")).state
        assert shop.standing == {"undone": [], "unsettled": [1]}[state]
        assert state == "undone" or not returned

    prepare = making(charging(1), ModelError("down"), first=lambda shop: shop.down.append("refund"))
    await sweep(prepare, lambda agent, shop: agent.retry("id"), check)


@in_asyncio
async def test_a_runner_that_is_left_commits_its_call_or_undoes_it():
    async def act(agent, shop):
        async with agent.background() as runner:
            handle = await runner.start("go", conversation="c", call_id="id")
            async with handle.events() as events:
                async for _ in events:
                    pass

    async def check(agent, shop, returned):
        record = await AsyncioCalls(agent.store).get("id")
        committed = record is not None and record.state == "committed"
        assert committed or not returned
        await all_or_nothing(agent, shop, committed)

    await sweep(making(WORK, "Done."), act, check)
