"""What the two activities do, on Trio."""

import time
from collections.abc import Iterable, Mapping

from temporalio.exceptions import ApplicationError

from .._front.agent import Agent
from .._front.calls import Calls
from .._runtime.recovery import still_unsettled
from .._vocabulary import errors
from .._vocabulary.json import dumps, loads
from ._workflow import AgentReply, Order, Outcome, ToolRequest


def as_failure(error: BaseException) -> ApplicationError:
    """Only what may pass is retried: a new attempt runs again the tools that have no undo."""
    passing = isinstance(error, errors.StoreError) and not isinstance(error, errors.FormatError)
    if isinstance(error, errors.ModelError):
        passing = error.retryable
    elif isinstance(error, errors.CompensationError):
        # The store kept this worker from undoing, so the next attempt does it.
        passing = all(type(it.error) in _STORE_TROUBLE for it in error.effects)
    return ApplicationError(str(error), type=type(error).__name__, non_retryable=not passing)


_STORE_TROUBLE = (errors.StoreError, errors.ClaimLostError)


class Activities:
    def __init__(self, agents: Iterable[Agent], outputs: Mapping[str, object]) -> None:
        self.agents: dict[str, Agent] = {}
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

    def _agent(self, order: Order) -> Agent:
        if order.task.agent not in self.agents:
            raise errors.UsageError(
                f"this worker serves {[*self.agents]}, not {order.task.agent!r}"
            )
        return self.agents[order.task.agent]

    async def run(self, order: Order) -> Outcome:
        agent, task, id = self._agent(order), order.task, order.call_id
        calls = Calls(agent.store)
        record = await calls.get(id) if order.decisions else None
        if record and record.state == "parked" and record.updated == order.parked_at:
            await calls.decide(id, order.decisions)
        output = self._outputs.get(task.agent, str)
        try:
            result = await agent.run(
                task.prompt, output=output, conversation=task.conversation, call_id=id
            )
        except errors.CallParkedError as parked:
            record = await calls.get(id)
            awaiting = [ToolRequest(it.id, it.name, it.arguments or {}) for it in parked.tool_calls]
            parked_at = record.updated if record else 0.0
            return Outcome(None, awaiting, parked_at, parked.expires - time.time())
        tokens = result.usage.input_tokens, result.usage.output_tokens
        return Outcome(AgentReply(loads(dumps(result.output)), id, result.finish_reason, *tokens))

    async def abandon(self, order: Order) -> Outcome:
        record = await self._agent(order).abandon(order.call_id)
        if record is None or record.state == "undone":
            return Outcome()
        if record.state == "committed":
            return await self.run(order)
        raise still_unsettled(record)
