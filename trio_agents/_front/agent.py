"""`Agent`: a model, its tools and its parts, and the ways to call them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypedDict, TypeVar, Unpack, overload

import trio
from attrs import evolve

from .._models.protocol import Model, full_model
from .._offload import name_of, require_async
from .._runtime.call import Call
from .._runtime.channel import EventChannel
from .._runtime.limits import DEFAULT_LIMITS, Limits
from .._runtime.loop import converse
from .._runtime.plan import Augmenter, ErrorHandler, Plan, Question, System, Window
from .._tools.approval import Approver, Decisions
from .._tools.tool import AnyTool, ToolOptions
from .._tools.toolbox import ToolList, Tools, ToolSupply
from .._typing.output import output_type
from .._vocabulary.errors import DefinitionError, StoreError, UsageError
from .._vocabulary.listening import Listener, hooks_of, logger
from .._vocabulary.messages import Message, Prompt, UserMessage
from .._vocabulary.requests import NO_SETTINGS, ModelSettings
from .._vocabulary.results import Result
from ..guardrails import InputGuardrail, Moderator, OutputGuardrail
from ..stores._memory import MemoryStore
from ..stores._protocol import Journaling, Store
from .blocking import run_blocking
from .services import Adapter, implement
from .streams import EventStream, TextStream
from .sub_agents import agent_tool

if TYPE_CHECKING:
    from .._runtime.journal.entries import CallRecord
    from .._runtime.journal.recovery import Recoverer, RecoveryReport

T = TypeVar("T")


class CallOptions(TypedDict, total=False):
    """The options of one call. Where the agent has one of the same name, this one wins.

    Attributes:
        conversation: The id under which the store keeps this turn, after the earlier ones.
        history: Earlier messages, for callers who keep their own.
        dependencies: Anything that tools and hooks need. It is never stored or sent.
        call_id: The call's id, from which its idempotency keys come. On a durable store, a call
            with the same id resumes it, or gives its stored result.
    """

    conversation: str | None
    history: Iterable[Message] | None
    dependencies: Any
    call_id: str | None
    system: System
    settings: ModelSettings | None
    limits: Limits | None
    accept_incomplete: bool


_CALL_OPTIONS = CallOptions.__optional_keys__


class Agent:
    """Holds no state of any call, so one agent serves any number of them at once.

    If a call returns, it happened. If it raises, `trio.Cancelled` included, each compensable
    effect was undone, or the error names it.
    """

    def __init__(
        self,
        model: Model,
        *,
        name: str | None = None,
        system: System = None,
        tools: Tools = (),
        store: Store | None = None,
        dependencies: Any = None,
        window: Window | None = None,
        retrieval: Augmenter | None = None,
        input_guardrails: Sequence[InputGuardrail] = (),
        output_guardrails: Sequence[OutputGuardrail] = (),
        moderation: Moderator | None = None,
        approver: Approver | None = None,
        listeners: Iterable[Listener] = (),
        settings: ModelSettings | None = None,
        limits: Limits | None = None,
        eager_tools: bool = False,
        accept_incomplete: bool = False,
        on_tool_error: ErrorHandler | None = None,
        on_argument_error: ErrorHandler | None = None,
        thread_limiter: trio.CapacityLimiter | None = None,
    ) -> None:
        self.model = model
        self.name = name
        self.store: Store = MemoryStore() if store is None else store
        self.limits = limits or DEFAULT_LIMITS
        require_async("store", self.store, "read", "add")
        for option, given in (
            ("input_guardrails", input_guardrails),
            ("output_guardrails", output_guardrails),
            ("listeners", listeners),
        ):
            if not isinstance(given, Iterable):
                raise DefinitionError(f"{option} takes a list: {option}=[{name_of(given)}]")
        input_guardrails, output_guardrails = tuple(input_guardrails), tuple(output_guardrails)
        for guardrail in (*input_guardrails, *output_guardrails):
            require_async("guardrail", guardrail)
        for role, part, methods in (
            ("window", window, ["shape"]),
            ("retrieval", retrieval, ["augment"]),
            ("moderator", moderation, ["moderate"]),
            ("approver", approver, []),
        ):
            if part is not None:
                require_async(role, part, *methods)
        self._system = system
        self._dependencies = dependencies
        self._settings = settings or NO_SETTINGS
        self._accept_incomplete = accept_incomplete
        self._thread_limiter = thread_limiter
        self._hooks = hooks_of(listeners)
        self._plan = Plan(
            model=full_model(model),
            tools=ToolSupply(tools, has_approver=approver is not None),
            store=self.store,
            window=window,
            retrieval=retrieval,
            input_guardrails=input_guardrails,
            output_guardrails=output_guardrails,
            moderation=moderation,
            approver=approver,
            on_tool_error=on_tool_error,
            on_argument_error=on_argument_error,
            eager_tools=eager_tools,
        )
        self._recoverer: Recoverer | None = None
        if isinstance(store, Journaling):
            from .._runtime.journal import recovery

            self._recoverer = recovery.Recoverer(
                self._plan, name, self.limits, self._hooks, dependencies
            )
            self._plan = evolve(self._plan, durability=self._recoverer)

    def _question(self, prompt: Prompt, output: Any, options: CallOptions) -> Question:
        if unknown := options.keys() - _CALL_OPTIONS:
            raise TypeError(f"unknown option {min(unknown)!r}; there are {sorted(_CALL_OPTIONS)}")
        conversation, history = options.get("conversation"), options.get("history")
        for name, id in (("conversation", conversation), ("call_id", options.get("call_id"))):
            if id is not None and not (isinstance(id, str) and id):
                # An empty id, as from a missing header, would be shared by strangers.
                raise UsageError(f"{name} must be a string that is not empty: {id!r}")
        if conversation is not None and history is not None:
            raise UsageError("pass conversation or history, not both")
        history = tuple(history or ())
        if not all(isinstance(message, Message) for message in history):
            raise TypeError("history must hold messages, such as those of Result.messages")
        return Question(
            prompt if isinstance(prompt, UserMessage) else UserMessage(prompt),
            options.get("system", self._system),
            history,
            None if output is str else output_type(output),
            self._settings | options.get("settings"),
            options.get("accept_incomplete", self._accept_incomplete),
            has_id=bool(options.get("call_id")),
        )

    def _or_ours(self, dependencies: Any) -> Any:
        return self._dependencies if dependencies is None else dependencies

    def _call(
        self, question: Question, options: CallOptions, reads: Literal["text", "events", None]
    ) -> Call[Any]:
        limits = options.get("limits") or self.limits
        return Call(
            partial(converse, self._plan, question),
            limits,
            self._hooks,
            channel=reads and EventChannel(limits, text_only=reads == "text"),
            id=options.get("call_id"),
            conversation=options.get("conversation"),
            dependencies=self._or_ours(options.get("dependencies")),
            name=self.name,
            thread_limiter=self._thread_limiter,
        )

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
    @trio.lowlevel.enable_ki_protection
    async def run(
        self, prompt: Prompt, *, output: object = str, **options: Unpack[CallOptions]
    ) -> Result[Any]:
        """Get one answer, as text or as the type `output`. Cancelling stops and undoes the call."""
        return await self._call(self._question(prompt, output, options), options, None).run()

    @overload
    def run_sync(self, prompt: Prompt, **options: Unpack[CallOptions]) -> Result[str]: ...
    @overload
    def run_sync(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[CallOptions]
    ) -> Result[T]: ...
    @overload
    def run_sync(
        self, prompt: Prompt, *, output: object, **options: Unpack[CallOptions]
    ) -> Result[Any]: ...
    def run_sync(
        self, prompt: Prompt, *, output: object = str, **options: Unpack[CallOptions]
    ) -> Result[Any]:
        """`run`, for code outside Trio. Ctrl-C cancels the call, and waits for the undo."""
        return run_blocking(partial(self.run, prompt, output=output, **options))

    @overload
    def stream(self, prompt: Prompt, **options: Unpack[CallOptions]) -> EventStream[str]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[CallOptions]
    ) -> EventStream[T]: ...
    @overload
    def stream(
        self, prompt: Prompt, *, output: object, **options: Unpack[CallOptions]
    ) -> EventStream[Any]: ...
    def stream(
        self, prompt: Prompt, *, output: object = str, **options: Unpack[CallOptions]
    ) -> EventStream[Any]:
        """The call as events, for `async with`. Leaving before `FinalResponse` undoes it."""
        question = self._question(prompt, output, options)
        return EventStream(partial(self._call, question, options, "events"), question.output)

    def stream_text(self, prompt: Prompt, **options: Unpack[CallOptions]) -> TextStream:
        """The text of every round, for `async with`. Leaving before its end undoes the call."""
        return TextStream(
            partial(self._call, self._question(prompt, str, options), options, "text")
        )

    def _durable(self) -> "Recoverer":
        if self._recoverer is None:
            raise UsageError("only an agent on SQLiteStore or PostgresStore keeps its calls")
        return self._recoverer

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
    @trio.lowlevel.enable_ki_protection
    async def resume(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        output: object = str,
        **options: Unpack[CallOptions],
    ) -> Result[Any]:
        """Go on with a parked or dead call. The store has its prompt, but not its options.

        `decision` is for every tool call that awaits approval, or maps their ids to decisions.
        """
        from .calls import Calls

        calls = Calls(self.store)
        if (record := await calls.get(call_id)) is None:
            raise UsageError(f"the store has no call {call_id!r} to resume")
        self._durable().check_ours(call_id, record.agent)
        if options.get("conversation", record.conversation) != record.conversation:
            raise UsageError(f"call {call_id!r} belongs to another conversation")
        options |= {"call_id": call_id, "conversation": record.conversation}
        question = evolve(self._question((), output, options), resumes=True)
        if decision is not None and record.state not in ("dead", "undone"):
            await calls.decide(call_id, decision)
        return await self._call(question, options, None).run()

    async def recover(self, *, dependencies: Any = None, tools: ToolList = ()) -> "RecoveryReport":
        """Undo this agent's calls whose process has died, or which have expired.

        `tools` adds compensators that are not the agent's, such as that of a retired tool.
        Cancelling waits for the calls that are being undone, and leaves the rest.
        """
        if self._recoverer is None:
            from .._runtime.journal.recovery import RecoveryReport

            await trio.lowlevel.checkpoint()
            return RecoveryReport()
        extra = ToolSupply(tools, has_approver=True)
        return await self._recoverer.recover(self._or_ours(dependencies), extra)

    async def keep_recovering(
        self, *, every: float = 30.0, dependencies: Any = None, tools: ToolList = ()
    ) -> NoReturn:
        """`recover` every so many seconds, until cancelled. A failing store is only logged."""
        tools = list(tools)
        while True:
            try:
                await self.recover(dependencies=dependencies, tools=tools)
            except StoreError as error:
                logger.error("recovery failed, and is tried again in %g s: %s", every, error)
            await trio.sleep(every)

    async def abandon(self, call_id: str, /, *, dependencies: Any = None) -> "CallRecord | None":
        """Undo a parked or resumable call now, and give its record, or `None` if there is none.

        A live call is waited for. One that has committed stands.
        """
        return await self._durable().abandon(call_id, self._or_ours(dependencies))

    def as_tool(
        self, name: str | None = None, *, output: object = str, **options: Unpack[ToolOptions]
    ) -> AnyTool:
        """This agent as another's tool. Its effects commit, or are undone, with the outer call."""
        tool = agent_tool(self, name or self.name, output, options)
        tool.inner_tools = self._plan.tools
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
