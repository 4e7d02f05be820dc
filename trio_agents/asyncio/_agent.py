"""`AsyncioAgent`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar, Unpack, overload

from .._calling.caller import Caller, Output
from .._calling.options import DEFAULT, CallOptions
from .._front.agent import Agent, AgentOptions
from .._front.services import Adapter, implement
from .._models.protocol import Model
from .._runtime.plan import DependenciesFor
from .._tools.approval import Decisions
from .._tools.context import D
from .._tools.tool import AnyTool, ToolOptions
from .._tools.toolbox import ToolList, Tools
from .._vocabulary.errors import DefinitionError
from .._vocabulary.events import Event
from .._vocabulary.messages import Prompt
from ._background import AsyncioRunner
from ._options import on_callers_loop
from ._relay import Relay, relayed
from ._services import adapters_for
from ._streams import AsyncioStream
from ._to_trio import Job, enter_in_trio, run_in_trio, run_job, run_without_loop
from ._transaction import open_transactions

T = TypeVar("T")

_Events: TypeAlias = AsyncioStream[Event[T], T]


class AsyncioAgent(Relay, Caller[Output]):
    """An `Agent` for asyncio, with the same options, methods and promises.

    The async functions that you give it (tools, compensators, middleware and other hooks) run on
    the caller's loop. Its model, store, retrieval and tool sources run on the Trio thread.
    Cancelling the caller's task stops the call, and waits for the undo.
    """

    agent: Agent[Output]

    @overload
    def __init__(
        self: "AsyncioAgent[str]",
        model: Model,
        *,
        tools: Tools[D] = (),
        dependencies: D | None = None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    @overload
    def __init__(
        self,
        model: Model,
        *,
        output: type[Output],
        tools: Tools[D] = (),
        dependencies: D | None = None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "AsyncioAgent[Any]",
        model: Model,
        *,
        output: object,
        tools: Tools[D] = (),
        dependencies: D | None = None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    def __init__(self, model: Model, **options: Any) -> None:
        if isinstance(model, Agent):
            raise DefinitionError("AsyncioAgent takes a model; for an agent, use AsyncioAgent.wrap")
        self._take(Agent(model, **on_callers_loop(options)))

    @classmethod
    def wrap(cls, agent: Agent[T]) -> "AsyncioAgent[T]":
        """Call an existing agent from asyncio. Its tools stay on Trio, unless `on_asyncio`."""
        if not isinstance(agent, Agent):
            raise DefinitionError(f"AsyncioAgent.wrap takes an Agent, not {type(agent).__name__}")
        self: AsyncioAgent[Any] = cls.__new__(cls)
        self._take(agent)
        return self

    def _take(self, agent: Agent[Output]) -> None:
        self.agent, self._plan = agent, agent._plan
        self.model, self.name = agent.model, agent.name
        self.store, self.limits = agent.store, agent.limits
        self._calls: set[Job[Any]] = set()

    def _on_trio(self, name: str, /, *args: Any, **options: Any) -> Callable[[], Any]:
        return partial(getattr(self.agent, name), *args, **on_callers_loop(options, self._plan))

    async def _call(self, name: str, /, *args: Any, **options: Any) -> Any:
        return await run_job(self._on_trio(name, *args, **options), self._calls)

    def _stream(self, name: str, /, *args: Any, **options: Any) -> AsyncioStream[Any, Any]:
        return AsyncioStream(self._on_trio(name, *args, **options), self._calls)

    if not TYPE_CHECKING:  # Checkers take their overloads from `Caller`.
        run = relayed(Agent.run)
        resume = relayed(Agent.resume)

        def run_sync(self, prompt=None, **options):
            """`run`, for code outside asyncio. Your async functions run on a loop of ours."""
            return run_without_loop(self._on_trio("run", prompt, **options))

    recover = relayed(Agent.recover)
    abandon = relayed(Agent.abandon)
    retry = relayed(Agent.retry)
    rewind = relayed(Agent.rewind)

    @overload  # type: ignore[override]
    def stream(
        self, prompt: Prompt | None = None, **options: Unpack[CallOptions]
    ) -> _Events[Output]: ...
    @overload
    def stream(
        self, prompt: Prompt | None = None, *, output: type[T], **options: Unpack[CallOptions]
    ) -> _Events[T]: ...
    @overload
    def stream(
        self, prompt: Prompt | None = None, *, output: object, **options: Unpack[CallOptions]
    ) -> _Events[Any]: ...
    def stream(self, prompt: Prompt | None = None, **options: Any) -> _Events[Any]:
        """The call as events, for `async with`. Leaving before `FinalResponse` undoes it."""
        return self._stream("stream", prompt, **options)

    def stream_text(  # type: ignore[override]
        self, prompt: Prompt | None = None, **options: Unpack[CallOptions]
    ) -> AsyncioStream[str, str]:
        """The text of every round, for `async with`. Leaving before its end undoes the call."""
        return self._stream("stream_text", prompt, **options)

    @overload  # type: ignore[override]
    def resume_stream(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> _Events[Output]: ...
    @overload
    def resume_stream(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        output: type[T],
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> _Events[T]: ...
    @overload
    def resume_stream(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        output: object,
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> _Events[Any]: ...
    def resume_stream(
        self, call_id: str, decision: Decisions = None, /, **options: Any
    ) -> _Events[Any]:
        """`resume`, as events, for `async with`. Leaving before `FinalResponse` undoes the call."""
        return self._stream("resume_stream", call_id, decision, **options)

    def regenerate(  # type: ignore[override]
        self,
        conversation: str,
        /,
        *,
        last: str | None = None,
        output: object = DEFAULT,
        **options: Unpack[CallOptions],
    ) -> _Events[Any]:
        """Ask again for the last turn's answer, with no tools, as `Agent.regenerate` does."""
        return self._stream("regenerate", conversation, last=last, output=output, **options)

    async def keep_recovering(
        self, *, every: float = 5.0, dependencies: Any = None, tools: ToolList[Any] = ()
    ) -> NoReturn:
        """As `Agent.keep_recovering`, until cancelled. `wait_for_calls` does not count it."""
        await run_in_trio(
            self._on_trio("keep_recovering", every=every, dependencies=dependencies, tools=tools)
        )
        raise AssertionError("recovery ended by itself")

    @asynccontextmanager
    async def background(
        self,
        *,
        output: object = DEFAULT,
        dependencies_for: DependenciesFor | None = None,
        tools: ToolList[Any] = (),
    ) -> AsyncIterator[AsyncioRunner[Output]]:
        """A runner for calls that outlive their callers, as `Agent.background` gives.

        Leaving the block, by cancellation too, waits until its calls have been handed over.
        """
        block = self._on_trio(
            "background", output=output, dependencies_for=dependencies_for, tools=tools
        )()
        async with enter_in_trio(block) as runner:
            yield AsyncioRunner(runner, self._plan)

    async def wait_for_calls(self) -> None:
        """Wait until this loop's calls and transactions have committed, or have been undone.

        It is for a server's shutdown, which may cancel tasks and not wait for them.
        """
        for job in [*self._calls.copy(), *open_transactions.copy()]:
            if job.loop is asyncio.get_running_loop():
                await job.until()

    def as_tool(
        self, name: str | None = None, *, output: object = DEFAULT, **options: Unpack[ToolOptions]
    ) -> AnyTool:
        """This agent as another's tool. Its effects commit, or are undone, with the outer call."""
        return self.agent.as_tool(name, output=output, **options)

    def implement(
        self, interface: Callable[[], T], /, *, adapters: Mapping[Any, Adapter] | None = None
    ) -> T:
        """An object of this `Protocol`, as `Agent.implement` gives, for use on asyncio.

        A method that returns a `TextStream` or an `EventStream` gives an `AsyncioStream`.
        """
        ours = adapters_for(self.agent.stream, self._calls)
        service: T = implement(self, interface, {**ours, **(adapters or {})})
        return service
