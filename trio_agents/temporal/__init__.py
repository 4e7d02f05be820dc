"""Agent calls as Temporal activities, on Trio workers that share a PostgreSQL journal."""

from .._vocabulary.extras import needs_extra

with needs_extra("temporal"):
    from ._worker import serve
    from ._workflow import AgentReply, AgentTask, AgentWorkflow, ToolRequest, run_agent

__all__ = ["AgentReply", "AgentTask", "AgentWorkflow", "ToolRequest", "run_agent", "serve"]
