"""`DurableStore` on SQL."""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack

from trio.lowlevel import checkpoint_if_cancelled

from ..._vocabulary.errors import ClaimLostError, UsageError
from ..._vocabulary.json import dumps, loads, mend_surrogates
from ..._vocabulary.messages import Message
from .._options import StoreOptions, with_defaults
from .._protocol import (
    CallHeader,
    CallState,
    Change,
    ConversationInfo,
    History,
    Holder,
    Lease,
    Post,
    StoredCall,
    split_into_turns,
)
from . import reads
from . import statements as sql
from .database import Database, Tenure, pruning
from .driver import Driver, Row
from .packing import NEVER
from .writes import Write, header_row

T = TypeVar("T")

MAX_ID_BYTES = 1024
# Reading with the lock saves a call a trip to another thread, but holds up the other writes.
_TURNS_READ_WITH_LOCK = 64
_DECODED_ON_THE_LOOP = 65_536  # Characters, which take less than a millisecond.

# For opening and closing, which any Trio thread may do.
_guard = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guard._at_fork_reinit)  # type: ignore[attr-defined]


def _is_storable(value: str) -> bool:
    return isinstance(value, str) and "\0" not in value and mend_surrogates(value) == value


def check_id(value: str, what: str = "conversation's id") -> str:
    """Refuse on both databases what PostgreSQL cannot store or index."""
    if not (_is_storable(value) and 0 < len(value.encode()) <= MAX_ID_BYTES):
        raise UsageError(
            f"a {what} must be 1 to {MAX_ID_BYTES} bytes of valid text with no NUL, "
            f"not {value!r:.80}"
        )
    return value


def _at_most(limit: int | None) -> int:
    return reads.ALL if limit is None else max(min(limit, reads.ALL), 0)


def _version(header: CallHeader) -> object:
    return header.id, header.token, header.updated


