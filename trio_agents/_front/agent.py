"""`Agent`: a model, its tools and its parts."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypedDict, TypeVar, Unpack, overload

import trio
from attrs import evolve

from .._calling.caller import Caller, Output
from .._calling.options import DEFAULT
from .._ledger.records import CallRecord
from .._models.prices import Price, Prices
from .._models.protocol import Model, full_model
from .._offload import maybe_await, name_of, require_async
from .._runtime import interventions
from .._runtime.limits import DEFAULT_LIMITS, Limits
from .._runtime.lookup import Lending
from .._runtime.plan import (
    Augmenter,
    DependenciesFor,
    ErrorHandler,
    Middleware,
    Plan,
    System,
    Window,
    attach,
)
from .._runtime.recovery import Recovery, RecoveryReport
from .._tools.approval import Approver, FailureHandler
from .._tools.context import D
from .._tools.tool import AnyTool, ToolOptions
from .._tools.toolbox import ToolList, Tools, ToolSupply
from .._typing.output import output_type
from .._vocabulary.errors import DefinitionError, UsageError
from .._vocabulary.listening import Listener, hooks_of
from .._vocabulary.requests import NO_SETTINGS, ModelSettings
from .._vocabulary.results import Invocation, Rewound
from ..guardrails import InputGuardrail, Moderator, OutputGuardrail, OutputValidator
from ..stores._memory import MemoryStore
from ..stores._protocol import Store
from .services import Adapter, implement
from .sub_agents import agent_tool

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from .._background.runner import Runner

T = TypeVar("T")

Agents: TypeAlias = Iterable[Caller[Any]]
# A function is for agents that hand to each other, or that depend on the call.
Handoffs: TypeAlias = (
    Agents
    | Callable[[], Agents | Awaitable[Agents]]
    | Callable[[Invocation], Agents | Awaitable[Agents]]
)


class AgentOptions(TypedDict, total=False):
    """The options of `Agent`, apart from `output`, `tools` and `dependencies`."""

    name: str | None
    system: System
    handoffs: Handoffs
    store: Store | None
    dependencies_for: DependenciesFor | None
    window: Window | None
    retrieval: Augmenter | None
    input_guardrails: Sequence[InputGuardrail]
    output_guardrails: Sequence[OutputGuardrail]
    output_validator: OutputValidator | None
    moderation: Moderator | None
    approver: Approver | None
    middleware: Iterable[Middleware]
    listeners: Iterable[Listener]
    settings: ModelSettings | None
    limits: Limits | None
    prices: Prices | None
    eager_tools: bool
    accept_incomplete: bool
    on_tool_error: ErrorHandler | None
    on_argument_error: ErrorHandler | None
    on_failure: FailureHandler | None
    thread_limiter: trio.CapacityLimiter | None


class Agent(Caller[Output]):
    """Holds no state of any call, so one agent serves any number of them at once.

    If a call returns, it happened. If it raises, `trio.Cancelled` included, each compensable
    effect was undone, or the error names it. `Agent[T]` is one whose default output is a `T`.
    """

    @overload
    def __init__(
        self: "Agent[str]",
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
        self: "Agent[Any]",
        model: Model,
        *,
        output: object,
        tools: Tools[D] = (),
        dependencies: D | None = None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    def __init__(
        self,
        model: Model,
        *,
        name: str | None = None,
        system: System = None,
        output: object = str,
        tools: Tools[Any] = (),
        handoffs: Handoffs = (),
        store: Store | None = None,
        dependencies: Any = None,
        dependencies_for: DependenciesFor | None = None,
        window: Window | None = None,
        retrieval: Augmenter | None = None,
        input_guardrails: Sequence[InputGuardrail] = (),
        output_guardrails: Sequence[OutputGuardrail] = (),
        output_validator: OutputValidator | None = None,
        moderation: Moderator | None = None,
        approver: Approver | None = None,
        middleware: Iterable[Middleware] = (),
        listeners: Iterable[Listener] = (),
        settings: ModelSettings | None = None,
        limits: Limits | None = None,
        prices: Prices | None = None,
        eager_tools: bool = False,
        accept_incomplete: bool = False,
        on_tool_error: ErrorHandler | None = None,
        on_argument_error: ErrorHandler | None = None,
        on_failure: FailureHandler | None = None,
        thread_limiter: trio.CapacityLimiter | None = None,
    ) -> None:
        self.model = model
        self.name = name
        self.store: Store = MemoryStore() if store is None else store
        self.limits = limits or DEFAULT_LIMITS
        input_guardrails = _listed("input_guardrails", input_guardrails)
        output_guardrails = _listed("output_guardrails", output_guardrails)
        middleware = _listed("middleware", middleware)
        for guardrail in (*input_guardrails, *output_guardrails):
            require_async("guardrail", guardrail)
        for role, part, methods in (
            ("window", window, ["shape"]),
            ("retrieval", retrieval, ["augment"]),
            ("moderator", moderation, ["moderate"]),
            ("approver", approver, []),
            ("output validator", output_validator, []),
        ):
            if part is not None:
                require_async(role, part, *methods)
        durable, shared = attach(self.store)
        self._plan = plan = Plan(
            name=name,
            model=full_model(model),
            system=system,
            settings=settings or NO_SETTINGS,
            output=None if output is str else output_type(output),
            tools=ToolSupply(tools, has_approver=approver is not None),
            handoffs=_handoffs(handoffs),
            given_store=self.store,
            store=durable,
            shared=shared,
            is_durable=durable.persistent,
            dependencies=dependencies,
            dependencies_for=dependencies_for,
            window=window,
            retrieval=retrieval,
            input_guardrails=input_guardrails,
            output_guardrails=output_guardrails,
            output_validator=output_validator,
            moderation=moderation,
            approver=approver,
            around_request=_methods(middleware, "around_request"),
            around_tool=_methods(middleware, "around_tool"),
            on_tool_error=on_tool_error,
            on_argument_error=on_argument_error,
            on_failure=on_failure,
            eager_tools=eager_tools,
            accept_incomplete=accept_incomplete,
            limits=self.limits,
            prices=_prices(prices or {}),
            hooks=hooks_of(_listed("listeners", listeners)),
            thread_limiter=thread_limiter,
        )
        if dependencies is not None:
            plan.tools.fixed.check_dependencies(dependencies)
        for tool in plan.tools.fixed.by_name.values() if durable.persistent else ():
            if tool.compensator or tool.commit_action:
                _ = tool.result_codec, tool.arguments_codec  # They refuse what cannot be stored.
        shared.plans.add(plan)

    def _lending(self, dependencies: Any, tools: ToolList[Any] = ()) -> Lending:
        return Lending(True, dependencies, ToolSupply(tools, has_approver=True))

    async def recover(
        self, *, dependencies: Any = None, tools: ToolList[Any] = ()
    ) -> RecoveryReport:
        """Undo this agent's calls that have died or expired, and run the commit actions left over.

        `tools` adds compensators that are not the agent's, such as that of a retired tool.
        Cancelling waits for the calls that are being undone, and leaves the rest.
        """
        await trio.lowlevel.checkpoint()
        return await Recovery(self._plan, self._lending(dependencies, tools)).run()

    async def keep_recovering(
        self, *, every: float = 5.0, dependencies: Any = None, tools: ToolList[Any] = ()
    ) -> NoReturn:
        """`recover` every so many seconds, and go on with the calls that are due, until cancelled.

        Those are the calls that have been decided on, and background calls with no worker.
        A failing store is only logged.
        """
        from .._background.runner import open_runner

        async with open_runner(self._plan, self._lending(dependencies, tools), every):
            await trio.sleep_forever()
        raise AssertionError("the runner ended by itself")

    def background(
        self,
        *,
        output: object = DEFAULT,
        dependencies_for: DependenciesFor | None = None,
        tools: ToolList[Any] = (),
    ) -> "AbstractAsyncContextManager[Runner[Output]]":
        """A nursery for calls that outlive their callers. It also does what `keep_recovering` does.

        On leaving it, running tools get their grace and the calls park, for any runner on the same
        store to go on with. On a store that is not persistent they are undone.

        `output` takes the place of the agent's. `dependencies_for` is for calls with dependencies
        of their own, where the agent has no such function. `tools` are as for `recover`.
        """
        from .._background.runner import open_runner

        plan = self._plan
        if output is not DEFAULT:
            plan = evolve(plan, output=None if output is str else output_type(output))
        return open_runner(plan, evolve(self._lending(None, tools), rebuild=dependencies_for), 5.0)

    async def abandon(
        self,
        call_id: str,
        /,
        *,
        dependencies: Any = None,
        tools: ToolList[Any] = (),
        by: str | None = None,
    ) -> CallRecord | None:
        """Undo a parked or resumable call now, and give its record, or `None` if there is none.

        A live call is waited for. One that has committed stands. The record's `state` tells which.
        """
        lending = Lending(True, dependencies, ToolSupply(tools, has_approver=True), is_own=True)
        return await interventions.abandon(self._plan, call_id, lending, by)

    async def retry(
        self,
        call_id: str,
        /,
        *,
        dependencies: Any = None,
        tools: ToolList[Any] = (),
        by: str | None = None,
    ) -> CallRecord:
        """Run again a call's compensators or commit actions that have failed, and give its record.

        If one fails again, this raises `CompensationError` or `OnCommitError`.
        """
        lending = Lending(True, dependencies, ToolSupply(tools, has_approver=True), is_own=True)
        return await interventions.retry(self._plan, call_id, lending, by)

    async def rewind(
        self,
        conversation: str,
        /,
        turns: int = 1,
        *,
        last: str | None = None,
        force: bool = False,
        dependencies: Any = None,
        tools: ToolList[Any] = (),
    ) -> Rewound:
        """Undo the effects of a conversation's last turns, and drop those turns.

        It raises `CannotRewindError`, and changes nothing, if a call there is parked or unsettled,
        if `last` is not the id of the newest turn or of its call, or if what a tool did cannot be
        taken back. `force` overrules the last, and history keeps a note of what stands. If an
        undo fails it raises `CompensationError`, and that turn stays.
        """
        from .._runtime.rewind import rewind

        if type(turns) is not int or turns < 1:
            raise UsageError(f"turns must be a whole number above zero, not {turns!r}")
        lending = self._lending(dependencies, tools)
        return await rewind(self._plan, conversation, turns, last, force, lending)

    def as_tool(
        self, name: str | None = None, *, output: object = DEFAULT, **options: Unpack[ToolOptions]
    ) -> AnyTool:
        """This agent as another's tool. Its effects commit, or are undone, with the outer call."""
        tool = agent_tool(self, name or self.name, output, options)
        tool.agent_plan = self._plan
        return tool

    def implement(
        self, interface: Callable[[], T], /, *, adapters: Mapping[Any, Adapter] | None = None
    ) -> T:
        """An object of this `Protocol`, each of whose empty methods is a call to this agent.

        `adapters` makes the values of return types of your own, from a `ServiceCall`.
        """
        # `type[T]` would be truer, but mypy refuses a protocol for it.
        service: T = implement(self, interface, adapters or {})
        return service


