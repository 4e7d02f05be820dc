"""The jobs of features.py in the peers that have each feature, on their own scripted models."""

import agents
import pydantic_ai
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel


async def look() -> str:
    return "seen"


def _pydantic_agent(*rounds, **options):
    script = iter(rounds)

    async def answer(messages, info):
        round = next(script)
        parts = [TextPart(round)] if type(round) is str else [ToolCallPart(it, {}) for it in round]
        return ModelResponse(parts)

    return pydantic_ai.Agent(FunctionModel(answer), **options)


_UNLIMITED = pydantic_ai.UsageLimits(request_limit=None)


async def approvals(size):
    tools = [pydantic_ai.Tool(look, requires_approval=True)]
    output = [str, pydantic_ai.DeferredToolRequests]
    agent = _pydantic_agent(["look"] * size, "done", tools=tools, output_type=output)
    parked = await agent.run("go")
    decided = {call.tool_call_id: True for call in parked.output.approvals}
    results = pydantic_ai.DeferredToolResults(approvals=decided)
    return (
        await agent.run(message_history=parked.all_messages(), deferred_tool_results=results)
    ).output


async def middleware(size):
    class Passing(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            return await handler(request_context)

        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            return await handler(args)

    layers = [Passing() for _ in range(size)]
    agent = _pydantic_agent(["look"], "done", tools=[look], capabilities=layers)
    return (await agent.run("go")).output


async def validator(size):
    agent = _pydantic_agent(*["no"] * size, "done", retries=size)

    @agent.output_validator
    async def check(output: str) -> str:
        if output != "done":
            raise pydantic_ai.ModelRetry("Again.")
        return output

    return (await agent.run("go", usage_limits=_UNLIMITED)).output


async def steering(size):
    async def look(context: pydantic_ai.RunContext) -> str:
        for _ in range(size):
            context.enqueue("and hurry")
        return "seen"

    return (await _pydantic_agent(["look"], "done", tools=[look]).run("go")).output


async def handoffs(size):
    steps = [
        [function_call(f"transfer_to_{'ba'[n % 2]}", {}, call_id=f"c{n}")] for n in range(size)
    ]
    model = ScriptedModel([*steps, [assistant_message("done")]])
    one, other = agents.Agent("a", model=model), agents.Agent("b", model=model)
    one.handoffs, other.handoffs = [other], [one]
    return (await agents.Runner.run(one, "go", max_turns=size + 1)).final_output


PEERS = {
    "approvals": ("pydantic-ai", approvals),
    "middleware": ("pydantic-ai", middleware),
    "validator": ("pydantic-ai", validator),
    "steering": ("pydantic-ai", steering),
    "handoffs": ("openai-agents", handoffs),
}
