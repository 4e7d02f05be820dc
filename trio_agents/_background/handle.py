"""A background call, from any worker."""

import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Generic, Self, TypeVar

import trio
from attrs import define, evolve

from .._ledger import details, facts
from .._ledger.storing import converter_for
from .._runtime import answers, interventions, opening, results
from .._runtime.lookup import Lending, Lookup
from .._runtime.outcome import attach_outcome, outcome_of
from .._runtime.recovery import Recovery, still_unsettled, unsettled_effects
from .._runtime.stored import Found, add_to_waiting
from .._tools.approval import Decisions
from .._vocabulary import errors
from .._vocabulary.events import Event, FinalResponse, PartialResponse, ToolCompensated
from .._vocabulary.listening import Observer
from .._vocabulary.messages import Prompt, UserMessage
from .._vocabulary.results import Invocation, Outcome, Result
from ..stores._protocol import Post
from .feed import Feed, LifeBegan, LifeEnded
from .job import COMMANDS, Job
from .worker import TICK_SECONDS, Worker

T = TypeVar("T", covariant=True)

# A worker that dies posts no end, so the record of a silent call is looked at this often.
_SILENT_SECONDS = 1.0
_BATCH = 256


@define
class _End:
    """How a call has ended, or that it waits for a decision. `undone` has what was undone."""

    result: Result[Any] | None
    error: BaseException | None
    outcome: Outcome | None = None
    undone: Sequence[ToolCompensated] = ()


