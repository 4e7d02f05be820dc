"""The ways to make a call and wait for it."""

from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, Unpack, overload

import trio

from .._runtime.call import Call
from .._runtime.channel import EventChannel
from .._runtime.loop import AgentLoop
from .._runtime.plan import Plan, Question
from .._runtime.stored import Found
from .._tools.approval import Decisions
from .._vocabulary.errors import UsageError
from .._vocabulary.messages import Prompt
from .._vocabulary.results import Result
from .blocking import run_blocking
from .options import DEFAULT, CallOptions, question_for, stored_options
from .streams import EventStream, TextStream

T = TypeVar("T")
if TYPE_CHECKING:
    import typing_extensions

    Output = typing_extensions.TypeVar("Output", covariant=True, default=Any)
else:
    Output = TypeVar("Output", covariant=True)

Reads = Literal["text", "events", None]


def make_call(agent: Plan, question: Question, options: CallOptions, reads: Reads) -> Call[Any]:
    plan, dependencies = question.plan, options.get("dependencies")
    call: Call[Any] = Call(
        AgentLoop(agent, question),
        plan.limits,
        plan.hooks,
        channel=reads and EventChannel(plan.limits, text_only=reads == "text"),
        id=options.get("call_id"),
        conversation=options.get("conversation"),
        dependencies=plan.dependencies if dependencies is None else dependencies,
        name=plan.name,
        metadata=options.get("metadata"),
        thread_limiter=plan.thread_limiter,
    )
    if plan.prices:
        call.observer.prices = {**call.observer.prices, **plan.prices}
    if plan.on_failure is not None:
        call.on_failure = plan.on_failure
    return call


async def resuming(
    agent: Plan, call_id: str, decision: Decisions, output: object, options: CallOptions
) -> tuple[Question, CallOptions]:
    """The question for a stored call, with the options that were stored and are not given."""
    if (found := await Found.load(agent.store, call_id)) is None:
        raise UsageError(f"the store has no call {call_id!r} to resume")
    if found.header.agent != agent.name:
        raise UsageError(f"call {call_id!r} belongs to the agent named {found.header.agent!r}")
    began = found.ledger.root.began if found.ledger.calls else None
    conversation = (began or found.header).conversation
    if options.get("conversation", conversation) != conversation:
        raise UsageError(f"call {call_id!r} belongs to another conversation")
    kept = {
        name: it for name, it in (began.options if began else {}).items() if name not in options
    }
    stored_output, stored = stored_options(agent, kept)
    options = stored | options | {"call_id": call_id, "conversation": conversation}
    options["metadata"] = began.metadata if began else {}
    question = question_for(agent, None, stored_output if output is DEFAULT else output, options)
    question.resumes, question.decision = True, found.pinned(decision)
    question.reopens = began is not None and found.ledger.root.reopened is not None
    return question, options


def reopening(
    agent: Plan, conversation: str, last: str | None, output: object, options: CallOptions
) -> Question:
    options["conversation"] = conversation
    question = question_for(agent, None, output, options)
    question.reopens, question.last = True, last
    return question


