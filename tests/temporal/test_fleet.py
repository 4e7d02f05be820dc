"""Real workers, in processes of their own, against Temporal's dev server and PostgreSQL."""

import asyncio
import signal
import subprocess
import sys

import pytest
import trio

from tests.support.postgres import shared_server
from tests.support.world import ROOT, Place, World
from trio_agents import Agent, DefinitionError
from trio_agents.testing import ScriptedModel

pytest.importorskip("temporalio")

from temporalio.client import Client, WorkflowFailureError

from tests.temporal.support import awaiting, wait_until, was_cancelled
from trio_agents.temporal import AgentTask, AgentWorkflow, serve


class Fleet:
    def __init__(self, address, place):
        self.address, self.place, self.workers = address, place, []
        self.world = World(place.folder / "ledger")

    def add_worker(self):
        arguments = [self.address, self.place.folder, self.place.address]
        command = [sys.executable, "-m", "tests.temporal.worker", *arguments]
        self.workers.append(subprocess.Popen(command, cwd=ROOT))

    def booked(self, name):
        return [item for item, _ in self.world.lines("book") if item.startswith(name)]

    def standing(self, name):
        return [item for item in self.world.standing if item.startswith(name)]

    async def start(self, name):
        """Its model books `name`-a, then does what the name says, then books `name`-b."""
        client = await Client.connect(self.address)
        task = AgentTask("trips", name, conversation=name, heartbeat_seconds=3)
        handle = await client.start_workflow(AgentWorkflow.run, task, id=name, task_queue="agents")
        await asyncio.to_thread(wait_until, lambda: (name,) in self.world.lines("second round"))
        return handle

    def lose_worker(self):
        self.workers[-1].kill()
        self.workers[-1].wait()


@pytest.fixture(scope="module")
def fleet(temporal, tmp_path_factory):
    fleet = Fleet(temporal, Place(tmp_path_factory.mktemp("fleet"), shared_server().new_database()))
    try:
        fleet.add_worker()
        yield fleet
    finally:
        for process in fleet.workers:
            process.kill()
            process.wait()


def on_asyncio(test):
    def run(fleet):
        asyncio.run(asyncio.wait_for(test(fleet), 120))

    return run


@on_asyncio
async def test_a_call_commits(fleet):
    reply = await (await fleet.start("plain")).result()
    assert reply.output == {"item": "plain", "day": "2030-01-02"}
    assert fleet.standing("plain") == ["plain-a", "plain-b"]


@on_asyncio
async def test_a_failure_is_undone_and_not_retried(fleet):
    with pytest.raises(WorkflowFailureError) as caught:
        await (await fleet.start("broken")).result()
    assert caught.value.cause.cause.type == "ModelError"
    assert (fleet.booked("broken"), fleet.standing("broken")) == (["broken-a"], [])


@on_asyncio
async def test_a_passing_failure_is_retried_as_a_new_attempt(fleet):
    await (await fleet.start("flaky")).result()
    keys = {key for item, key in fleet.world.lines("book") if "flaky" in item}
    assert (len(keys), fleet.standing("flaky")) == (3, ["flaky-a", "flaky-b"])


@on_asyncio
async def test_cancelling_the_workflow_undoes_the_call(fleet):
    handle = await fleet.start("slow-cancelled")
    await handle.cancel()
    assert await was_cancelled(handle)
    assert (fleet.booked("slow-cancelled"), fleet.standing("slow-c")) == (["slow-cancelled-a"], [])


@on_asyncio
async def test_a_signal_approves_a_parked_call(fleet):
    handle = await fleet.start("asks-yes")
    request = await awaiting(handle)
    assert request.name == "pay"
    await handle.signal(AgentWorkflow.decide, args=[request.id, True])
    await handle.result()
    assert fleet.world.lines("pay") == [("asks-yes",)]
    assert fleet.booked("asks-yes") == fleet.standing("asks-yes") == ["asks-yes-a"]


@on_asyncio
async def test_cancelling_a_parked_call_undoes_it(fleet):
    handle = await fleet.start("asks-no")
    await awaiting(handle)
    await handle.cancel()
    assert await was_cancelled(handle)
    assert fleet.standing("asks-no") == []


@on_asyncio
async def test_a_call_that_nobody_approves_in_time_is_undone(fleet):
    with pytest.raises(WorkflowFailureError) as caught:
        await (await fleet.start("asks-late")).result()
    assert (caught.value.cause.type, fleet.standing("asks-late")) == ("ApprovalExpired", [])


@on_asyncio
async def test_a_workflow_of_ones_own_makes_calls(fleet):
    client = await Client.connect(fleet.address)
    items = await client.execute_workflow("TwoCalls", id="own", task_queue="agents")
    assert items == ["own-1", "own-2"]
    assert len(fleet.standing("own")) == 4


@on_asyncio
async def test_a_lost_workers_calls_resume_or_are_cancelled_on_another(fleet):
    resumed, cancelled = await fleet.start("slow-resumed"), await fleet.start("slow-lost")
    fleet.lose_worker()
    await cancelled.cancel()
    fleet.add_worker()
    await resumed.result()
    assert await was_cancelled(cancelled)
    assert fleet.booked("slow-resumed") == fleet.standing("slow-resumed")
    assert fleet.standing("slow-resumed") == ["slow-resumed-a", "slow-resumed-b"]
    assert (fleet.booked("slow-lost"), fleet.standing("slow-lost")) == (["slow-lost-a"], [])
    assert fleet.place.open_rows() == 0


@on_asyncio
async def test_a_worker_that_shuts_down_undoes_its_calls(fleet):
    await fleet.start("slow-stopped")
    fleet.workers[-1].send_signal(signal.SIGINT)
    assert await asyncio.to_thread(fleet.workers[-1].wait) == 0
    assert (fleet.booked("slow-stopped"), fleet.standing("slow-stop")) == (["slow-stopped-a"], [])
    fleet.add_worker()


def test_an_agent_with_no_journal_is_refused():
    with pytest.raises(DefinitionError, match="PostgresStore"):
        trio.run(lambda: serve([Agent(ScriptedModel(), name="a")], task_queue="agents"))
