"""A job as a Temporal workflow. Each gives a function that runs it, with a worker in this process.

Both use the SDK's defaults, its workflow sandbox included.
"""

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    import asyncio
    import uuid
    from contextlib import asynccontextmanager

    import _peers
    import trio
    from pydantic_ai import UsageLimits


@asynccontextmanager
async def trio_agents(address, place, url, job):
    from temporalio.client import Client

    from trio_agents import Agent
    from trio_agents.temporal import AgentTask, AgentWorkflow, serve

    plain, queue, connected = _peers.our_agent(url, job)[0], uuid.uuid4().hex, []

    async def connect():
        connected.extend([await Client.connect(address), asyncio.get_running_loop()])
        return connected[0]

    async def run():
        (client, loop), task = connected, AgentTask("a", "go")
        reply = client.execute_workflow(
            AgentWorkflow.run, task, id=uuid.uuid4().hex, task_queue=queue
        )
        future = asyncio.run_coroutine_threadsafe(reply, loop)
        return (await trio.to_thread.run_sync(future.result)).output

    async with place.store() as store, trio.open_nursery() as nursery:
        tools = job.functions(_peers.trio_agents, url)
        agent = Agent(plain.model, name="a", tools=tools, limits=plain.limits, store=store)
        await nursery.start(lambda **it: serve([agent], task_queue=queue, connect=connect, **it))
        yield run
        nursery.cancel_scope.cancel()


@workflow.defn
class PydanticWorkflow:
    @workflow.run
    async def run(self) -> str:
        limits = UsageLimits(request_limit=999)
        return (await _peers.served.run("go", usage_limits=limits)).output


@asynccontextmanager
async def pydantic_ai(address, place, url, job):
    from pydantic_ai import Agent
    from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from temporalio.client import Client
    from temporalio.worker import Worker

    model = OpenAIChatModel(job.script, provider=OpenAIProvider(base_url=url, api_key="unused"))
    tools, queue = job.functions(_peers.pydantic_ai, url), uuid.uuid4().hex
    # On a module that the sandbox passes through, so that no workflow builds the agent again.
    _peers.served = agent = Agent(model, name="a", tools=tools, capabilities=[TemporalDurability()])
    client = await Client.connect(address, plugins=[PydanticAIPlugin()])
    async with Worker(
        client, task_queue=queue, workflows=[PydanticWorkflow], plugins=[AgentPlugin(agent)]
    ):
        yield lambda: client.execute_workflow(
            PydanticWorkflow.run, id=uuid.uuid4().hex, task_queue=queue
        )
