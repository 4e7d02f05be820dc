"""The life of one call: do the work in a nursery, then commit, park or undo."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._ledger import facts
from .._ledger.facts import Key
from .._ledger.values import Failure
from .._offload import Lane, current_lane, maybe_await, shielded_lane
from .._tools.approval import FailureHandler, Keep, Park
from .._tools.toolbox import Toolbox, ToolSupply
from .._vocabulary import errors
from .._vocabulary.events import ToolCompensated
from .._vocabulary.listening import current_observer
from .._vocabulary.results import Result
from . import ending, late, results
from .control import Control, Frame, Suspended, current_frame
from .locks import ConversationLock
from .outcome import (
    attach_outcome,
    interrupt_in,
    leaves,
    notice_interrupt,
    one_error,
    outcome_of,
    without_cancellation,
)
from .settling import Settler
from .state import State
from .threads import limiter_for

T = TypeVar("T")

# `on_failure` is not asked after these: nothing of such a call is fit to keep.
_NEVER_KEPT = (errors.GuardrailError, errors.StoreError, errors.CompensationError)


class Call(Control[T]):
    """Runs `work` as one operation. Make it in the task that will wait for it.

    `live` is always a child task, and the only one that commits or undoes the call. Ctrl-C is
    delivered to the main task, so it cannot land in either. The work begins with `begin` or
    `take_up`, and adds facts to `log`. It is run again if the call is steered after its answer.

    Attributes:
        on_stop: Adds the facts that the work has not added yet, however the work ends.
        listed: The tools that were listed before its record was claimed, by their supply.
        retry_at: When a worker is to go on with the call by itself, if it parks.
    """

    result: Result[T] | None = None
    lock: ConversationLock | None = None
    on_failure: FailureHandler | None = None
    on_stop: Callable[[], None] | None = None
    retry_at: float | None = None
    listed: Mapping[ToolSupply, Toolbox] = {}
    insist = False
    _park_for = Park().expires_in
    _choice: tuple[Exception, object] | None = None  # What `on_failure` made of an error.
    _cancellation: trio.Cancelled | None = None
    _provisional: "list[tuple[Call[Any], Context]] | None" = None

    @enable_ki_protection
    async def run(self) -> Result[T]:
        """Make the call with no reader. If this returns, the call committed."""
        outside: list[BaseException] = []
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.live, name="trio_agents call")
            if self.committed:
                await notice_interrupt()
        except BaseException as error:
            outside += leaves(error)
        if self.committed and not (outside or self.errors):
            assert self.result is not None
            return self.result
        raise self.error(*outside) or errors.CallStoppedError("the call around this one stopped")

    @enable_ki_protection
    async def live(self) -> None:
        """Never raises. Afterwards `state`, `errors` and `unsettled` tell what happened."""
        self.own_frame.enter()
        current_observer.set(self.observer)
        current_lane.set(Lane(self.thread_limiter, self.depth))
        self.observer.notify("on_call_start")
        if self.frame is not None:
            self.frame.inner[self] = None
            if self.frame.state != "open":
                self.abort()
        try:
            await self._do_work()
            if self.state is State.FAILED:
                await self._ask_on_failure()
            if self.state in (State.KEEPING, State.PARKING):
                await self._tidy_up()
            await checkpoint_if_cancelled()
            if self.state in (State.ANSWERED, State.KEEPING, State.COMMITTING):
                await self._commit()
            elif self.state is State.PARKING:
                await self._park()
        except trio.Cancelled as cancellation:
            self._cancellation = cancellation
        except errors.CommitUnknownError as error:
            # The error that it was to be kept or parked for would say that it was undone.
            self.errors.insert(0 if self.move("lost") else len(self.errors), error)
        except BaseException as error:
            self.errors.append(error)
            self.move("refused")
        self.move("abort")
        if self.state is State.UNDOING:
            await self._roll_back()
        if self.is_outermost:
            await ending.release(self.log)
        self._end()

    async def _do_work(self) -> None:
        async with trio.open_nursery() as self.nursery:
            if self.stopped:
                self.nursery.cancel_scope.cancel()
            self.scope = self.nursery.cancel_scope
            try:
                await checkpoint_if_cancelled()
                if any(self.depth > it.depth + it.limits.depth for it in self.lineage()):
                    raise errors.LimitError("calls are nested deeper than Limits.depth")
                while self.state is State.WORKING:
                    self.result = await self.work(self)
                    if self.move("answer") and self.channel is not None:
                        await self.channel.wait_for_reader()
            except Suspended:
                pass
            except BaseException as error:
                self.fail(error)
        del self.nursery
        self.observer.memo.clear()  # Whoever keeps a stream must not keep its files twice.
        await self.own_frame.close()
        self._note_progress()

    def _note_progress(self) -> None:
        if self.on_stop is not None:
            self.on_stop()

    async def _ask_on_failure(self) -> None:
        """A sub-agent's error is put to it before the undo, so that its work can park too."""
        await checkpoint_if_cancelled()
        error, entry, outermost = self.errors[0], self.entry, self
        while not outermost.is_outermost and outermost.frame and outermost.frame.passes_errors:
            outermost = outermost.parent or self
        if not (outermost.on_failure and outermost.is_outermost and entry and entry.prompted):
            return
        if not isinstance(error, Exception) or interrupt_in(*self.errors) or self.unsettled:
            return
        in_doubt = any(run.effect == "in_doubt" for run in entry.runs_within())
        if in_doubt or any(isinstance(it, _NEVER_KEPT) for it in self.errors):
            return
        if outermost._choice is None or outermost._choice[0] is not error:
            attach_outcome(
                error, results.outcome(self.log, outermost.entry, outermost.observer.usage)
            )
            self.scope = trio.CancelScope()
            with self.scope:
                outermost._choice = error, await maybe_await(outermost.on_failure(error))
        match outermost._choice[1] if outermost._choice else None:
            case Keep() if outermost is self:
                self.move("keep")
            case Park() as park if outermost is self or outermost.state is State.WORKING:
                outermost._park_for = park.expires_in
                if self.move("park") and outermost is not self:
                    outermost.errors.append(error)
                    outermost.suspend()
            case Keep() | Park() | None:
                pass
            case other:
                raise errors.UsageError(f"on_failure gives Keep, Park or None, not {other!r}")

    async def _tidy_up(self) -> None:
        """Undo what was cut off, as the rest is to stand."""
        entry = self.entry
        if self.result is not None and self.result.replayed and self.state is State.KEEPING:
            return
        if entry is None or (entry.began.store is not None and not entry.prompted):
            return self.abort()
        if self.state is State.KEEPING:
            for run in entry.own_runs():
                if not (run.returned or run.stopped):
                    self.log.add(facts.Stopped(run.key))
        await self.undo(entry.key)
        if self.unsettled:
            self.abort()
        elif self.state is State.KEEPING:
            if self.errors and self.channel is not None and self.channel.began:
                await self.channel.wait_for_reader()  # One who leaves early has undone it.
                self._note_progress()
            self.log.add(facts.Answered(entry.key, "interrupted"))
            self.result = results.result_so_far(self.log, entry, self.observer)

    async def _commit(self) -> None:
        """The commit point. From here to the caller's success nothing raises `Cancelled`."""
        self.move("write")
        log, entry = self.log, self.entry
        if self.is_outermost and entry is not None and entry.committed is None:
            error = Failure.of(self.errors[0]) if self.errors else None
            await ending.commit(log, facts.Committed((), error))
        self.move("written")
        if self.is_outermost and entry is not None:
            failures = await ending.follow_commit(log) if len(log.ledger.calls) > 1 else []
            if log.ledger.to_act():
                await ending.unlock(log)
                await self._aside(self._settler().act)
            await ending.end_commit(log)
            if failures or log.unsettled:
                assert self.result is not None
                failure = errors.OnCommitError(self.result, [*log.unsettled.values()], *failures)
                failure.__cause__ = next(iter(self.errors), None)
                self.errors.insert(0, failure)

    async def _park(self) -> None:
        assert self.entry is not None
        waiting = self.log.ledger.waiting(self.entry.key)
        until = min(
            [it.waiting.until for it in waiting if it.waiting] or [time.time() + self._park_for]
        )
        cause = next(iter(self.errors), None)
        self.move("write")
        if self.is_outermost:
            await ending.park(self.log, facts.Parked((), until, self.retry_at, Failure.of(cause)))
        self.move("written")
        calls = [run.waiting.call for run in waiting if run.waiting and not run.decided]
        parked = errors.CallParkedError(self.log.ledger.root.began.id, calls, until)
        parked.__cause__ = cause
        self.errors = [parked]

    async def _roll_back(self) -> None:
        self._stop()
        log, entry, channel = self.log, self.entry, self.channel
        if entry is not None:
            if not entry.dropped or entry.stopped is None:
                error = next(iter(self.errors), None)
                log.add(
                    facts.Stopped(entry.key, "failed" if error else "cancelled", Failure.of(error))
                )
            await self.undo(entry.key)
        if channel is not None:
            # History holds the text that the reader got, so it waits for the reader's last read.
            if channel.began and not interrupt_in(*self.errors):
                try:
                    await channel.wait_for_reader()
                except trio.Cancelled as cancellation:
                    self._cancellation = cancellation
            channel.dismiss_reader()
            self._note_progress()
        if self.is_outermost and entry is not None:
            failures = await ending.close(log)
            self.errors += [it for it in failures if type(it) not in map(type, self.errors)]
            if any(isinstance(it, errors.ClaimLostError) for it in failures):
                await late.leave_results(log)
        self.move("unsettled" if self.unsettled else "settled")

    def _end(self) -> None:
        """Hand on its conversation and what it could not undo, and tell who waits."""
        outermost = next(call for call in self.lineage() if call.is_outermost)
        if outermost is not self:
            assert self.parent is not None
            if self.lock is not None:
                self.lock.hand_on(outermost)
            if self.unsettled:
                # Whatever the tool makes of the exception, the model must not charge again.
                for error in self.errors:
                    self.parent.fail(error)
                self.parent.abort()
        if self.frame is not None:
            del self.frame.inner[self]
        self._tell_listeners(outermost)
        self.is_over = True
        if self._over is not None:
            self._over.set()
        if self.channel is not None:
            del self.channel.on_overflow
            self.channel.close()
        # End the reference cycles, which would leave every call's files to the cycle collector.
        self.log.before_flush.pop(self, None)
        self.on_stop = self.caller = self.lock = self._choice = None
        del self.own_frame

    def _tell_listeners(self, outermost: "Call[Any]") -> None:
        for inner, context in self._provisional or ():
            stands = self.committed and not (inner.entry and inner.entry.dropped)
            context.run(inner.observer.notify, "on_call_end", inner.result if stands else None)
        self._provisional = None
        if not self.observer.hooks:
            return
        if self.committed and outermost is not self:
            self.observer.notify("on_provisional", self.result)
            outermost._provisional = outermost._provisional or []
            outermost._provisional.append((self, trio.lowlevel.current_task().context))
            return
        error = self.error() if self.errors or self.unsettled else None
        if isinstance(error, errors.CallParkedError) and self.state is State.PARKED:
            self.observer.notify("on_parked")
            error = error.__cause__
        if error is not None:
            self.observer.notify("on_error", error)
        self.observer.notify("on_call_end", self.result if self.committed else None)

    def error(self, *outside: BaseException) -> BaseException | None:
        """The one exception for the caller, given what was raised in the caller's own task."""
        cancelled = [self._cancellation] if self._cancellation else []
        found = [*outside, *self.errors, *cancelled]
        return self.explained(one_error(found, self.unsettled, committed=self.committed))

    def explained(self, error: BaseException | None) -> BaseException | None:
        """It, with what `outcome_of` gives."""
        is_real = error is not None and without_cancellation(error) is not None
        # One about a stored call, which this one has not taken up, has that call's.
        if error is not None and is_real and (self.entry or not outcome_of(error)):
            outcome = results.outcome(self.log, self.entry, self.observer.usage, self.committed)
            attach_outcome(error, outcome)
        if isinstance(error, errors.CompensationError) and self.unsettled and self.log.journals:
            error.call_id = self.log.journals[-1].id
        return error

    # Undoing.

    def _settler(self) -> Settler:
        limiter = partial(limiter_for, self.thread_limiter, self.depth, undoing=True)
        return Settler(self.log, self.limits.undo_timeout, limiter, self.fail, self.insist)

    async def undo(self, under: Key) -> None:
        """Undo what has been given up under a key, newest first. What goes wrong is `unsettled`."""
        if self.log.ledger.has_acted:
            await self._aside(partial(self._settler().undo, under, self._tell_of_undo))

    async def _aside(self, settle: Callable[[], Awaitable[None]]) -> None:
        """Calls that a compensator or a commit action makes commit by themselves."""
        previous = (frame := Frame(self, None)).enter()
        try:
            with shielded_lane():
                await settle()
        finally:
            frame.state = "closed"
            current_frame.reset(previous)

    def _tell_of_undo(self, run: Key, event: ToolCompensated) -> None:
        for call in self.lineage():
            if call.channel is not None and call.wants_events and not call.is_over:
                call.channel.send_past_limit(event)