class SQLStore:
    """It opens on first use, from any Trio thread, and again after closing or a fork."""

    persistent = True
    leases_expire: bool

    def __init__(self, **options: Unpack[StoreOptions]) -> None:
        options = with_defaults(options)
        self._timeout = options["timeout"]
        self.resumable_for = options["resumable_for"]
        self.keep_results_for = options["keep_results_for"]
        self._current: Database | None = None
        self._entries = Counter[int]()  # By process, as a forked child is in none of the blocks.
        self._tenures: weakref.WeakKeyDictionary[Lease, Tenure] = weakref.WeakKeyDictionary()
        # So that a worker which takes a call over does not store its values again.
        self._loaded = weakref.WeakValueDictionary[object, reads.Facts]()

    def _driver(self, holds_something: Callable[[], bool]) -> Driver:
        raise NotImplementedError

    def _database(self) -> Database:
        if (database := self._current) is not None and database.process == os.getpid():
            return database
        with _guard:
            if self._current is database or self._current is None:
                self._current = Database(self, self._driver)
            return self._current

    def _tenure(self, lease: Lease) -> Tenure:
        if (tenure := self._tenures.get(lease)) is None:
            tenure = self._tenures[lease] = Tenure(self._database(), lease.token)
        tenure.check()
        return tenure

    async def _open(self) -> Database:
        database = self._database()
        if not database.is_ready:
            await database.writer.open(self._timeout)
            database.is_ready = True
        return database

    async def __aenter__(self) -> Self:
        with _guard:
            self._entries[os.getpid()] += 1
        try:
            await self._open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        with _guard:
            self._entries[os.getpid()] -= 1
            database = None if self._entries[os.getpid()] else self._detach()
        if database is not None:
            await database.aclose()

    async def aclose(self) -> None:
        """Close the connections. To other workers, this store's open calls are then dead."""
        if (database := self._detach()) is not None:
            await database.aclose()

    def _detach(self) -> Database | None:
        with _guard:
            database, self._current = self._current, None
            return database

    async def _read(self, work: Callable[..., T], *arguments: Any, is_long: bool = False) -> T:
        """Run `work(driver, *arguments)` in a thread."""
        database = await self._open()
        return await database.read(lambda it: work(it, *arguments), self._timeout, is_long=is_long)

    async def _write(self, write: Write, *, flush: bool = True) -> list[Row]:
        await checkpoint_if_cancelled()
        (database := await self._open()).was_used = True
        return await database.writer.write(write, self._timeout, flush=flush)

    # Conversations.

    async def read(self, conversation: str, /) -> list[Message]:
        history = await SQLStore.history(self, conversation)
        return [message for turn in history.turns for message in turn.messages]

    async def add(self, conversation: str, messages: Sequence[Message], /) -> None:
        write, id = Write(), check_id(conversation)
        write.append_turns([(id, turn) for turn in split_into_turns(list(messages))])
        await self._write(write)

    async def replace(self, conversation: str, messages: Sequence[Message], /) -> None:
        write, id = Write(), check_id(conversation)
        write.clear_conversation(id, keep_title=bool(messages))
        write.append_turns([(id, turn) for turn in split_into_turns(list(messages))])
        if not messages:
            headers = await self._read(reads.headers, sql.HEADERS_OF_CONVERSATION, [(id,)])
            write.forget_calls(headers, self.keep_results_for)
        await self._write(write)

    async def delete(self, conversation: str, /) -> None:
        await SQLStore.replace(self, conversation, [])

    async def history(self, conversation: str, /, last: int | None = None) -> History:
        return await self._read(reads.read_history, check_id(conversation), _at_most(last))

    async def lock(
        self, lease: Lease, conversation: str, /, last: int | None, take_from: str | None = None
    ) -> History | Holder:
        tenure, write, id, last = (
            self._tenure(lease),
            Write(),
            check_id(conversation),
            _at_most(last),
        )
        if id in tenure.conversations:
            return Holder(lease.token, True)
        ours = tenure.database.driver.owner
        write.keys.add(("conversation", id))
        write.add(sql.LOCK, id, ours, lease.token)
        if take_from is not None:
            write.add(sql.TAKE_LOCK, id, ours, lease.token, take_from)
        write.add(sql.READ_TURNS, id, min(last, _TURNS_READ_WITH_LOCK), lease.token)
        with tenure.changing():
            # A lock need not be flushed: the commit shows whether it is still held.
            while not (rows := await self._write(write, flush=False)) or rows[0][1] is None:
                pass  # Its holder let go between our statements.
            _, token, owner, count = rows[0][:4]
            if (token, owner) == (lease.token, ours):
                tenure.conversations.add(id)
        if id not in tenure.conversations:
            return Holder(token, owner in await self._read(reads.live_owners, [owner]))
        if min(count, last) > _TURNS_READ_WITH_LOCK or any(row[-2] for row in rows):
            return await self._read(reads.read_history, id, last)
        if sum(len(row[-1] or "") for row in rows) < _DECODED_ON_THE_LOOP:
            return reads.history(rows, last, {})
        return await self._read(lambda _: reads.history(rows, last, {}))

    async def conversations(
        self, prefix: str = "", /, limit: int | None = None
    ) -> list[ConversationInfo]:
        between = [(prefix and check_id(prefix), prefix + "\U0010ffff", _at_most(limit))]
        rows = await self._read(reads.query, sql.CONVERSATIONS, between)
        return [ConversationInfo(*row) for row in rows]

    async def set_title(self, conversation: str, title: str, /) -> None:
        write, text = Write(), mend_surrogates(title).replace("\0", "")
        write.keys.add(("conversation", check_id(conversation)))
        write.add(sql.SET_TITLE, conversation, text, time.time())
        await self._write(write)

    # Calls.

    async def claim(self, lease: Lease, header: CallHeader, /) -> bool:
        tenure, write, id = self._tenure(lease), Write(), header.id
        owner = tenure.database.driver.owner
        write.keys.add(("call", id))
        if header.token:
            write.add(sql.CLAIM, id, owner, lease.token, header.token, header.updated, header.state)
        else:
            check_id(id, "call_id")
            if header.conversation is not None:
                check_id(header.conversation)
            write.add(sql.CLAIM_NEW, *header_row(header, lease.token, owner))
        write.add(sql.READ_HEADERS, id)
        # Nothing is done under a claim before a later write, which flushes this one too.
        with tenure.changing():
            claimed = any(row[-2] == lease.token for row in await self._write(write, flush=False))
            if claimed:
                loaded = self._loaded.get(_version(header))
                tenure.note_claim(id, is_new=not header.token, loaded=loaded)
        return claimed

    async def write(self, lease: Lease, change: Change, /, seconds: float) -> None:
        with (tenure := self._tenure(lease)).changing():
            await tenure.database.writer.write(tenure.write_of(change), seconds, flush=True)
            tenure.note_change(change)

    async def write_later(self, lease: Lease, change: Change, /) -> None:
        # A release that a crash of the server lost would hold for as long as this worker lives.
        flush = self.leases_expire or change.call is not None
        with suppress(ClaimLostError), (tenure := self._tenure(lease)).changing():
            tenure.database.writer.write_in_background(tenure.write_of(change), flush=flush)
            tenure.note_change(change)

    async def load(self, call_ids: Sequence[str], /) -> list[StoredCall]:
        ids = [id for id in call_ids if _is_storable(id)]
        found = await self._read(reads.calls, ids) if ids else []
        self._loaded.update({_version(it): facts for it, facts in found if facts.large})
        return [StoredCall(*call) for call in found]

    async def calls(
        self,
        states: Collection[CallState],
        /,
        *,
        conversation: str | None = None,
        due_by: float | None = None,
        limit: int | None = None,
    ) -> list[CallHeader]:
        rows: list[Row]
        if conversation is not None:
            statement, rows = sql.HEADERS_OF_CONVERSATION, [(check_id(conversation),)]
        elif due_by is not None:
            statement, rows = sql.HEADERS_DUE, [(min(due_by, NEVER),)]
        else:
            statement, rows = sql.HEADERS_IN_STATE, [(it, _at_most(limit)) for it in {*states}]
        found = await self._read(reads.headers, statement, rows)
        found = [it for it in found if it.state in states]
        if due_by is not None:
            found = [it for it in found if it.due is not None and it.due <= due_by]
        found.sort(key=lambda header: header.updated)
        return found if limit is None else found[max(len(found) - limit, 0) :]

    async def post(self, posts: Sequence[Post], /) -> None:
        write = Write()
        for call_id, topic, number, data in posts:
            write.add(sql.ADD_POST, call_id, topic, number, dumps(data).decode())
        await self._write(write, flush=False)

    async def fetch(self, topic: str, after: Mapping[str, int], /) -> list[Post]:
        wanted = [(id, topic, seen) for id, seen in after.items()]
        rows = sorted(map(tuple, await self._read(reads.query, sql.READ_POSTS, wanted)))
        return [Post(id, topic, number, loads(data)) for id, number, data in rows]

    async def prune(self) -> None:
        while write := await self._read(pruning):
            await self._write(write, flush=False)
