"""One thread makes all of a store's writes, so those that wait together share a transaction."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from ..._vocabulary.errors import ClaimLostError, CommitUnknownError, StoreError
from ..._vocabulary.listening import logger
from .driver import Driver, Refused, Row, Statement, Unavailable
from .writes import Write

RETRY_SECONDS = 0.05
_MAX_BATCH = 512
_IDLE_SECONDS = 0.5
# What a try that is under way gets to end, once its time is up.
_LAST_TRY_SECONDS = 2.0


class _Job:
    """One with no `token` has nobody waiting for it, and is tried until it lands or is refused."""

    def __init__(self, write: Write, flush: bool, token: trio.lowlevel.TrioToken | None) -> None:
        self.write, self.flush, self.token = write, flush, token
        self.wanted = True
        self.retry_at = 0.0
        self.done = trio.Event()
        self.rows: list[Row] = []
        self.error: Exception | None = None


def _wake(events: list[trio.Event]) -> None:
    for event in events:
        event.set()


class Writer:
    """Any number of Trio threads may use it. `on_idle` is called in its thread now and then."""

    def __init__(self, driver: Driver, on_idle: Callable[[], None]) -> None:
        self.closing = False
        self._driver, self._on_idle = driver, on_idle
        self._changed = threading.Condition(threading.RLock())
        self._queue: dict[_Job, None] = {}
        self._last_error: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="trio_agents store", daemon=True)
        self._thread.start()

    def _put(self, job: _Job) -> None:
        with self._changed:
            if self.closing:
                raise StoreError("the store is closed")
            self._queue[job] = None
            self._changed.notify()

    def write_in_background(self, write: Write, *, flush: bool) -> None:
        """A closed store holds nothing, so it has nothing left to write."""
        with suppress(StoreError):
            self._put(_Job(write, flush, None))

    @trio.lowlevel.enable_ki_protection
    async def write(self, write: Write, seconds: float, *, flush: bool) -> list[Row]:
        """Gives the rows of its query. If this raises, `Cancelled` included, nothing was written.

        The exception to that is `CommitUnknownError`. It is not a checkpoint once the write lands.
        """
        self._put(job := _Job(write, flush, trio.lowlevel.current_trio_token()))
        try:
            with trio.move_on_after(seconds):
                await job.done.wait()
        except BaseException as error:
            landed = await self._give_up(job, seconds)
            if not landed or not isinstance(error, trio.Cancelled):
                raise
        if not job.done.is_set() and not await self._give_up(job, _LAST_TRY_SECONDS):
            reason = job.error or self._last_error or "it is busy"
            raise StoreError(f"the store did not take a write in {seconds:g} s: {reason}")
        if job.error is not None:
            raise job.error
        return job.rows

    async def _give_up(self, job: _Job, patience: float) -> bool:
        """Whether the write landed after all."""
        with self._changed:
            job.wanted = False
            if job in self._queue:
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

    def _next_batch(self) -> list[_Job]:
        """Called with the lock held. Writes to one call or conversation stay in order."""
        batch: list[_Job] = []
        taken: set[object] = set()
        now = time.monotonic()
        for job in self._queue:
            if taken.isdisjoint(job.write.keys) and (job.retry_at <= now or self.closing):
                batch.append(job)
                if len(batch) == _MAX_BATCH:
                    break
            taken |= job.write.keys
        for job in batch:
            del self._queue[job]
        return batch

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not (batch := self._next_batch()):
                    if self.closing:
                        break
                    self._changed.wait(_IDLE_SECONDS)
                    batch = self._next_batch()
            if batch:
                self._attempt(batch)
            del batch  # A large write must not stay in memory while the thread waits.
            if not self.closing:
                with suppress(StoreError):
                    self._on_idle()
        self._driver.close()

    def _attempt(self, batch: list[_Job]) -> None:
        merged: defaultdict[Statement, list[Any]] = defaultdict(list)
        for job in batch:
            for statement, rows in job.write.rows.items():
                merged[statement] += rows
        work = sorted(merged.items(), key=lambda item: item[0].order)
        try:
            results = self._driver.transact(
                work, any(job.flush for job in batch), lambda: self.closing
            )
        except (Unavailable, CommitUnknownError) as error:
            self._fail(batch, error)
            time.sleep(RETRY_SECONDS)
        except Exception as error:
            if len(batch) == 1:
                return self._fail(batch, error)
            # One write that is refused or too large must not fail its neighbours.
            self._attempt(batch[: len(batch) // 2])
            self._attempt(batch[len(batch) // 2 :])
        else:
            self._last_error = None
            answers: defaultdict[tuple[Statement, object], list[Row]] = defaultdict(list)
            for (statement, _), found in zip(work, results, strict=True):
                for row in found:
                    answers[statement, row[0]].append(row)
            for job in batch:
                job.write.packer.stored |= job.write.values
                for statement, rows in job.write.rows.items():
                    job.rows += answers.get((statement, rows[0][0]), ())
            self._tell(batch)

    def _fail(self, batch: list[_Job], error: Exception) -> None:
        if isinstance(error, Refused):
            error = ClaimLostError(
                "another worker took this one for dead, and has taken over the call or its "
                "conversation"
            )
        self._last_error, passing = error, isinstance(error, Unavailable)
        again: dict[_Job, None] = {}
        with self._changed:
            for job in batch:
                in_background = job.token is None and not isinstance(error, ClaimLostError)
                if not self.closing and job.wanted and (passing or in_background):
                    job.retry_at = 0.0 if passing else time.monotonic() + _IDLE_SECONDS
                    again[job] = None
                    continue
                if in_background and job.flush:
                    logger.error("the store closed before a call was recorded as ended: %s", error)
                # Each caller gets an exception of its own to raise.
                job.error = type(error)(*error.args) if isinstance(error, StoreError) else error
                job.error.__cause__ = error.__cause__
            self._queue = again | self._queue
        self._tell([job for job in batch if job not in again])

    def _tell(self, batch: list[_Job]) -> None:
        events = defaultdict(list)
        for job in batch:
            if job.token is not None:
                events[job.token].append(job.done)
        for token, waiting in events.items():
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(_wake, waiting)
