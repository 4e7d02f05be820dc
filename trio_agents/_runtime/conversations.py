"""Taking turns on a conversation, and writing to it."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import trio

from .._vocabulary.errors import CommitUnknownError, ReentrantCallError, StoreError
from .._vocabulary.messages import Message
from ..stores._protocol import Journaling, Store

if TYPE_CHECKING:
    from ..stores._database import Database
    from .call import Call


class PendingTurn(Protocol):
    """A turn that is stored when the outermost call ends. It is `kept` unless it is undone."""

    kept: bool

    def messages(self) -> list[Message]: ...


class _Waiter(NamedTuple):
    call: "Call[Any]"
    tree: "Call[Any]"
    token: trio.lowlevel.TrioToken
    turn_came: trio.Event


# Blocking callers reach the same store from another Trio thread, so no Trio lock will do.
_guard = threading.Lock()
_seats: dict[tuple[int, str], "Seat"] = {}
_awaited: dict["Call[Any]", list["Seat"]] = {}


class Seat:
    """The right to add to one conversation. It is given out in order of arrival.

    An inner call does not release it but `reserve`s it for its tree of calls, with its turn
    still to be stored.
    """

    _holder: "Call[Any]"

    def __init__(self, store: Store, conversation: str) -> None:
        self.store = store
        self.conversation = conversation
        self.turns: list[PendingTurn] = []
        self.reserved_for: object = None
        self._waiters: deque[_Waiter] = deque()
        self._stored = 0
        # A durable store holds the seat against other processes too, by `claim`.
        self.database: Database | None = None
        self.claim: int | None = None

    @classmethod
    async def take(cls, store: Store, conversation: str, call: "Call[Any]") -> "Seat":
        """Raises `ReentrantCallError` rather than wait for ever."""
        tree = call.root()
        with _guard:
            seat = _seats.get(key := (id(store), conversation))
            if seat is None:
                seat = _seats[key] = cls(store, conversation)
                seat._holder = call
                return seat
            if seat.reserved_for is tree:
                seat.reserved_for, seat._holder = None, call
                return seat
            if seat._is_held_for(call) or seat._waits_for(tree):
                raise ReentrantCallError(
                    f"conversation {conversation!r} is held by a call that waits for this one; "
                    "give this call another conversation, or none"
                )
            waiter = _Waiter(call, tree, trio.lowlevel.current_trio_token(), trio.Event())
            seat._waiters.append(waiter)
            _awaited.setdefault(tree, []).append(seat)
        try:
            await waiter.turn_came.wait()
        except BaseException:
            with _guard:
                if waiter in seat._waiters:
                    seat._waiters.remove(waiter)
                    raise
            # The seat is ours already. The caller gives it up at its next checkpoint.
        finally:
            with _guard:
                _awaited[tree].remove(seat)
                if not _awaited[tree]:
                    del _awaited[tree]
        return seat

    def _is_held_for(self, call: "Call[Any]") -> bool:
        """Whether its holder is around `call`, or is a stream whose reader waits for `call`."""
        around = list(call.lineage())
        callers = [outer.caller for outer in around]
        return self._holder in around or any(
            holder.channel and not holder.channel.reader_done.is_set() and holder.caller in callers
            for holder in self._holder.lineage()
            if holder not in around
        )

    def _waits_for(self, tree: "Call[Any]") -> bool:
        """Whether its holder waits, maybe through others, for a seat that `tree` keeps."""
        trees = [self._holder.root()]
        if trees == [tree]:
            return False  # Within a tree, a seat is handed on as each call ends.
        for waiting in trees:
            trees += {
                seat._holder.root() for seat in _awaited.get(waiting, ()) if seat._waiters
            } - {*trees}
        return tree in trees

    def reserve(self, tree: "Call[Any]") -> None:
        with _guard:
            waiter = next((waiter for waiter in self._waiters if waiter.tree is tree), None)
            if waiter is None:
                self.reserved_for = self._holder = tree
            else:
                self._give_to(waiter)

    def release(self) -> None:
        if self.database is not None and self.claim is not None:
            self.database.leave(self.conversation, self.claim)
            self.claim = None
        with _guard:
            self.turns, self.reserved_for = [], None
            if self._waiters:
                self._give_to(self._waiters[0])
            else:
                del _seats[id(self.store), self.conversation], self._holder

    def _give_to(self, waiter: _Waiter) -> None:
        self._waiters.remove(waiter)
        self._holder = waiter.call
        with suppress(trio.RunFinishedError):
            waiter.token.run_sync_soon(waiter.turn_came.set)

    def pending(self) -> list[Message]:
        return [message for turn in self.turns for message in turn.messages()]

    async def read(self) -> Sequence[Message]:
        stored: Sequence[Message] | None = None
        if isinstance(self.store, Journaling) and self.claim is None:
            self.database = self.store.database
            self.claim, stored = await self.database.sit(self.conversation)
        if stored is None:
            stored = await self.store.read(self.conversation)
        self._stored = len(stored)
        return [*stored, *self.pending()] if self.turns else stored

    async def write(self, seconds: float) -> None:
        """Store the pending turns in one write, shielded. If it raises, they were not stored.

        The exception to that is `CommitUnknownError`.
        """
        if not (messages := self.pending()):
            return
        try:
            with trio.move_on_after(seconds, shield=True):
                return await self.store.add(self.conversation, messages)
            raise StoreError(f"the store did not take the turn in {seconds:g} s")
        except Exception as error:
            landed = await self._read_back(len(messages), seconds)
            if landed is None:
                raise CommitUnknownError(
                    f"writing to conversation {self.conversation!r} failed, and so did reading it "
                    "back; the turn may be stored, and nothing was undone"
                ) from error
            if not landed:
                raise

    async def _read_back(self, added: int, seconds: float) -> bool | None:
        """Whether a write landed although its reply did not, or `None` if nobody can tell."""
        with trio.move_on_after(seconds, shield=True), suppress(Exception):
            return len(await self.store.read(self.conversation)) >= self._stored + added
        return None
