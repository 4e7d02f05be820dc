"""Parking, commit actions and undo retries, against Temporal's dev server and PostgreSQL."""

import asyncio
import os
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial

import pytest
import trio

from tests.asyncio_bridge.support import FOREVER, Shop, in_asyncio, until
from tests.support.bank import APPROVAL, Bank, charging, mailing
from tests.support.postgres import shared_server
from trio_agents import Keep, Limits, ModelError, Park, RateLimitError, ToolContext, tool
from trio_agents.asyncio import AsyncioAgent, AsyncioCalls, enter_in_trio
from trio_agents.testing import tool_call

pytest.importorskip("temporalio")

from temporalio.client import Client

from tests.temporal.support import awaiting, failure_of, was_cancelled
from tests.temporal.workflows import OwnHooks
from trio_agents.stores import PostgresStore
from trio_agents.temporal import AgentTask, AgentWorkflow, CallFailure, serve

WORK = [charging(1), mailing("ada")]
DOWN = ModelError("down")


class Site:
    """A task queue and a database. Its workers keep no workflow, so each step is a replay."""

    def __init__(self, address, client, store):
        self.address, self.client, self.store = address, client, store
        self.queue, self.calls = os.urandom(8).hex(), AsyncioCalls(store)

    @asynccontextmanager
    async def _serving(self, agent):
        options = {"connect": self.address, "task_queue": self.queue, "recover_every": 0.1}
        options |= {"max_cached_workflows": 0, "graceful_shutdown_timeout": timedelta(0)}
        async with trio.open_nursery() as nursery:
            await nursery.start(partial(serve, [agent], workflows=[OwnHooks], **options))
            yield
            nursery.cancel_scope.cancel()

    def worker(self, agent):
        return enter_in_trio(self._serving(agent))

    async def start(self, workflow=None, **options):
        task = AgentTask("shop", "go", heartbeat_seconds=2, **options)
        arguments = [workflow] if workflow else [AgentWorkflow.run, task]
        return await self.client.start_workflow(*arguments, id=self.queue, task_queue=self.queue)

    async def record(self, state):
        [record] = await self.calls.list(state)
        return record


def on_a_site(test):
    @in_asyncio
    async def run(temporal):
        async with enter_in_trio(PostgresStore(shared_server().new_database())) as store:
            await test(Site(temporal, await Client.connect(temporal), store), Bank())

    return lambda temporal: run(temporal=temporal)


def in_turn(*answers):
    """A round that goes another way each time that it is asked for."""
    rest = list(answers)
    return lambda request: rest.pop(0) if rest[1:] else rest[0]


@on_a_site
async def test_a_sub_agents_approval_and_an_external_tool_park_the_workflow(site, bank):
    @tool(external=True)
    async def locate() -> str: ...

    async def to_finance(request):
        return Park(approver="finance")

    inner = bank.agent(WORK, APPROVAL, "Wired.", name="payer", approver=to_finance)
    rounds = tool_call("payer", task="pay"), tool_call("locate"), lambda it: it.messages[-1].text
    async with site.worker(bank.agent(*rounds, tools=[inner.as_tool(), locate], store=site.store)):
        handle = await site.start()
        request = await awaiting(handle)
        assert (request.name, request.external, request.approver) == ("wire", False, "finance")
        await handle.signal(AgentWorkflow.decide, args=[request.id, True])
        request = await awaiting(handle)
        assert (request.name, request.external, bank.mails) == ("locate", True, [])
        await handle.signal(AgentWorkflow.decide, args=[request.id, True])  # It is no answer.
        await handle.signal(AgentWorkflow.answer, args=[request.id, "Rome"])
        assert (await handle.result()).output == "Rome"
    assert (bank.standing, bank.mails) == ([1, 9000], ["ada"])


@on_a_site
async def test_a_call_that_parks_on_errors_keeps_what_it_has_done(site, bank):
    last = in_turn(RateLimitError("slow down", retryable=True), DOWN, "Done.")
    async with site.worker(bank.agent(WORK, last, store=site.store, on_failure=lambda _: Park())):
        handle = await site.start()
        while (failure := await awaiting(handle, AgentWorkflow.failure)).retryable:
            assert failure.type == "RateLimitError"
        assert (failure, bank.standing) == (CallFailure("ModelError", "down", False, None, 2), [1])
        await handle.signal(AgentWorkflow.resume)
        assert (await handle.result()).output == "Done."
    assert (len(bank.charges), bank.standing, bank.mails) == (1, [1], ["ada"])


@on_a_site
async def test_failing_again_and_again_does_not_put_off_the_expiry(site, bank):
    busy, park = RateLimitError("slow down", retryable=True), lambda _: Park(expires_in=4)
    async with site.worker(agent := bank.agent(WORK, busy, store=site.store, on_failure=park)):
        assert (await failure_of(await site.start())).type == "RateLimitError"
    assert (len(bank.charges), bank.standing, bank.mails) == (1, [], [])
    assert len(agent.model.requests) <= 4


