"""Makes a program's calls as users and operators would, and holds each outcome against the bank."""

from contextlib import suppress

import trio

from tests.simulation.shop import GRACE, believed, effects_in
from tests.support.trips import assert_valid
from trio_agents import (
    Allow,
    Answer,
    CallParkedError,
    Calls,
    CallStoppedError,
    CommitUnknownError,
    CompensationError,
    Deny,
    OnCommitError,
    TrioAgentsError,
    outcome_of,
    transaction,
)
from trio_agents.pipeline import step

CONVERSATION = "c"


async def _read(worker, stream, job, random):
    async with stream:
        worker.stops.append(random.choice([stream.cancel, stream.cancel, lambda: finish.set()]))
        finish, steers = trio.Event(), job.steers
        async for _ in stream:
            if finish.is_set():
                return await stream.finish()
            if steers and not stream.committed:
                steers = False
                with suppress(CallStoppedError):
                    await stream.send("and hurry")
    if not stream.committed:
        raise CallStoppedError("Stop was pressed")
    return stream.result


async def _in_background(worker, job, options):
    async with worker.agent.background() as runner:
        handle, stop = await runner.start(job.task, **options), trio.Event()
        worker.stops.append(stop.set)
        with trio.move_on_after(GRACE * 4):
            await stop.wait()
        if stop.is_set():
            await handle.stop()
        # What is due goes by the wall clock, which does not jump.
        with trio.move_on_after(3):
            return await handle.result()
    raise CallStoppedError("it is left to the next worker")


async def call(worker, job, random):
    """Gives the messages of the committed turn."""
    agent, options = worker.agent, {"conversation": CONVERSATION, "call_id": job.call_id}
    match job.way_in:
        case "run":
            return (await agent.run(job.task, **options)).messages
        case "events" | "text":
            stream = (agent.stream if job.way_in == "events" else agent.stream_text)(
                job.task, **options
            )
            return (await _read(worker, stream, job, random)).messages
        case "background":
            return (await _in_background(worker, job, options)).messages
        case "transaction":
            async with transaction(store=worker.link) as tx:
                await tx.run(worker.shop.charge, task=job.before)
                return (await agent.run(job.task, **options)).messages
        case "pipeline":

            async def prompt(paid: str) -> str:
                return job.task

            await (step(worker.shop.charge) | prompt | agent).invoke(
                job.before, conversation=CONVERSATION
            )
            return None


