"""Models, agents and tools as steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Unpack

import trio
from attrs import evolve

from .._calling.options import CallOptions
from .._front.agent import Agent
from .._models.protocol import Model, full_model
from .._runtime.call import Call
from .._runtime.loop import check_tokens, reached_own_limit
from .._runtime.tool_run import ToolRun
from .._tools.approval import Approver
from .._tools.tool import AnyTool
from .._vocabulary.assembly import ResponseBuilder
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import (
    IncompleteAnswerError,
    IncompleteResponseError,
    ToolError,
    UsageError,
)
from .._vocabulary.json import dumps, loads
from .._vocabulary.messages import AssistantMessage, Message, SystemMessage, ToolCall, UserMessage
from .._vocabulary.requests import ChatRequest, ChatResponse, ModelSettings
from .._vocabulary.results import Result
from ._pipe import Sink
from ._run import Flow, PipelineCall, TakingWhole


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


def model_flow(
    model: Model, *, settings: ModelSettings | None = None, accept_incomplete: bool = False
) -> Flow:
    full = full_model(model)

    async def flow(call: PipelineCall, request: Any, out: Sink) -> None:
        if not isinstance(request, ChatRequest):
            request = ChatRequest(_as_messages(request))
        if settings is not None:
            request = evolve(request, settings=settings | request.settings)
        observer, builder = call.observer, ResponseBuilder()
        check_tokens(call)
        observer.requested(full, request)
        try:
            async with full.stream(request) as chunks:
                async for chunk in chunks:
                    observer.notify("on_chunk", chunk)
                    builder.extend(chunk.deltas)
                    if out.put(chunk):
                        await out.room()
            if builder.finish is None:
                raise IncompleteResponseError("the model's stream ended with no Finish")
        except BaseException as error:
            observer.notify("on_request_failed", error)
            raise
        response = builder.response()
        observer.answered(response)
        check_tokens(call)
        reason = response.finish_reason
        as_asked = not request.output and reached_own_limit(
            response, full.settings | request.settings
        )
        if reason not in ("stop", "tool_calls") and not (as_asked or accept_incomplete):
            raise IncompleteAnswerError(response.text or response.refusal, reason)

    return TakingWhole(flow)


def agent_flow(agent: Agent, *, output: object = str, **fixed: Unpack[CallOptions]) -> Flow:
    if (history := fixed.get("history")) is not None:
        fixed["history"] = tuple(history)
    agent.stream("", output=output, **fixed)  # It is cold, and refuses bad options now.

    async def flow(call: PipelineCall, given: Any, out: Sink) -> None:
        *earlier, prompt = _as_messages(given)
        if not isinstance(prompt, UserMessage):
            raise UsageError("the messages for an agent must end with a UserMessage")
        options: CallOptions = {"dependencies": call.invocation.dependencies}
        if fixed.get("history") is None:
            options["conversation"] = call.invocation.conversation
        options.update(fixed)
        if earlier and isinstance(system := earlier[0], SystemMessage):
            options["system"], earlier = system.text, earlier[1:]
        if earlier:
            options["history"] = [*(fixed.get("history") or ()), *earlier]
        if output is not str:
            out.put((await agent.run(prompt, output=output, **options)).output)
            return
        if out.only_summed:  # Streaming would cost, and gain nothing.
            turn = (await agent.run(prompt, **options)).messages
            out.put("".join([said.text for said in turn if isinstance(said, AssistantMessage)]))
            return
        silent = True
        async with agent.stream_text(prompt, **options) as pieces:
            with trio.CancelScope() as reading:
                async for piece in pieces:
                    if silent:
                        # Later steps now use its text, so what it did stands or falls with them.
                        out.when_abandoned(reading.cancel)
                        silent = False
                    if out.put(piece):
                        await out.room()
            await pieces.finish()
        if silent:
            out.put("")

    return TakingWhole(flow)


class _NoModel:
    async def chat(self, request: ChatRequest) -> ChatResponse:
        raise NotImplementedError


def _raise(error: Exception, call: ToolCall) -> NoReturn:
    raise error


def tool_flow(tool: AnyTool, *, approver: Approver | None = None) -> Flow:
    # There is no model to tell of an error, so each one fails the pipeline.
    plan = Agent(
        _NoModel(), tools=[tool], approver=approver, on_tool_error=_raise, on_argument_error=_raise
    )._plan
    parameters = tool.spec.parameters.get("properties", {}).keys()

    async def use(arguments: dict[str, Any], call: Call[Any]) -> Result[Any]:
        request = ToolCall(f"call_{call.invocation.id[:24]}", tool.name, arguments)
        run, over = ToolRun(call, plan, request, "1.0"), trio.Event()

        async def run_tool() -> None:
            await run.run(plan.tools.fixed)
            over.set()

        # In a task of its own, so that this one hears a cancellation through the tool's shield.
        call.spawn(run_tool, tool.name)
        await over.wait()
        if not run.returned:
            raise ToolError(f"{tool.name} did not run: {run.true_result().text}")
        return Result(run.result, call.observer.usage, (), "stop", (run.execution(),))

    async def flow(call: PipelineCall, given: Any, out: Sink) -> None:
        value = plain(given)
        named = isinstance(value, Mapping) and (len(parameters) != 1 or value.keys() <= parameters)
        if not named and len(parameters) > 1:
            raise UsageError(f"the tool {tool.name} takes a dict of its arguments: {[*parameters]}")
        arguments = loads(dumps(value if named else dict.fromkeys(parameters, value)))
        inner: Call[Any] = Call(
            lambda inner: use(arguments, inner),
            call.limits,
            {},
            conversation=call.invocation.conversation,
            dependencies=call.invocation.dependencies,
        )
        out.put((await inner.run()).output)

    return TakingWhole(flow)
