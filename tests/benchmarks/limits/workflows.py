"""Temporal, on its development server."""

import asyncio
import inspect
import subprocess
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

import trio
from pytest import raises
from temporalio import workflow
from temporalio.client import Client, WorkflowFailureError

from tests.support.postgres import free_port
from trio_agents import ModelError
from trio_agents.temporal import AgentTask, run_agent, serve

from .stores import traveller
from .trials import background, booking, row


@workflow.defn(sandboxed=False)
class Hurried:
    @workflow.run
    async def run(self) -> None:
        """The default policy, but for its five minutes of pauses."""
        policy = inspect.signature(run_agent).parameters["retry_policy"].default
        policy = replace(policy, initial_interval=timedelta(seconds=0.01), backoff_coefficient=1)
        await run_agent(AgentTask("trips", "go"), retry_policy=policy)


@row("Attempts at a call under Temporal")
async def _():
    async def connect():
        while True:
            with suppress(RuntimeError):
                return await Client.connect(f"127.0.0.1:{port}")
            await asyncio.sleep(0.2)

    async def fails():
        with raises(WorkflowFailureError):
            await (await connect()).execute_workflow(Hurried.run, id="1", task_queue="a")

    port, ledger = free_port(), []
    agent = traveller(booking(ledger), ModelError("down", retryable=True), name="trips")
    command = f"temporal server start-dev --ip 127.0.0.1 --port {port} --headless --log-level never"
    worker = partial(serve, [agent], connect=connect, task_queue="a", workflows=[Hurried])
    async with background() as servers:
        await servers.start(partial(trio.run_process, command.split(), stdout=subprocess.DEVNULL))
        async with background() as workers:
            await workers.start(worker)
            await trio.to_thread.run_sync(asyncio.run, fails())
    assert (len(agent.model.requests), ledger) == (2 * 10, [])
    assert AgentTask("trips", "go").timeout_seconds == 3600
