"""One tool call, from its arguments to what the model is told."""

import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

import trio
from attrs import evolve
from msgspec.structs import replace
from trio.lowlevel import checkpoint_if_cancelled, disable_ki_protection

from .._ledger import facts
from .._ledger.entries import RunEntry
from .._ledger.facts import Lender, ToolOutcome
from .._ledger.values import Failure, Returned, Value
from .._offload import maybe_await
from .._tools.approval import Park
from .._tools.context import ToolContext
from .._tools.results import render
from .._tools.tool import AnyTool
from .._tools.toolbox import Toolbox
from .._vocabulary import errors
from .._vocabulary.events import AfterToolExecution, BeforeToolExecution
from .._vocabulary.json import dumps
from .._vocabulary.listening import logger
from .._vocabulary.messages import ToolCall, ToolResultMessage, ToolStatus
from .approving import PutOff, ask_approver, put_off
from .call import Call
from .control import Frame, current_frame
from .idempotency import key_for
from .log import Binding
from .notes import DurableNotes, snapshot
from .outcome import leaves
from .plan import ErrorHandler, ToolPolicy, qualified_name
from .settling import any_codec, can_be_undone
from .state import State
from .threads import Thread, limiter_for

_REPEATS_POINTED_OUT = 3
_REPEATED = (
    f"This very call has now failed {_REPEATS_POINTED_OUT} times running. Do not make it again: "
    "change the arguments, use another tool, or say that it cannot be done."
)


