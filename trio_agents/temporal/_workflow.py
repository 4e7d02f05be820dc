"""The workflow's side. It runs under Temporal's replay, so it does no I/O of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

RUN, ABANDON = "trio_agents.run", "trio_agents.abandon"

_RETRIES = RetryPolicy(maximum_attempts=10)


@dataclass(frozen=True)
class AgentTask:
    """One call. `agent` is the name of an agent that a worker serves."""

    agent: str
    prompt: str
    conversation: str | None = None
    heartbeat_seconds: float = 10.0
    timeout_seconds: float = 3600.0


@dataclass(frozen=True)
class ToolRequest:
    """A tool call that awaits approval."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class AgentReply:
    """A committed call. `output` is text, or the JSON of the worker's output type."""

    output: Any
    call_id: str
    finish_reason: str
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Order:
    """`decisions` hold only for the parking at `parked_at`, as a new attempt may reuse an id."""

    task: AgentTask
    call_id: str
    decisions: dict[str, bool] = field(default_factory=dict)
    parked_at: float = 0.0


@dataclass(frozen=True)
class Outcome:
    reply: AgentReply | None = None
    awaiting: list[ToolRequest] = field(default_factory=list)
    parked_at: float = 0.0
    expires_in: float = 0.0


Approver = Callable[[ToolRequest], Awaitable[bool]]


async def run_agent(
    task: AgentTask,
    *,
    approver: Approver | None = None,
    task_queue: str | None = None,
    retry_policy: RetryPolicy = _RETRIES,
) -> AgentReply:
    """Make an agent call from a workflow. If this raises, it was undone, or the error says not.

    `approver` decides on each tool call that parks the call, and may wait for a signal.
    """

    async def execute(name: str, order: Order, policy: RetryPolicy) -> Outcome:
        handle = workflow.start_activity(
            name,
            order,
            result_type=Outcome,
            task_queue=task_queue,
            start_to_close_timeout=timedelta(seconds=task.timeout_seconds),
            heartbeat_timeout=timedelta(seconds=task.heartbeat_seconds),
            retry_policy=policy,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        cancellation = None
        while not handle.done():
            try:
                await workflow.wait([handle])
            except asyncio.CancelledError as error:
                if name == RUN:
                    cancellation = error
                    handle.cancel()
        try:
            outcome: Outcome = handle.result()
        except ActivityError as error:
            if cancellation is None or _is_final(error):
                raise
            raise cancellation from error  # If its worker was lost, the activity has timed out.
        if cancellation is not None and outcome.reply is None:
            raise cancellation
        return outcome

    order = Order(task, f"temporal-{workflow.info().run_id}-{workflow.uuid4().hex}")
    try:
        while not (outcome := await execute(RUN, order, retry_policy)).reply:
            decisions = await _decide(outcome, approver)
            order = replace(order, decisions=decisions, parked_at=outcome.parked_at)
        return outcome.reply
    except (Exception, asyncio.CancelledError) as error:
        if _is_final(error):
            raise
        # It may be parked, or its worker lost: it may even have committed.
        if reply := (await execute(ABANDON, order, RetryPolicy())).reply:
            return reply
        raise


def _is_final(error: BaseException) -> bool:
    """Whether a worker saw the call to its end."""
    cause = error.cause if isinstance(error, ActivityError) else None
    return isinstance(cause, ApplicationError) and cause.non_retryable


async def _decide(parked: Outcome, approver: Approver | None) -> dict[str, bool]:
    if approver is None:
        raise ApplicationError("the call awaits approval, and run_agent has no approver")

    async def ask() -> dict[str, bool]:
        return {request.id: await approver(request) for request in parked.awaiting}

    try:
        return await asyncio.wait_for(ask(), parked.expires_in)
    except TimeoutError:
        raise ApplicationError("nobody decided in time", type="ApprovalExpired") from None


@workflow.defn(name="trio_agents.AgentWorkflow")
class AgentWorkflow:
    """One agent call. Every worker has it. Query `awaiting`, and signal `decide`, to approve."""

    def __init__(self) -> None:
        self._awaiting: ToolRequest | None = None
        self._allowed: bool | None = None

    @workflow.run
    async def run(self, task: AgentTask) -> AgentReply:
        return await run_agent(task, approver=self._ask)

    async def _ask(self, request: ToolRequest) -> bool:
        self._awaiting, self._allowed = request, None
        try:
            await workflow.wait_condition(lambda: self._allowed is not None)
        finally:
            self._awaiting = None
        return bool(self._allowed)

    @workflow.query
    def awaiting(self) -> ToolRequest | None:
        return self._awaiting

    @workflow.signal
    def decide(self, tool_call_id: str, allow: bool) -> None:
        if self._awaiting is not None and self._awaiting.id == tool_call_id:
            self._allowed = allow
