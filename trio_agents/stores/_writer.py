"""One thread makes all of a store's writes, so those that wait together share a flush.

Where writes come one at a time and the database is across a socket, the two hand-overs between
threads would cost more than the write. Then the thread lends the connection to the caller's task.
"""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from typing import Any

import trio

from .._vocabulary.errors import CommitUnknownError, StoreError
from .._vocabulary.listening import logger
from ._driver import Driver, Remote, Unavailable
from ._tables import Write, place_in_batch, works_of

_MAX_BATCH = 512
_IDLE_SECONDS = 0.5
RETRY_SECONDS = 0.05
# What a try that is under way gets to end, once its time is up.
_LAST_TRY_SECONDS = 2.0


class _Job:
    def __init__(self, write: Write, flush: bool, owed: bool) -> None:
        self.write, self.flush, self.owed = write, flush, owed
        self.retry = True
        self.token: trio.lowlevel.TrioToken | None = None
        self.done = trio.Event()
        self.result: Any = None
        self.error: Exception | None = None


def _wake(events: list[trio.Event]) -> None:
    for event in events:
        event.set()


class Writer:
    """Any number of Trio threads may use it. A write that is `owed` is tried until it lands."""

    def __init__(self, driver: Driver) -> None:
        self.closing = False
        self._driver = driver
        self._changed = threading.Condition(threading.RLock())
        self._queue: dict[_Job, None] = {}
        self._debts: list[_Job] = []
        self._trouble: Exception | None = None
        self._remote = driver if isinstance(driver, Remote) else None
        self._may_lend = self._lent = False
        self._begun: _Job | None = None  # By a task, which has left the rest to the thread.
        self._thread = threading.Thread(target=self._serve, name="trio_agents store", daemon=True)
        self._thread.start()

    @property
    def has_debts(self) -> bool:
        return bool(self._debts) or self._trouble is not None

    def _put(self, job: _Job) -> Remote | None:
        """Queue it, or else lend the driver to its task."""
        with self._changed:
            if self.closing:
                raise StoreError("the store is closed")
            if self._remote and job.token and self._may_lend and not (self._lent or self._queue):
                self._lent = True
                return self._remote
            self._queue[job] = None
            self._changed.notify()
            return None

    async def _write_here(self, job: _Job, remote: Remote) -> None:
        """It never blocks. Unless a whole, good reply comes, the thread takes it from there."""
        try:
            works = works_of([job.write])
            if (socket := remote.send(works, job.flush)) is not None:
                await trio.lowlevel.wait_readable(socket)
                if remote.has_reply():
                    [job.result] = self._driver.transact(works, job.flush, lambda: self.closing)
                    job.done.set()
        finally:
            with self._changed:
                self._lent, self._begun = False, None if job.done.is_set() else job
                if self._begun or self._queue or self.closing:
                    self._may_lend = False
                    self._changed.notify()

    def owe(self, write: Write) -> None:
        """Have it written without waiting. A closed store holds no claim, so it owes nothing."""
        with suppress(StoreError):
            self._put(_Job(write, flush=False, owed=True))

    @trio.lowlevel.enable_ki_protection
    async def write(
        self,
        write: Write,
        seconds: float,
        *,
        flush: bool = True,
        owed: bool = False,
        shield: bool = False,
    ) -> Any:
        """If this raises, `Cancelled` included, nothing was written so far.

        The exception to that is `CommitUnknownError`. It is not a checkpoint once the write lands.
        """
        job = _Job(write, flush, owed)
        job.token = trio.lowlevel.current_trio_token()
        lent = self._put(job)
        try:
            with trio.move_on_after(seconds, shield=shield):
                if lent:
                    await self._write_here(job, lent)
                if not (lent and job.done.is_set()):
                    await job.done.wait()
        except BaseException as error:
            landed = await self._give_up(job, seconds)
            if not landed or not isinstance(error, trio.Cancelled):
                raise
        if not job.done.is_set() and not await self._give_up(job, _LAST_TRY_SECONDS):
            reason = job.error or self._trouble or "it is busy"
            raise StoreError(f"the store did not take a write in {seconds:g} s: {reason}")
        if job.error is not None:
            raise job.error
        return job.result

    async def _give_up(self, job: _Job, patience: float) -> bool:
        """Whether the write landed after all."""
        with self._changed:
            job.retry = False
            if job in self._queue:
                if not job.owed:
                    del self._queue[job]
                return False
        with trio.move_on_after(patience, shield=True):
            await job.done.wait()
            return job.error is None
        raise CommitUnknownError("the database fell silent during a write, which may have landed")

    def close(self) -> None:
        """Give what waits one more try, and end the thread."""
        with self._changed:
            self.closing = True
            self._changed.notify()

    def join(self, seconds: float) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)

    def _next_batch(self, may_lend: bool) -> list[_Job]:
        """Called with the lock held. It gives none if there has been nothing to do for a while."""
        if not self._queue and not self.closing:
            self._may_lend = may_lend
            self._changed.wait(_IDLE_SECONDS)
        while self._lent:
            self._changed.wait(_IDLE_SECONDS)
        self._may_lend = False
        if (begun := self._begun) is not None:
            self._begun = None
            return [begun]
        batch = list(islice(self._queue, _MAX_BATCH))
        for job in batch:
            del self._queue[job]
        return batch

    def _serve(self) -> None:
        pay_at, crowded = 0.0, False
        while True:
            with self._changed:
                batch = self._next_batch(may_lend=not (crowded or self.has_debts))
                last = self.closing and not self._queue
            if self._debts and (last or time.monotonic() > pay_at):
                debts, self._debts = self._debts, []
                self._attempt(debts)
                pay_at = time.monotonic() + _IDLE_SECONDS
            if batch:
                self._attempt(batch)
            elif not last:
                with suppress(StoreError):
                    self._driver.tend()
            if last:
                break
            crowded = len(batch) > 1
            del batch  # A large write must not stay in memory while the thread waits.
        if lost := sum(job.flush for job in self._debts):
            logger.error("the store closed before %d calls were recorded as ended", lost)
        self._driver.close()

    def _attempt(self, batch: list[_Job]) -> None:
        batch.sort(key=lambda job: place_in_batch(job.write))
        works = works_of([job.write for job in batch])
        flush = any(job.flush for job in batch)
        try:
            results = self._driver.transact(works, flush, lambda: self.closing)
        except Exception as error:
            self._trouble = error
            if isinstance(error, Unavailable):
                self._fail(self._put_back(batch), error)
                time.sleep(RETRY_SECONDS)
            elif len(batch) > 1 and not isinstance(error, CommitUnknownError):
                for job in batch:  # One write that is too large must not fail its neighbours.
                    self._attempt([job])
            else:
                self._fail(batch, error)
        else:
            self._trouble = None
            for job, result in zip(batch, results, strict=True):
                job.result = result
            self._tell(batch)

    def _put_back(self, batch: list[_Job]) -> list[_Job]:
        """Queue the jobs that someone still waits for, and give the others."""
        with self._changed:
            again = dict.fromkeys(job for job in batch if job.retry and not self.closing)
            self._queue = again | self._queue
        return [job for job in batch if job not in again]

    def _fail(self, batch: list[_Job], error: Exception) -> None:
        for job in batch:
            # Each caller gets an exception of its own to raise.
            job.error = type(error)(*error.args) if isinstance(error, StoreError) else error
            job.error.__cause__ = error.__cause__
            if job.owed:
                self._debts.append(_Job(job.write, job.flush, owed=True))
        self._tell(batch)

    def _tell(self, batch: list[_Job]) -> None:
        events = defaultdict(list)
        for job in batch:
            if job.token is not None:
                events[job.token].append(job.done)
        for token, waiting in events.items():
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(_wake, waiting)
