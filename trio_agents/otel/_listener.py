"""The listener that opens and closes spans."""

import functools
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from attrs import define, field
from opentelemetry import context, metrics, trace
from opentelemetry.trace import SpanKind, StatusCode

from .._runtime.outcome import outcome_of, without_cancellation
from .._vocabulary.errors import CallStoppedError, CompensationError, ModelError, OnCommitError
from .._vocabulary.listening import Listener
from .._vocabulary.messages import ToolCall
from .._vocabulary.requests import ChatRequest, ChatResponse, ModelSettings, Usage
from .._vocabulary.results import Content, Invocation, Result, ToolExecution
from . import _attributes as words
from ._attributes import Attributes

# The bucket boundaries that the conventions advise.
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [float(4**power) for power in range(14)]
# What a metric may be split by. Anything else would make a series for each call.
_DIMENSIONS = (
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.response.model",
    "gen_ai.agent.name",
    "gen_ai.tool.name",
    "server.address",
    "server.port",
    "error.type",
    "trio_agents.outcome",
)


@define(eq=False)
class _Open:
    """A span that has begun. Its task, and the tasks started meanwhile, see it as current."""

    listener: "OpenTelemetry"
    span: trace.Span
    outer: "_Open | None"
    detach: Any
    began: float = field(factory=time.perf_counter)
    dimensions: Attributes = field(factory=dict)
    settings: ModelSettings | None = None
    error: BaseException | None = None
    outcome: str | None = None
    ended: bool = False
    # An inner call's span ends when it returns, though its outcome is known only later.
    returned: tuple[float, int] | None = None

    def set(self, attributes: Attributes) -> None:
        known = {key: value for key, value in attributes.items() if value not in (None, "")}
        self.span.set_attributes(known)
        self.dimensions.update({key: known[key] for key in _DIMENSIONS if key in known})


@functools.cache
def _current_for(*providers: object) -> ContextVar[_Open | None]:
    """Shared by listeners that report to one place, so that an inner call is not traced twice."""
    return ContextVar("trio_agents.otel", default=None)


