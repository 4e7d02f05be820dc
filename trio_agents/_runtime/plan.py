"""What the loop is given: an agent's parts, and one call's input."""

import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import trio
from attrs import define, field, frozen

from .._ledger.facts import Lender
from .._ledger.records import CallRecord
from .._models.prices import Prices
from .._models.protocol import FullModel
from .._tools.approval import Approver, Decisions, FailureHandler
from .._tools.context import ToolContext
from .._tools.signatures import Compensator
from .._tools.tool import AnyTool
from .._tools.toolbox import ToolSupply
from .._typing.inspection import defining_function
from .._typing.output import OutputType
from .._vocabulary.listening import Hooks
from .._vocabulary.messages import Message, ToolCall, UserMessage
from .._vocabulary.requests import ChatRequest, ChatResponse, ModelSettings, ToolSpec
from .._vocabulary.results import Content, Invocation
from ..guardrails import InputGuardrail, Moderator, OutputGuardrail, OutputValidator
from ..stores._plain import PlainStore, is_durable
from ..stores._protocol import DurableStore, Store
from .limits import Limits

System: TypeAlias = str | Callable[[Invocation], str | Awaitable[str]] | None
# It returns what to tell the model, or `None` for the default. If it raises, the call fails.
ErrorHandler: TypeAlias = Callable[[Exception, ToolCall], str | Awaitable[str | None] | None]
DependenciesFor: TypeAlias = Callable[[CallRecord], Any]


class Window(Protocol):
    """Chooses what of a conversation each request holds. The store is not changed."""

    async def shape(
        self, messages: Sequence[Message], invocation: Invocation, /
    ) -> Sequence[Message]: ...


class Augmenter(Protocol):
    """Retrieval, as the loop sees it: the message to send in the user's place, and its sources."""

    async def augment(
        self, message: UserMessage, history: Sequence[Message], invocation: Invocation, /
    ) -> tuple[UserMessage, Sequence[Content]]: ...


class RequestMiddleware(Protocol):
    """Stands around each request to the model. `await proceed(request)` gives the response.

    Once text is delivered or a tool has started, replacing or repeating the response raises.
    """

    async def around_request(
        self,
        request: ChatRequest,
        invocation: Invocation,
        proceed: Callable[[ChatRequest], Awaitable[ChatResponse]],
        /,
    ) -> ChatResponse: ...


class ToolMiddleware(Protocol):
    """Stands around each tool call. `await proceed(call)` gives the tool's result, once.

    Validation and approval happen inside it. The model is told what this returns.
    """

    async def around_tool(
        self,
        call: ToolCall,
        context: ToolContext[Any],
        proceed: Callable[[ToolCall], Awaitable[Any]],
        /,
    ) -> Any: ...


Middleware: TypeAlias = RequestMiddleware | ToolMiddleware


def qualified_name(compensator: Compensator | None) -> str | None:
    if compensator is None:
        return None
    function = defining_function(compensator.function)
    return f"{getattr(function, '__module__', '')}:{function.__qualname__}"


@define(eq=False)
class StoreState:
    """What the agents on one store object share in this process.

    Attributes:
        adapter: It keeps the calls of a store that keeps only conversations.
        recovery_due: For each kind of agent, when it must next recover by itself.
        recovering: The kinds that are doing so.
        reported: The records that have been logged as unsettled.
        leaving: The tokens of records that this process has left, but may not have released yet.
        inner_bindings: For the calls that have parked here, by id: the code and dependencies of
            their inner calls, which no agent may know.
    """

    adapter: PlainStore | None
    plans: "weakref.WeakSet[Plan]" = field(factory=weakref.WeakSet)
    recovery_due: dict[object, float] = field(factory=dict)
    recovering: dict[object, object] = field(factory=dict)
    reported: set[str] = field(factory=set)
    leaving: set[str] = field(factory=set)
    inner_bindings: dict[str, dict[str, tuple[AnyTool, Any]]] = field(factory=dict)

    def recover_by(self, when: float) -> None:
        for kind, due in list(self.recovery_due.items()):
            self.recovery_due[kind] = min(due, when)


