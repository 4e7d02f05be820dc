"""What workflows and activities tell each other. Histories keep it, so new fields have defaults."""

from dataclasses import dataclass, field
from typing import Any

from .._tools.approval import Allow, Answer, Decision, Deny, Edit

RUN, ABANDON = "trio_agents.run", "trio_agents.abandon"
# The key of a call's metadata that names its workflow.
WORKFLOW_KEY = "temporal_workflow"


def decided_signal(call_id: str) -> str:
    """The name of the signal which says that someone outside the workflow has decided."""
    return f"trio_agents.decided/{call_id}"


@dataclass(frozen=True)
class AgentTask:
    """One call. `agent` is the name of an agent that a worker serves."""

    agent: str
    prompt: str
    conversation: str | None = None
    heartbeat_seconds: float = 10.0
    timeout_seconds: float = 3600.0
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolRequest:
    """A tool call that awaits approval or, if it is `external`, its result.

    `approver` is who is to decide, as `Park` was told.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    external: bool = False
    approver: str | None = None


@dataclass(frozen=True)
class CallFailure:
    """The error on which a call is parked. `count` is how often in a row it has been so."""

    type: str
    message: str
    retryable: bool
    retry_after: float | None = None
    count: int = 1


@dataclass(frozen=True)
class FailedAction:
    """A commit action that has not succeeded, by the name of its tool."""

    tool: str
    idempotency_key: str
    error: str


@dataclass(frozen=True)
class AgentReply:
    """A committed call. `output` is text, or the JSON of the worker's output type."""

    output: Any
    call_id: str
    finish_reason: str
    input_tokens: int
    output_tokens: int
    failed_actions: list[FailedAction] = field(default_factory=list)


@dataclass(frozen=True)
class Order:
    """`decisions` hold only for the parking at `parked_at`, as a model may reuse an id."""

    task: AgentTask
    call_id: str
    decisions: dict[str, Any] = field(default_factory=dict)
    parked_at: float = 0.0
    workflow: str = ""


@dataclass(frozen=True)
class Outcome:
    """With no `reply`, the call is parked. `progress` grows with each round of tools."""

    reply: AgentReply | None = None
    awaiting: list[ToolRequest] = field(default_factory=list)
    parked_at: float = 0.0
    expires_in: float = 0.0
    failure: CallFailure | None = None
    progress: int = 0


def decision_to_data(decision: object, request: ToolRequest) -> Any:
    """`None` if it is no decision on that request."""
    match decision:
        case Deny(reason):
            return {"deny": reason}
        case False:
            return False
        case Answer(value) if request.external:
            return {"answer": value}
        case Allow() | True if not request.external:
            return True
        case Edit(arguments) if not request.external:
            return {"edit": arguments}
    return None


def decision_from_data(data: Any) -> Decision | bool:
    match data:
        case {"deny": reason}:
            return Deny(reason)
        case {"answer": value}:
            return Answer(value)
        case {"edit": arguments}:
            return Edit(arguments)
    return data is True
