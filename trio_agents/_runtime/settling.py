"""Runs compensators and commit actions: each once, shielded, and in order."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import trio
from attrs import evolve, frozen
from msgspec.structs import replace

from .._ledger import facts
from .._ledger.entries import RunEntry
from .._ledger.facts import Key
from .._ledger.values import Codec, Failure
from .._tools.context import LostDependencies, NoDependenciesError, Notes, ToolContext
from .._tools.signatures import Compensator
from .._tools.tool import AnyTool
from .._vocabulary import errors
from .._vocabulary.events import ToolCompensated
from .._vocabulary.listening import logger
from .._vocabulary.results import UnsettledEffect
from .log import Binding, Log
from .outcome import interrupt_in
from .threads import Thread, running_keys

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0

# The log of the stored call that this task recovers, or inside whose recovery it runs.
recovering: ContextVar[Log | None] = ContextVar("trio_agents.recovering", default=None)


class _NotStarted(Exception):
    """Its cause kept the function from running, so a later recovery is to try it."""


def any_codec() -> Codec:
    from .._typing.storage import codec_for

    return codec_for(Any)


def can_be_undone(run: RunEntry, tool: AnyTool | None) -> bool:
    """Doubt takes a compensator that is marked for it, and never one beside the tool's thread."""
    if run.effect != "in_doubt" or tool is None or tool.compensator is None:
        return True
    assert run.started is not None
    return tool.compensator.when_unknown and run.started.idempotency_key not in running_keys


def is_due(run: RunEntry, tool: AnyTool | None) -> bool:
    """Whether its compensator or commit action is to be tried without anyone asking for it."""
    if run.effect == "in_doubt" and run.ended and run.ended.outcome == "abandoned":
        # Only the process that has the thread can tell whether it has ended.
        return run.attempt is None and bool(run.ended.error and run.ended.error.live)
    if run.attempt is None or not run.attempt.started:
        return True
    is_action = isinstance(run.attempt, facts.ActionEnded)
    function = tool and (tool.commit_action if is_action else tool.compensator)
    return function is not None and function.idempotent


def needs_dependencies(run: RunEntry) -> bool:
    """Whether its compensator or commit action has been stopped where it used lost ones."""
    error = run.attempt and run.attempt.error
    return error is not None and error.kind == NoDependenciesError.__name__


def values_of(run: RunEntry, tool: AnyTool) -> tuple[dict[str, Any], Any, Notes]:
    """Its arguments, its result and what it remembered. Raises `FormatError` if one is unfit."""
    assert run.started is not None and run.started.arguments is not None
    value = run.ended.result if run.ended and run.returned else None
    try:
        return (
            run.started.arguments.load(lambda: tool.arguments_codec),
            value and value.load(lambda: tool.result_codec),
            Notes(run.remembered and run.remembered.load(any_codec)),
        )
    except Exception as error:
        why = f"its stored arguments or result do not fit {tool.name}: {error}"
        raise errors.FormatError(why) from None


def unsettled(log: Log, run: RunEntry, error: BaseException | None = None) -> UnsettledEffect:
    """What to report of it. `error` is given where the ledger does not have the cause."""
    state: Literal["in_doubt", "standing", "incomplete"] = "standing"
    if run.effect == "in_doubt":
        state = "in_doubt"
    elif run.action in ("pending", "failed"):
        state = "incomplete"
    if error is None and (failure := run.error) is not None:
        error = failure.live or errors.ToolError(failure.text)
    if isinstance(error, trio.Cancelled):
        error = None
    key = run.started.idempotency_key if run.started else ""
    return UnsettledEffect(run.ran_as, state, key, log.execution(run).result, error)


