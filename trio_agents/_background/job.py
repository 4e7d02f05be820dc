"""One life of a background call, on the worker that has it."""

import time
from contextlib import suppress
from typing import Any

import trio

from .._calling.caller import make_call
from .._calling.options import CallOptions
from .._calling.streams import EventStream
from .._ledger import facts
from .._ledger.storing import converter_for
from .._offload import maybe_await
from .._runtime.call import Call
from .._runtime.channel import size_of
from .._runtime.control import current_frame
from .._runtime.loop import AgentLoop
from .._runtime.plan import Plan, Question
from .._runtime.state import State
from .._tools.approval import Keep, Park
from .._vocabulary import errors
from .._vocabulary.events import FinalResponse, PartialResponse
from .._vocabulary.listening import current_observer, logger
from .._vocabulary.messages import UserMessage
from .._vocabulary.results import Result
from ..stores._protocol import Post
from .feed import Feed, LifeBegan, LifeEnded, from_data, is_passing, to_data

# The topics of posts: a call's events, and what other workers ask of it.
EVENTS, COMMANDS = "events", "commands"

# A worker that died may have shown its own readers events that it had not posted yet.
_GAP_AFTER_CRASH = 2**20
_LONGEST_BACKOFF = 60.0


def add_posts(feed: Feed, posts: Any, *, persistent: bool) -> None:
    """A post's number is that of its last event."""
    for post in posts:
        items = from_data(post.data) if persistent else post.data
        feed.add(post.number - len(items) + 1, items)


