"""One thread makes all of a store's writes, so those that wait together share a transaction."""

import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import trio

from ..._vocabulary.errors import ClaimLostError, CommitUnknownError, StoreError
from ..._vocabulary.listening import logger
from .driver import Driver, Refused, Row, Statement, Unavailable
from .writes import Write, merged

RETRY_SECONDS = 0.05
_MAX_BATCH = 512
_IDLE_SECONDS = 0.5
# Writes that failed together come back at random times, so that one locked row stops only its own.
_SPREAD_SECONDS = 0.3
# What a try that is under way gets to end, once its time is up.
_LAST_TRY_SECONDS = 2.0

_jitter = random.SystemRandom().uniform  # It leaves the program's own seed alone.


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

    async def open(self, seconds: float) -> None:
        """Wait for the tables. A migration may outlast `seconds`, or a large one never ends."""
        self._put(job := _Job(Write(), False, trio.lowlevel.current_trio_token()))
        try:
            while not job.done.is_set():
                with trio.move_on_after(seconds):
                    await job.done.wait()
                if not (job.done.is_set() or self._driver.is_migrating):
                    reason = self._last_error or "the database does not answer"
                    raise StoreError(f"the store could not be opened in {seconds:g} s: {reason}")
        finally:
            self._withdraw(job)
        if job.error is not None:
            raise job.error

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

    def _withdraw(self, job: _Job) -> bool:
        """Whether it was still waiting for the thread."""
        with self._changed:
            job.wanted = False
            return self._queue.pop(job, False) is None

    async def _give_up(self, job: _Job, patience: float) -> bool:
        """Whether the write landed after all."""
        if self._withdraw(job):
            return False
        with trio.move_on_after(patience, shield=True):
            await job.done.wait()
            return job.error is None
        reason = self._last_error or "the database does not answer"
        raise CommitUnknownError(f"a write may or may not have landed: {reason}")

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
        for seen, job in enumerate(self._queue):
            if batch and seen >= _MAX_BATCH:
                break
            if taken.isdisjoint(job.write.keys) and (job.retry_at <= now or self.closing):
                batch.append(job)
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
                    self._changed.wait(RETRY_SECONDS if self._queue else _IDLE_SECONDS)
                    batch = self._next_batch()
            if batch:
                self._attempt(batch)
            del batch  # A large write must not stay in memory while the thread waits.
            if not self.closing:
                with suppress(StoreError):
                    self._on_idle()
        self._driver.close()

    def _keep_trying(self, error: Exception) -> bool:
        self._last_error = error
        return not self.closing

    def _attempt(self, batch: list[_Job]) -> None:
        try:
            work = merged(job.write for job in batch)
            flush = any(job.flush for job in batch)
            results = self._driver.transact(work, flush, self._keep_trying)
        except (Unavailable, CommitUnknownError) as error:
            self._fail(batch, error)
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
                job.write.on_landed()
                for statement, rows in job.write.rows.items():
                    if statement.is_query:
                        job.rows += answers.get((statement, rows[0][0]), ())
            self._tell(batch)

    def _fail(self, batch: list[_Job], error: Exception) -> None:
        if isinstance(error, Refused):
            error = ClaimLostError(
                "this worker has lost the call or its conversation: another took it for dead, or "
                "the database crashed"
            )
        self._last_error, passing = error, isinstance(error, Unavailable)
        again: dict[_Job, None] = {}
        with self._changed:
            for job in batch:
                in_background = job.token is None and not isinstance(error, ClaimLostError)
                if not self.closing and job.wanted and (passing or in_background):
                    pause = _jitter(0, _SPREAD_SECONDS) if passing else _IDLE_SECONDS
                    job.retry_at = time.monotonic() + pause
                    again[job] = None
                    continue
                if in_background and job.flush:
                    logger.error("the store closed before a call's end was recorded: %s", error)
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
