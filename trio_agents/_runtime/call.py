"""The life of one call: do the work in a nursery, then either commit or undo."""

import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._vocabulary import errors
from .._vocabulary.events import ToolCompensated
from .._vocabulary.listening import Hooks, Observer, current_observer, logger
from .._vocabulary.messages import Message
from .._vocabulary.results import Invocation, Result, UnsettledEffect
from ..stores._protocol import Store
from .channel import EventChannel
from .conversations import PendingTurn, Seat
from .limits import Limits
from .outcome import interrupt_in, leaves, one_error, without_cancellation
from .outcome import notice_interrupt as notice_interrupt
from .owners import Owner as Owner
from .owners import current_owner as current_owner
from .threads import limiter_for
from .undo import Effect, newest_first

if TYPE_CHECKING:
    from .journal.writing import Journal

T = TypeVar("T")


class Call(Owner, Generic[T]):
    """Runs `work` as one operation. Make it in the task that will wait for it.

    `live` is always a child task, and the only one that commits or undoes the call. Ctrl-C is
    delivered to the main task, so it cannot land in either.
    """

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
        thread_limiter: trio.CapacityLimiter | None = None,
    ) -> None:
        super().__init__(None)
        self.token = trio.lowlevel.current_trio_token()
        self.caller: trio.lowlevel.Task | None = trio.lowlevel.current_task()
        owner = current_owner.get()
        self.owner = owner if owner and owner.open and owner.call.token is self.token else None
        self.parent: Call[Any] | None = self.owner.call if self.owner else None
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        outer = self.parent.observer if self.parent else None
        self.invocation = Invocation(
            id or os.urandom(16).hex(),
            outer.invocation.id if outer else None,
            conversation,
            dependencies,
            name,
        )
        self.observer: Observer = Observer(self.invocation, hooks, outer)
        self.limits = limits
        self.channel = channel
        self.wants_events = channel is not None and not channel.text_only
        self.thread_limiter = thread_limiter
        # On a durable store: where its tools are recorded, and the record that it must end.
        self.journal: Journal | None = (
            adopter.call.journal if (adopter := self._adopter()) else None
        )
        self.kept_journal: Journal | None = None
        self.attempt = 1
        self.tool_calls = 0
        self.errors: list[BaseException] = []
        self.unsettled: list[UnsettledEffect] = []
        self.result: Result[T] | None = None
        self.turn: PendingTurn | None = None
        self.result_so_far: Callable[[], Result[Any]] | None = None
        self.committed = self.parked = self.deciding = self.over = False
        self.cancellation: trio.Cancelled | None = None
        self._work = work
        self._keep = self._aborted = False
        self._scope = trio.CancelScope()
        self._nursery: trio.Nursery | None = None
        self.seat: Seat | None = None
        self._reserved: list[Seat] = []
        if channel is not None:
            channel.on_overflow = self.fail
            self.began, self.reader_done = trio.Event(), trio.Event()

    # For the work.

    def lineage(self) -> Iterator["Call[Any]"]:
        """This call, and those around it."""
        call: Call[Any] | None = self
        while call is not None:
            yield call
            call = call.parent

    def spawn(self, task: Callable[[], Awaitable[object]], name: str) -> None:
        """Start a child task. If it raises, the call fails."""
        assert self._nursery is not None
        self._nursery.start_soon(self._guard, task, name=name)

    @enable_ki_protection
    async def _guard(self, task: Callable[[], Awaitable[object]]) -> None:
        try:
            await task()
        except BaseException as error:
            self.fail(error)

    async def emit(self, *events: object) -> None:
        if self.wants_events:
            assert self.channel is not None
            await self.channel.send(events)

    async def open_conversation(self, store: Store, conversation: str) -> Sequence[Message]:
        """Wait for the conversation, read it, and have `turn` stored in it when the call ends."""
        assert self.turn is not None
        self.seat = await Seat.take(store, conversation, self)
        await checkpoint_if_cancelled()
        history = await self.seat.read()
        self.seat.turns.append(self.turn)
        return history

    # Stopping.

    def stop(self) -> None:
        super().stop()
        self._scope.cancel()
        if self.channel is not None:
            self.channel.seal()
            if not self.errors:
                self.dismiss_reader()

    def stop_and_keep(self) -> None:
        if not self.stopped:
            self._keep = True
            self.stop()

    def dismiss_reader(self) -> None:
        """The reader is to get no more text, so history need not wait for it."""
        assert self.channel is not None
        self.channel.discard()
        self.reader_done.set()

    def abort(self) -> None:
        """Stop, and undo, unless it is too late for that."""
        self._keep, self._aborted = False, True
        self.stop()

    def fail(self, error: BaseException) -> None:
        """Record an error, and stop. A cancellation only stops."""
        real = without_cancellation(error)
        if isinstance(real, errors.CompensationError) and real.effects[0] in self.unsettled:
            real = None  # An inner call's, which it has handed over already.
        if isinstance(real, errors.CallStoppedError) and self.stopped:
            real = None
        if real is not None and not any(real is known for known in self.errors):
            self.errors.append(real)
        if not self.stopped:
            self.stop()

    # Ending.

    @enable_ki_protection
    async def live(self) -> None:
        """Never raises. Afterwards `committed`, `errors` and `unsettled` tell what happened."""
        current_owner.set(self)
        current_observer.set(self.observer)
        self.observer.notify("on_call_start")
        if self.owner is not None:
            self.owner.running.add(self)
            if self.owner.stopped:
                self.stop()
        try:
            await self._do_work()
            await self._decide()
        except trio.Cancelled as cancellation:
            self.cancellation = cancellation
        except BaseException as error:
            self.errors.append(error)
        self.open = False
        unknown = any(isinstance(error, errors.CommitUnknownError) for error in self.errors)
        if not (self.committed or self.parked or (self.deciding and unknown)):
            await self._roll_back()
        self._end()

    async def _do_work(self) -> None:
        with self._scope:
            async with trio.open_nursery() as self._nursery:
                try:
                    await checkpoint_if_cancelled()
                    if any(self.depth - c.depth > c.limits.depth for c in self.lineage()):
                        raise errors.LimitError("calls are nested deeper than Limits.depth")
                    self.result = await self._work(self)
                    if self.channel is not None:
                        self.began.set()
                        self.channel.mark_end()
                        await self.reader_done.wait()
                except BaseException as error:
                    self.fail(error)

    async def _decide(self) -> None:
        if self._keep and not self.errors and self.result_so_far is not None:
            await self.undo([effect for effect in self.effects if effect.abandoned])
            self.result = self.result_so_far()
        await checkpoint_if_cancelled()
        journal = self.kept_journal
        if journal and self.errors == [journal.parking] and not (self.unsettled or self._aborted):
            self.deciding = True
            await journal.park(self._seats())
            self.parked = True
        if (
            self.errors
            or self.unsettled
            or self.result is None
            or (self.stopped and not self._keep)
        ):
            return
        # The commit point. From here to the caller's success nothing raises `Cancelled`.
        self.deciding = True
        if (adopter := self._adopter()) is not None:
            adopter.effects += self.effects
            adopter.turns += self._all_turns()
            if self.journal is not None:
                self.journal.adopted(self)
            self.committed = True
            return
        seats = self._seats()
        if journal is not None:
            await journal.commit(self.result, seats)
        elif seats:
            await seats.pop(0).write(self.limits.store_timeout)
        self.committed = True
        for seat in seats:
            try:
                await seat.write(self.limits.store_timeout)
            except Exception:
                logger.exception("the call committed, but an inner call's turn was not stored")

    async def undo(self, effects: Iterable[Effect]) -> None:
        """Undo those that have not been tried yet, newest first. Never raises."""
        journal = self.journal or self.root().kept_journal
        for effect in newest_first(effects):
            if not effect.claim():
                continue
            if journal is not None and (refusal := await journal.before_undo(effect)):
                self.unsettled.append(effect.unsettled(refusal))
                continue
            undoing = Owner(self, adopts=False)
            previous = current_owner.set(undoing)
            limiter = limiter_for(self.thread_limiter, self.depth, undoing=True)
            unsettled = await effect.undo(self.limits.undo_timeout, limiter)
            current_owner.reset(previous)
            undoing.open = False
            if journal is not None:
                await journal.after_undo(effect)
            if unsettled is not None:
                self.unsettled.append(unsettled)
                if unsettled.error and (interrupt := interrupt_in(unsettled.error)):
                    self.fail(interrupt)
                continue
            for call in self.lineage():
                if call.channel is not None and call.wants_events and not call.over:
                    call.channel.send_past_limit(
                        ToolCompensated(effect.context.call, effect.result)
                    )

    async def _roll_back(self) -> None:
        if not self.stopped:
            self.stop()
        if (journal := self.kept_journal) is not None and journal.parking in self.errors:
            self.errors.remove(journal.parking)
        await self.undo(self.effects)
        for turn in self._all_turns():
            turn.kept = False
        if self.channel is not None:
            # History holds the text that the reader got, so it waits for the reader's last read.
            if self.began.is_set() and not interrupt_in(*self.errors):
                self.channel.mark_end()
                try:
                    await self.reader_done.wait()
                except trio.Cancelled as cancellation:
                    self.cancellation = cancellation
            self.dismiss_reader()
        if self._adopter() is None:
            seats = self._seats()
            if journal is not None:
                await self._store_after_undo(journal.close(seats))
            for seat in seats:
                await self._store_after_undo(seat.write(self.limits.store_timeout))

    async def _store_after_undo(self, write: Awaitable[None]) -> None:
        try:
            await write
        except errors.CommitUnknownError as error:
            self.errors.append(error.__cause__ or errors.StoreError(str(error)))
        except BaseException as error:
            self.errors.append(error)

    def _end(self) -> None:
        adopter = self._adopter()
        for seat in self._seats():
            if adopter is None:
                seat.release()
            else:
                root = self.root()
                root._reserved.append(seat)
                seat.reserve(root)
        self.seat = None
        if self.owner is not None:
            self.owner.inner_ended(self)
        if adopter is not None and self.unsettled:
            # Whatever the tool makes of the exception, the model must not go on to charge again.
            adopter.call.unsettled += self.unsettled
            for error in self.errors:
                adopter.call.fail(error)
            adopter.call.abort()
        if (self.errors or self.unsettled) and self.observer.hooks and not self.parked:
            self.observer.notify("on_error", self.outcome())
        self.observer.notify("on_call_end", self.result if self.committed else None)
        self.over = True
        self._let_go()
        if self.channel is not None:
            self.channel.close()

    def _let_go(self) -> None:
        """End the reference cycles, which would leave every call to the cycle collector."""
        self.result_so_far = self.caller = self._nursery = self.journal = self.kept_journal = None
        if self.channel is None or self.committed:
            self.turn = None
        if self.channel is not None:
            del self.channel.on_overflow

    def _adopter(self) -> Owner | None:
        owner = self.owner
        return owner if owner is not None and owner.open and owner.adopts else None

    def root(self) -> "Call[Any]":
        adopter = self._adopter()
        return self if adopter is None else adopter.call.root()

    def _all_turns(self) -> list[PendingTurn]:
        return self.turns if self.turn is None else [self.turn, *self.turns]

    def _seats(self) -> list[Seat]:
        """The conversations that this call answers for, its own first."""
        reserved = [seat for seat in dict.fromkeys(self._reserved) if seat.reserved_for is self]
        return reserved if self.seat is None else [self.seat, *reserved]

    def outcome(self, *outside: BaseException) -> BaseException | None:
        """The one exception for the caller, given what was raised in the caller's own task."""
        cancelled = [self.cancellation] if self.cancellation else []
        return one_error(
            [*outside, *self.errors, *cancelled], self.unsettled, committed=self.committed
        )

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
        if self.committed and not outside:
            assert self.result is not None
            return self.result
        raise self.outcome(*outside) or errors.CallStoppedError("the call around this one stopped")
