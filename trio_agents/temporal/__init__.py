"""Agent calls as Temporal activities, on Trio workers that share a PostgreSQL journal."""

from .._vocabulary.extras import needs_extra

with needs_extra("temporal"):
    from ._payloads import AgentReply, AgentTask, CallFailure, FailedAction, ToolRequest
    from ._worker import serve
    from ._workflow import AgentWorkflow, run_agent

__all__ = [
    "AgentReply",
    "AgentTask",
    "AgentWorkflow",
    "CallFailure",
    "FailedAction",
    "ToolRequest",
    "run_agent",
    "serve",
]
