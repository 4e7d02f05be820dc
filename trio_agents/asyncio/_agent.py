"""`AsyncioAgent`, and which of its parts run on which loop."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar, Unpack, overload

from attrs import evolve

from .._calling.options import CallOptions
from .._front.agent import Agent
from .._models.protocol import Model
from .._offload import is_async, maybe_await
from .._tools.approval import Decisions
from .._tools.tool import AnyTool, Tool, ToolOptions
from .._tools.toolbox import ToolList
from .._vocabulary.errors import DefinitionError
from .._vocabulary.events import Event
from .._vocabulary.messages import Prompt
from .._vocabulary.results import Invocation, Result
from ._streams import AsyncioStream
from ._to_asyncio import bridged
from ._to_trio import Job, run_in_trio

if TYPE_CHECKING:
    from .._ledger.records import CallRecord
    from .._runtime.recovery import RecoveryReport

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
        return _tools(await maybe_await(choose(invocation)))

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
        if not isinstance(agent, Agent):
            raise DefinitionError(f"AsyncioAgent.wrap takes an Agent, not {type(agent).__name__}")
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
        return await self._call(self.agent.run, prompt, **options)

    async def _call(self, method: Callable[..., Awaitable[T]], /, *args: Any, **options: Any) -> T:
        call = partial(method, *args, **_on_callers_loop(options))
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

    @overload
    async def resume(
        self, call_id: str, decision: Decisions = None, /, **options: Unpack[CallOptions]
    ) -> Result[str]: ...
    @overload
    async def resume(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        output: type[T],
        **options: Unpack[CallOptions],
    ) -> Result[T]: ...
    async def resume(
        self, call_id: str, decision: Decisions = None, /, **options: Any
    ) -> Result[Any]:
        """Go on with a parked or dead call, as `Agent.resume` does."""
        return await self._call(self.agent.resume, call_id, decision, **options)

    async def recover(self, *, dependencies: Any = None, tools: ToolList = ()) -> "RecoveryReport":
        """Undo this agent's calls whose process has died, as `Agent.recover` does."""
        return await self._call(self.agent.recover, dependencies=dependencies, tools=tools)

    async def keep_recovering(
        self, *, every: float = 30.0, dependencies: Any = None, tools: ToolList = ()
    ) -> NoReturn:
        """`recover` every so many seconds, until cancelled. `wait_for_calls` does not count it."""
        await run_in_trio(
            self.agent.keep_recovering, every=every, dependencies=dependencies, tools=_tools(tools)
        )

    async def abandon(self, call_id: str, /, *, dependencies: Any = None) -> "CallRecord | None":
        """Undo a parked or resumable call now, as `Agent.abandon` does."""
        return await self._call(self.agent.abandon, call_id, dependencies=dependencies)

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