class CallHandle(Generic[T]):
    """The call commits when its work ends, whoever is reading. `id` is its `call_id`.

    It can be used for as long as its runner is open.
    """

    def __init__(self, worker: Worker, id: str, job: Job | None = None) -> None:
        self.id, self._worker, self._store, self._job = id, worker, worker.store, job
        self._look_at = math.inf

    def __repr__(self) -> str:
        return f"<CallHandle {self.id}>"

    async def result(self) -> Result[T]:
        """Wait, and give the call's result or raise its error. Cancelling stops only the wait.

        It raises `CallParkedError` while the call waits for a decision, and `CallStoppedError` if
        it was stopped. Only the worker on which a call failed has its very exception.
        """
        await trio.lowlevel.checkpoint()
        with self._worker.feed(self.id) as feed:
            while (end := await self._end_or_wait(feed)) is None:
                pass
        if end.error is not None or end.result is None:
            error = end.error or errors.CallStoppedError(f"call {self.id!r} was stopped and undone")
            if end.outcome is not None:
                attach_outcome(error, end.outcome)
            raise error
        return end.result

    @asynccontextmanager
    async def events(self, after: int = 0) -> AsyncIterator["CallEvents[T]"]:
        """Pairs of a number and an event: those after the number `after`, and then live ones.

        The iteration ends as a stream's does, and leaving the block changes nothing. Numbers rise,
        with gaps. Old text may come joined, and old thinking and progress may be left out.
        """
        with self._worker.feed(self.id) as feed:
            if not self._worker.runs(self.id):
                await self._worker.catch_up([self.id])
            yield CallEvents(self, feed, after)

    async def stop(self, *, by: str | None = None) -> bool:
        """Stop the call, and wait until it is undone. Gives `False` if it had committed.

        If not all could be undone, this raises `CompensationError`.
        """
        worker, asked = self._worker, False
        with trio.move_on_after(worker.agent.limits.wait_timeout):
            while True:
                if (job := worker.jobs.get(self.id)) is not None:
                    self._job = job
                    job.stop(by)
                    await job.over.wait()
                found = await self._load()
                if not found.header.live:
                    record = await interventions.abandon(worker.agent, self.id, worker.lending, by)
                    if feed := worker.feeds.get(self.id):
                        feed.wake()
                    if record is not None and record.state in ("dead", "unsettled"):
                        raise (await self._load()).explained(still_unsettled(record))
                    return record is None or record.state == "undone"
                if not asked and found.ledger.calls:
                    asked = bool(await self._command(found, {"by": by}))
                await trio.sleep(TICK_SECONDS)
        raise errors.BusyError(f"call {self.id!r} has not stopped in time")

    async def send(self, prompt: Prompt) -> None:
        """Queue a message for the model's next request, as `EventStream.send` does."""
        message = prompt if isinstance(prompt, UserMessage) else UserMessage(prompt)
        worker, number = self._worker, 0
        with trio.move_on_after(worker.agent.limits.wait_timeout):
            if (job := worker.jobs.get(self.id)) is not None:
                try:
                    return await job.send(message)
                except errors.CallStoppedError:
                    await job.over.wait()  # It may be parking.
            is_checked = False
            while True:
                found = await self._load()
                sent = [it.id for it in found.ledger.facts if type(it) is facts.Steered]
                if str(number) in sent:
                    return
                waits = found.state in ("parked", "resumable")
                if not waits and (found.state != "running" or found.header.state == "undoing"):
                    raise errors.CallStoppedError("it is too late to send a message into this call")
                if found.ledger.calls and not is_checked:  # Before it goes into the store.
                    message, is_checked = await self._checked(found, message), True
                if waits:
                    steered = facts.Steered((), message, str(number or ""))
                    if await add_to_waiting(self._store, found, steered):
                        return
                elif is_checked and not number:
                    data = converter_for(UserMessage).dump(message)
                    number = await self._command(found, {"message": data})
                await trio.sleep(TICK_SECONDS)
        raise errors.BusyError(f"call {self.id!r} has not taken the message in time")

    async def decide(self, decision: Decisions, /, *, by: str | None = None) -> None:
        """Record decisions, as `Calls.decide` does. Once none is missing, the call goes on."""
        if (job := self._worker.jobs.get(self.id)) and job.is_about_to_park:
            await job.over.wait()
        await interventions.decide(self._store, self.id, decision, by)
        self._job = None
        await self._worker.resume(self.id)

    async def _load(self) -> Found:
        if (found := await Found.load(self._store, self.id)) is None:
            raise errors.UsageError(f"the store no longer has call {self.id!r}")
        found.require_readable()
        return found

    async def _command(self, found: Found, data: dict[str, Any]) -> int:
        data, number = {"attempt": found.ledger.root.began.token, **data}, time.time_ns()
        await self._store.post([Post(self.id, COMMANDS, number, data)])
        return number

    async def _checked(self, found: Found, message: UserMessage) -> UserMessage:
        agent, root = self._worker.agent, found.ledger.root
        lookup, began = Lookup(agent, found, self._worker.lending), root.began
        dependencies = await lookup.dependencies(root, began.agent, began.dependencies)
        invocation = Invocation(
            self.id, None, began.conversation, dependencies, root.agent, began.metadata
        )
        active = [plan for plan in await lookup.plans() if plan.name == root.agent][:1]
        past = await self._store.read(began.conversation) if began.conversation else []
        plans = [*dict.fromkeys([agent, *active])]
        return await opening.check_sent(plans, root, message, past, invocation)

    async def _end_or_wait(self, feed: Feed) -> _End | None:
        """How the call has ended, or else `None` once there may be news."""
        worker = self._worker
        if (job := worker.jobs.get(self.id)) is not None:
            self._job = job
            await feed.wait()
            return None
        job = self._job
        is_latest = job is not None and job.has_begun and feed.attempt in (None, job.feed.attempt)
        if (
            job
            and is_latest
            and not isinstance(job.error, errors.CallParkedError | errors.StoreError)
        ):
            is_stop = isinstance(job.error, errors.CallStoppedError)
            outcome = outcome_of(job.error) if job.error else None
            return _End(job.result, None if is_stop else job.error, outcome)
        last = feed.last
        if feed.is_between_lives or not last or time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + _SILENT_SECONDS
            found = await self._load()
            if (end := await self._end_of(found)) is not None:
                await self._take_last_events(feed, found)
                return end
            if worker.is_closing:
                raise errors.CallParkedError(self.id, (), found.header.expires)
        if feed.last == last and self.id not in worker.jobs:
            with trio.move_on_after(_SILENT_SECONDS) as silence:
                await feed.wait()
            if silence.cancelled_caught:
                self._look_at = 0
        return None

    async def _take_last_events(self, feed: Feed, found: Found) -> None:
        """A runner posts them just after the record has the call's end, unless it dies."""
        await self._worker.catch_up([self.id])
        root = found.ledger.calls.get(())
        if root is not None and (root.began.background or root.began.attached):
            with trio.move_on_after(max(found.header.updated + _SILENT_SECONDS - time.time(), 0)):
                while not feed.is_between_lives:
                    await feed.wait()

    async def _end_of(self, found: Found) -> _End | None:
        worker, is_due = self._worker, found.state == "parked" and found.header.due is not None
        if found.header.live or found.state in ("resumable", "dead") or is_due:
            return None
        if not found.ledger.calls:
            return _End(None, None)
        record, agent, root = found.record(), worker.agent, found.ledger.root
        if any(tool.state == "action_pending" for tool in record.tools):  # Its worker has died.
            if (after := await Recovery(agent, worker.lending).settle(found)) is None:
                return None
            record = after
        lookup, result = Lookup(agent, found, Lending()), None
        log = await lookup.log_for_reading(Observer(Invocation(self.id), {}, None))
        error = _error_of(root.stopped or root.committed or found.ledger.parked)
        cause = error
        if found.state == "committed":
            plans = await lookup.plans()
            last = next((it for it in plans if it.name == root.agent), agent)
            output = None if "output" in root.began.options else agent.output or last.output
            value = answers.stored_output(log, root, output)[1]
            result = evolve(results.result(log, root, value, root.usage), replayed=True)
            if record.unsettled:
                error = errors.OnCommitError(result, unsettled_effects(record))
        elif found.state == "parked":
            calls = [tool.call for tool in record.waiting]
            error = errors.CallParkedError(self.id, calls, found.header.expires)
        elif found.state == "unsettled":
            error = still_unsettled(record)
        outcome = results.outcome(log, root, root.usage, result is not None)
        if error is not None:
            attach_outcome(error, outcome)
            if error is not cause:
                error.__cause__ = cause
        runs = () if found.state == "parked" else filter(details.is_undone, root.runs_within())
        undone = sorted(runs, key=lambda run: -run.order)
        told = [ToolCompensated(it.ran_as, log.execution(it).result) for it in undone]
        return _End(result, error, outcome, told)


