"""The workflow's side. It runs under Temporal's replay, so it does no I/O of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeAlias

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from .._tools.approval import Answer, Decision, Deny
from ._payloads import (
    ABANDON,
    RUN,
    AgentReply,
    AgentTask,
    CallFailure,
    Order,
    Outcome,
    ToolRequest,
    decided_signal,
    decision_to_data,
)

Approver: TypeAlias = Callable[[ToolRequest], Awaitable[Decision | bool]]
Resumer: TypeAlias = Callable[[CallFailure], Awaitable[bool]]

_RETRIES = RetryPolicy(maximum_attempts=10)
# A week of such pauses fits well in a workflow's history.
_LONGEST_PAUSE = 900.0


def _pause_after(failure: CallFailure) -> float | None:
    backoff = min(2.0 ** min(failure.count - 1, 16), _LONGEST_PAUSE)
    return max(backoff, failure.retry_after or 0) if failure.retryable else None


async def _back_off(failure: CallFailure) -> bool:
    """An error that will not pass by itself waits until the call expires."""
    with suppress(TimeoutError):
        await workflow.wait_condition(bool, timeout=_pause_after(failure))
    return True


async def run_agent(
    task: AgentTask,
    *,
    approver: Approver | None = None,
    resumer: Resumer = _back_off,
    task_queue: str | None = None,
    retry_policy: RetryPolicy = _RETRIES,
) -> AgentReply:
    """Make an agent call from a workflow. If this raises, it was undone, or the error says not.

    `approver` decides on each tool call that parks the call. `resumer` is told the error on which
    it is parked, and gives whether to go on. Both may wait, as for a signal.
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

    it = workflow.info()
    order = Order(task, f"temporal-{it.run_id}-{workflow.uuid4().hex}", workflow=it.workflow_id)
    parking = _Parking(order.call_id, approver, resumer)
    try:
        while not (outcome := await execute(RUN, order, retry_policy)).reply:
            if outcome.parked_at != order.parked_at:
                order = replace(order, decisions={}, parked_at=outcome.parked_at)
            if outcome.failure is not None:
                await parking.wait_out(outcome.failure, outcome)
            else:
                order = replace(order, decisions=await parking.decide(outcome))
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


class _Parking:
    """One call's waits between its activities. Each returns if it is to go on, and else raises."""

    def __init__(self, call_id: str, approver: Approver | None, resumer: Resumer) -> None:
        self._approver, self._resumer = approver, resumer
        self._decided_at = self._deadline = 0.0
        self._progress, self._failures = -1, 0
        workflow.set_signal_handler(decided_signal(call_id), self._on_decided)

    def _on_decided(self, at: float) -> None:
        self._decided_at = max(self._decided_at, at)

    async def decide(self, parked: Outcome) -> dict[str, Any]:
        self._progress = -1
        if self._approver is None:
            raise ApplicationError("the call awaits a decision, and run_agent has no approver")
        asking = _ask(self._approver, parked.awaiting)
        if workflow.patched("trio_agents.decided"):  # Older histories must replay in their order.
            asking = self._unless_decided(asking, parked.parked_at)
        try:
            return await asyncio.wait_for(asking, parked.expires_in)
        except TimeoutError:
            raise ApplicationError("nobody decided in time", type="ApprovalExpired") from None

    async def _unless_decided(
        self, asking: Coroutine[Any, Any, dict[str, Any]], parked_at: float
    ) -> dict[str, Any]:
        """Someone may decide in the store instead, as from a console."""
        task = asyncio.create_task(asking)
        try:
            await workflow.wait_condition(lambda: task.done() or self._decided_at > parked_at)
            return task.result() if task.done() else {}
        finally:
            task.cancel()

    async def wait_out(self, failure: CallFailure, parked: Outcome) -> None:
        """Failing again at the same point does not put off the call's expiry."""
        if parked.progress != self._progress:
            self._progress, self._failures = parked.progress, 0
            self._deadline = workflow.time() + parked.expires_in
        self._failures += 1
        with suppress(TimeoutError):
            resuming = self._resumer(replace(failure, count=self._failures))
            if await asyncio.wait_for(resuming, self._deadline - workflow.time()):
                return
        raise ApplicationError(failure.message, type=failure.type)


async def _ask(approver: Approver, requests: list[ToolRequest]) -> dict[str, Any]:
    decisions = {}
    for request in requests:
        decision = await approver(request)
        decisions[request.id] = data = decision_to_data(decision, request)
        if data is None:
            wanted = "Answer or Deny" if request.external else "Allow, Edit, Deny or a bool"
            message = f"{request.name} awaits {wanted}, not {type(decision).__name__}"
            raise ApplicationError(message, type="UsageError")
    return decisions


@workflow.defn(name="trio_agents.AgentWorkflow")
class AgentWorkflow:
    """One agent call. Every worker has it. Its queries and signals serve a call that is parked."""

    def __init__(self) -> None:
        self._awaiting: ToolRequest | None = None
        self._failure: CallFailure | None = None
        self._decision: Decision | bool | None = None

    @workflow.run
    async def run(self, task: AgentTask) -> AgentReply:
        return await run_agent(task, approver=self._ask, resumer=self._wait)

    async def _ask(self, request: ToolRequest) -> Decision | bool:
        self._awaiting, self._decision = request, None
        try:
            await workflow.wait_condition(lambda: self._decision is not None)
        finally:
            self._awaiting = None
        return self._decision or False

    async def _wait(self, failure: CallFailure) -> bool:
        self._failure, pause = failure, _pause_after(failure)
        with suppress(TimeoutError):
            try:
                await workflow.wait_condition(lambda: self._failure is None, timeout=pause)
            finally:
                self._failure = None
        return True

    def _take(self, tool_call_id: str, decision: Decision | bool) -> None:
        request = self._awaiting
        if request is not None and request.id == tool_call_id:
            fits = decision_to_data(decision, request) is not None
            self._decision = decision if fits else self._decision

    @workflow.query
    def awaiting(self) -> ToolRequest | None:
        """The tool call that is to be decided on or answered now."""
        return self._awaiting

    @workflow.query
    def failure(self) -> CallFailure | None:
        """The error on which the call is parked now."""
        return self._failure

    @workflow.signal
    def decide(self, tool_call_id: str, allow: bool, reason: str = "") -> None:
        """The model is told the `reason` for a denial."""
        self._take(tool_call_id, allow or Deny(reason))

    @workflow.signal
    def answer(self, tool_call_id: str, value: Any) -> None:
        """Give the result of an external tool."""
        self._take(tool_call_id, Answer(value))

    @workflow.signal
    def resume(self) -> None:
        """Go on now with a call that is parked on an error."""
        self._failure = None