class OpenTelemetry(Listener):
    """Reports calls, rounds, tools, retrieval and undoing. It uses the global providers by default.

    Messages, arguments, results, queries and the text of errors are recorded only with `content`.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        self._content = content
        self._current = _current_for(tracer_provider, meter_provider)
        self._tracer = trace.get_tracer("trio_agents", tracer_provider=tracer_provider)
        meter = metrics.get_meter("trio_agents", meter_provider=meter_provider)
        self._duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            unit="s",
            description="How long an operation took.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            unit="{token}",
            description="The tokens of one request to a model.",
            explicit_bucket_boundaries_advisory=_TOKENS,
        )
        self._cost = meter.create_counter(
            "trio_agents.cost",
            unit="{USD}",
            description="What the requests to models cost, where the price is known.",
        )
        self._unsettled = meter.create_counter(
            "trio_agents.unsettled_effects",
            unit="{effect}",
            description="Effects left standing or in doubt, and commit actions that failed.",
        )

    def _mine(self) -> _Open | None:
        current = self._current.get()
        return current if current is not None and current.listener is self else None

    def _start(
        self,
        invocation: Invocation,
        operation: str,
        subject: str | None,
        attributes: Attributes,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> _Open | None:
        outer = self._current.get()
        if outer is not None and outer.ended and operation == "invoke_agent":
            outer = None  # A task that a tool left behind makes calls of its own.
        if outer is not None and outer.listener is not self:
            return None
        parent = None
        if operation == "execute_tool":
            # A tool may start while the model streams, but is the call's child all the same.
            call = outer
            while call and call.dimensions["gen_ai.operation.name"] != "invoke_agent":
                call = call.outer
            parent = trace.set_span_in_context(call.span) if call else None
        name = f"{operation} {subject}" if subject else operation
        span = self._tracer.start_span(name, parent, kind, {"gen_ai.operation.name": operation})
        opened = _Open(self, span, outer, context.attach(trace.set_span_in_context(span)))
        common = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": invocation.conversation,
        }
        opened.set(common | attributes)
        self._current.set(opened)
        return opened

    def _end(self, error: BaseException | None, outcome: str | None = None) -> None:
        if (opened := self._mine()) is None:
            return
        real = None if error is None else without_cancellation(error)
        if real is not None and not isinstance(real, CallStoppedError):
            opened.set({"error.type": type(real).__name__})
            opened.span.set_status(StatusCode.ERROR, str(real) if self._content else None)
            if self._content:
                opened.span.record_exception(real)
        elif error is not None:
            outcome = outcome or "cancelled"
        opened.set({"trio_agents.outcome": outcome})
        until, end_time = opened.returned or (time.perf_counter(), None)
        self._duration.record(until - opened.began, opened.dimensions)
        opened.span.end(end_time)
        opened.ended = True
        self._current.set(opened.outer)
        context.detach(opened.detach)

    def on_call_start(self, invocation: Invocation) -> None:
        attributes = {"gen_ai.agent.name": invocation.name, "trio_agents.call.id": invocation.id}
        self._start(invocation, "invoke_agent", invocation.name, attributes)

    def on_error(self, invocation: Invocation, error: BaseException) -> None:
        if (opened := self._mine()) is None:
            return
        opened.error = error
        if outcome := outcome_of(error):
            opened.set(words.of_usage(outcome.usage))
        if isinstance(error, CompensationError | OnCommitError):
            for effect in error.effects:
                told = {"gen_ai.tool.name": effect.call.name, "trio_agents.state": effect.state}
                opened.span.add_event("trio_agents.unsettled_effect", told)
                if opened.outer is None:  # Each call around it raises the same effects again.
                    self._unsettled.add(1, told)

    def on_provisional(self, invocation: Invocation, result: Result[Any]) -> None:
        if opened := self._mine():
            opened.set(words.of_usage(result.usage))
            opened.outcome, opened.returned = "undone", (time.perf_counter(), time.time_ns())

    def on_parked(self, invocation: Invocation) -> None:
        if opened := self._mine():
            opened.outcome = "parked"

    def on_handoff(self, invocation: Invocation, agent: str) -> None:
        if opened := self._mine():
            opened.span.add_event("trio_agents.handoff", {"gen_ai.agent.name": agent})

    def on_call_end(self, invocation: Invocation, result: Result[Any] | None) -> None:
        if (opened := self._mine()) is None:
            return
        if result is None:
            outcome = opened.outcome or ("failed" if opened.error else "cancelled")
            return self._end(opened.error, outcome)
        if result.replayed:  # Its tokens were counted when it ran.
            return self._end(opened.error, "replayed")
        opened.set(words.of_usage(result.usage))
        self._end(opened.error, "committed")

    def on_request(self, invocation: Invocation, request: ChatRequest) -> None:
        attributes = words.of_settings(request.settings)
        attributes["gen_ai.output.type"] = "json" if request.output else None
        if opened := self._start(invocation, "chat", None, attributes, SpanKind.CLIENT):
            opened.settings = request.settings
            if self._content and opened.span.is_recording():
                opened.set(words.input_content(request))

    def on_model(self, invocation: Invocation, model: object) -> None:
        if (opened := self._mine()) is None:
            return
        if isinstance(name := getattr(model, "name", None), str):
            opened.span.update_name(f"chat {name}")
            opened.set({"gen_ai.request.model": name})
        if isinstance(provider := getattr(model, "provider", None), str):
            opened.set(words.of_provider(provider))
            if type(port := getattr(model, "port", None)) is int:
                opened.set({"server.port": port})
        if isinstance(settings := getattr(model, "settings", None), ModelSettings):
            opened.set(words.of_settings(settings | opened.settings))

    def on_response(self, invocation: Invocation, response: ChatResponse) -> None:
        if (opened := self._mine()) is None:
            return
        opened.set(
            words.of_provider(response.message.provider)
            | words.of_usage(response.usage)
            | {
                "gen_ai.response.model": response.model,
                "gen_ai.response.id": response.id,
                "gen_ai.response.finish_reasons": [response.finish_reason],
            }
        )
        if self._content and opened.span.is_recording():
            opened.set(words.output_content(response.message, response.finish_reason))
        self._count(response.usage, opened.dimensions)
        self._end(None)

    def _count(self, usage: Usage, dimensions: Attributes) -> None:
        if usage.total_tokens:
            self._tokens.record(usage.input_tokens, dimensions | {"gen_ai.token.type": "input"})
            self._tokens.record(usage.output_tokens, dimensions | {"gen_ai.token.type": "output"})
        if usage.cost is not None:
            self._cost.add(usage.cost, dimensions)

    def on_request_failed(self, invocation: Invocation, error: BaseException) -> None:
        self._end(error)

    def on_retry(self, invocation: Invocation, error: ModelError, delay: float) -> None:
        if opened := self._mine():
            told: Attributes = {"error.type": type(error).__name__, "trio_agents.delay": delay}
            opened.span.add_event("trio_agents.retry", told)

    def _start_for_tool(self, invocation: Invocation, operation: str, call: ToolCall) -> None:
        attributes = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.arguments": words.to_json(call.arguments) if self._content else None,
        }
        self._start(invocation, operation, call.name, attributes)

    def on_tool_start(self, invocation: Invocation, call: ToolCall) -> None:
        self._start_for_tool(invocation, "execute_tool", call)

    def on_tool_end(self, invocation: Invocation, execution: ToolExecution) -> None:
        if self._content and execution.error is None and (opened := self._mine()):
            opened.set({"gen_ai.tool.call.result": execution.message.text})
        self._end(execution.error)

    def on_undo_start(self, invocation: Invocation, call: ToolCall) -> None:
        self._start_for_tool(invocation, "undo_tool", call)

    def on_undo_end(
        self, invocation: Invocation, call: ToolCall, error: BaseException | None
    ) -> None:
        self._end(error)

    def on_action_start(self, invocation: Invocation, call: ToolCall) -> None:
        self._start_for_tool(invocation, "commit_tool", call)

    def on_action_end(
        self, invocation: Invocation, call: ToolCall, error: BaseException | None
    ) -> None:
        self._end(error)

    def on_retrieval_start(self, invocation: Invocation, query: str) -> None:
        attributes = {"gen_ai.retrieval.query.text": query if self._content else None}
        self._start(invocation, "retrieval", None, attributes)

    def on_retrieval_end(
        self, invocation: Invocation, contents: Sequence[Content], error: BaseException | None
    ) -> None:
        if opened := self._mine():
            opened.set({"trio_agents.retrieval.count": len(contents)})
            if self._content:
                opened.set(words.retrieved_content(contents))
        self._end(error)

    def on_service_start(self, invocation: Invocation, kind: str, name: str) -> None:
        self._start(invocation, kind, name, {"gen_ai.request.model": name}, SpanKind.CLIENT)

    def on_service_end(
        self, invocation: Invocation, kind: str, name: str, error: BaseException | None
    ) -> None:
        self._end(error)
