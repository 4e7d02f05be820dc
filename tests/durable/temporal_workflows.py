"""A user's workflow, which runs in Temporal's sandbox."""

from temporalio import workflow

from trio_agents.temporal import AgentTask, run_agent


@workflow.defn
class TwoCalls:
    @workflow.run
    async def run(self) -> list[str]:
        replies = [await run_agent(AgentTask("trips", name)) for name in ("own-1", "own-2")]
        return [reply.output["item"] for reply in replies]