class Caller(Generic[Output]):
    """The part of `Agent` that makes calls. With no prompt, a call goes on from its history."""

    _plan: Plan

    @overload
    async def run(
        self, prompt: Prompt | None = None, **options: Unpack[CallOptions]
    ) -> Result[Output]: ...
    @overload
    async def run(
        self, prompt: Prompt | None = None, *, output: type[T], **options: Unpack[CallOptions]
    ) -> Result[T]: ...
    @overload
    async def run(
        self, prompt: Prompt | None = None, *, output: object, **options: Unpack[CallOptions]
    ) -> Result[Any]: ...
    @trio.lowlevel.enable_ki_protection
    async def run(
        self,
        prompt: Prompt | None = None,
        *,
        output: object = DEFAULT,
        **options: Unpack[CallOptions],
    ) -> Result[Any]:
        """Get one answer, as text or as the type `output`. Cancelling stops and undoes the call."""
        question = question_for(self._plan, prompt, output, options)
        return await make_call(self._plan, question, options, None).run()

    @overload
    def run_sync(
        self, prompt: Prompt | None = None, **options: Unpack[CallOptions]
    ) -> Result[Output]: ...
    @overload
    def run_sync(
        self, prompt: Prompt | None = None, *, output: type[T], **options: Unpack[CallOptions]
    ) -> Result[T]: ...
    @overload
    def run_sync(
        self, prompt: Prompt | None = None, *, output: object, **options: Unpack[CallOptions]
    ) -> Result[Any]: ...
    def run_sync(
        self,
        prompt: Prompt | None = None,
        *,
        output: object = DEFAULT,
        **options: Unpack[CallOptions],
    ) -> Result[Any]:
        """`run`, for code outside Trio. Ctrl-C cancels the call, and waits for the undo."""
        return run_blocking(partial(self.run, prompt, output=output, **options))

    @overload
    def stream(
        self, prompt: Prompt | None = None, **options: Unpack[CallOptions]
    ) -> EventStream[Output]: ...
    @overload
    def stream(
        self, prompt: Prompt | None = None, *, output: type[T], **options: Unpack[CallOptions]
    ) -> EventStream[T]: ...
    @overload
    def stream(
        self, prompt: Prompt | None = None, *, output: object, **options: Unpack[CallOptions]
    ) -> EventStream[Any]: ...
    def stream(
        self,
        prompt: Prompt | None = None,
        *,
        output: object = DEFAULT,
        **options: Unpack[CallOptions],
    ) -> EventStream[Any]:
        """The call as events, for `async with`. Leaving before `FinalResponse` undoes it."""
        question = question_for(self._plan, prompt, output, options)
        return EventStream(partial(make_call, self._plan, question, options, "events"))

    def stream_text(
        self, prompt: Prompt | None = None, **options: Unpack[CallOptions]
    ) -> TextStream:
        """The text of every round, for `async with`. Leaving before its end undoes the call."""
        output = DEFAULT if self._plan.output is None and not self._plan.handoffs else str
        question = question_for(self._plan, prompt, output, options)
        return TextStream(partial(make_call, self._plan, question, options, "text"))

    async def _resumed(
        self,
        call_id: str,
        decision: Decisions,
        by: str | None,
        output: object,
        options: CallOptions,
        reads: Reads,
    ) -> Call[Any]:
        question, options = await resuming(self._plan, call_id, decision, output, options)
        question.decided_by = by
        return make_call(self._plan, question, options, reads)

    @overload
    async def resume(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Result[Output]: ...
    @overload
    async def resume(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        output: type[T],
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Result[T]: ...
    @overload
    async def resume(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        output: object,
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Result[Any]: ...
    @trio.lowlevel.enable_ki_protection
    async def resume(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        output: object = DEFAULT,
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Result[Any]:
        """Go on with a parked or dead call. Pass again the options that cannot be stored.

        `decision` is for every tool call that waits, or maps their ids to decisions. `by` is who
        made it. If a tool that waits or the call's dependencies are missing, this raises
        `UsageError`, and the call stays as it was.
        """
        return await (await self._resumed(call_id, decision, by, output, options, None)).run()

    @overload
    def resume_stream(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> EventStream[Output]: ...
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
    ) -> EventStream[T]: ...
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
    ) -> EventStream[Any]: ...
    def resume_stream(
        self,
        call_id: str,
        decision: Decisions = None,
        /,
        *,
        output: object = DEFAULT,
        by: str | None = None,
        **options: Unpack[CallOptions],
    ) -> EventStream[Any]:
        """`resume`, as events, for `async with`. Leaving before `FinalResponse` undoes the call."""
        return EventStream(partial(self._resumed, call_id, decision, by, output, options, "events"))

    def regenerate(
        self,
        conversation: str,
        /,
        *,
        last: str | None = None,
        output: object = DEFAULT,
        **options: Unpack[CallOptions],
    ) -> EventStream[Any]:
        """Ask again for the last turn's answer, with no tools, as events for `async with`.

        What that turn's tools did stands. The old answer is replaced only if this call commits.
        With `last`, it raises unless that is the id of the last turn or of its call.
        """
        question = reopening(self._plan, conversation, last, output, options)
        return EventStream(partial(make_call, self._plan, question, options, "events"))
