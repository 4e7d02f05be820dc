"""The life of one call: do the work in a nursery, then commit, park or undo."""

import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import Context, ContextVar, Token
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._ledger import facts
from .._ledger.entries import CallEntry
from .._ledger.facts import Key
from .._ledger.values import Failure
from .._offload import Lane, current_lane, maybe_await, shielded_lane
from .._tools.approval import FailureHandler, Keep, Park
from .._vocabulary import errors
from .._vocabulary.events import ToolCompensated
from .._vocabulary.listening import Hooks, Observer, current_observer
from .._vocabulary.results import Invocation, Result, UnsettledEffect
from . import ending, late, results
from .channel import EventChannel
from .limits import Limits
from .locks import ConversationLock
from .log import Log
from .outcome import (
    attach_outcome,
    interrupt_in,
    leaves,
    notice_interrupt,
    one_error,
    without_cancellation,
)
from .settling import Settler
from .state import TRANSITIONS, State, Trigger
from .threads import limiter_for

T = TypeVar("T")
R = TypeVar("R")

_NOT_ON_TRIO = (
    "this call needs trio.run(); on asyncio, wrap the agent in trio_agents.asyncio.AsyncioAgent"
)
# `on_failure` is not asked after these: nothing of such a call is fit to keep.
_NEVER_KEPT = (errors.GuardrailError, errors.StoreError, errors.CompensationError)


class Suspended(BaseException):
    """Ends the work of a call that parks."""


class Frame:
    """Where inner calls run: in a tool, or in a call itself. It stops them, through any shield.

    Attributes:
        key: Where their facts go. With none, as in a compensator, they commit by themselves.
        scope: The tool's, which is shielded if the tool is unsafe to interrupt.
        resumable: Whether the tool may be run again, so that a call inside it can park.
        is_block: Whether it is a transaction's, whose block may go on after its call has failed.
        earlier: The inner calls of the tool's earlier run that no new one has taken up yet.
    """

    state: Literal["open", "stopped", "closed", "abandoned"] = "open"
    scope: trio.CancelScope | None = None
    resumable = is_block = False
    earlier: tuple[CallEntry, ...] = ()

    def __init__(self, call: "Call[Any]", key: Key | None) -> None:
        self.call, self.key = call, key
        self.inner: dict[Call[Any], None] = {}
        self._task: trio.lowlevel.Task | None = None

    def enter(self) -> "Token[Frame | None]":
        self._task = trio.lowlevel.current_task()
        return current_frame.set(self)

    def holds(self, call: "Call[Any]") -> bool:
        """A task that was started in a nursery outside the frame makes calls of its own.

        Calls from its threads, or from asyncio, come in system tasks.
        """
        if self.state == "closed" or call.token is not self.call.token:
            return False
        theirs = _ancestors(call.caller)
        return self.is_block or self._task in theirs or theirs[-2:] != _ancestors(self._task)[-2:]

    def start_grace(self) -> None:
        if self.scope is not None and self.scope.shield:
            ends = trio.current_time() + self.call.limits.grace
            self.scope.deadline = min(self.scope.deadline, ends)

    def stop(self) -> None:
        if self.state == "open":
            self.state = "stopped"
            self.start_grace()
        for call in list(self.inner):
            call.abort()

    async def close(self, *, abandoned: bool = False) -> None:
        """Nothing outlives it: calls that still run are stopped, and waited for, shielded."""
        self.state = "abandoned" if abandoned or self.is_block else "closed"
        self._task = None
        for call in list(self.inner):
            call.abort()
        while self.inner:
            with trio.CancelScope(shield=True):
                await next(iter(self.inner)).wait_until_over()


def _ancestors(task: trio.lowlevel.Task | None) -> list[trio.lowlevel.Task]:
    """From itself up to its main or system task, and then Trio's root."""
    tasks = []
    while task is not None:
        tasks.append(task)
        task = task.parent_nursery.parent_task if task.parent_nursery else None
    return tasks


current_frame: ContextVar[Frame | None] = ContextVar("trio_agents.frame", default=None)


