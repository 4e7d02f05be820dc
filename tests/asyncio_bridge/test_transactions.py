"""Parking, commit actions, undo retries, rewinds and transactions, from asyncio."""

import asyncio

import pytest

from tests.asyncio_bridge.support import FOREVER, Shop, in_asyncio, until
from tests.support.bank import APPROVAL, charging, mailing
from trio_agents import (
    Answer,
    CallParkedError,
    CallStoppedError,
    CompensationError,
    Keep,
    ModelError,
    OnCommitError,
    Park,
    ToolDeniedError,
    outcome_of,
    tool,
)
from trio_agents.asyncio import AsyncioAgent, AsyncioCalls, run_in_trio, transaction
from trio_agents.events import FinalResponse, PartialResponse
from trio_agents.pipeline import step
from trio_agents.testing import ScriptedModel, tool_call

DOWN = ModelError("down")


def with_sub_agent(shop, store, *last):
    inner = shop.agent([charging(2), mailing("inner")], APPROVAL, "Wired.", name="payer")
    tools = [shop.charge, inner.as_tool()]
    return shop.agent(charging(1), tool_call("payer", task="pay"), *last, tools=tools, store=store)


@pytest.mark.parametrize("how", ["resume", "resume_stream", "keep_recovering", "abandon"])
@in_asyncio
async def test_a_sub_agents_approval_parks_the_call_for_another_worker(how, any_store):
    shop = Shop()
    async with any_store() as first, any_store() as second:
        with pytest.raises(CallParkedError) as parked:
            await with_sub_agent(shop, first, "Done.").run("go", metadata={"user": "ada"})
        id, calls = parked.value.call_id, AsyncioCalls(second)
        [record] = await calls.list("parked")
        assert (record.id, record.waiting[0].call.name) == (id, "wire")
        assert (shop.standing, shop.mails) == ([1, 2], [])
        agent = with_sub_agent(shop, second, "Done.")
        if how == "resume":
            assert (await agent.resume(id, True, by="bo")).output == "Done."
        elif how == "resume_stream":
            async with agent.resume_stream(id, True, by="bo") as stream:
                events = [event async for event in stream]
            assert events[-2:] == [PartialResponse("Done."), FinalResponse(stream.result)]
        elif how == "keep_recovering":
            await calls.decide(id, True, by="bo")
            worker = asyncio.create_task(agent.keep_recovering(every=0.01))
            await until(lambda: shop.mails)
            worker.cancel()
            await asyncio.wait([worker])
        else:
            await agent.abandon(id, by="bo")
        record = await calls.get(id)
    stands = how != "abandon"
    assert (shop.standing, shop.mails) == ([1, 2, 9000] * stands, ["inner"] * stands)
    assert record.state == ("committed" if stands else "undone")
    assert [it.decided_by for it in record.tools if it.decision] == ["bo"] * stands


@in_asyncio
async def test_a_failed_commit_action_and_a_failed_undo_are_retried(any_store):
    shop = Shop()
    shop.down += ["mail", "refund"]
    async with any_store() as store:
        agent = shop.agent([charging(1), mailing("ada")], "Done.", store=store)
        with pytest.raises(OnCommitError) as caught:
            await agent.run("go", call_id="mailed")
        assert (caught.value.result.output, shop.mails) == ("Done.", [])
        with pytest.raises(CompensationError):
            await shop.agent(charging(2), DOWN, store=store).run("go", call_id="failed")
        assert len(await AsyncioCalls(store).list("unsettled")) == 2
        assert (await agent.retry("mailed")).state == "committed"
        assert (await agent.retry("failed")).state == "undone"
    assert (shop.standing, shop.mails) == ([1], ["ada"])


@in_asyncio
async def test_an_idempotent_compensator_is_retried_by_itself():
    shop = Shop(idempotent=True)
    shop.down += ["refund"]
    with pytest.raises(ModelError):
        await shop.agent(charging(1), DOWN).run("go")
    assert (len(shop.refunds), shop.standing) == (1, [])


@in_asyncio
async def test_a_turn_is_regenerated_and_then_rewound(any_store):
    shop = Shop()
    async with any_store() as store:
        inner = shop.agent(charging(2), "Paid.", name="payer")
        model = ScriptedModel([charging(1), tool_call("payer", task="pay")], "First.", "Second.")
        agent = AsyncioAgent(model, tools=[shop.charge, inner.as_tool()], store=store)
        await agent.run("go", conversation="c")
        async with agent.regenerate("c") as stream:
            assert [event async for event in stream][-1].result.output == "Second."
        assert (await run_in_trio(store.read, "c"))[-1].text == "Second."
        assert shop.standing == [1, 2]
        rewound = await agent.rewind("c")
        assert await run_in_trio(store.read, "c") == []
    assert ([it.name for it in rewound.undone].count("charge"), shop.standing) == (2, [])