def _error_of(ended: facts.Stopped | facts.Committed | facts.Parked | None) -> BaseException | None:
    """One of the same class, if that is this library's."""
    if ended is None or (failure := ended.error) is None:
        has_expired = isinstance(ended, facts.Stopped) and ended.reason in ("expired", "crashed")
        return (
            errors.CallStoppedError("the call has expired, and was undone") if has_expired else None
        )
    if failure.live is not None:
        return failure.live
    kind = getattr(errors, failure.kind, None)
    if isinstance(kind, type) and issubclass(kind, errors.ModelError):
        return kind(failure.message or failure.text, status=failure.status)
    if (
        isinstance(kind, type)
        and issubclass(kind, errors.TrioAgentsError)
        and "__init__" not in {name for base in kind.__mro__[:-3] for name in vars(base)}
    ):
        return kind(failure.message or failure.text)
    return errors.TrioAgentsError(f"the call failed on another worker: {failure.text}")


class CallEvents(Generic[T]):
    """What `CallHandle.events` gives, for `async for`."""

    def __init__(self, handle: CallHandle[T], feed: Feed, after: int) -> None:
        self._handle, self._feed, self._after = handle, feed, after
        self._ready: Iterator[tuple[int, Event[T]]] = iter(())
        self._end: _End | None = None
        self._has_ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Event[T]]:
        await trio.lowlevel.checkpoint_if_cancelled()
        if (pair := next(self._ready, None)) is None:
            self._ready = iter(await self.next_batch())
            if (pair := next(self._ready, None)) is None:
                raise StopAsyncIteration
        return pair

    async def next_batch(self) -> list[tuple[int, Event[T]]]:
        """For code that relays events in bulk: wait, and give all that are ready, or none."""
        if rest := list(self._ready):
            return rest
        await trio.lowlevel.checkpoint_if_cancelled()
        has_waited = False
        while True:
            if found := self._feed.after(self._after, _BATCH):
                if not has_waited:
                    await trio.lowlevel.checkpoint()
                self._after = found[-1][0]
                if batch := [
                    (at, PartialResponse(it) if isinstance(it, str) else it)
                    for at, it in found
                    if it is not None and type(it) not in (LifeBegan, LifeEnded)
                ]:
                    return batch
            elif self._end is None:
                self._end, has_waited = await self._handle._end_or_wait(self._feed), True
            else:
                return self._last_events(self._end)

    def _last_events(self, end: _End) -> list[tuple[int, Event[T]]]:
        """What the record has, and no worker has posted. Any reader numbers them alike."""
        if not self._has_ended:
            self._has_ended, told = True, self._feed.undone_ids()
            last: list[Event[T]] = [it for it in end.undone if it.call.id not in told]
            last += [FinalResponse(end.result)] if end.result and not end.error else []
            numbered = enumerate(last, self._feed.last + 1)
            if batch := [(at, event) for at, event in numbered if at > self._after]:
                return batch
        if (error := end.error) is not None:
            end.error = None
            raise error
        return []
