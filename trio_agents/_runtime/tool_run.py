"""One tool call, from its arguments to its result."""

import inspect
import math
from collections.abc import Awaitable
from typing import Any, TypeVar

import trio
from attrs import evolve
from trio.lowlevel import checkpoint_if_cancelled, disable_ki_protection

from .._tools.approval import Allow, ApprovalRequest, Deny, Edit, Park
from .._tools.context import ToolContext
from .._tools.tool import AnyTool
from .._tools.toolbox import Toolbox
from .._vocabulary import errors
from .._vocabulary.events import AfterToolExecution, BeforeToolExecution
from .._vocabulary.json import dumps
from .._vocabulary.messages import Media, ToolCall, ToolResultMessage, ToolStatus
from .._vocabulary.results import ToolExecution
from .call import Call
from .owners import Owner, current_owner
from .plan import ErrorHandler, Plan
from .threads import Thread, limiter_for
from .undo import Effect

T = TypeVar("T")


async def settled(value: T | Awaitable[T]) -> T:
    """The value of a hook that may be plain or async."""
    return await value if inspect.isawaitable(value) else value


def render(result: Any) -> Any:
    """A tool's result as content for the model: text and files as they are, the rest as JSON."""
    if isinstance(result, (str, Media)):
        return result
    if isinstance(result, list | tuple) and any(isinstance(item, Media) for item in result):
        return [render(item) for item in result]
    return dumps(result).decode()


