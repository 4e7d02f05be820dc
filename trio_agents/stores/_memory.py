"""The default store. It is also the shortest statement of what a `DurableStore` does."""

import os
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Self, Unpack

from attrs import define, evolve, field
from trio.lowlevel import checkpoint_if_cancelled

from .._vocabulary.errors import ClaimLostError, DefinitionError
from .._vocabulary.messages import Message, SystemMessage
from ._options import StoreOptions, with_defaults
from ._protocol import (
    OPEN_STATES,
    CallHeader,
    CallState,
    Change,
    ConversationInfo,
    History,
    Holder,
    Lease,
    Post,
    StoredCall,
    Turn,
    new_token,
    split_into_turns,
)

# Blocking callers come from another Trio thread. Nothing waits while it is held.
_guard = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_guard.acquire,
        after_in_parent=_guard.release,
        after_in_child=_guard._at_fork_reinit,  # type: ignore[attr-defined]
    )


@define
class _Conversation:
    turns: dict[str, Turn] = field(factory=dict)
    with_system: dict[str, None] = field(factory=dict)
    length: int = 0
    title: str | None = None
    updated: float = 0.0

    def append(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            self.turns[turn.id] = turn
            self.length += len(turn.messages)
            if turn.has_system:
                self.with_system[turn.id] = None
        self.updated = time.time()

    def history(self, last: int | None) -> History:
        if last is None or last >= len(self.turns):
            return History(list(self.turns.values()), self.length)
        tail = {id: self.turns[id] for id in islice(reversed(self.turns), last)}
        older = [self.turns[id] for id in self.with_system if id in self.turns and id not in tail]
        system = [it for turn in older for it in turn.messages if type(it) is SystemMessage]
        return History(list(reversed(tail.values())), self.length, False, system)


@define
class _Call:
    header: CallHeader
    facts: list[Any] = field(factory=list)
    posts: dict[str, dict[int, Any]] = field(factory=dict)


class MemoryStore:
    """Keeps conversations in this process until they are deleted, and calls with their live values.

    Of the calls that are over, it keeps the newest `max_finished`. It never evicts an open one.
    """

    persistent = False
    leases_expire = False

    def __init__(self, *, max_finished: int = 1000, **options: Unpack[StoreOptions]) -> None:
        if type(max_finished) is not int or max_finished < 0:
            raise DefinitionError(f"max_finished is a number of calls, not {max_finished!r}")
        options = with_defaults(options)
        self.resumable_for = options["resumable_for"]
        self.keep_results_for = options["keep_results_for"]
        self._max_finished = max_finished
        self._conversations: dict[str, _Conversation] = {}
        self._locks: dict[tuple[int, str], str] = {}  # A forked child inherits no lock.
        self._open: dict[str, _Call] = {}
        self._finished: dict[str, _Call] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """There is nothing to close."""

    # Conversations.

    async def read(self, conversation: str, /) -> list[Message]:
        await checkpoint_if_cancelled()
        return [it for turn in self._history(conversation, None).turns for it in turn.messages]

    async def add(self, conversation: str, messages: Sequence[Message], /) -> None:
        await checkpoint_if_cancelled()
        with _guard:
            self._conversation(conversation).append(split_into_turns(list(messages)))

    async def replace(self, conversation: str, messages: Sequence[Message], /) -> None:
        await checkpoint_if_cancelled()
        with _guard:
            old = self._conversations.pop(conversation, None)
            if messages:
                new = self._conversations[conversation] = _Conversation(
                    title=old.title if old else None
                )
                new.append(split_into_turns(list(messages)))
            else:
                self._forget_calls(conversation)

    async def delete(self, conversation: str, /) -> None:
        await MemoryStore.replace(self, conversation, [])

    async def history(self, conversation: str, /, last: int | None = None) -> History:
        return self._history(conversation, last)

    async def lock(
        self, lease: Lease, conversation: str, /, last: int | None, take_from: str | None = None
    ) -> History | Holder:
        with _guard:
            holder = self._locks.get(key := (os.getpid(), conversation))
            if holder not in (None, take_from):
                return Holder(str(holder), True)
            self._locks[key] = lease.token
            return self._history(conversation, last)

    async def conversations(
        self, prefix: str = "", /, limit: int | None = None
    ) -> list[ConversationInfo]:
        with _guard:
            found = [
                ConversationInfo(id, it.title, it.updated)
                for id, it in self._conversations.items()
                if id.startswith(prefix) and (it.length or it.title is not None)
            ]
        return sorted(found, key=lambda it: it.updated, reverse=True)[:limit]

    async def set_title(self, conversation: str, title: str, /) -> None:
        with _guard:
            found = self._conversation(conversation)
            found.title, found.updated = title, found.updated or time.time()

    def _conversation(self, id: str) -> _Conversation:
        if id not in self._conversations:
            self._conversations[id] = _Conversation()
        return self._conversations[id]

    def _history(self, conversation: str, last: int | None) -> History:
        with _guard:
            found = self._conversations.get(conversation)
            return History() if found is None else found.history(last)

    # Calls.

    async def claim(self, lease: Lease, header: CallHeader, /) -> bool:
        with _guard:
            call = self._find(header.id)
            if call is None:
                if header.token:
                    return False
                call = _Call(header)
            elif (call.header.token, call.header.updated) != (header.token, header.updated):
                return False
            self._put(call, evolve(call.header, state=header.state), lease)
            return True

    async def write(self, lease: Lease, change: Change, /, seconds: float) -> None:
        if not self._apply(lease, change):
            raise ClaimLostError("another worker has taken over the call or its conversation")

    async def write_later(self, lease: Lease, change: Change, /) -> None:
        self._apply(lease, change)

    async def load(self, call_ids: Sequence[str], /) -> list[StoredCall]:
        with _guard:
            found = filter(None, map(self._find, call_ids))
            return [StoredCall(call.header, list(call.facts)) for call in found]

    async def calls(
        self,
        states: Collection[CallState],
        /,
        *,
        conversation: str | None = None,
        due_by: float | None = None,
        limit: int | None = None,
    ) -> list[CallHeader]:
        with _guard:
            finished = () if all(it in OPEN_STATES for it in states) else self._finished.values()
            headers = [
                header
                for call in (*self._open.values(), *finished)
                if (header := call.header).state in states
                and conversation in (None, header.conversation)
                and (due_by is None or (header.due is not None and header.due <= due_by))
            ]
        headers.sort(key=lambda header: header.updated)
        return headers if limit is None else headers[max(len(headers) - limit, 0) :]

    async def post(self, posts: Sequence[Post], /) -> None:
        with _guard:
            for call_id, topic, number, data in posts:
                if call := self._find(call_id):
                    call.posts.setdefault(topic, {}).setdefault(number, data)

    async def fetch(self, topic: str, after: Mapping[str, int], /) -> list[Post]:
        with _guard:
            return [
                Post(id, topic, number, call.posts[topic][number])
                for id, seen in after.items()
                if (call := self._find(id))
                for number in sorted(it for it in call.posts.get(topic, ()) if it > seen)
            ]

    async def prune(self) -> None:
        now = time.time()
        with _guard:
            for id, call in list(self._finished.items()):
                if call.header.expires <= now and not call.header.live:
                    del self._finished[id]

    def _find(self, id: str) -> _Call | None:
        return self._open.get(id) or self._finished.get(id)

    def _put(self, call: _Call, header: CallHeader, lease: Lease | None) -> None:
        token = new_token() if lease is None else lease.token
        call.header = evolve(header, token=token, live=lease is not None)
        self._remove(header.id)
        (self._open if lease or header.state in OPEN_STATES else self._finished)[header.id] = call
        while len(self._finished) > self._max_finished:
            del self._finished[next(iter(self._finished))]

    def _remove(self, id: str) -> None:
        self._open.pop(id, None)
        self._finished.pop(id, None)

    def _apply(self, lease: Lease, change: Change) -> bool:
        with _guard:
            process = os.getpid()
            if any(self._locks.get((process, id)) != lease.token for id in change.holds):
                return False
            if change.call is not None:
                header = change.call.header
                call = self._find(header.id)
                if call.header.token != lease.token if call else header.token:
                    return False
                call = call or _Call(header)
                call.facts[change.start :] = change.call.facts
                if change.then == "delete":
                    self._remove(header.id)
                else:
                    self._put(call, header, lease if change.then == "keep" else None)
            for other in change.others:
                if not ((old := self._find(other.header.id)) and old.header.live):
                    self._put(_Call(other.header, list(other.facts)), other.header, None)
            self._change_turns(change)
            for id in change.unlock:
                if self._locks.get((process, id)) == lease.token:
                    del self._locks[process, id]
            held = self._find(change.release) if change.release else None
            if held and held.header.token == lease.token:
                self._put(held, held.header, None)
            return True

    def _change_turns(self, change: Change) -> None:
        for id, turn_id in change.drop:
            self._conversations.get(id, _Conversation()).turns.pop(turn_id, None)
        for id, turn in change.rewrite:
            if turn.id in (turns := self._conversations.get(id, _Conversation()).turns):
                turns[turn.id] = turn
        for id, turn in change.append:
            self._conversation(id).append([turn])

    def _forget_calls(self, conversation: str) -> None:
        for call in (*self._open.values(), *self._finished.values()):
            header = call.header
            if header.conversation != conversation or header.live:
                continue
            if header.state in ("running", "parked", "undoing"):
                header = evolve(header, conversation=None, expires=0, due=None)
                if not header.has_effects:
                    expires = time.time() + self.keep_results_for
                    header = evolve(header, state="undone", expires=expires)
            if header.state not in OPEN_STATES:
                call.facts, call.posts = [], {}
            self._put(call, header, None)
