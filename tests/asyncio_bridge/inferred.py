"""What a type checker infers and refuses. It is checked, and never run."""

from collections.abc import AsyncIterator
from typing import assert_type

from trio_agents import Agent, CallRecord, Result, Rewound, ToolContext, tool
from trio_agents.asyncio import AsyncioAgent, AsyncioCalls, transaction
from trio_agents.pipeline import step
from trio_agents.providers import OpenAIChat


@tool
async def charge(cents: int, context: ToolContext[int]) -> bool:
    return True


async def main(model: OpenAIChat) -> None:
    agent = AsyncioAgent(model, tools=[charge], dependencies=1)
    typed = AsyncioAgent(model, output=float, name="judge", handoffs=[agent])
    assert_type(await agent.run("a"), Result[str])
    assert_type(await typed.resume("id", True, by="ada"), Result[float])
    assert_type((await agent.run("a", output=int)).output, int)
    assert_type(AsyncioAgent.wrap(Agent(model, output=int)), AsyncioAgent[int])
    assert_type(await agent.rewind("c", turns=2), Rewound)
    assert_type(await AsyncioCalls(agent.store).list("parked"), list[CallRecord])
    assert_type(await step(typed).invoke("a"), float)
    async with typed.resume_stream("id") as stream:
        assert_type(stream.partial_values(typed=True), AsyncIterator[float])
    async with typed.background() as runner:
        handle = await runner.start("a")
        assert_type((await handle.result()).output, float)
        assert_type(await handle.stop(), bool)
    async with transaction() as tx:
        assert_type(await tx.run(charge, cents=1), bool)

    AsyncioAgent(model, sytem="Be brief.")  # type: ignore[call-overload]
    AsyncioAgent(model, limits=5)  # type: ignore[call-overload]
    await agent.run("a", convesation="c")  # type: ignore[call-overload]
    await agent.retry("id", who="ada")  # type: ignore[call-arg]