def _listed(option: str, given: Iterable[T]) -> tuple[T, ...]:
    if not isinstance(given, Iterable):
        raise DefinitionError(f"{option} takes a list: {option}=[{name_of(given)}]")
    return tuple(given)


def _prices(given: Prices) -> Prices:
    if not isinstance(given, Mapping) or not all(isinstance(it, Price) for it in given.values()):
        raise DefinitionError("prices maps each model's name to a Price(input=..., output=...)")
    return dict(given)


def _methods(middleware: Iterable[object], name: str) -> list[Callable[..., Any]]:
    for it in middleware:
        if not hasattr(it, "around_request") and not hasattr(it, "around_tool"):
            raise DefinitionError(f"middleware {name_of(it)} has no around_request or around_tool")
        if hasattr(it, name) and not inspect.iscoroutinefunction(getattr(it, name)):
            raise DefinitionError(f"{name_of(it)}.{name} must be an async def")
    return [getattr(it, name) for it in middleware if hasattr(it, name)]


def _plans(agents: Iterable[Any]) -> list[Plan]:
    plans: list[Plan] = []
    for agent in _listed("handoffs", agents):
        plan = getattr(getattr(agent, "agent", agent), "_plan", None)  # Or an `AsyncioAgent`.
        if not isinstance(plan, Plan) or not plan.name:
            raise DefinitionError(f"handoffs takes agents that have names, not {agent!r}")
        if any(it.name == plan.name for it in plans):
            raise DefinitionError(f"two handoffs are named {plan.name}")
        plans.append(plan)
    return plans


def _handoffs(given: Handoffs) -> Callable[[Invocation], Awaitable[list[Plan]]] | None:
    choose: Callable[..., Any] | None = given if callable(given) else None
    fixed = [] if callable(given) else _plans(given)
    wants_invocation = choose is not None and bool(inspect.signature(choose).parameters)

    async def targets(invocation: Invocation) -> list[Plan]:
        if choose is None:
            return fixed
        return _plans(await maybe_await(choose(invocation) if wants_invocation else choose()))

    return targets if choose or fixed else None
