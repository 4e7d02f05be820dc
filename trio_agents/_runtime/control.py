"""How a call is stopped, what tasks it has, and where it stands among the calls around it."""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar, Token
from typing import Any, Generic, Literal, Self, TypeVar, cast

import trio
from trio.lowlevel import enable_ki_protection

from .._ledger import facts
from .._ledger.entries import CallEntry
from .._ledger.facts import Key
from .._vocabulary import errors
from .._vocabulary.listening import Hooks, Observer
from .._vocabulary.results import Invocation, Result, UnsettledEffect
from .channel import EventChannel
from .limits import Limits
from .log import Log
from .outcome import (
    without_cancellation,
)
from .state import TRANSITIONS, State, Trigger

T = TypeVar("T")
R = TypeVar("R")

_NOT_ON_TRIO = (
    "this call needs trio.run(); on asyncio, wrap the agent in trio_agents.asyncio.AsyncioAgent"
)


class Suspended(BaseException):
    """Ends the work of a call that parks."""


class Frame:
    """Where inner calls run: in a tool, or in a call itself. It stops them, through any shield.

    Attributes:
        key: Where their facts go. With none, as in a compensator, they commit by themselves.
        scope: The tool's, which is shielded if the tool is unsafe to interrupt.
        resumable: Whether the tool may be run again, so that a call inside it can park.
        passes_errors: Whether an inner call's error goes straight on to fail this one's call.
        is_block: Whether it is a transaction's, whose block may go on after its call has failed.
        earlier: The inner calls of the tool's earlier run that no new one has taken up yet.
    """

    state: Literal["open", "stopped", "closed", "abandoned"] = "open"
    scope: trio.CancelScope | None = None
    resumable = passes_errors = is_block = False
    earlier: tuple[CallEntry, ...] = ()

    def __init__(self, call: "Control[Any]", key: Key | None) -> None:
        self.call, self.key = call, key
        self.inner: dict[Control[Any], None] = {}
        self._task: trio.lowlevel.Task | None = None

    def enter(self) -> "Token[Frame | None]":
        self._task = trio.lowlevel.current_task()
        return current_frame.set(self)

    def holds(self, call: "Control[Any]") -> bool:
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


class Control(Generic[T]):
    """The half of `Call` that its work, and the calls inside and around it, can act on.

    Attributes:
        frame: The one that it runs in.
        tool_frames: Those of its own tools that are running.
    """

    # What most calls change late or never. An object with over 30 attributes is larger and slower.
    state = State.WORKING
    entry: CallEntry | None = None
    is_over = False
    tool_calls = 0
    nursery: trio.Nursery
    _over: trio.Event | None = None

    def __init__(
        self,
        work: Callable[[Any], Awaitable[Result[T]]],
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
        self.parent = cast(Self, frame.call) if frame else None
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

    async def wait_until_over(self) -> None:
        if not self.is_over:
            if self._over is None:
                self._over = trio.Event()
            await self._over.wait()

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
            for frame in self.tool_frames:
                frame.start_grace()
                for inner in frame.inner if frame.resumable else ():
                    inner.suspend()
            self.park_if_idle()

    def park_if_idle(self) -> None:
        """A call that is to park waits for its tools, but not for its model."""
        if self.state is State.PARKING and not self.tool_frames:
            self.scope.cancel()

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
        if self.is_outermost and entry.committed is not None:
            self.move("found committed")
        return entry

    def spawn(self, task: Callable[[], Awaitable[object]], name: str) -> None:
        """Start a child task. If it raises, the call fails."""
        self.nursery.start_soon(self._guard, task, name=name)

    @enable_ki_protection
    async def _guard(self, task: Callable[[], Awaitable[object]]) -> None:
        try:
            await task()
        except BaseException as error:
            self.fail(error)

    async def step(self, task: Callable[[], Awaitable[R]], name: str) -> R:
        """Run a round or a retrieval as a child task, and wait for it."""
        self.check_working()
        done = trio.Event()
        results: list[R] = []
        self.nursery.start_soon(self._step, task, results, done, name=name)
        await done.wait()
        return results[0]

    @enable_ki_protection
    async def _step(
        self, task: Callable[[], Awaitable[R]], results: list[R], done: trio.Event
    ) -> None:
        try:
            results.append(await task())
            done.set()
        except BaseException as error:
            self.fail(error)  # That cancels the wait.

    def check_working(self) -> None:
        if self.state is State.PARKING:
            raise Suspended

    async def emit(self, *events: object) -> None:
        if self.wants_events:
            assert self.channel is not None
            await self.channel.send(events)

    # Its tree of calls.

    def lineage(self) -> tuple[Self, ...]:
        """This call, and those around it."""
        return (self, *self.parent.lineage()) if self.parent else (self,)

    def waits_for(self, other: Self) -> bool:
        """Whether it is around `other`, or is a stream whose reader waits for `other`."""
        around = other.lineage()
        callers = [call.caller for call in around]
        return self in around or any(
            call.channel and not call.channel.reader_done.is_set() and call.caller in callers
            for call in self.lineage()
            if call not in around
        )
