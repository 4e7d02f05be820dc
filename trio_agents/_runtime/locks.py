"""Calls in one process take turns on a conversation, in order of arrival."""

import os
import threading
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import trio

from .._vocabulary.errors import ReentrantCallError
from ..stores._protocol import DurableStore


class Party(Protocol):
    """A call, as a lock sees it. The calls of one tree have the same `log`."""

    @property
    def log(self) -> object: ...

    def waits_for(self, other: Any, /) -> bool:
        """Whether it cannot end before `other` has."""


class _Waiter(NamedTuple):
    party: Party
    token: trio.lowlevel.TrioToken
    acquired: trio.Event


# Blocking callers reach the same store from another Trio thread, so no Trio lock will do.
_guard = threading.Lock()
_locks: dict[tuple[int, str], "ConversationLock"] = {}
_awaited: dict[object, list["ConversationLock"]] = {}


def _forget_parents_locks() -> None:
    global _guard
    _guard = threading.Lock()
    _locks.clear()
    _awaited.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_locks)


class ConversationLock:
    """A tree of calls holds it until the outermost call ends, and one call at a time uses it.

    `in_store` tells whether the store's own lock, against other processes, may have been taken.
    """

    def __init__(self, store: DurableStore, conversation: str, user: Party) -> None:
        self.store, self.conversation = store, conversation
        self.in_store = False
        self._user: Party | None = user
        self._outermost: Party | None = None
        self._tree: object = user.log
        self._waiters: deque[_Waiter] = deque()

    @classmethod
    async def acquire(
        cls, store: DurableStore, conversation: str, party: Party
    ) -> "ConversationLock":
        """Raises `ReentrantCallError` rather than wait for ever."""
        tree = party.log
        with _guard:
            if (lock := _locks.get(key := (id(store), conversation))) is None:
                lock = _locks[key] = cls(store, conversation, party)
                return lock
            if lock._tree is tree and lock._user is None:
                lock._user = party
                return lock
            if lock._would_deadlock(party):
                raise ReentrantCallError(
                    f"conversation {conversation!r} is held by a call that waits for this one; "
                    "give this call another conversation, or none"
                )
            waiter = _Waiter(party, trio.lowlevel.current_trio_token(), trio.Event())
            lock._waiters.append(waiter)
            _awaited.setdefault(tree, []).append(lock)
        try:
            await waiter.acquired.wait()
        except BaseException:
            with _guard:
                if waiter in lock._waiters:
                    lock._waiters.remove(waiter)
                    raise
            # It is ours already. The caller gives it up at its next checkpoint.
        finally:
            with _guard:
                _awaited[tree].remove(lock)
                if not _awaited[tree]:
                    del _awaited[tree]
        return lock

    def _would_deadlock(self, party: Party) -> bool:
        if (holder := self._user or self._outermost) and holder.waits_for(party):
            return True
        if self._tree is party.log:
            return False  # Within a tree, it is handed on as each call ends.
        trees = [self._tree]
        for tree in trees:
            trees += {lock._tree for lock in _awaited.get(tree, ()) if lock._waiters} - {*trees}
        return party.log in trees

    def hand_on(self, outermost: Party) -> None:
        """Its user is an inner call that has ended. The tree keeps it."""
        with _guard:
            self._user, self._outermost = None, outermost
            if waiter := next((it for it in self._waiters if it.party.log is self._tree), None):
                self._give_to(waiter)

    def release(self) -> None:
        with _guard:
            self.in_store, self._user, self._outermost, self._tree = False, None, None, None
            if self._waiters:
                self._give_to(self._waiters[0])
            else:
                _locks.pop((id(self.store), self.conversation), None)

    def _give_to(self, waiter: _Waiter) -> None:
        self._waiters.remove(waiter)
        self._user, self._tree = waiter.party, waiter.party.log
        with suppress(trio.RunFinishedError):
            waiter.token.run_sync_soon(waiter.acquired.set)