class ToolRun(Owner):
    """`effects` ends up as those that this run answers for: its own, or its inner calls'."""

    def __init__(self, call: Call[Any], plan: Plan, request: ToolCall, position: str) -> None:
        super().__init__(call)
        self.request = self.ran_as = request
        self.position = position
        self.started = self.returned = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.message: ToolResultMessage | None = None
        self.effect: Effect | None = None
        self._plan = plan
        self._scope: trio.CancelScope | None = None
        self._thread: Thread | None = None

    @property
    def idempotency_key(self) -> str:
        return f"{self.call.invocation.id}:{self.call.attempt}:{self.position}"

    async def run(self, toolbox: Toolbox) -> None:
        """Ends with `message` set, unless its approval is put off. Raises what fails the call."""
        journal = self.call.journal
        if journal.holds_back(self):
            return
        try:
            tool = toolbox.find(self.request.name)
            arguments = tool.convert(self.ran_as)
        except errors.ToolArgumentsError as error:
            self.error = error
            self._answer(
                await self._handle(self._plan.on_argument_error, error) or str(error), "error"
            )
        else:
            asks = tool.approval and not self.started  # A resumed call may run a tool again.
            approved = await self._approve(tool, arguments) if asks else arguments
            if approved is not None:
                if self.call.wants_events:
                    await self.call.emit(BeforeToolExecution(self.request))
                await self._execute(tool, approved)
        await journal.after_tool(self)
        if self.call.wants_events and self.message is not None:
            await self.call.emit(AfterToolExecution(self.execution()))

    async def _approve(self, tool: AnyTool, arguments: dict[str, Any]) -> dict[str, Any] | None:
        journal, approver = self.call.journal, self._plan.approver
        decided = journal.decision(self)
        if not decided and callable(tool.approval) and not await settled(tool.approval(arguments)):
            return arguments
        assert approver is not None
        match decided or await approver(ApprovalRequest(self.request, self.call.invocation)):
            case Allow() | True:
                return arguments
            case Edit(edited):
                self.ran_as = evolve(self.request, arguments=edited)
                return tool.convert(self.ran_as)
            case Deny() | False as denial:
                reason = denial.reason if isinstance(denial, Deny) else ""
                self._answer(
                    f"The user denied this call, so it did not run. {reason}".strip(), "error"
                )
                return None
            case Park() as park:
                journal.hold(self, park)
                return None
            case other:
                raise errors.UsageError(
                    f"an approver returns Allow, Edit, Deny or Park, not {other!r}"
                )

    async def _execute(self, tool: AnyTool, arguments: dict[str, Any]) -> None:
        call, context = self.call, None
        if tool.wants_context or tool.compensator:
            emit = call.emit if call.wants_events else None
            context = ToolContext(call.invocation, self.ran_as, self.idempotency_key, emit)
        await checkpoint_if_cancelled()
        await call.journal.before_tool(self, tool)
        previous = current_owner.set(self)
        call.running[self] = None
        try:
            self.result = await self._invoke(tool, arguments, context)
            self.returned = True
        except BaseException as error:
            self.error = error
        current_owner.reset(previous)
        if self._thread is not None and not self.returned:
            await self.stop_inner_calls()  # An abandoned thread cannot hand on how they end.
        del call.running[self]
        # Nothing can raise between the tool's end and this, so no effect can be lost.
        self._log_effects(tool, arguments, context)
        try:
            if self.error is None:
                self._answer(render(self.result), "ok")
            else:
                await self._recover(self.error)
        finally:
            if self.started and call.observer.hooks:
                call.observer.notify("on_tool_end", self.execution())

    async def _invoke(
        self, tool: AnyTool, arguments: dict[str, Any], context: ToolContext | None
    ) -> Any:
        if tool.is_async and not tool.compensator and tool.timeout is None:
            self._start(tool)
            return await _interruptible(tool, arguments, context)
        with trio.CancelScope() as self._scope:
            if tool.is_async:
                self._start(tool)
                return await _interruptible(tool, arguments, context)
            limiter = limiter_for(self.call.thread_limiter, self.call.depth, undoing=False)
            self._thread = Thread(limiter, lambda: self._start(tool))
            return await self._thread.run(lambda: tool.invoke(arguments, context), tool.name)
        if self.stopped:
            raise errors.CallStoppedError(f"{tool.name} did not finish within its grace")
        raise errors.ToolTimeoutError(f"{tool.name} did not finish in {tool.timeout:g} s")

    def _start(self, tool: AnyTool) -> None:
        self.started = True
        if self._scope is not None:
            self._scope.shield = tool.compensator is not None or not tool.is_async
            self._scope.deadline = trio.current_time() + (tool.timeout or math.inf)
        self.call.observer.notify("on_tool_start", self.ran_as)

    def stop(self) -> None:
        if not self.stopped and self._scope is not None and self._scope.shield:
            grace_ends = trio.current_time() + self.call.limits.grace
            self._scope.deadline = min(self._scope.deadline, grace_ends)
        super().stop()

    def _log_effects(
        self, tool: AnyTool, arguments: dict[str, Any], context: ToolContext | None
    ) -> None:
        if not self.returned:
            self.stop()  # An abandoned thread may yet make a call.
        self.open = False
        did_nothing = not self.started or isinstance(self.error, errors.VisibleToolError)
        if tool.compensator is not None and context is not None and not did_nothing:
            own = Effect(tool.compensator, arguments, context, self.call.observer, "standing")
            if self.returned:
                own.result, own.replaces, self.effects = self.result, self.effects, []
            else:
                own.state, own.thread = "in_doubt", self._thread
                own.put_before(self.effects)
                own.error = self.error if not isinstance(self.error, trio.Cancelled) else None
            self.effects.append(own)
            self.effect = own
        if not self.returned:
            for effect in self.effects:
                effect.abandoned = True
            for turn in self.turns:
                turn.kept = False
        self.call.effects += self.effects
        self.call.turns += self.turns
        self.turns.clear()  # Each refers back to this run.
        self.call.journal.tool_ended(self)

    async def _recover(self, error: BaseException) -> None:
        """Tell the model of the error once nothing of the tool is left standing, or raise it."""
        call = self.call
        if not isinstance(error, Exception) or not all(e.can_be_undone for e in self.effects):
            raise error
        visible = (
            str(error) or "The tool did nothing."
            if isinstance(error, errors.VisibleToolError)
            else None
        )
        told = None if call.stopped else await self._handle(self._plan.on_tool_error, error)
        if (told := visible if told is None else told) is None:
            raise error
        self._answer(told, "error")
        if not call.stopped:
            await call.undo(self.effects)
            if call.unsettled:
                raise error

    async def _handle(self, handler: ErrorHandler | None, error: Exception) -> str | None:
        return None if handler is None else await settled(handler(error, self.request))

    def _answer(self, content: Any, status: ToolStatus) -> None:
        if self.ran_as is not self.request:
            edit = f"The user changed the arguments to {dumps(self.ran_as.arguments).decode()}."
            content = [edit, *(content if isinstance(content, list) else [content])]
        self.message = ToolResultMessage(self.request.id, self.request.name, content, status)

    def execution(self) -> ToolExecution:
        return ToolExecution(self.ran_as, self.true_result(), self.result, self.error)

    def true_result(self) -> ToolResultMessage:
        """What history says of this run, given what has become of its effects."""
        message = self.message
        if message is not None and not self.effects:
            return message
        status, text = self._fate({effect.state for effect in self.effects})
        if message is not None and not text:
            return message
        parts = [text, "It had answered:", *message.parts] if message else [text]
        return ToolResultMessage(self.request.id, self.request.name, parts, status)

    def _fate(self, states: set[str]) -> tuple[ToolStatus, str]:
        if "in_doubt" in states:
            return "in_doubt", (
                "This call was interrupted, and its outcome is unknown: it may have taken effect. "
                "Do not repeat it without checking."
            )
        if "undo_failed" in states:
            return "undo_failed", "Reversing this call failed, so its effect still stands."
        if "undone" in states and (self.returned or self.message is None):
            own = self.effects[-1].context.call is self.ran_as
            names = ", ".join(dict.fromkeys(effect.context.call.name for effect in self.effects))
            what = "This call" if own else f"What this call did through {names}"
            return "undone", f"{what} was undone, and is no longer in effect."
        if self.message is not None:
            return "ok", ""
        if self.returned:
            return "ok", "This call ran, but its result could not be recorded."
        if not self.started:
            return "interrupted", "This call was interrupted before it started, and did nothing."
        if isinstance(self.error, Exception) and not isinstance(
            self.error, errors.CallStoppedError
        ):
            return "error", "This call ran, and failed with an internal error."
        return "interrupted", "This call started but was interrupted, so it may have partly run."


@disable_ki_protection
async def _interruptible(
    tool: AnyTool, arguments: dict[str, Any], context: ToolContext | None
) -> Any:
    """The user's code, which Ctrl-C must be able to break into."""
    return await tool.invoke(arguments, context)
