"""A Temporal worker in a thread, as its SDK needs asyncio, whose activities run on Trio."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import trio
from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from .._front.agent import Agent
from .._ledger.records import CallRecord
from .._runtime.outcome import leaves, one_error
from .._vocabulary.listening import logger
from ..asyncio import AsyncioAgent, on_asyncio
from ..asyncio._to_trio import callers_loop
from ._activities import Activities, as_failure
from ._payloads import ABANDON, RUN, WORKFLOW_KEY, Order, Outcome, decided_signal
from ._recovery import keep_recovering
from ._workflow import AgentWorkflow

_HEARTBEATS_PER_TIMEOUT = 5
_SIGNAL_TIMEOUT = timedelta(seconds=10)


def _activity(
    name: str, work: Callable[[Order], Awaitable[Outcome]], nursery: trio.Nursery
) -> Callable[[Order], Awaitable[Outcome]]:
    token = trio.lowlevel.current_trio_token()

    async def on_trio(
        order: Order,
        scope: trio.CancelScope,
        ended: Future[Outcome | None],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        callers_loop.set(loop)  # For the tools of an `AsyncioAgent`.
        outcome = None
        try:
            with scope:
                outcome = await work(order)
        except BaseException as error:
            ended.set_exception(as_failure(error))
            if not isinstance(error, Exception):
                raise
        else:
            ended.set_result(outcome)

    @activity.defn(name=name)
    async def run(order: Order) -> Outcome:
        scope, ended = trio.CancelScope(), Future[Outcome | None]()
        loop = asyncio.get_running_loop()
        token.run_sync_soon(nursery.start_soon, on_trio, order, scope, ended, loop)
        waiting = asyncio.wrap_future(ended)
        pause = order.task.heartbeat_seconds / _HEARTBEATS_PER_TIMEOUT
        # Heartbeats bring the news of a cancellation, and go on while the call is undone.
        while not waiting.done():
            try:
                activity.heartbeat()
                await asyncio.wait([waiting], timeout=pause)
            except asyncio.CancelledError:
                token.run_sync_soon(scope.cancel)
        if (outcome := waiting.result()) is None:
            raise asyncio.CancelledError
        return outcome

    return run


@on_asyncio
async def _tell_workflow(client: Client, record: CallRecord) -> None:
    handle = client.get_workflow_handle(record.metadata[WORKFLOW_KEY])
    try:
        await handle.signal(decided_signal(record.id), record.updated, rpc_timeout=_SIGNAL_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        logger.error("call %r is decided, but its workflow has ended; abandon it", record.id)


async def serve(
    agents: Iterable[Agent[Any] | AsyncioAgent[Any]],
    *,
    task_queue: str,
    connect: str | Callable[[], Awaitable[Client]] = "localhost:7233",
    outputs: Mapping[str, object] | None = None,
    recover_every: float = 5.0,
    workflows: Sequence[type] = (),
    activities: Sequence[Callable[..., Any]] = (),
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    **worker_options: Any,
) -> None:
    """Work on a task queue until cancelled, and keep recovering these agents' dead calls.

    Cancelling shuts the worker down. Calls that are still running are undone, and Temporal gives
    them to another worker.

    Args:
        connect: The server's address, or an asyncio function that gives a `Client`.
        outputs: The output type of an agent, by its name, in place of its own.
        recover_every: The seconds between recoveries.
        workflows: Your workflows, which may call `run_agent`. `AgentWorkflow` is always there.
        activities: Your own activities. They run on the worker's asyncio loop.
        worker_options: For `temporalio.worker.Worker`.
    """
    on_trio = [it.agent if isinstance(it, AsyncioAgent) else it for it in agents]
    ours, stop = Activities(on_trio, outputs or {}), Future[None]()
    restrictions = SandboxRestrictions.default.with_passthrough_modules("trio_agents")
    worker_options.setdefault("workflow_runner", SandboxedWorkflowRunner(restrictions=restrictions))
    token = trio.lowlevel.current_trio_token()
    report, connections = trio.open_memory_channel[tuple[Client, asyncio.AbstractEventLoop]](1)

    async def work(bridged: list[Callable[..., Any]]) -> None:
        client = await (Client.connect(connect) if isinstance(connect, str) else connect())
        async with Worker(
            client,
            task_queue=task_queue,
            workflows=[AgentWorkflow, *workflows],
            activities=[*bridged, *activities],
            **worker_options,
        ):
            token.run_sync_soon(report.send_nowait, (client, asyncio.get_running_loop()))
            await asyncio.shield(asyncio.wrap_future(stop))

    async def host() -> None:
        # Only the worker cancels a call, so that Temporal hears how each one ended.
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as calls:
                bridged = [_activity(RUN, ours.run, calls), _activity(ABANDON, ours.abandon, calls)]
                await trio.to_thread.run_sync(
                    lambda: asyncio.run(work(bridged)), limiter=trio.CapacityLimiter(1)
                )

    async def recover(agent: Agent[Any], client: Client, loop: asyncio.AbstractEventLoop) -> None:
        callers_loop.set(loop)
        await keep_recovering(agent, recover_every, partial(_tell_workflow, client))

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(host)
            try:
                connection = await connections.receive()
                async with trio.open_nursery() as recoveries:  # They end before their loop does.
                    for agent in ours.agents.values():
                        recoveries.start_soon(recover, agent, *connection)
                    task_status.started()
                    await trio.sleep_forever()
            finally:
                stop.set_result(None)
    except BaseExceptionGroup as group:
        failure = one_error(list(leaves(group)), (), committed=False)
    raise failure or AssertionError("the worker ended by itself")