class Job:
    """It reads the call's stream as fast as it comes, so no other reader can hold the call up.

    Attributes:
        accepted: Set once the call is in the store under this worker, or the job is over.
        retry_in: The seconds after which to go on, if the model has failed for now.
    """

    call: Call[Any] | None = None
    result: Result[Any] | None = None
    error: BaseException | None = None
    retry_in: float | None = None
    has_begun = _is_stopped = _is_leaving = False

    def __init__(self, agent: Plan, question: Question, options: CallOptions, feed: Feed) -> None:
        self._agent, self._question, self._options, self.feed = agent, question, options, feed
        self.id = options["call_id"] or ""
        self.accepted, self.over = trio.Event(), trio.Event()
        self._unposted: list[Any] = []
        self._passing_left = question.plan.limits.buffer
        self._passing_bytes_left = question.plan.limits.buffer_bytes
        self._commands: set[int] = set()
        question.on_accepted = self._begin

    def _make_call(self) -> Call[Any]:
        self.call = call = make_call(self._agent, self._question, self._options, "events")
        call.on_failure = self._on_failure
        if self._is_stopped:
            call.abort()
        return call

    async def run(self) -> None:
        """Never raises an `Exception`, and is stopped only by its own methods."""
        current_frame.set(None)  # It is no part of the call or transaction that started it.
        current_observer.set(None)
        stream = EventStream[Any](self._make_call)
        try:
            with trio.CancelScope(shield=True):
                async with stream:
                    await self._read(stream)
        except Exception as error:
            self.error = error
            if self.has_begun and not isinstance(
                error, errors.CallParkedError | errors.CallStoppedError
            ):
                logger.error("background call %r failed", self.id, exc_info=error)
        finally:
            self.result = stream.result if stream.committed else None
            if self.has_begun:
                self._add([LifeEnded()])

    async def _read(self, stream: EventStream[Any]) -> None:
        while True:
            while items := await stream.read_ahead():
                self._add(items)
            event = await anext(stream, None)
            if event is None or type(event) is FinalResponse:
                return
            self._add([event.text if type(event) is PartialResponse else event])

    async def _begin(self) -> None:
        """Number this life's events after those of the earlier ones, and say so in the store."""
        store, feed, call = self._agent.store, self.feed, self.call
        assert call is not None and call.entry is not None
        began, first = LifeBegan(call.entry.began.token), 1
        if call.log.ledger.lives > 1 or call.entry.began.attempt > 1:
            posts = await store.fetch(EVENTS, {self.id: feed.last})
            add_posts(feed, posts, persistent=store.persistent)
            first = feed.last + (1 if feed.is_between_lives else _GAP_AFTER_CRASH)
            await store.post([Post(self.id, EVENTS, first, self._as_posted([began]))])
        else:
            self._unposted.append(began)
        feed.add(max(first, feed.last + 1), [began])
        self.has_begun = True
        self.accepted.set()
        if self._is_leaving:
            self.hand_over()

    def _add(self, items: list[Any]) -> None:
        self._unposted += items
        self.feed.add(self.feed.last + 1, items)

    def _as_posted(self, items: list[Any]) -> list[Any]:
        return to_data(items) if self._agent.store.persistent else items

    def take_post(self) -> Post | None:
        """The events since the last one. A flood of passing events is left out."""
        items, self._unposted = self._unposted, []
        for at, item in enumerate(items):
            if type(item) is not str and is_passing(item):
                self._passing_left -= 1
                self._passing_bytes_left -= size_of(item)
                has_room = self._passing_left >= 0 and self._passing_bytes_left >= 0
                items[at] = item if has_room or at == len(items) - 1 else None
        return Post(self.id, EVENTS, self.feed.last, self._as_posted(items)) if items else None

    async def _on_failure(self, error: Exception) -> Keep | Park | None:
        """An error that may pass parks the call, for longer each time, until it expires."""
        handler, call = self._question.plan.on_failure, self.call
        chosen = await maybe_await(handler(error)) if handler else None
        may_pass = isinstance(error, errors.ModelError) and error.retryable
        if not isinstance(chosen, Park | None) or not may_pass or self._is_attached:
            return chosen
        assert call is not None and isinstance(error, errors.ModelError)
        parked: list[facts.Parked] = []
        for fact in reversed(call.log.ledger.facts):
            if type(fact) is facts.Responded:
                break
            parked += [fact] if type(fact) is facts.Parked and fact.error else []
        now, patience = (
            time.time(),
            chosen.expires_in if chosen else self._agent.store.resumable_for,
        )
        left = parked[-1].until - now if parked else patience
        delay = max(error.retry_after or 0, min(2.0 ** min(len(parked), 16), _LONGEST_BACKOFF))
        # By the sum of the waits too, so that it expires on a clock that jumps.
        waited = sum(it.retry_at - it.at for it in parked if it.retry_at)
        if min(left, patience - waited) <= delay:
            return None
        logger.warning("background call %r goes on in %g s, after: %s", self.id, delay, error)
        self.retry_in, call.retry_at = delay, now + delay
        return Park(expires_in=left)

    @property
    def _is_attached(self) -> bool:
        return bool(self.call and self.call.entry and self.call.entry.began.attached)

    # What others ask of it.

    @property
    def is_about_to_park(self) -> bool:
        call = self.call
        waiting = call.log.ledger.waiting() if call and call.entry else []
        return any(run.decided is None for run in waiting)

    @property
    def had_a_life(self) -> bool:
        """Whether stopping it would undo work from before this job."""
        return self._question.resumes or bool(self.call and self.call.log.ledger.lives > 1)

    def stop(self, by: str | None = None) -> None:
        call, self._is_stopped = self.call, True
        if call is not None and not call.is_over:
            if call.entry is not None and call.state in (State.WORKING, State.ANSWERED):
                call.log.add(facts.Intervened((), "stop", by))
            call.abort()

    def hand_over(self) -> None:
        """Park it for another worker. Where none could go on with it, undo it."""
        call, self._is_leaving = self.call, True
        if not self.has_begun and self.had_a_life:
            return  # It is handed over once it has been taken up.
        if (
            call is None
            or self._is_attached
            or not (self.has_begun and self._agent.store.persistent)
        ):
            return self.stop()
        if call.state is State.WORKING:
            call.retry_at = time.time()
            call.suspend()

    async def send(self, message: UserMessage) -> None:
        await self.accepted.wait()
        call = self.call
        if call is None or not isinstance(call.work, AgentLoop) or not self.has_begun:
            raise errors.CallStoppedError("it is too late to send a message into this call")
        await call.work.steer(call, message)
        with suppress(errors.CallStoppedError):  # It has ended, with the message in its turn.
            await call.log.flush()

    def is_new(self, command: Post) -> bool:
        """Whether it is meant for this attempt, and has not been obeyed in this life or another."""
        call = self.call
        if command.number in self._commands or call is None or call.entry is None:
            return False
        self._commands.add(command.number)
        if command.data["attempt"] != call.entry.began.token:
            return False
        id = str(command.number)
        return not any(type(it) is facts.Steered and it.id == id for it in call.log.ledger.facts)

    async def obey(self, command: Post) -> None:
        """A message has passed the checks on input, on its sender's worker."""
        if "message" not in command.data:
            return self.stop(command.data.get("by"))
        call, message = self.call, converter_for(UserMessage).load(command.data["message"])
        # If it is too late, the sender sees how the call has ended, or that it is parked.
        if (
            call
            and not call.is_over
            and call.steer(facts.Steered((), message, str(command.number)))
        ):
            with suppress(errors.CallStoppedError, errors.StoreError):
                await call.log.flush()
