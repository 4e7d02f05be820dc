"""`AsyncioAgent`, and which of its parts run on which loop."""

import asyncio
import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from attrs import evolve

from .._front.agent import Agent, CallOptions
from .._models.protocol import Model
from .._offload import is_async
from .._runtime.tool_run import settled
from .._tools.tool import AnyTool, Tool, ToolOptions
from .._vocabulary.errors import DefinitionError
from .._vocabulary.events import Event
from .._vocabulary.messages import Prompt
from .._vocabulary.results import Invocation, Result
from ._streams import AsyncioStream
from ._to_asyncio import bridged
from ._to_trio import Job

T = TypeVar("T")

_HOOKS = ("system", "approver", "on_tool_error", "on_argument_error")
_HOOK_LISTS = ("input_guardrails", "output_guardrails")


def _is_users_async(function: Any) -> bool:
    """This library's own functions, such as a sub-agent or what `offload` gives, are for Trio."""
    while isinstance(function, partial):
        function = function.func
    if not is_async(function):
        return False
    code = function if hasattr(function, "__globals__") else type(function).__call__
    return not getattr(code, "__globals__", {}).get("__name__", "").startswith("trio_agents.")


def _hook(function: Any, *, steady: bool = False) -> Any:
    return bridged(function, steady=steady) if _is_users_async(function) else function


def _tool(item: Any) -> Any:
    if not isinstance(item, Tool):
        return _tool(Tool(item)) if _is_users_async(item) else item
    tool, undo = copy.copy(item), item.compensator
    tool.function = _hook(item.function, steady=undo is not None)
    tool.approval = _hook(item.approval)
    if undo is not None:
        function = undo.function.function if isinstance(undo.function, Tool) else undo.function
        function = _hook(function, steady=True)
        tool.compensator = evolve(undo, function=function, is_async=is_async(function))
    return tool


def _tools(tools: Any) -> Any:
    if isinstance(tools, Iterable):
        return [_tool(item) for item in tools]
    if isinstance(tools, Tool) or not callable(tools):
        return tools  # `Agent` says what is wrong with it.
    choose: Callable[[Invocation], Any] = _hook(tools)

    async def chosen(invocation: Invocation) -> Any:
        return _tools(await settled(choose(invocation)))

    return chosen


def _on_callers_loop(options: Any) -> Any:
    """The options, with each of the user's async functions sent to the caller's loop."""
    changed = dict(options)
    for name, value in options.items():
        if name in _HOOKS:
            changed[name] = _hook(value)
        elif name in _HOOK_LISTS:
            changed[name] = [_hook(item) for item in value]
        elif name == "tools":
            changed[name] = _tools(value)
    return changed


class AsyncioAgent:
    """An `Agent` for asyncio, with the same options and the same promises.

    The async functions that you give it (tools, compensators, guardrails and other hooks) run on
    the caller's loop. Its model, store, retrieval and tool sources run on the Trio thread.
    """

    def __init__(self, model: Model, **options: Any) -> None:
        if isinstance(model, Agent):
            raise DefinitionError("AsyncioAgent takes a model; for an agent, use AsyncioAgent.wrap")
        self.agent = Agent(model, **_on_callers_loop(options))
        self._calls: set[Job[Any]] = set()

    @classmethod
    def wrap(cls, agent: Agent) -> Self:
        """Call an existing agent from asyncio. Its tools stay on Trio, unless `on_asyncio`."""
        self = cls.__new__(cls)
        self.agent, self._calls = agent, set()
        return self

    @overload
    async def run(self, prompt: Prompt, **options: Unpack[CallOptions]) -> Result[str]: ...
    @overload
    async def run(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[CallOptions]
    ) -> Result[T]: ...
    @overload
    async def run(
        self, prompt: Prompt, *, output: object, **options: Unpack[CallOptions]
    ) -> Result[Any]: ...
    async def run(self, prompt: Prompt, **options: Any) -> Result[Any]:
        """Get one answer. Cancelling the task stops the call, and waits for the undo."""
        call = partial(self.agent.run, prompt, **_on_callers_loop(options))
        return await Job(call, group=self._calls).start().result()

    @overload
    def stream(
        self, prompt: Prompt, **options: Unpack[CallOptions]
    ) -> AsyncioStream[Event[str], str]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[CallOptions]
    ) -> AsyncioStream[Event[T], T]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, output: object, **options: Unpack[CallOptions]
    ) -> AsyncioStream[Event[Any], Any]: ...
    def stream(self, prompt: Prompt, **options: Any) -> AsyncioStream[Any, Any]:
        """The call as events, for `async with`. Leaving before `FinalResponse` undoes it."""
        make = partial(self.agent.stream, prompt, **_on_callers_loop(options))
        return AsyncioStream(make, self._calls)

    def stream_text(
        self, prompt: Prompt, **options: Unpack[CallOptions]
    ) -> AsyncioStream[str, str]:
        """The text of every round, for `async with`. Leaving before its end undoes the call."""
        make = partial(self.agent.stream_text, prompt, **_on_callers_loop(options))
        return AsyncioStream(make, self._calls)

    async def wait_for_calls(self) -> None:
        """Wait until the calls that this loop has begun have committed, or have been undone.

        It is for a server's shutdown, which may cancel tasks and not wait for them.
        """
        for job in list(self._calls):
            if job.loop is asyncio.get_running_loop():
                await job.until()

    def as_tool(
        self, name: str | None = None, *, output: object = str, **options: Unpack[ToolOptions]
    ) -> AnyTool:
        """This agent as another's tool. Its effects commit, or are undone, with the outer call."""
        return self.agent.as_tool(name, output=output, **options)