@on_a_site
async def test_a_workflows_own_hooks_edit_and_give_up(site, bank):
    agent = bank.agent(APPROVAL, DOWN, store=site.store, on_failure=lambda _: Park())
    async with site.worker(agent):
        assert (await failure_of(await site.start("OwnHooks"))).type == "ModelError"
    assert ([*bank.charges.values()], bank.standing, len(agent.model.requests)) == ([4500], [], 3)


@on_a_site
async def test_a_failed_commit_action_is_a_reply_and_the_call_is_not_made_again(site, bank):
    bank.down.append("mail ada")
    async with site.worker(agent := bank.agent(WORK, "Done.", store=site.store)):
        reply = await (await site.start()).result()
        [failed] = reply.failed_actions
        assert (reply.output, failed.tool, failed.error) == ("Done.", "mail", "mail ada is down")
        assert (len(agent.model.requests), bank.standing, bank.mails) == (2, [1], [])
        await AsyncioAgent.wrap(agent).retry(reply.call_id)
    assert bank.mails == ["ada"]


@on_a_site
async def test_a_call_that_is_kept_says_so_and_is_not_retried(site, bank):
    busy = RateLimitError("slow down", retryable=True)
    async with site.worker(bank.agent(WORK, busy, store=site.store, on_failure=lambda _: Keep())):
        error = (await failure_of(await site.start())).cause
    assert (error.type, error.non_retryable) == ("RateLimitError", True)
    assert error.details[0] == {"committed": True}
    assert (bank.standing, bank.mails) == ([1], ["ada"])


@on_a_site
async def test_a_worker_retries_an_undo_that_has_failed(site, bank):
    bank = Bank(idempotent=True)
    bank.down += ["refund"] * 1000
    agent = bank.agent(WORK, DOWN, store=site.store, limits=Limits(undo_timeout=0.05))
    async with site.worker(agent):
        assert (await failure_of(await site.start())).cause.type == "CompensationError"
        assert bank.standing == [1]
        bank.down.clear()
        await until(lambda: not bank.standing)
    assert len(bank.charges) == len(bank.refunds) == 1


@on_a_site
async def test_a_decision_in_the_store_is_taken_up_by_the_workflow_alone(site, bank):
    agent = bank.agent(WORK, APPROVAL, FOREVER, store=site.store)
    other = bank.agent(WORK, APPROVAL, "Out of reach.", store=site.store)
    async with site.worker(agent):
        await awaiting(handle := await site.start())
    await site.calls.decide((await site.record("parked")).id, True, by="bo")
    async with AsyncioAgent.wrap(other).background():
        await asyncio.sleep(0.3)
        async with site.worker(agent):
            await until(lambda: len(agent.model.requests) == 3)
            await handle.cancel()
            assert await was_cancelled(handle)
    assert (other.model.requests, len(bank.charges), bank.standing) == ([], 2, [])


@on_a_site
async def test_a_call_that_an_operator_has_abandoned_is_not_begun_again(site, bank):
    async with site.worker(agent := bank.agent(WORK, APPROVAL, "Done.", store=site.store)):
        request = await awaiting(handle := await site.start())
        await AsyncioAgent.wrap(agent).abandon((await site.record("parked")).id)
        await handle.signal(AgentWorkflow.decide, args=[request.id, True])
        assert (await failure_of(handle)).cause.type == "CallStoppedError"
    assert (len(bank.charges), bank.standing) == (1, [])


@on_a_site
async def test_an_approval_outlasts_a_deploy_that_drops_its_tool(site, bank):
    whole = bank.agent(WORK, APPROVAL, "Done.", store=site.store)
    async with site.worker(whole):
        request = await awaiting(handle := await site.start())
    await handle.signal(AgentWorkflow.decide, args=[request.id, True])
    async with site.worker(bank.agent(tools=[bank.charge, bank.mail], store=site.store)):
        assert "wire" in (await awaiting(handle, AgentWorkflow.failure)).message
    async with site.worker(whole):
        assert (await handle.result()).output == "Done."
    assert (bank.standing, bank.mails) == ([1, 9000], ["ada"])


@on_a_site
async def test_an_asyncio_agent_with_a_default_output_and_dependencies(site, bank):
    async def dependencies_for(record):
        return len(record.metadata["user"])

    @tool(approval=True, ends_call=True)
    async def count(context: ToolContext[int]) -> list[int]:
        await asyncio.sleep(0)
        return [context.dependencies]

    async def ask_later(request):
        await asyncio.sleep(0)
        return Park()

    options = {"output": list[int], "dependencies_for": dependencies_for, "approver": ask_later}
    agent = Shop().agent(tool_call("count"), tools=[count], store=site.store, **options)
    async with site.worker(agent):
        request = await awaiting(handle := await site.start(metadata={"user": "ada"}))
        await handle.signal(AgentWorkflow.decide, args=[request.id, True])
        assert (await handle.result()).output == [3]
