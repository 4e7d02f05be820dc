"""The life of one call: do the work in a nursery, then either commit or undo."""

import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Literal, TypeVar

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
from .outcome import interrupt_in, leaves, notice_interrupt, one_error, without_cancellation
from .owners import Owner, current_owner
from .recording import NO_JOURNAL, BaseJournal
from .threads import limiter_for
from .undo import Effect, newest_first

T = TypeVar("T")

_NOT_ON_TRIO = (
    "this call needs trio.run(); on asyncio, wrap the agent in trio_agents.asyncio.AsyncioAgent"
)

# Only a call that is "working" can be stopped. One that ends in either of the first two is undone.
Phase = Literal["working", "deciding", "committed", "parked", "unknown"]


class Call(Owner, Generic[T]):
    """Runs `work` as one operation. Make it in the task that will wait for it.

    `live` is always a child task, and the only one that commits or undoes the call. Ctrl-C is
    delivered to the main task, so it cannot land in either.
    """

    # What most calls change late or never. An object with over 30 attributes is larger and slower.
    phase: Phase = "working"
    over = False
    attempt = 1
    kept_journal = NO_JOURNAL
    seat: Seat | None = None
    result: Result[T] | None = None
    _cancellation: trio.Cancelled | None = None
    _asked_to: Literal["keep", "undo", None] = None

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
        self._work = work
        self.limits = limits
        self.thread_limiter = thread_limiter
        self.channel = channel
        self.wants_events = channel is not None and not channel.text_only
        if channel is not None:
            channel.on_overflow = self.fail

        # Its place among other calls.
        try:
            self.token = trio.lowlevel.current_trio_token()
        except RuntimeError:
            raise errors.UsageError(_NOT_ON_TRIO) from None
        self.caller: trio.lowlevel.Task | None = trio.lowlevel.current_task()
        owner = current_owner.get()
        self.owner = owner if owner and owner.open and owner.call.token is self.token else None
        self.parent: Call[Any] | None = self.owner.call if self.owner else None
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        deepest = self.depth + limits.depth
        self._deepest: int = min(deepest, self.parent._deepest) if self.parent else deepest
        outer = self.parent.observer if self.parent else None
        parent_id = outer.invocation.id if outer else None
        self.invocation = Invocation(
            id or os.urandom(16).hex(), parent_id, conversation, dependencies, name
        )
        self.observer: Observer = Observer(self.invocation, hooks, outer)

        # Where it is stored. A tree of calls has one journal, which the outermost call ends as its
        # `kept_journal`, even if it is on a plain store itself. `journal` is where its tools go.
        adopter = self._adopter()
        self.journal: BaseJournal = adopter.call.journal if adopter else NO_JOURNAL
        self.turn: PendingTurn | None = None
        self._reserved: list[Seat] = []

        # How it goes.
        self.tool_calls = 0
        self.result_so_far: Callable[[], Result[Any]] | None = None
        self.memo = self.observer.memo
        self.errors: list[BaseException] = []
        self.unsettled: list[UnsettledEffect] = []
        self._nursery: trio.Nursery | None = None

    @property
    def committed(self) -> bool:
        return self.phase == "committed"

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
        if self.committed and not outside:
            assert self.result is not None
            return self.result
        raise self._outcome(*outside) or errors.CallStoppedError("the call around this one stopped")

    @enable_ki_protection
    async def live(self) -> None:
        """Never raises. Afterwards `committed`, `errors` and `unsettled` tell what happened."""
        current_owner.set(self)
        current_observer.set(self.observer)
        self.observer.notify("on_call_start")
        if self.owner is not None:
            self.owner.running[self] = None
            if self.owner.stopped:
                self.stop()
        try:
            await self._do_work()
            await self._decide()
        except trio.Cancelled as cancellation:
            self._cancellation = cancellation
        except BaseException as error:
            self.errors.append(error)
            if isinstance(error, errors.CommitUnknownError):
                self.phase = "unknown"
        if self.phase != "parked" and (parking := self.kept_journal.parking) in self.errors:
            self.errors.remove(parking)
        self.open = False
        if self.phase in ("working", "deciding"):
            await self._roll_back()
        self._end()

    async def _do_work(self) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                if self.stopped:
                    return
                await checkpoint_if_cancelled()
                if self.depth > self._deepest:
                    raise errors.LimitError("calls are nested deeper than Limits.depth")
                self.result = await self._work(self)
                if self.channel is not None:
                    await self.channel.wait_for_reader()
            except BaseException as error:
                self.fail(error)
            self.memo.clear()  # Whoever keeps a stream must not keep its files twice.

    async def _decide(self) -> None:
        """Commit or park, or else leave the call to be undone."""
        keep = self._asked_to == "keep"
        if keep and not self.errors and self.result_so_far is not None:
            await self.undo([effect for effect in self.effects if effect.abandoned])
            self.result = self.result_so_far()
        await checkpoint_if_cancelled()
        if self.unsettled or self._asked_to == "undo":
            return
        if self.errors == [self.kept_journal.parking]:
            self.phase = "deciding"
            await self.kept_journal.park(self._seats())
            self.phase = "parked"
        elif self.result is not None and not self.errors and (keep or not self.stopped):
            # The commit point. From here to the caller's success nothing raises `Cancelled`.
            self.phase = "deciding"
            await self._commit(self.result)

    async def _commit(self, result: Result[T]) -> None:
        if (adopter := self._adopter()) is not None:
            adopter.effects += self.effects
            adopter.turns += self._all_turns()
            self.journal.adopted(self)
            self.phase = "committed"
            return
        seats = self._seats()
        await self.kept_journal.commit(result, seats, self.limits.store_timeout)
        self.phase = "committed"
        for seat in seats:
            try:
                await seat.write(self.limits.store_timeout)
            except Exception:
                logger.exception("the call committed, but an inner call's turn was not stored")

    async def _roll_back(self) -> None:
        if not self.stopped:
            self.stop()
        await self.undo(self.effects)
        for turn in self._all_turns():
            turn.kept = False
        if self.channel is not None:
            # History holds the text that the reader got, so it waits for the reader's last read.
            if self.channel.began and not interrupt_in(*self.errors):
                try:
                    await self.channel.wait_for_reader()
                except trio.Cancelled as cancellation:
                    self._cancellation = cancellation
            self.channel.dismiss_reader()
        if self._adopter() is None:
            seats = self._seats()
            await self._store_after_undo(self.kept_journal.close(seats))
            for seat in seats:
                await self._store_after_undo(seat.write(self.limits.store_timeout))

    async def undo(self, effects: Iterable[Effect]) -> None:
        """Undo those that have not been tried yet, newest first. Never raises."""
        journal = self.root().kept_journal if self.journal is NO_JOURNAL else self.journal
        for effect in newest_first(effects):
            if not effect.claim():
                continue
            if refusal := await journal.before_undo(effect):
                self.unsettled.append(effect.unsettled(refusal))
                continue
            undoing = Owner(self, adopts=False)
            previous = current_owner.set(undoing)
            limiter = limiter_for(self.thread_limiter, self.depth, undoing=True)
            unsettled = await effect.undo(self.limits.undo_timeout, limiter)
            current_owner.reset(previous)
            undoing.open = False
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

    async def _store_after_undo(self, write: Awaitable[None]) -> None:
        try:
            await write
        except errors.CommitUnknownError as error:
            self.errors.append(error.__cause__ or errors.StoreError(str(error)))
        except BaseException as error:
            self.errors.append(error)

    def _end(self) -> None:
        """Give up its conversations, pass on what it could not undo, and tell who waits."""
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
        if (self.errors or self.unsettled) and self.observer.hooks and self.phase != "parked":
            self.observer.notify("on_error", self._outcome())
        self.observer.notify("on_call_end", self.result if self.committed else None)
        self.over = True
        self._let_go()
        if self.channel is not None:
            self.channel.close()

    def _let_go(self) -> None:
        """End the reference cycles, which would leave every call to the cycle collector."""
        self.result_so_far = self.caller = self._nursery = None
        self.journal = self.kept_journal = NO_JOURNAL
        self.effects, self.turns = [], []
        if self.channel is None or self.committed:
            self.turn = None
        if self.channel is not None:
            del self.channel.on_overflow

    def _outcome(self, *outside: BaseException) -> BaseException | None:
        """The one exception for the caller, given what was raised in the caller's own task."""
        cancelled = [self._cancellation] if self._cancellation else []
        return one_error(
            [*outside, *self.errors, *cancelled], self.unsettled, committed=self.committed
        )

    # Stopping.

    def stop(self) -> None:
        super().stop()
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()
        if self.channel is not None:
            self.channel.seal()
            if not self.errors:
                self.channel.dismiss_reader()

    def stop_and_keep(self) -> None:
        if not self.stopped:
            self._asked_to = "keep"
            self.stop()

    def abort(self) -> None:
        """Stop and undo, even if `stop_and_keep` came first or the call is about to park."""
        self._asked_to = "undo"
        self.stop()

    def stop_after(self, seconds: float) -> None:
        """Cancel the work if it lasts that much longer."""
        assert self._nursery is not None
        self._nursery.cancel_scope.relative_deadline = seconds

    def fail(self, error: BaseException) -> None:
        """Record an error, and stop. A cancellation only stops."""
        real = without_cancellation(error)
        if isinstance(real, errors.CompensationError) and any(
            it in self.unsettled for it in real.effects[:1]
        ):
            real = None  # An inner call's, which it has handed over already.
        if isinstance(real, errors.CallStoppedError) and self.stopped:
            real = None
        if real is not None and not any(real is known for known in self.errors):
            self.errors.append(real)
        if not self.stopped:
            self.stop()

    # For the work.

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

    # Its tree of calls.

    def lineage(self) -> Iterator["Call[Any]"]:
        """This call, and those around it."""
        call: Call[Any] | None = self
        while call is not None:
            yield call
            call = call.parent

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
