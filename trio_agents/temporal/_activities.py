"""What the two activities do, on Trio."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from temporalio.exceptions import ApplicationError

from .._calling.options import DEFAULT
from .._front.agent import Agent
from .._front.calls import Calls
from .._ledger import facts
from .._ledger.records import CallRecord
from .._offload import maybe_await
from .._runtime.outcome import outcome_of
from .._runtime.recovery import still_unsettled
from .._runtime.stored import Found
from .._tools.approval import Park
from .._typing.plain import to_plain
from .._vocabulary import errors
from .._vocabulary.results import Result
from ._payloads import (
    WORKFLOW_KEY,
    AgentReply,
    CallFailure,
    FailedAction,
    Order,
    Outcome,
    ToolRequest,
    decision_from_data,
)

_STORE_TROUBLE = (errors.StoreError, errors.ClaimLostError)


class _Committed(Exception):
    """The call stands, but its cause is all that the workflow can be given."""


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, errors.ModelError):
        return error.retryable
    if isinstance(error, errors.CompensationError):
        # The store kept this worker from undoing, so the next attempt does it.
        return all(type(it.error) in _STORE_TROUBLE for it in error.effects)
    return isinstance(error, errors.StoreError) and not isinstance(error, errors.FormatError)


def as_failure(error: BaseException) -> ApplicationError:
    """Only what may pass is retried: a new attempt runs again the tools that have no undo."""
    if isinstance(error, _Committed):
        message, kind = f"the call committed, but: {error.__cause__}", type(error.__cause__)
        return ApplicationError(
            message, {"committed": True}, type=kind.__name__, non_retryable=True
        )
    return ApplicationError(
        str(error), type=type(error).__name__, non_retryable=not _may_pass(error)
    )


class Activities:
    def __init__(self, agents: Iterable[Agent[Any]], outputs: Mapping[str, object]) -> None:
        self.agents: dict[str, Agent[Any]] = {}
        self._outputs = outputs
        for agent in agents:
            if agent.name is None or agent.name in self.agents:
                raise errors.DefinitionError("each agent that a worker serves needs its own name")
            if not getattr(agent.store, "persistent", False):
                raise errors.DefinitionError(
                    f"{agent.name} needs a PostgresStore, or a retry would repeat its effects"
                )
            self.agents[agent.name] = agent
        if unknown := outputs.keys() - self.agents.keys():
            raise errors.DefinitionError(f"outputs names {min(unknown)!r}, which is no agent")

    def _agent(self, order: Order) -> Agent[Any]:
        if order.task.agent not in self.agents:
            raise errors.UsageError(
                f"this worker serves {[*self.agents]}, not {order.task.agent!r}"
            )
        return self.agents[order.task.agent]

    async def run(self, order: Order) -> Outcome:
        agent = self._agent(order)
        try:
            return _reply(await self._call(agent, order))
        except errors.OnCommitError as error:
            return _reply(error.result, error)
        except _Committed:
            raise
        except Exception as error:
            if (outcome := outcome_of(error)) is not None and outcome.committed:
                raise _Committed from error
            if not isinstance(error, errors.CallParkedError | errors.UsageError):
                raise
            record = await Calls(agent.store).get(order.call_id)
            # A call that could not be resumed, as when a deploy has dropped a tool, still stands.
            stands = record is not None and record.state in ("parked", "resumable")
            if record is None or not (stands or isinstance(error, errors.CallParkedError)):
                raise
            return _parked(record, error)

    async def _call(self, agent: Agent[Any], order: Order) -> Result[Any]:
        task, id, plan = order.task, order.call_id, agent._plan
        options: dict[str, Any] = {
            "output": self._outputs.get(task.agent, DEFAULT),
            # No runner resumes a call that has a handler of its own, so its workflow keeps it.
            "on_failure": lambda error: plan.on_failure and plan.on_failure(error),
        }
        if (found := await Found.load(plan.store, id)) is not None:
            if found.state == "parked" and found.header.updated == order.parked_at:
                decisions = {at: decision_from_data(it) for at, it in order.decisions.items()}
                by = f"workflow {order.workflow}".strip()
                return await agent.resume(id, decisions or None, by=by, **options)
            await _refuse_if_given_up(agent, found)
        metadata = task.metadata | {WORKFLOW_KEY: order.workflow}
        if plan.dependencies_for is not None:
            record = CallRecord(
                id, "running", agent.name, task.conversation, 1, 0, None, [], metadata=metadata
            )
            options["dependencies"] = await maybe_await(plan.dependencies_for(record))
        return await agent.run(
            task.prompt, conversation=task.conversation, call_id=id, metadata=metadata, **options
        )

    async def abandon(self, order: Order) -> Outcome:
        record = await self._agent(order).abandon(order.call_id)
        if record is None or record.state == "undone":
            return Outcome()
        if record.state == "committed":
            return await self.run(order)
        raise still_unsettled(record)


async def _refuse_if_given_up(agent: Agent[Any], found: Found) -> None:
    """Running it again would be a new attempt, which nobody has asked for."""
    if found.state == "committed" or not found.ledger.calls:
        return
    stopped = found.ledger.root.stopped
    has_expired = (found.state, found.header.state) == ("dead", "parked") or (
        stopped is not None and stopped.reason == "expired"
    )
    asked = [it.action for it in found.ledger.facts if type(it) is facts.Intervened]
    if has_expired or "abandon" in asked:
        record = await agent.abandon(found.header.id)
        if record is not None and record.state != "undone":
            raise still_unsettled(record)
        why = "has expired" if has_expired else "was abandoned"
        raise errors.CallStoppedError(f"call {found.header.id!r} {why}, and is undone")


def _reply(result: Result[Any], error: errors.OnCommitError | None = None) -> Outcome:
    if error is not None and result.finish_reason == "interrupted":  # It failed, and was kept.
        raise _Committed from error
    try:
        output = to_plain(result.output)
    except Exception as fault:
        raise _Committed from fault
    failed = [
        FailedAction(it.call.name, it.idempotency_key, str(it.error))
        for it in (error.effects if error else ())
    ]
    tokens = result.usage.input_tokens, result.usage.output_tokens
    return Outcome(AgentReply(output, result.call_id, result.finish_reason, *tokens, failed))


def _parked(record: CallRecord, error: Exception) -> Outcome:
    """What waits is taken from the record, as someone may have decided on it by now."""
    is_refusal, cause = isinstance(error, errors.UsageError), error.__cause__
    awaiting = [
        ToolRequest(
            it.call.id,
            it.call.name,
            it.call.arguments or {},
            it.state == "awaiting_answer",
            it.approver,
        )
        for it in ([] if is_refusal else record.waiting)
    ]
    failure = None
    if not awaiting and (is_refusal or cause is None):
        failure = CallFailure(type(error).__name__, str(error), retryable=True)
    elif not awaiting and cause is not None:
        after = cause.retry_after if isinstance(cause, errors.ModelError) else None
        failure = CallFailure(type(cause).__name__, str(cause), _may_pass(cause), after)
    expires_in = Park().expires_in if record.expires is None else record.expires - time.time()
    return Outcome(None, awaiting, record.updated, expires_in, failure, len(record.tools))
