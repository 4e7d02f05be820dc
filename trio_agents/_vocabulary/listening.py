"""Listeners, and the one place that calls them."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .errors import DefinitionError, ModelError
from .messages import ToolCall
from .passages import passages_in
from .requests import NO_USAGE, ChatRequest, ChatResponse, Usage
from .results import Content, Invocation, Result, ToolExecution

logger = logging.getLogger("trio_agents")


class Listener:
    """Override the methods that you need. They run on the loop, and must not block.

    Each is called in the task where the thing happens, and for calls inside the call too.
    An exception that one raises is logged, and changes nothing.
    """

    def on_call_start(self, invocation: Invocation) -> None:
        """A call begins."""

    def on_call_end(self, invocation: Invocation, result: Result[Any] | None) -> None:
        """A call is over. `result` is `None` unless it committed.

        An inner call that succeeds is over only when the outermost call is.
        """

    def on_provisional(self, invocation: Invocation, result: Result[Any]) -> None:
        """An inner call has returned. It commits, or is undone, with the outermost call."""

    def on_parked(self, invocation: Invocation) -> None:
        """A call has parked, so its `on_call_end` has no result although it may yet commit."""

    def on_handoff(self, invocation: Invocation, agent: str) -> None:
        """The agent of this name goes on with the call."""

    def on_error(self, invocation: Invocation, error: BaseException) -> None:
        """A call raises `error`. Cancellation and waiting for a decision are not errors."""

    def on_request(self, invocation: Invocation, request: ChatRequest) -> None:
        """A chat model is asked."""

    def on_model(self, invocation: Invocation, model: object) -> None:
        """The request that was just announced goes to this model."""

    def on_chunk(self, invocation: Invocation, chunk: Any) -> None:
        """A `ChatChunk` arrived. Overriding this makes `Agent.run` stream internally."""

    def on_response(self, invocation: Invocation, response: ChatResponse) -> None:
        """A chat model has answered."""

    def on_request_failed(self, invocation: Invocation, error: BaseException) -> None:
        """A chat model's request failed or was cancelled."""

    def on_retry(self, invocation: Invocation, error: ModelError, delay: float) -> None:
        """A request will be sent again after `delay` seconds."""

    def on_tool_start(self, invocation: Invocation, call: ToolCall) -> None:
        """A tool starts."""

    def on_tool_end(self, invocation: Invocation, execution: ToolExecution) -> None:
        """A tool that started has returned, raised or been cut off."""

    def on_undo_start(self, invocation: Invocation, call: ToolCall) -> None:
        """A compensator starts."""

    def on_undo_end(
        self, invocation: Invocation, call: ToolCall, error: BaseException | None
    ) -> None:
        """A compensator has finished, or failed with `error`."""

    def on_action_start(self, invocation: Invocation, call: ToolCall) -> None:
        """A commit action starts."""

    def on_action_end(
        self, invocation: Invocation, call: ToolCall, error: BaseException | None
    ) -> None:
        """A commit action has finished, or failed with `error`."""

    def on_retrieval_start(self, invocation: Invocation, query: str) -> None:
        """Retrieval begins."""

    def on_retrieval_end(
        self, invocation: Invocation, contents: Sequence[Content], error: BaseException | None
    ) -> None:
        """Retrieval has finished, or ended with `error`."""

    def on_service_start(self, invocation: Invocation, kind: str, name: str) -> None:
        """A model that does not chat is asked, such as one for `"embeddings"` or `"rerank"`."""

    def on_service_end(
        self, invocation: Invocation, kind: str, name: str, error: BaseException | None
    ) -> None:
        """That model has answered, or its request ended with `error`."""

    def on_step_chunk(self, invocation: Invocation, step: str, chunk: Any) -> None:
        """A pipeline's step yielded a chunk."""


Hooks = dict[str, list[Callable[..., object]]]
_HOOK_NAMES = [name for name in vars(Listener) if name.startswith("on_")]


def hooks_of(listeners: Iterable[object]) -> Hooks:
    """The methods that these listeners override, by name."""
    hooks: Hooks = {}
    for listener in listeners:
        label = type(listener).__name__
        if not any(hasattr(listener, name) for name in _HOOK_NAMES):
            raise DefinitionError(f"listener {label} has no method of trio_agents.Listener")
        for name in _HOOK_NAMES:
            method = getattr(listener, name, None)
            if isinstance(listener, type) and inspect.isfunction(
                inspect.getattr_static(listener, name, None)
            ):
                raise DefinitionError(f"listener {listener.__name__} is a class; pass an instance")
            if inspect.iscoroutinefunction(method):
                raise DefinitionError(f"{label}.{name} must be a plain def: listeners cannot wait")
            if method and getattr(method, "__func__", None) is not getattr(Listener, name):
                hooks.setdefault(name, []).append(method)
    return hooks


class Observer:
    """Tells one call's listeners what happens in it, and gathers its tokens and sources.

    In `memo` a provider keeps encoded files for the call's next round.
    """

    __slots__ = ("hooks", "invocation", "memo", "parent", "prices", "sources", "usage")

    def __init__(self, invocation: Invocation, hooks: Hooks, parent: "Observer | None") -> None:
        if parent is not None and parent.hooks:
            hooks = dict(hooks)
            for name, inherited in parent.hooks.items():
                hooks[name] = inherited + [m for m in hooks.get(name, ()) if m not in inherited]
        self.invocation = invocation
        self.hooks: Hooks = hooks
        self.parent = parent
        self.usage = NO_USAGE
        self.prices: Mapping[str, Any] = parent.prices if parent else {}
        self.memo: dict[int, tuple[bytes, bytes]] = {}
        self.sources: tuple[Content, ...] = ()

    def notify(self, name: str, *details: object) -> None:
        for hook in self.hooks.get(name, ()):
            try:
                hook(self.invocation, *details)
            except Exception:
                logger.exception("listener %s failed", getattr(hook, "__qualname__", name))

    def requested(self, model: object, request: ChatRequest) -> None:
        if not self.sources:  # The answer may cite what earlier turns found.
            self.sources = passages_in(request.messages)
        if self.hooks:
            self.notify("on_request", request)
            # One that lacked a part has been wrapped, and listeners know only the user's own.
            self.notify("on_model", getattr(model, "__wrapped__", model))

    def count(self, usage: Usage) -> None:
        """Add tokens to this call and to those around it."""
        self.usage += usage
        if self.parent is not None:
            self.parent.count(usage)


current_observer: ContextVar[Observer | None] = ContextVar("trio_agents.observer", default=None)


def notify(name: str, *details: object) -> None:
    """Tell the listeners of the call that this task belongs to, if there is one."""
    if (observer := current_observer.get()) is not None:
        observer.notify(name, *details)


@contextmanager
def observed(kind: str, name: str) -> Iterator[None]:
    """Tell those listeners of a request to a model that does not chat."""
    notify("on_service_start", kind, name)
    try:
        yield
    except BaseException as error:
        notify("on_service_end", kind, name, error)
        raise
    notify("on_service_end", kind, name, None)
