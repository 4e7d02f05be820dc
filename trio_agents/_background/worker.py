"""What one process does for background calls: it runs some, and follows or takes up others."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import trio

from .._calling.caller import resuming
from .._calling.options import DEFAULT, CallOptions
from .._runtime import interventions
from .._runtime.lookup import Lending, Lookup
from .._runtime.plan import Plan, Question
from .._runtime.recovery import Recovery
from .._runtime.stored import Found
from .._tools.context import LostDependencies
from .._vocabulary import errors
from .._vocabulary.listening import logger
from ..stores._protocol import CallHeader, Post
from .feed import Feed
from .job import COMMANDS, EVENTS, Job, add_posts

# Each tick is one write and two reads, however many calls and events there are.
TICK_SECONDS = 0.08
_DUE_SECONDS = 1.0
_REFUSED_SECONDS = 60.0
_MOST_TAKEN_AT_ONCE = 256


class Worker:
    """Its tasks run in `nursery`. `feeds` has those of the calls that it runs or follows."""

    def __init__(self, agent: Plan, lending: Lending, nursery: trio.Nursery) -> None:
        self.agent, self.store, self.lending = agent, agent.store, lending
        self.jobs: dict[str, Job] = {}
        self.feeds: dict[str, Feed] = {}
        self.is_closing = False
        self._nursery = nursery
        self._users = Counter[str]()
        self._unposted: list[Post] = []
        self._retries: set[str] = set()
        self._refused: dict[str, tuple[str, float]] = {}
        self._has_work = trio.Event()

    @contextmanager
    def feed(self, call_id: str) -> Iterator[Feed]:
        """The call's feed, which is kept up to date within the block."""
        self._users[call_id] += 1
        self._has_work.set()
        try:
            yield self.feeds.setdefault(call_id, Feed(self.agent.limits))
        finally:
            self._users[call_id] -= 1
            if not self._users[call_id]:
                del self._users[call_id], self.feeds[call_id]

    # Running.

    async def start(self, question: Question, options: CallOptions) -> Job:
        """Returns once the call is in the store, or has turned out to be another worker's."""
        id = options["call_id"] or ""
        while (job := self.jobs.get(id)) is not None:
            await job.accepted.wait()
            if job.has_begun and not question.resumes:
                break  # The new call only checks that it is the same one.
            await job.over.wait()
        if self.is_closing:
            raise errors.CallStoppedError("this runner has been left")
        held = ExitStack()
        job = Job(self.agent, question, options, held.enter_context(self.feed(id)))
        self.jobs.setdefault(id, job)
        self._nursery.start_soon(self._run, job, held, name=f"trio_agents background call {id}")
        try:
            await job.accepted.wait()
        except BaseException:
            if not job.had_a_life:
                job.stop()
            raise
        if not job.has_begun and job.error and not isinstance(job.error, errors.CallStoppedError):
            raise job.error
        return job

    async def _run(self, job: Job, feed_held: ExitStack) -> None:
        id = job.id
        with feed_held:
            try:
                await job.run()
                if post := job.take_post():
                    self._unposted.append(post)
                    with trio.move_on_after(self.agent.limits.store_timeout, shield=True):
                        await self._post()
            finally:
                if self.jobs.get(id) is job:
                    del self.jobs[id]
                job.accepted.set()
                job.over.set()
                job.feed.wake()
        if job.retry_in is not None and isinstance(job.error, errors.CallParkedError):
            self._retries.add(id)
            await trio.sleep(job.retry_in)
            self._retries.discard(id)
            await self.resume(id)

    async def resume(self, call_id: str) -> None:
        """Go on with a call that needs only a worker, if it can be made as it was."""
        try:
            found = await Found.load(self.store, call_id)
            if not found or found.state not in ("parked", "resumable") or found.header.due is None:
                return
            self._refused[call_id] = found.header.token, time.monotonic() + _REFUSED_SECONDS
            found.require_readable()
            began = found.ledger.root.began
            if not began.complete:
                raise errors.UsageError("it had options that are not stored; pass them to resume")
            options = CallOptions()
            if began.dependencies != "none" and self.agent.dependencies_for is None:
                lookup, root = Lookup(self.agent, found, self.lending), found.ledger.root
                lent = await lookup.dependencies(root, began.agent, began.dependencies)
                options["dependencies"] = None if type(lent) is LostDependencies else lent
            question, options = await resuming(self.agent, call_id, None, DEFAULT, options)
            question.seen = found.header.token
            await self.start(question, options)
            self._refused.pop(call_id, None)
        except Exception as error:
            if isinstance(error, errors.StoreError) and type(error) is not errors.FormatError:
                self._refused.pop(call_id, None)
            if not self.is_closing:
                logger.error("call %r cannot go on by itself: %s", call_id, error)

    async def close(self) -> None:
        """Hand over the calls that it runs. It is bounded by their limits, and must be shielded."""
        self.is_closing = True
        for job in list(self.jobs.values()):
            job.hand_over()
        while self.jobs:
            await next(iter(self.jobs.values())).over.wait()
        for id in [] if self.store.persistent else list(self._retries):
            await interventions.abandon(self.agent, id, self.lending, None)
        for feed in self.feeds.values():
            feed.wake()

    # Its three loops. A failing store is only logged.

    async def exchange_posts(self) -> None:
        while True:
            if not (self.feeds or self._unposted):
                self._has_work = trio.Event()
                await self._has_work.wait()
            next_tick = trio.current_time() + TICK_SECONDS
            with _logged("exchanging events"):
                self._unposted += filter(None, [job.take_post() for job in self.jobs.values()])
                await self._post()
                await self._obey_commands()
                await self.catch_up([id for id in self.feeds if not self.runs(id)])
            await trio.sleep_until(next_tick)

    def runs(self, call_id: str) -> bool:
        return call_id in self.jobs and self.jobs[call_id].has_begun

    async def _post(self) -> None:
        posts, self._unposted = self._unposted, []
        try:
            if posts:
                await self.store.post(posts)
        except BaseException as error:
            self._unposted[:0] = posts
            if not isinstance(error, errors.StoreError):
                raise

    async def _obey_commands(self) -> None:
        wanted = {id: 0 for id in self.jobs if self.runs(id)}
        for command in await self.store.fetch(COMMANDS, wanted) if wanted else ():
            if (job := self.jobs.get(command.call_id)) and job.is_new(command):
                self._nursery.start_soon(job.obey, command)

    async def catch_up(self, call_ids: list[str]) -> None:
        after = {id: self.feeds[id].last for id in call_ids}
        for post in await self.store.fetch(EVENTS, after) if after else ():
            if (feed := self.feeds.get(post.call_id)) and not self.runs(post.call_id):
                add_posts(feed, [post], persistent=self.store.persistent)

    async def take_up_due_calls(self, every: float) -> None:
        while True:
            with _logged("looking for calls that are due"):
                due = await self.store.calls(("running", "parked"), due_by=time.time())
                ids = {header.id for header in due}
                self._refused = {id: it for id, it in self._refused.items() if id in ids}
                for header in [*filter(self._can_take, due)][:_MOST_TAKEN_AT_ONCE]:
                    self._nursery.start_soon(self.resume, header.id)
            await trio.sleep(min(every, _DUE_SECONDS))

    def _can_take(self, header: CallHeader) -> bool:
        token, until = self._refused.get(header.id, ("", 0))
        is_refused = token == header.token and time.monotonic() < until
        is_ours = header.id in self.jobs or header.id in self._retries
        is_free = not header.live and header.expires > time.time()
        return is_free and header.agent == self.agent.name and not (is_refused or is_ours)

    async def keep_recovering(self, every: float) -> None:
        recovery = Recovery(self.agent, self.lending)
        while True:
            with _logged("recovery"):
                await recovery.run()
            await trio.sleep(every)


@contextmanager
def _logged(what: str) -> Iterator[None]:
    try:
        yield
    except errors.StoreError as error:
        logger.error("%s failed, and is tried again: %s", what, error)