class ToolRun:
    """Takes a run on from where the ledger has it. `lender` says whose the dependencies are."""

    _has_proceeded = _has_started = False
    _refusal: Exception | None = None  # It goes to the model, as the tool was not even tried.
    _error: BaseException | None = None
    _thread: Thread | None = None

    def __init__(
        self, call: Call[Any], plan: ToolPolicy, toolbox: Toolbox, entry: RunEntry, lender: Lender
    ) -> None:
        self._call, self._plan, self._toolbox = call, plan, toolbox
        self._entry, self._lender, self._log = entry, lender, call.log
        self._is_edited = entry.decided is not None and entry.decided.verdict == "edit"

    async def run(self) -> None:
        """It ends answered, given up or put off. Raises what fails the call."""
        call, entry = self._call, self._entry
        try:
            tool = self._toolbox.by_name.get(entry.ran_as.name)
            if entry.started is not None and not (entry.returned or may_run_again(entry, tool)):
                return await self._give_up()
            await self._run_and_answer()
        except PutOff:
            return
        finally:
            if self._has_started and call.observer.hooks:
                call.observer.notify("on_tool_end", self._log.execution(entry))
        await self._log.flush()
        if call.wants_events and entry.message is not None:
            await call.emit(AfterToolExecution(self._log.execution(entry)))

    async def _give_up(self) -> None:
        self._log.add(facts.Stopped(self._entry.key, "crashed"))
        await self._call.undo(self._entry.key)
        if self._call.unsettled:
            self._call.abort()

    async def _run_and_answer(self) -> None:
        entry = self._entry
        proceed: Callable[[ToolCall], Awaitable[Any]] = self._proceed
        for around in reversed(self._plan.around_tool):
            proceed = partial(self._through, around, proceed)
        try:
            result = await proceed(entry.request)
            if entry.awaits_decision and not entry.decided:
                raise PutOff  # Whatever middleware has made of that.
            content = render(result)
        except Exception as error:
            return await self._recover(error)
        if self._error is not None:  # Middleware has answered for the tool.
            return await self._answer_in_its_place(self._error, content)
        self._answer(content, "ok")
        if entry.calls:
            await self._call.undo(entry.key)

    async def _through(
        self, around: Callable[..., Awaitable[Any]], proceed: object, request: ToolCall
    ) -> Any:
        return await around(request, self._context(request), proceed)

    async def _proceed(self, request: ToolCall) -> Any:
        """Validate, approve and run."""
        entry = self._entry
        if self._has_proceeded:
            self._fail(errors.UsageError("proceed was called twice, and no tool runs twice"))
        self._has_proceeded = True
        if entry.returned:
            return self._log.execution(entry).result
        if entry.started or entry.waiting:  # What was approved is what runs.
            request = entry.waiting.call if entry.waiting and not entry.started else entry.ran_as
        elif request is not entry.request:
            request = evolve(request, id=entry.request.id)
        try:
            tool = self._toolbox.find(request.name)
            arguments = tool.convert(request)
        except errors.ToolArgumentsError as error:
            if entry.waiting is not None and entry.started is None:
                raise PutOff from None  # It waits for its code to come back.
            self._refusal = error
            raise
        if entry.started is None and (tool.approval or tool.external):
            try:
                return await self._run_if_approved(tool, request, arguments)
            except Exception as error:
                if error is not self._refusal and error is not self._error:
                    self._call.fail(error)
                raise
        return await self._execute(tool, request, arguments)

    # Approval.

    async def _run_if_approved(
        self, tool: AnyTool, request: ToolCall, arguments: dict[str, Any]
    ) -> Any:
        entry, decided = self._entry, self._entry.decided
        is_approved = entry.waiting is not None and entry.waiting.external
        if (
            decided is None
            and not is_approved
            and (entry.waiting or await tool.needs_approval(arguments, self._context(request)))
        ):
            decided = await ask_approver(self._call, self._plan, entry, request)
        if decided is not None and decided.verdict == "deny":
            reason = f"The user denied this call, so it did not run. {decided.reason}"
            self._refusal = errors.ToolDeniedError(reason.strip())
            raise self._refusal
        if decided is not None and decided.verdict == "edit":
            request, self._is_edited = evolve(request, arguments=decided.arguments), True
            try:
                arguments = tool.convert(request)
            except errors.ToolArgumentsError as error:
                if entry.waiting is None:
                    raise
                logger.error(
                    "an edit does not fit, so the tool waits for approval again: %s", error
                )
                self._log.add(replace(entry.waiting, at=time.time()))
                raise PutOff from None
        if not tool.external:
            return await self._execute(tool, request, arguments)
        if decided is None or decided.answer is None:
            put_off(self._call, self._plan, entry, request, Park(), external=True)
        self._log.add(self._intent(tool, request, None))
        self._log.add(facts.ToolEnded(entry.key, "returned", decided.answer))
        return decided.answer.load_or_plain(any_codec)

    # Running.

    @property
    def _is_durable(self) -> bool:
        """Whether what cannot be stored is an error."""
        log = self._log
        return log.is_persistent and (self._plan.is_durable or len(log.journals) == 1)

    def _context(self, request: ToolCall) -> ToolContext:
        call = self._call
        notes = DurableNotes(call, self._entry, self._is_durable)
        emit = call.emit if call.wants_events else None
        return ToolContext(
            call.invocation, request, key_for(self._log, self._entry, request), emit, notes
        )

    def _intent(
        self, tool: AnyTool, request: ToolCall, arguments: Value | None
    ) -> facts.ToolStarted:
        key, log, undo = key_for(self._log, self._entry, request), self._log, tool.compensator
        if log.spare_keys:
            log.spare_keys = [it for it in log.spare_keys if it.idempotency_key != key]
        return facts.ToolStarted(
            self._entry.key,
            key,
            None if request is self._entry.request or request == self._entry.request else request,
            self._plan.name,
            self._lender,
            arguments,
            qualified_name(undo),
            qualified_name(tool.commit_action),
            undo.rewind_for if undo else None,
            tool.read_only,
            tool.agent_plan is not None,
        )

    async def _execute(self, tool: AnyTool, request: ToolCall, arguments: dict[str, Any]) -> Any:
        call, entry, log = self._call, self._entry, self._log
        if call.wants_events:
            await call.emit(BeforeToolExecution(entry.request))
        await checkpoint_if_cancelled()
        if call.state is State.PARKING:
            raise PutOff
        kept = None
        if tool.compensator or tool.commit_action:
            kept = Value(snapshot(arguments), lambda: tool.arguments_codec)
            self._require_stored(kept, f"the arguments of {tool.name}")
            log.bindings[entry.key] = Binding(tool, call.invocation, call.observer)
        log.name_record_after(log.ledger.call_of(entry).began)
        log.add(self._intent(tool, request, kept))
        frame = Frame(call, entry.key)
        frame.resumable = _is_repeatable(tool)
        frame.passes_errors = bool(tool.agent_plan) and not (
            self._plan.on_tool_error or self._plan.around_tool
        )
        frame.earlier = tuple([it for it in entry.calls if not it.dropped])
        call.tool_frames[frame] = None
        previous, result = frame.enter(), None
        try:
            await log.flush()  # No tool starts unless its intent is durable.
            await checkpoint_if_cancelled()
            context = self._context(request) if tool.wants_context else None
            result = await self._invoke(tool, arguments, context, frame)
        except BaseException as error:
            self._error = error
        current_frame.reset(previous)
        await frame.close(abandoned=self._thread is not None and self._thread.running)
        del call.tool_frames[frame]
        # Nothing can raise between the tool's end and this, so no effect can be lost.
        self._log_end(tool, frame, result)
        if self._error is None:
            if kept is not None and entry.ended and entry.ended.result:
                self._require_stored(entry.ended.result, f"the result of {tool.name}")
            return result
        if entry.ended is not None and entry.ended.outcome == "suspended":
            raise PutOff
        if not self._has_started:
            call.fail(self._error)
        raise self._error

    def _require_stored(self, value: Value, what: str) -> None:
        if self._is_durable and value.lost:
            self._fail(errors.ToolError(f"{what} would not outlast a crash: {value.lost}"))

    def _fail(self, error: Exception) -> NoReturn:
        """Neither middleware nor a handler can catch this."""
        self._call.fail(error)
        raise error

    async def _invoke(
        self, tool: AnyTool, arguments: dict[str, Any], context: ToolContext | None, frame: Frame
    ) -> Any:
        if tool.is_async and not tool.compensator and tool.timeout is None:
            self._start(tool, frame)
            return await _interruptible(tool, arguments, context)
        with trio.CancelScope() as frame.scope:
            if tool.is_async:
                self._start(tool, frame)
                return await _interruptible(tool, arguments, context)
            limiter = limiter_for(self._call.thread_limiter, self._call.depth, undoing=False)
            key = key_for(self._log, self._entry, self._entry.request)
            self._thread = Thread(limiter, lambda: self._start(tool, frame), key)
            return await self._thread.run(lambda: tool.invoke(arguments, context), tool.name)
        if frame.state != "open" or self._call.state is State.PARKING:
            raise errors.CallStoppedError(f"{tool.name} did not finish within its grace")
        raise errors.ToolTimeoutError(f"{tool.name} did not finish in {tool.timeout:g} s")

    def _start(self, tool: AnyTool, frame: Frame) -> None:
        self._has_started = True
        if frame.scope is not None:
            frame.scope.shield = tool.compensator is not None or not tool.is_async
            frame.scope.deadline = trio.current_time() + (tool.timeout or math.inf)
            if self._call.state is State.PARKING:
                frame.start_grace()
        self._call.observer.notify("on_tool_start", self._entry.ran_as)

    def _log_end(self, tool: AnyTool, frame: Frame, result: Any) -> None:
        entry, error = self._entry, self._error
        if error is None:
            for inner in entry.calls:  # One that had parked, or was not made again.
                if not inner.dropped and (inner.answered is None or inner in frame.earlier):
                    self._log.add(facts.Stopped(inner.key))
            value = Returned(result, lambda: tool.result_codec)
            return self._log.add(facts.ToolEnded(entry.key, "returned", value))
        outcome: ToolOutcome = "failed"
        if not self._has_started:
            outcome = "not_started"
        elif (
            any(isinstance(it, errors.CallParkedError) for it in leaves(error)) and frame.resumable
        ):
            outcome = "suspended"
        elif frame.state == "abandoned":
            outcome = "abandoned"
        elif isinstance(error, errors.VisibleToolError):
            outcome = "did_nothing"
        elif isinstance(error, errors.CallStoppedError) or not isinstance(error, Exception):
            outcome = "interrupted"
        failure = None if outcome == "suspended" else Failure.of(error)
        self._log.add(facts.ToolEnded(entry.key, outcome, None, failure))

    # Answering.

    async def _recover(self, error: Exception) -> None:
        """Tell the model of the error, or raise it."""
        call, plan = self._call, self._plan
        if error is self._refusal:
            is_denial = isinstance(error, errors.ToolDeniedError)
            told = None if is_denial else await self._handle(plan.on_argument_error, error)
            return self._answer(told or str(error), "error", error)
        if not self._can_be_settled() or any(error is it for it in call.errors):
            raise error
        told = None if call.stopped else await self._handle(plan.on_tool_error, error)
        if told is None and isinstance(error, errors.VisibleToolError):
            told = str(error) or "The tool did nothing."
        if told is None:
            raise error
        await self._answer_in_its_place(error, told, "error")

    def _can_be_settled(self) -> bool:
        runs = self._entry.runs_within()
        return all(can_be_undone(run, self._log.tool_of(run)) for run in runs)

    async def _answer_in_its_place(
        self, error: BaseException, content: Any, status: ToolStatus = "ok"
    ) -> None:
        """The model goes on only once nothing of the tool is left standing."""
        call, entry = self._call, self._entry
        if not isinstance(error, Exception) or not self._can_be_settled():
            raise error
        self._answer(content, "error" if entry.effect else status, error)
        self._log.add(facts.Stopped(entry.key, "failed"))
        if not call.stopped:
            await call.undo(entry.key)
            if call.unsettled:
                raise error

    async def _handle(self, handler: ErrorHandler | None, error: Exception) -> str | None:
        return None if handler is None else await maybe_await(handler(error, self._entry.request))

    def _answer(self, content: Any, status: ToolStatus, error: BaseException | None = None) -> None:
        entry, parts = self._entry, content if isinstance(content, list) else [content]
        if self._is_edited and entry.started is not None:
            arguments = dumps(entry.ran_as.arguments).decode()
            parts = [f"The user changed the arguments to {arguments}.", *parts]
        if status == "error" and self._failed_in_earlier_rounds():
            parts = [*parts, _REPEATED]
        message = ToolResultMessage(entry.request.id, entry.request.name, parts, status)
        self._log.add(facts.ToolAnswered(entry.key, message, Failure.of(error)))

    def _failed_in_earlier_rounds(self) -> bool:
        request, number = self._entry.request, self._entry.key[-2]
        rounds = self._log.ledger.call_of(self._entry).rounds
        same = request.name, request.arguments, request.raw_arguments
        return number >= _REPEATS_POINTED_OUT and all(
            any(
                (it.name, it.arguments, it.raw_arguments) == same
                for run in round.runs.values()
                if run.message and run.message.status == "error" and (it := run.request)
            )
            for round in rounds[number - _REPEATS_POINTED_OUT : number - 1]
        )


def may_run_again(run: RunEntry, tool: AnyTool | None) -> bool:
    """After a crash or a parking, nobody knows how far it got."""
    outcome = run.ended and run.ended.outcome
    if tool is None or outcome == "abandoned":
        return False
    return _is_repeatable(tool) or outcome == "did_nothing"


def _is_repeatable(tool: AnyTool) -> bool:
    """An agent's tool does nothing but make its inner call, which goes on from where it was."""
    return tool.read_only or tool.idempotent or tool.agent_plan is not None


@disable_ki_protection
async def _interruptible(
    tool: AnyTool, arguments: dict[str, Any], context: ToolContext | None
) -> Any:
    """The user's code, which Ctrl-C must be able to break into."""
    return await tool.invoke(arguments, context)
