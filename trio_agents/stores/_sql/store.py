"""`DurableStore` on SQL."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, Unpack

import trio
from trio.lowlevel import checkpoint_if_cancelled

from ..._vocabulary.errors import ClaimLostError, StoreError, UsageError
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
from .driver import Driver, Row, Statement, Unavailable
from .packing import Packer
from .writer import RETRY_SECONDS, Writer
from .writes import Write, header_row

T = TypeVar("T")

READERS = 4
MAX_ID_BYTES = 1024
_CLOSE_SECONDS = 5.0
_PRUNE_SECONDS = 60.0
# Reading with the lock saves a call a trip to another thread, but holds up the other writes.
_TURNS_READ_WITH_LOCK = 64
_DECODED_ON_THE_LOOP = 65_536  # Characters, which take less than a millisecond.

_readers = trio.lowlevel.RunVar[trio.CapacityLimiter]("trio_agents.readers")


def check_id(value: str, what: str = "conversation's id") -> str:
    """Refuse on both databases what PostgreSQL cannot store or index."""
    encoded = value.encode(errors="replace") if isinstance(value, str) else b""
    if not 0 < len(encoded) <= MAX_ID_BYTES or b"\0" in encoded or encoded.decode() != value:
        raise UsageError(
            f"a {what} must be 1 to {MAX_ID_BYTES} bytes of valid text with no NUL, "
            f"not {value!r:.80}"
        )
    return value


def _prune(driver: Driver) -> Write | None:
    now, write = time.time(), Write()
    states = [(state, now) for state in ("committed", "undone", "nested", "rewindable")]
    for id, token in reads.query(driver, sql.HEADERS_EXPIRED, states):
        write.add(sql.PRUNE_CALL, id, token)
        write.empty_call(id, "")
    return write if write.rows else None


class _Database:
    """A store from its opening to its closing, in one process. Its leases end with it."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.process, self.is_ready = driver, os.getpid(), False
        self._prune_at = time.monotonic() + _PRUNE_SECONDS
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.writer = Writer(driver, self._on_idle)

    def _on_idle(self) -> None:
        if self.leases:
            self.driver.heartbeat()
        if self.is_ready and time.monotonic() > self._prune_at:
            self._prune_at = time.monotonic() + _PRUNE_SECONDS
            self.driver.forget_dead_owners()
            if write := _prune(self.driver):
                self.writer.write_in_background(write, flush=False)
                self._prune_at = time.monotonic() + 1  # There may be more.

    def close(self) -> None:
        if self.process == os.getpid():
            self.writer.close()
            if not threading.main_thread().is_alive():  # Python is exiting, and would not wait.
                self.writer.join(_CLOSE_SECONDS)


class _Tenure:
    """What is known of one lease."""

    def __init__(self, database: _Database) -> None:
        self.database, self.packer, self.took_over = database, Packer(), False


