"""Models, agents and tools as steps."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import trio
from attrs import evolve

from .._calling.options import DEFAULT, CallOptions
from .._front.agent import Agent
from .._models.protocol import FullModel, Model, ask, full_model
from .._runtime import spending
from .._runtime.answers import reached_own_limit
from .._runtime.direct import run_tool
from .._tools.approval import Approver
from .._tools.tool import AnyTool
from .._tools.toolbox import Toolbox
from .._vocabulary.assembly import ResponseBuilder
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import IncompleteAnswerError, IncompleteResponseError, UsageError
from .._vocabulary.messages import (
    AssistantMessage,
    Message,
    SystemMessage,
    ToolResultMessage,
    UserMessage,
)
from .._vocabulary.requests import ChatRequest, ChatResponse, ModelSettings
from .._vocabulary.results import Result
from ._run import Stage, StepTask


def plain(value: Any) -> Any:
    """A model's answer as its text, and anything else as it is."""
    return value.text if type(value) is ChatChunk else value


def _as_messages(value: Any) -> Sequence[Message]:
    if isinstance(value, Message):
        return [value]
    if isinstance(value, list | tuple) and value and all(isinstance(v, Message) for v in value):
        return value
    if isinstance(value, Mapping) or value is None:
        raise UsageError(
            f"a model or an agent takes a prompt or messages, not {type(value).__name__}; "
            "put a template or a function before it"
        )
    return [UserMessage(plain(value))]


def model_stage(
    model: Model, *, settings: ModelSettings | None = None, accept_incomplete: bool = False
) -> Stage:
    full = full_model(model)

    async def flow(task: StepTask, request: Any) -> None:
        if not isinstance(request, ChatRequest):
            request = ChatRequest(_as_messages(request))
        if settings is not None:
            request = evolve(request, settings=settings | request.settings)
        await spending.require_price(task.call, model)
        spending.check(task.call)
        response = await ask(full, request, partial(_stream, task, full))
        spending.check(task.call)
        reason = response.finish_reason
        as_asked = not request.output and reached_own_limit(
            response, full.settings | request.settings
        )
        if reason not in ("stop", "tool_calls") and not (as_asked or accept_incomplete):
            raise IncompleteAnswerError(response.text or response.refusal, reason)

    return Stage(str(getattr(model, "name", "model")), flow, takes_whole=True)


async def _stream(task: StepTask, model: FullModel, request: ChatRequest) -> ChatResponse:
    builder = ResponseBuilder()
    async with model.stream(request) as chunks:
        async for chunk in chunks:
            task.call.observer.notify("on_chunk", chunk)
            builder.extend(chunk.deltas)
            await task.send(chunk)
    if builder.finish is None:
        raise IncompleteResponseError("the model's stream ended with no Finish")
    return builder.response()


def agent_stage(
    agent: Agent[Any], *, output: object = DEFAULT, **fixed: Unpack[CallOptions]
) -> Stage:
    if (history := fixed.get("history")) is not None:
        fixed["history"] = tuple(history)
    agent.stream("", output=output, **fixed)  # It is cold, and refuses bad options now.
    plan = agent._plan
    is_text = output is str or (output is DEFAULT and plan.output is None)

    async def flow(task: StepTask, given: Any) -> None:
        *earlier, prompt = _as_messages(given)
        if not isinstance(prompt, UserMessage):
            raise UsageError("the messages for an agent must end with a UserMessage")
        options: CallOptions = {"dependencies": task.call.invocation.dependencies}
        if fixed.get("history") is None:
            options["conversation"] = task.call.invocation.conversation
        options.update(fixed)
        if earlier and isinstance(system := earlier[0], SystemMessage):
            options["system"], earlier = system.text, earlier[1:]
        if earlier:
            options["history"] = [*(fixed.get("history") or ()), *earlier]
        if not is_text:
            await task.send((await agent.run(prompt, output=output, **options)).output)
        elif task.only_summed:  # Streaming would cost, and gain nothing.
            result = await agent.run(prompt, output=str, **options)
            said = [it.text for it in result.messages if isinstance(it, AssistantMessage)]
            await task.send("".join([*said, *_given_by_tool(result)]))
        else:
            await _stream_text(task, agent, prompt, options)

    store = agent.store if plan.is_durable else None
    return Stage(agent.name or "agent", flow, takes_whole=True, store=store)


async def _stream_text(
    task: StepTask, agent: Agent[Any], prompt: UserMessage, options: CallOptions
) -> None:
    silent = True
    async with agent.stream_text(prompt, **options) as pieces:
        with trio.CancelScope() as reading:
            async for piece in pieces:
                await task.send(piece)
                if silent:
                    # Later steps now use its text, so what it did stands or falls with them.
                    task.out.when_abandoned(reading.cancel)
                    silent = False
        result = await pieces.finish()
    for piece in _given_by_tool(result) or [""] * silent:
        await task.send(piece)


def _given_by_tool(result: Result[str]) -> list[str]:
    """The output of a tool that ends the call is in no round's text."""
    by_tool = result.finish_reason == "stop" and type(result.messages[-1]) is ToolResultMessage
    return [result.output] if by_tool else []


def tool_stage(tool: AnyTool, *, approver: Approver | None = None) -> Stage:
    Toolbox([tool], has_approver=approver is not None)  # It refuses what could never run.
    parameters = tool.spec.parameters.get("properties", {}).keys()

    async def flow(task: StepTask, given: Any) -> None:
        value, call = plain(given), task.call
        named = isinstance(value, Mapping) and (len(parameters) != 1 or value.keys() <= parameters)
        if not named and len(parameters) > 1:
            raise UsageError(f"the tool {tool.name} takes a dict of its arguments: {[*parameters]}")
        result = await run_tool(
            tool,
            dict(value) if named else dict.fromkeys(parameters, value),
            call.limits,
            approver=approver,
            conversation=call.invocation.conversation,
            dependencies=call.invocation.dependencies,
        )
        await task.send(result)

    return Stage(tool.name, flow, takes_whole=True)