@pytest.mark.parametrize("choice", [Keep(), Park(), None])
@in_asyncio
async def test_on_failure_chooses_on_the_callers_loop(choice):
    async def on_failure(error):
        await shop.use()
        return choice

    shop = Shop()
    with pytest.raises(CallParkedError if choice == Park() else ModelError) as caught:
        await shop.agent([charging(1), mailing("ada")], DOWN).run("go", on_failure=on_failure)
    assert shop.standing == ([1] if choice else [])
    assert (
        shop.mails == ["ada"] * outcome_of(caught.value).committed == ["ada"] * (choice == Keep())
    )


@in_asyncio
async def test_an_external_tool_is_answered():
    @tool(external=True)
    async def locate() -> str: ...

    agent = Shop().agent(tool_call("locate"), lambda it: it.messages[-1].text, tools=[locate])
    with pytest.raises(CallParkedError) as parked:
        await agent.run("Where?")
    assert (await agent.resume(parked.value.call_id, Answer("Rome"))).output == "Rome"


@pytest.mark.parametrize("fails", [False, True])
@in_asyncio
async def test_a_transaction_commits_or_undoes_all_in_its_block(fails, any_store):
    shop = Shop()
    async with any_store() as store:
        agent = shop.agent(charging(2), "Paid.", store=store)
        try:
            async with transaction(store=store) as tx:
                assert await tx.run(shop.charge, cents=1) == "paid 1"
                await tx.run(shop.mail, to="ada")
                await asyncio.gather(agent.run("go", conversation="c"), agent.run("go"))
                async with agent.stream_text("go") as pieces:
                    assert [piece async for piece in pieces] == ["Paid."]
                await run_in_trio(step(agent).invoke, "go")
                assert (shop.standing, shop.mails, tx.committed) == ([1, 2, 2, 2, 2], [], False)
                assert not fails, "the block failed"
        except AssertionError as error:
            assert fails and "the block failed" in str(error)
            assert len(outcome_of(error).undone) >= 5
        assert (tx.committed, shop.mails) == (not fails, [] if fails else ["ada"])
        assert shop.standing == ([] if fails else [1, 2, 2, 2, 2])
        assert (await run_in_trio(store.read, "c"))[2].status == ("undone" if fails else "ok")
        await agent.run("after the block")
        assert shop.standing[-1:] == [2]


@in_asyncio
async def test_a_transaction_obeys_approval_and_runs_no_tool_after_its_end():
    async def approver(request):
        await shop.use()
        return request.call.arguments["cents"] < 10

    shop = Shop()
    with pytest.raises(ToolDeniedError):
        async with transaction(approver=approver) as tx:
            await tx.run(shop.wire, cents=1)
            await tx.run(shop.wire, cents=10)
    with pytest.raises(CallStoppedError):
        await tx.run(shop.charge, cents=3)
    assert (list(shop.charges.values()), shop.standing) == ([1], [])


@in_asyncio
async def test_shutdown_waits_for_a_cancelled_transaction():
    async def handler():
        async with transaction() as tx:
            await tx.run(shop.charge, cents=1)
            await asyncio.sleep(3600)

    shop = Shop()
    task = asyncio.create_task(handler())
    await until(lambda: shop.charges)
    task.cancel()
    await shop.agent().wait_for_calls()
    assert (len(shop.refunds), shop.standing) == (1, [])
    await asyncio.wait([task])
    assert task.cancelled()


@in_asyncio
async def test_a_cancellation_that_is_due_wins_over_the_commit():
    shop = Shop()
    with pytest.raises(asyncio.CancelledError):
        async with transaction() as tx:
            await tx.run(shop.charge, cents=1)
            asyncio.current_task().cancel()
    asyncio.current_task().uncancel()
    assert (tx.committed, shop.standing) == (False, [])


@in_asyncio
async def test_a_transaction_in_a_tool_is_part_of_the_call():
    async def both() -> str:
        async with transaction() as tx:
            return await tx.run(shop.charge, cents=1)

    shop = Shop()
    task = asyncio.create_task(shop.agent(tool_call("both"), FOREVER, tools=[both]).run("go"))
    await shop.agent(tool_call("both"), "Done.", tools=[both]).run("go")
    await until(lambda: len(shop.charges) == 2)
    task.cancel()
    await asyncio.wait([task])
    assert shop.standing == [1]