class SQLStore:
    """It opens on first use, from any Trio thread, and again after closing or a fork."""

    persistent = True

    def __init__(self, **options: Unpack[StoreOptions]) -> None:
        options = with_defaults(options)
        self._timeout = options["timeout"]
        self.resumable_for = options["resumable_for"]
        self.keep_results_for = options["keep_results_for"]
        self._guard = threading.Lock()
        self._current: _Database | None = None
        self._entries = 0
        self._tenures: weakref.WeakKeyDictionary[Lease, _Tenure] = weakref.WeakKeyDictionary()

    def _driver(self) -> Driver:
        raise NotImplementedError

    def _database(self) -> _Database:
        if (database := self._current) is not None and database.process == os.getpid():
            return database
        if database is not None:
            self._guard, self._current = threading.Lock(), None  # These are the parent's.
        with self._guard:
            if self._current is None:
                self._current = _Database(self._driver())
                weakref.finalize(self, self._current.close)
            return self._current

    def _tenure(self, lease: Lease) -> _Tenure:
        if (tenure := self._tenures.get(lease)) is None:
            tenure = self._tenures[lease] = _Tenure(self._database())
            tenure.database.leases.add(lease)
        if tenure.database.writer.closing:
            raise ClaimLostError("the store is closed")
        if tenure.database.process != os.getpid():
            raise ClaimLostError("the call belongs to the process that this one was forked from")
        return tenure

    async def _open(self) -> _Database:
        database = self._database()
        if not database.is_ready:
            await database.writer.write(Write(), self._timeout, flush=False)
            database.is_ready = True
        return database

    async def __aenter__(self) -> Self:
        self._entries += 1
        try:
            await self._open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._entries -= 1
        if not self._entries:
            await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. To other workers, this store's open calls are then dead."""
        database, self._current = self._current, None
        if database is not None and database.process == os.getpid():
            database.writer.close()
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(database.writer.join, _CLOSE_SECONDS)

    async def _read(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work(driver, *arguments)` in a thread, until the database can be reached."""
        database = await self._open()
        try:
            limiter = _readers.get()
        except LookupError:
            _readers.set(limiter := trio.CapacityLimiter(READERS))
        read, deadline = (
            partial(work, database.driver, *arguments),
            time.monotonic() + self._timeout,
        )
        while not database.writer.closing:
            try:
                return await trio.to_thread.run_sync(read, abandon_on_cancel=True, limiter=limiter)
            except Unavailable as error:
                if time.monotonic() > deadline:
                    raise StoreError(
                        f"the store could not be read in {self._timeout:g} s: {error}"
                    ) from error.__cause__
            await trio.sleep(RETRY_SECONDS)
        raise StoreError("the store is closed")

    async def _write(self, write: Write, *, flush: bool = True) -> list[Row]:
        await checkpoint_if_cancelled()
        return await self._database().writer.write(write, self._timeout, flush=flush)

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
            headers = await self._headers(sql.HEADERS_OF_CONVERSATION, [(id,)])
            write.forget_calls(headers, self.keep_results_for)
        await self._write(write)

    async def delete(self, conversation: str, /) -> None:
        await SQLStore.replace(self, conversation, [])

    async def history(self, conversation: str, /, last: int | None = None) -> History:
        last = reads.ALL_TURNS if last is None else last
        return await self._read(reads.read_history, check_id(conversation), last)

    async def lock(
        self, lease: Lease, conversation: str, /, last: int | None, take_from: str | None = None
    ) -> History | Holder:
        database, write, id = self._tenure(lease).database, Write(), check_id(conversation)
        last = reads.ALL_TURNS if last is None else last
        write.keys.add(("conversation", id))
        write.add(sql.LOCK, id, database.driver.owner, lease.token)
        if take_from is not None:
            write.add(sql.TAKE_LOCK, id, database.driver.owner, lease.token, take_from)
        write.add(sql.READ_TURNS, id, min(last, _TURNS_READ_WITH_LOCK), lease.token)
        # A lock need not be flushed: if the machine stops, so does its holder.
        rows = await self._write(write, flush=False)
        _, token, owner, count = rows[0][:4]
        if (token, owner) != (lease.token, database.driver.owner):
            return Holder(token, owner in await self._read(reads.live_owners, [owner]))
        if min(count, last) > _TURNS_READ_WITH_LOCK:
            return await self._read(reads.read_history, id, last)
        size = sum(len(row[-1] or "") for row in rows)
        if size < _DECODED_ON_THE_LOOP and reads.needs_no_query(rows, last):
            return reads.history(database.driver, rows, last)
        return await self._read(reads.history, rows, last)

    async def conversations(
        self, prefix: str = "", /, limit: int | None = None
    ) -> list[ConversationInfo]:
        between = [(prefix and check_id(prefix), prefix + "\U0010ffff")]
        rows = await self._read(reads.query, sql.conversations_between(limit), between)
        return [ConversationInfo(*row) for row in rows]

    async def set_title(self, conversation: str, title: str, /) -> None:
        write, text = Write(), mend_surrogates(title).replace("\0", "")
        write.keys.add(("conversation", check_id(conversation)))
        write.add(sql.SET_TITLE, conversation, text, time.time())
        await self._write(write)

    # Calls.

    async def claim(self, lease: Lease, header: CallHeader, /) -> bool:
        tenure, write, id = self._tenure(lease), Write(), check_id(header.id, "call_id")
        owner = tenure.database.driver.owner
        write.keys.add(("call", id))
        if header.token:
            tenure.took_over = True
            write.add(sql.CLAIM, id, owner, lease.token, header.token, header.updated, header.state)
        else:
            if header.conversation is not None:
                check_id(header.conversation)
            write.add(sql.CLAIM_NEW, *header_row(header, lease.token, owner))
        write.add(sql.READ_HEADERS, id)
        # Nothing is done under a claim before a later write, which flushes this one too.
        return any(row[-2] == lease.token for row in await self._write(write, flush=False))

    def _write_of(self, lease: Lease, change: Change) -> tuple[Writer, Write]:
        tenure = self._tenure(lease)
        database, write = tenure.database, Write(tenure.packer)
        may_use_values = tenure.took_over or bool(tenure.packer.stored)
        write.change(lease, database.driver.owner, change, may_use_values=may_use_values)
        return database.writer, write

    async def write(self, lease: Lease, change: Change, /, seconds: float) -> None:
        writer, write = self._write_of(lease, change)
        await writer.write(write, seconds, flush=True)

    async def write_later(self, lease: Lease, change: Change, /) -> None:
        try:
            writer, write = self._write_of(lease, change)
        except (ClaimLostError, UsageError):
            return
        writer.write_in_background(write, flush=change.call is not None)

    async def load(self, call_ids: Sequence[str], /) -> list[StoredCall]:
        ids = [check_id(id, "call_id") for id in call_ids]
        return await self._read(reads.calls, ids) if ids else []

    async def _headers(self, statement: Statement, rows: Sequence[Row]) -> list[CallHeader]:
        return await self._read(lambda it: reads.headers(it, reads.query(it, statement, rows)))

    async def calls(
        self,
        states: Collection[CallState],
        /,
        *,
        conversation: str | None = None,
        due_by: float | None = None,
        limit: int | None = None,
    ) -> list[CallHeader]:
        if conversation is not None:
            found = await self._headers(sql.HEADERS_OF_CONVERSATION, [(check_id(conversation),)])
        elif due_by is not None:
            found = await self._headers(sql.HEADERS_DUE, [(it, due_by) for it in states])
        else:
            found = await self._headers(sql.headers_in_state(limit), [(it,) for it in states])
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
        while write := await self._read(_prune):
            await self._write(write, flush=False)