@frozen
class Settler:
    """With `insist`, it also repeats what has raised and is not marked as safe to repeat."""

    log: Log
    seconds: float
    limiter: Callable[[], trio.CapacityLimiter]
    on_interrupt: Callable[[BaseException], None]
    insist: bool = False

    async def undo(self, under: Key, tell: Callable[[Key, ToolCompensated], None]) -> None:
        """Undo what has been given up under a key. What is left goes to `log.unsettled`."""
        log = self.log
        for run in log.ledger.to_undo(under):
            if run.key in log.tried:
                continue
            log.tried.add(run.key)
            refusal = None
            tool = log.tool_of(run)
            if can_be_undone(run, tool) and (self.insist or is_due(run, tool)):
                refusal = await self._prove_claim()
                if refusal is None:
                    await self._attempt(run, facts.UndoEnded)
            if run.effect == "undone":
                tell(run.key, ToolCompensated(run.ran_as, log.execution(run).result))
            else:
                self._report(run, refusal)
        for run in log.ledger.runs_under(under) if log.ledger.has_acted else ():
            if run.action == "dropped" and run.effect is None and run.key not in log.tried:
                log.tried.add(run.key)
                tell(run.key, ToolCompensated(run.ran_as, log.execution(run).result))

    async def act(self) -> None:
        """Run the commit actions. What is left goes to `log.unsettled`."""
        for run in self.log.ledger.to_act():
            refusal = None
            if self.insist or is_due(run, self.log.tool_of(run)):
                refusal = await self._prove_claim()
                if refusal is None:
                    await self._attempt(run, facts.ActionEnded)
            if run.action != "done":
                self._report(run, refusal)

    def _report(self, run: RunEntry, refusal: Exception | None) -> None:
        effect = self.log.unsettled[run.key] = unsettled(self.log, run, refusal)
        self.log.refused |= {run.key} if refusal else set()
        if recovering.get() is not self.log:  # A recovery logs the record as a whole.
            logger.error("%s", effect)

    async def _prove_claim(self) -> Exception | None:
        """Why nothing may run here, if another worker may be doing it too."""
        try:
            await self.log.flush()
        except Exception as error:
            journal = self.log.journals[0]
            if not journal.token and not journal.tried:
                return None  # No other worker can know of it.
            # A call that could be resumed must be marked first, or it might commit half undone.
            may_be_taken = journal.store.leases_expire or isinstance(error, errors.ClaimLostError)
            if may_be_taken or journal.can_resume(self.log.ledger):
                return error
        return None

    async def _attempt(
        self, run: RunEntry, kind: type[facts.UndoEnded | facts.ActionEnded]
    ) -> None:
        ended = kind(run.key)
        try:
            await self._run(run, is_undo=kind is facts.UndoEnded)
        except _NotStarted as reason:
            ended = kind(run.key, Failure.of(reason.args[0]), started=False)
        except BaseException as error:
            ended = kind(run.key, Failure.of(error))
            if interrupt := interrupt_in(error):
                self.on_interrupt(interrupt)
        # A failure that each recovery meets again is recorded once.
        if self.insist or not (run.attempt and replace(ended, at=run.attempt.at) == run.attempt):
            self.log.add(ended)
            with suppress(Exception):  # It goes with the next write instead.
                await self.log.flush()

    async def _run(self, run: RunEntry, *, is_undo: bool) -> None:
        function, bound, binding = self._prepare(run, is_undo)
        hook = "on_undo" if is_undo else "on_action"
        name = f"the {'compensator' if is_undo else 'commit action'} of {run.ran_as.name}"
        lost = binding.invocation.dependencies
        lost = lost if type(lost) is LostDependencies else None
        if lost is not None:
            lost.refusal = None
        # What has raised before gets one try in each recovery, so that it holds up no other.
        retries = function.idempotent and not (run.attempt and run.attempt.started)
        binding.observer.notify(f"{hook}_start", run.ran_as)
        failure: BaseException | None = None
        try:
            await self._within_time(bound, function.is_async, name, retries and lost is None)
        except BaseException as error:
            failure = error
        refusal = None if lost is None else lost.refusal
        binding.observer.notify(f"{hook}_end", run.ran_as, refusal or failure)
        if refusal is not None:
            raise _NotStarted(refusal)
        if failure is not None:
            raise failure

    def _prepare(
        self, run: RunEntry, is_undo: bool
    ) -> tuple[Compensator, Callable[[], Any], Binding]:
        binding, started = self.log.bindings.get(run.key), run.started
        if not isinstance(binding, Binding):
            raise _NotStarted(errors.ToolError(binding or "its tool is not known here"))
        tool = binding.tool
        function = tool.compensator if is_undo else tool.commit_action
        assert function is not None and started is not None
        if type(binding.invocation.dependencies) is LostDependencies and needs_dependencies(run):
            raise _NotStarted(NoDependenciesError())
        try:
            arguments, result, notes = values_of(run, tool)
        except errors.FormatError as error:
            raise _NotStarted(error) from None
        context = ToolContext[Any](binding.invocation, run.ran_as, started.idempotency_key)
        keywords = function.keywords(arguments, evolve(context, notes=notes))
        return function, partial(function.function, result, **keywords), binding

    async def _within_time(
        self, function: Callable[[], Any], is_async: bool, name: str, retries: bool
    ) -> None:
        pause, is_first = _FIRST_PAUSE, True
        with trio.move_on_after(self.seconds, shield=True) as scope:

            def start_clock() -> None:
                if is_first:
                    scope.deadline = trio.current_time() + self.seconds

            while True:
                try:
                    if is_async:
                        await function()
                    else:  # The wait for a thread is bounded too, but takes nothing from it.
                        await Thread(self.limiter(), start_clock).run(function, name)
                    return
                except Exception:
                    if not retries or trio.current_time() + pause >= scope.deadline:
                        raise
                await trio.sleep(pause)
                pause, is_first = min(pause * 2, _LONGEST_PAUSE), False
        raise errors.ToolTimeoutError(f"{name} did not finish in {self.seconds:g} s")
