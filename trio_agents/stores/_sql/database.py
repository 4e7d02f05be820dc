"""A store from its opening to its closing, in one process, and the leases that end with it."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar, get_args

import trio

from ..._per_run import PerRun
from ..._vocabulary.errors import ClaimLostError, StoreError
from .._protocol import OPEN_STATES, CallState, Change
from . import reads
from . import statements as sql
from .driver import Driver, Unavailable
from .packing import Packer
from .writer import RETRY_SECONDS, Writer
from .writes import Write

T = TypeVar("T")

READERS = 4
_CLOSE_SECONDS = 5.0
_PRUNE_SECONDS = 60.0


def pruning(driver: Driver) -> Write | None:
    """A write that forgets some of the finished calls that have expired, if there are any."""
    write = Write()
    states = [(it, time.time()) for it in get_args(CallState) if it not in OPEN_STATES]
    for header in reads.headers(driver, sql.HEADERS_EXPIRED, states):
        if not header.live:
            write.add(sql.PRUNE_CALL, header.id, header.token)
            write.empty_call(header.id, "")
    return write if write.rows else None


class Database:
    """It closes itself when `store` is collected. `holders` are the leases that hold anything."""

    def __init__(self, store: object, driver: Callable[[Callable[[], bool]], Driver]) -> None:
        self.holders: weakref.WeakSet[Tenure] = weakref.WeakSet()
        self.driver = driver(partial(bool, self.holders))
        self.process, self.is_ready, self.was_used = os.getpid(), False, False
        self._readers = PerRun(lambda: trio.CapacityLimiter(READERS))
        self._prune_at = time.monotonic() + _PRUNE_SECONDS
        self.writer = Writer(self.driver, self._on_idle)
        self._finalizer = weakref.finalize(store, self._close)

    def _on_idle(self) -> None:
        """A store that nobody uses leaves the database alone, as a rented one may then sleep."""
        if self.is_ready and self.was_used and time.monotonic() > self._prune_at:
            self._prune_at, self.was_used = time.monotonic() + _PRUNE_SECONDS, False
            self.driver.forget_dead_owners()
            if write := pruning(self.driver):
                self.writer.write_in_background(write, flush=False)
                self._prune_at, self.was_used = time.monotonic() + 0.2, True  # There may be more.

    async def read(self, work: Callable[[Driver], T], seconds: float, *, is_long: bool) -> T:
        """Run it in a thread, until the database can be reached. A long one is not cut short."""
        deadline, failure = trio.current_time() + seconds, None
        limiter = None if is_long else self._readers.get()
        with trio.move_on_at(math.inf if is_long else deadline):
            while trio.current_time() < deadline:
                if self.writer.closing:
                    raise StoreError("the store is closed")
                try:
                    return await trio.to_thread.run_sync(
                        work, self.driver, abandon_on_cancel=True, limiter=limiter
                    )
                except Unavailable as error:
                    failure = error
                await trio.sleep(RETRY_SECONDS)
        reason = failure or "the database does not answer"
        raise StoreError(f"the store could not be read in {seconds:g} s: {reason}") from failure

    def _close(self) -> None:
        if self.process == os.getpid():
            self.writer.close()
            if not threading.main_thread().is_alive():  # Python is exiting, and would not wait.
                self.writer.join(_CLOSE_SECONDS)

    async def aclose(self) -> None:
        if self.process == os.getpid():
            self._finalizer()
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self.writer.join, _CLOSE_SECONDS)


class Tenure:
    """What one lease has in a database, as far as this process knows."""

    def __init__(self, database: Database, token: str) -> None:
        self.database, self._token, self._packer = database, token, Packer()
        self.conversations: set[str] = set()
        self._calls: set[str] = set()
        self._took_over, self._under_way = False, 0

    def check(self) -> None:
        if self.database.process != os.getpid():
            raise ClaimLostError("the call belongs to the process that this one was forked from")
        if self.database.writer.closing:
            raise ClaimLostError("the store is closed")

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around a write. If that raises, the lease may hold anything until its next one."""
        self.database.holders.add(self)
        self.database.was_used = True
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
        if not (self._under_way or self.conversations or self._calls):
            self.database.holders.discard(self)

    def note_claim(self, id: str, *, is_new: bool, loaded: reads.Facts | None) -> None:
        large = {} if loaded is None else loaded.large
        self._calls.add(id)
        self._took_over |= not is_new
        self._packer.ids |= large
        self._packer.pinned[id] = {*large.values()}

    def write_of(self, change: Change) -> Write:
        write, may_use_values = Write(self._packer), self._took_over or bool(self._packer.ids)
        write.change(self._token, self.database.driver.owner, change, may_use_values=may_use_values)
        return write

    def note_change(self, change: Change) -> None:
        if change.call is not None:
            update = self._calls.add if change.then == "keep" else self._calls.discard
            update(change.call.header.id)
        self._calls.discard(change.release or "")
        self.conversations.difference_update(change.unlock)