_states: dict[int, StoreState] = {}


def attach(store: Any) -> tuple[DurableStore, StoreState]:
    """The store as the runtime uses it. Whoever calls this must keep `store` alive."""
    if (state := _states.get(id(store))) is None:
        durable, held = is_durable(store), store
        with suppress(TypeError):  # One that cannot be referred to weakly is never let go of.
            held = weakref.proxy(store)
            weakref.finalize(store, _forget, id(store)).atexit = False
        state = StoreState(None if durable else PlainStore(held))
        state = _states.setdefault(id(store), state)
        _states[id(state.adapter or store)] = state
    return state.adapter or store, state


def _forget(store_id: int) -> None:
    if (state := _states.pop(store_id, None)) and state.adapter:
        _states.pop(id(state.adapter), None)


@frozen(kw_only=True, eq=False)
class ToolPolicy:
    """What running a tool needs of an agent. If it `is_durable`, values must be storable."""

    name: str | None = None
    approver: Approver | None = None
    around_tool: Sequence[Callable[..., Awaitable[Any]]] = ()
    on_tool_error: ErrorHandler | None = None
    on_argument_error: ErrorHandler | None = None
    is_durable: bool = False


@frozen(kw_only=True, eq=False)
class Plan(ToolPolicy):
    """An agent. `handoffs` gives those that it can hand a call to."""

    model: FullModel
    system: System
    settings: ModelSettings
    output: OutputType[Any] | None
    tools: ToolSupply
    handoffs: Callable[[Invocation], Awaitable[Sequence["Plan"]]] | None
    given_store: Store
    store: DurableStore
    shared: StoreState
    dependencies: Any
    dependencies_for: DependenciesFor | None
    window: Window | None
    retrieval: Augmenter | None
    input_guardrails: Sequence[InputGuardrail]
    output_guardrails: Sequence[OutputGuardrail]
    output_validator: OutputValidator | None
    moderation: Moderator | None
    around_request: Sequence[Callable[..., Awaitable[ChatResponse]]]
    on_failure: FailureHandler | None
    eager_tools: bool
    accept_incomplete: bool
    limits: Limits
    prices: Prices
    hooks: Hooks
    thread_limiter: trio.CapacityLimiter | None

    @cached_property
    def kind(self) -> object:
        """Programs that build an agent for each request need not recover for each."""
        tools = self.tools.fixed.by_name.values()
        return self.name, *[qualified_name(it.compensator or it.commit_action) for it in tools]


@define(kw_only=True)
class Question:
    """One call's input. `plan` is the agent's, with the call's options laid over it.

    Attributes:
        has_output: Whether the call names its output type, which a handoff then does not change.
        dependencies: Whose the call's are.
        options: Those that can be stored. `lost` names the others.
        resumes: Whether it goes on with a stored call, whose prompt it does not have.
        seen: The token that its record must still have, if a worker resumes it unasked.
        reopens: Whether it answers the conversation's last turn again.
        last: The id that the conversation's last turn must have for that.
        on_accepted: For a background call: it is called once the prompt is stored.
        attached: Whether it is undone, and not resumed, when its worker dies or leaves.
    """

    plan: Plan
    message: UserMessage | None
    history: Sequence[Message] = ()
    external_tools: Sequence[ToolSpec] = ()
    has_output: bool = False
    has_id: bool = False
    dependencies: Lender = "none"
    options: dict[str, Any] = field(factory=dict)
    lost: Sequence[str] = ()
    resumes: bool = False
    seen: str | None = None
    decision: Decisions = None
    decided_by: str | None = None
    reopens: bool = False
    last: str | None = None
    on_accepted: Callable[[], Awaitable[None]] | None = None
    attached: bool = False