class Call(Generic[T]):
    """Runs `work` as one operation. Make it in the task that will wait for it.

    `live` is always a child task, and the only one that commits or undoes the call. Ctrl-C is
    delivered to the main task, so it cannot land in either. The work begins with `begin` or
    `take_up`, and adds facts to `log`. It is run again if the call is steered after its answer.

    Attributes:
        frame: The one that it runs in.
        tool_frames: Those of its own tools that are running.
        on_stop: Adds the facts that the work has not added yet, however the work ends.
        retry_at: When a worker is to go on with the call by itself, if it parks.
    """

    # What most calls change late or never. An object with over 30 attributes is larger and slower.
    state = State.WORKING
    entry: CallEntry | None = None
    result: Result[T] | None = None
    lock: ConversationLock | None = None
    on_failure: FailureHandler | None = None
    on_stop: Callable[[], None] | None = None
    retry_at: float | None = None
    is_over = insist = False
    tool_calls = 0
    _park_for = Park().expires_in
    _cancellation: trio.Cancelled | None = None
    _step_scope: trio.CancelScope | None = None
    _over: trio.Event | None = None
    _provisional: "list[tuple[Call[Any], Context]] | None" = None

    def __init__(
        self,
        work: Callable[["Call[T]"], Awaitable[Result[T]]],
        limits: Limits,
        hooks: Hooks,
        *,
        channel: EventChannel | None = None,
        id: str | None = None,
        conversation: str | None = None,
        dependencies: object = None,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        thread_limiter: trio.CapacityLimiter | None = None,
    ) -> None:
        self.work, self.limits, self.thread_limiter = work, limits, thread_limiter
        self.channel = channel
        self.wants_events = channel is not None and not channel.text_only
        if channel is not None:
            channel.on_overflow = self.fail
        try:
            self.token = trio.lowlevel.current_trio_token()
        except RuntimeError:
            raise errors.UsageError(_NOT_ON_TRIO) from None
        self.caller: trio.lowlevel.Task | None = trio.lowlevel.current_task()

        frame = current_frame.get()
        is_too_late = frame is not None and frame.state == "abandoned"
        if frame is not None and (is_too_late or not frame.holds(self)):
            frame = None
        self.frame = frame
        self.parent: Call[Any] | None = frame.call if frame else None
        self.is_outermost = frame is None or frame.key is None
        self.log: Log = Log(limits.store_timeout) if self.is_outermost else frame.call.log  # type: ignore[union-attr]
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        outer = self.parent.observer if self.parent else None
        if metadata is None:
            metadata = outer.invocation.metadata if outer else {}
        invocation = Invocation(
            id or os.urandom(16).hex(),
            outer.invocation.id if outer else None,
            conversation,
            dependencies,
            name,
            metadata,
        )
        self.observer: Observer = Observer(invocation, hooks, outer)
        self.errors: list[BaseException] = []
        self.scope = trio.CancelScope()
        self.own_frame = Frame(self, None)
        self.tool_frames: dict[Frame, None] = {}
        if is_too_late:
            self.abort()

    @property
    def invocation(self) -> Invocation:
        return self.observer.invocation

    @property
    def committed(self) -> bool:
        return self.state is State.COMMITTED

    @property
    def stopped(self) -> bool:
        return self.scope.cancel_called

    @property
    def unsettled(self) -> list[UnsettledEffect]:
        """What it has given up and could not undo."""
        if self.entry is None or not self.log.unsettled or self.committed:
            return []
        return list(self.log.unsettled_under(self.entry.key))

    def move(self, trigger: Trigger) -> bool:
        """Whether the table allows it."""
        state = TRANSITIONS.get(self.state, {}).get(trigger)
        self.state = state or self.state
        return state is not None

    # Its life.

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
            if self.state in (State.ANSWERED, State.KEEPING):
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
        with self.scope:
            async with trio.open_nursery() as self._nursery:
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
        del self._nursery
        self.observer.memo.clear()  # Whoever keeps a stream must not keep its files twice.
        await self.own_frame.close()
        self._note_progress()

    def _note_progress(self) -> None:
        if self.on_stop is not None:
            self.on_stop()

    async def _ask_on_failure(self) -> None:
        await checkpoint_if_cancelled()
        error, entry = self.errors[0], self.entry
        if not (self.on_failure and self.is_outermost and entry and entry.prompted):
            return
        if not isinstance(error, Exception) or interrupt_in(*self.errors) or self.unsettled:
            return
        in_doubt = any(run.effect == "in_doubt" for run in entry.runs_within())
        if in_doubt or any(isinstance(it, _NEVER_KEPT) for it in self.errors):
            return
        attach_outcome(error, results.outcome(self.log, entry, self.observer.usage))
        self.scope = trio.CancelScope()
        with self.scope:
            match await maybe_await(self.on_failure(error)):
                case Keep():
                    self.move("keep")
                case Park() as park:
                    self._park_for = park.expires_in
                    self.move("park")
                case None:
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
        self.log.before_flush.pop(self.on_stop, None)  # type: ignore[arg-type]
        self.on_stop = self.caller = self.lock = None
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
        if error is not None and without_cancellation(error) is not None:
            outcome = results.outcome(self.log, self.entry, self.observer.usage, self.committed)
            attach_outcome(error, outcome)
        return error

    async def wait_until_over(self) -> None:
        if not self.is_over:
            if self._over is None:
                self._over = trio.Event()
            await self._over.wait()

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

    # Stopping.

    def _stop(self) -> None:
        """Cancel the work. Unsafe tools get their grace, and inner calls are undone."""
        self.scope.cancel()
        for frame in (*self.tool_frames, self.own_frame):
            frame.stop()
        if self.channel is not None:
            self.channel.seal()
            if not self.errors and self.state is not State.PARKING:
                self.channel.dismiss_reader()

    def abort(self) -> None:
        """Stop and undo, unless it is too late."""
        if self.move("abort"):
            self._stop()

    def finish(self) -> None:
        """Stop, and commit what has been done."""
        if self.move("finish"):
            self._stop()

    def suspend(self) -> None:
        """Start nothing more, give every running tool its grace, and then park."""
        if self.move("suspend"):
            self.scope.deadline = trio.current_time() + self.limits.grace
            if self._step_scope is not None:
                self._step_scope.cancel()
            for frame in self.tool_frames:
                frame.start_grace()
                for inner in frame.inner if frame.resumable else ():
                    inner.suspend()

    def steer(self, fact: facts.Steered) -> bool:
        """Queue a message for the next request, unless it is too late."""
        if self.state is State.ANSWERED and self.channel and not self.channel.reader_done.is_set():
            self.move("steer")
            self.channel.reopen()
        if self.state is State.WORKING and not self.stopped:
            self.log.add(fact)
            return True
        return False

    def fail(self, error: BaseException) -> None:
        """Record an error, and stop. A cancellation only stops."""
        real = without_cancellation(error)
        if not (real is None or self.repeats_itself(real) or any(real is it for it in self.errors)):
            self.errors.append(real)
            self.move("fail")
        if not self.is_over:
            self._stop()

    def repeats_itself(self, error: BaseException) -> bool:
        """Whether it is an inner call's, and says only what this call will say too."""
        if isinstance(error, errors.CompensationError):
            return any(it in self.unsettled for it in error.effects[:1])
        return isinstance(error, errors.CallStoppedError) and self.stopped

    # For the work.

    def begin(self, **fields: Any) -> CallEntry:
        """Add the call to the ledger. `fields` are further ones of `facts.Began`."""
        key: Key = ()
        if not self.is_outermost:
            assert self.frame is not None and self.frame.key is not None
            key = (*self.frame.key, len(self.log.ledger.calls_in(self.frame.key)))
        it = self.invocation
        fields.setdefault("dependencies", "none" if it.dependencies is None else "call")
        fields.setdefault("token", os.urandom(12).hex())
        self.log.add(
            facts.Began(
                key,
                it.id,
                agent=it.name,
                parent_id=it.parent_id,
                conversation=it.conversation,
                metadata=dict(it.metadata),
                **fields,
            )
        )
        return self.take_up(self.log.ledger.calls[key])

    def take_up(self, entry: CallEntry) -> CallEntry:
        """Be the call that the ledger has already."""
        self.entry, self.own_frame.key = entry, (*entry.key, 0, 0)
        return entry

    def spawn(self, task: Callable[[], Awaitable[object]], name: str) -> None:
        """Start a child task. If it raises, the call fails."""
        self._nursery.start_soon(self._guard, task, name=name)

    @enable_ki_protection
    async def _guard(self, task: Callable[[], Awaitable[object]]) -> None:
        try:
            await task()
        except BaseException as error:
            self.fail(error)

    async def step(self, task: Callable[[], Awaitable[R]], name: str) -> R:
        """Run a round or a retrieval as a child task, and wait for it."""
        self.check_working()
        done, results = trio.Event(), list[R]()
        scope = self._step_scope = trio.CancelScope()

        async def child() -> None:
            try:
                with scope:
                    results.append(await task())
            finally:
                done.set()

        self.spawn(child, name)
        await done.wait()
        if not results:
            await checkpoint_if_cancelled()
            raise Suspended
        return results[0]

    def check_working(self) -> None:
        if self.state is State.PARKING:
            raise Suspended

    async def emit(self, *events: object) -> None:
        if self.wants_events:
            assert self.channel is not None
            await self.channel.send(events)

    # Its tree of calls.

    def lineage(self) -> Iterator["Call[Any]"]:
        """This call, and those around it."""
        call: Call[Any] | None = self
        while call is not None:
            yield call
            call = call.parent

    def waits_for(self, other: "Call[Any]") -> bool:
        """Whether it is around `other`, or is a stream whose reader waits for `other`."""
        around = list(other.lineage())
        callers = [call.caller for call in around]
        return self in around or any(
            call.channel and not call.channel.reader_done.is_set() and call.caller in callers
            for call in self.lineage()
            if call not in around
        )
