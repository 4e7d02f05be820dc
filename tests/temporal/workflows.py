"""A user's workflow, which runs in Temporal's sandbox."""

from temporalio import workflow

from trio_agents import Edit
from trio_agents.temporal import AgentTask, run_agent


@workflow.defn
class TwoCalls:
    @workflow.run
    async def run(self) -> list[str]:
        replies = [await run_agent(AgentTask("trips", name)) for name in ("own-1", "own-2")]
        return [reply.output["item"] for reply in replies]


@workflow.defn
class OwnHooks:
    """It halves each payment, and goes on after one failure but not after two."""

    @workflow.run
    async def run(self) -> str:
        async def halve(request):
            return Edit({"cents": request.arguments["cents"] // 2})

        async def once(failure):
            return failure.count == 1

        return (await run_agent(AgentTask("shop", "go"), approver=halve, resumer=once)).output