class Users:
    def __init__(self, cluster, random):
        self.cluster, self.random, self.program = cluster, random, cluster.program
        self.bank, self.store = cluster.bank, cluster.connect()
        self.calls, self._committed = Calls(self.store), {}

    def _anyone(self):
        return self.random.choice(self.cluster.workers)

    async def run(self):
        program = self.program
        async with trio.open_nursery() as background:
            if program.janitor:
                background.start_soon(self._keep_recovering)
            async with trio.open_nursery() as nursery:
                for number, job in enumerate(program.jobs + program.jobs[:1] * program.twin):
                    nursery.start_soon(self._make, job, number % 2)
            background.cancel_scope.cancel()
        await self._settle()
        await self._check_history()
        if program.rewinds:
            await self._rewind()

    async def _keep_recovering(self):
        while True:
            self._expect_ours(await self.cluster.workers[1].do(lambda it: it.agent.recover()))
            await trio.sleep(GRACE / 2)

    async def _make(self, job, number):
        """A call with an id is asked for again if it has failed."""
        for attempt in range(2 if job.call_id else 1):
            worker = self._anyone() if attempt else self.cluster.workers[number]
            ended = await worker.do(lambda worker: call(worker, job, self.random))
            self._check_outcome(job, attempt, ended)

    def _expect_ours(self, ended):
        if not (ended.died or isinstance(ended.error, TrioAgentsError | TimeoutError | None)):
            raise ended.error

    def _check_outcome(self, job, attempt, ended):
        """If it returned, it happened. If it raised, each effect was undone, or is named."""
        self._expect_ours(ended)
        error, effects = ended.error, self.bank.effects(job.names)
        # Another attempt, or a worker that was taken for dead, may have effects under way.
        is_alone = not (self.program.twin or self.cluster.suffered & {"blink", "partition"})
        if ended.died:
            return
        if error is None and not ended.cancelled:
            self._committed[job.task] = True
            if ended.value is not None:
                wanted = sorted(believed(ended.value) + [f"paid:{job.before}"] * bool(job.before))
                assert effects == wanted if is_alone else {*wanted} <= {*effects}
            return
        outcome = None if error is None else outcome_of(error)
        if outcome is not None and outcome.committed:
            self._committed[job.task] = True
            assert isinstance(error, OnCommitError) or self.program.on_failure == "keep"
        elif isinstance(error, CommitUnknownError | CallParkedError) or job.way_in == "background":
            pass
        elif is_alone and not attempt:
            named = error.effects if isinstance(error, CompensationError) else []
            assert self.bank.paid(job.names).keys() <= {it.idempotency_key for it in named}
            assert not any(it.startswith("queued") for it in effects)

    async def _settle(self):
        """What workers and operators do until no call is open."""
        for _ in range(40):
            await self.cluster.heal()
            self._expect_ours(await self._anyone().do(lambda it: it.agent.recover()))
            await self.cluster.heal()
            if not (records := await self.calls.list()):
                return
            for record in records:
                self._expect_ours(await self._anyone().do(lambda it: self._see_to(it, record)))  # noqa: B023
            await trio.sleep(GRACE / 5)
        raise AssertionError(f"these calls stay open: {records}")

    async def _see_to(self, worker, record):
        agent, random = worker.agent, self.random
        if record.state in ("parked", "resumable"):
            decisions = {
                it.call.id: Answer("yes")
                if it.state == "awaiting_answer"
                else random.choice([Allow(), Allow(), Deny()])
                for it in record.waiting
            }
            if random.random() < 0.2:
                return await agent.abandon(record.id)
            if decisions and random.random() < 0.3:
                await Calls(worker.link).decide(record.id, decisions)
                decisions = {}
            return await agent.resume(record.id, decisions or None)
        if record.state in ("unsettled", "committed"):
            try:
                await agent.retry(record.id)
            except CompensationError as error:
                if all(it.state == "in_doubt" for it in error.effects) and not worker.is_dead:
                    for it in error.effects:  # Only what the error names is seen to by hand.
                        self.bank.refunded |= {it.idempotency_key} & self.bank.charges.keys()
                    await Calls(worker.link).resolve(record.id)

    async def _turns(self):
        return list((await self.store.history(CONVERSATION)).turns)

    async def _check_history(self, mailed=()):
        """History, the records and the bank agree. `mailed` is from turns that were taken back."""
        turns = await self._turns()
        for name in [CONVERSATION, *self.program.scripts]:
            assert_valid(await self.store.read(name))
        for job in self.program.jobs:
            own = [it for it in turns if it.messages[0].text == job.task]
            kept = [it for it in own if it.details["ended"] in ("committed", "interrupted")]
            assert len(kept) <= 1 and not any(it.details.get("open") for it in own)
            assert kept or not self._committed.get(job.task)
            wanted = believed([message for turn in own for message in turn.messages])
            wanted += [f"paid:{job.before}"] if kept and job.before else []
            wanted += [
                it for it in mailed if it.partition(":")[2] in job.names and it not in wanted
            ]
            assert self.bank.effects(job.names) == sorted(wanted)
            if kept and kept[0].details["ended"] == "committed":
                assert sorted(effects_in(kept[0].messages[-1].text)) == believed(kept[0].messages)
            if job.call_id and (record := await self.calls.get(job.call_id)):
                assert (record.state == "committed") == bool(kept)
        for task in self.program.scripts:
            told = believed(await self.store.read(task))
            assert {*told} <= {*self.bank.effects({it.partition(":")[2] for it in told})}
        if not self.cluster.suffered - {"cancel", "stop"}:
            repeated = [it for it, count in self.bank.requests.items() if count > 1]
            assert not repeated

    async def _rewind(self):
        if any(job.before for job in self.program.jobs):
            return  # What a transaction does outside its agent's turn is in no turn.
        names = {name for job in self.program.jobs for name in job.names}
        mailed = [it for it in self.bank.effects(names) if it.startswith("queued")]
        before, count, force = (
            await self._turns(),
            self.random.randint(1, len(self.program.jobs)),
            self.random.random() < 0.7,
        )
        ended = await self._anyone().do(
            lambda it: it.agent.rewind(CONVERSATION, count, force=force)
        )
        self._expect_ours(ended)
        await self._settle()
        left = [it for it in await self._turns() if not it.details.get("note")]
        assert (
            left == before[:-count]
            if ended.value and not ended.died
            else left in (before, before[:-count])
        )
        self._committed.clear()
        await self._check_history(mailed)
