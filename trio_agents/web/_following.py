"""Streams a call to a client."""

import math
from collections.abc import Awaitable, Callable, Mapping

import trio
from attrs import define
from starlette.responses import Response
from starlette.types import Receive, Send

from .._vocabulary import errors
from .._vocabulary.listening import logger
from ._access import User, stored_as
from ._calls import Opened, UserCalls, decide, stop_quietly
from ._failures import Refusal, report
from ._ids import new_id
from ._narrator import Narrator
from ._parts import UNFINISHED
from ._questions import Reply
from ._status import COMMITTED, LOST_CONNECTION, MOVING, RUNNING, STOPPED, Status, of_record
from ._stored import adopt, cut_off
from ._transcript import Transcript

# A write costs far more than a token, and an eye cannot follow more than 20 a second.
_PACE = 0.05
_BACKLOG = 128  # After a batch of this many events, more are likely to be ready.
_LONGEST_POLL = 1.0
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",
    "x-accel-buffering": "no",
}


@define
class Client:
    """The other end of a request.

    Attributes:
        background: Whether its calls are to go on if it leaves.
        waits: Whether its stream stays open while the call is parked.
    """

    user: User
    receive: Receive
    send: Send
    background: bool
    waits: bool


async def watch(receive: Receive, scope: trio.CancelScope) -> None:
    """No server cancels a plain handler when its client leaves, and not all cancel a stream."""
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def let_go(calls: UserCalls, opened: Opened) -> None:
    """A call that waits for a decision outlasts its connection, attached or not."""
    status = opened.transcript.status
    if opened.is_attached and not status.is_final and status.state != "waiting":
        try:
            with trio.CancelScope(shield=True):
                await stop_quietly(opened.handle, LOST_CONNECTION)
        except errors.TrioAgentsError as error:
            logger.error(
                "call %r has lost its client, and was not stopped: %s", opened.handle.id, error
            )
    if status.is_final:
        calls.host.forget(opened.handle.id)


async def look_up(calls: UserCalls, transcript: Transcript) -> None:
    if (record := await calls.conversations.records.get(transcript.call)) is not None:
        adopt(transcript, record)
    else:
        transcript.status = Status("stopped", STOPPED)
        cut_off(transcript)
    status = transcript.status
    if calls.host.is_closing and not status.is_final and status.state != "waiting":
        transcript.status = Status("moving", MOVING)


class _EventSource:
    """The response. It begins with its first write, so until then it can still be an error."""

    def __init__(self, send: Send, headers: Mapping[str, str], on_loss: Callable[[], None]) -> None:
        self._send, self._headers, self._on_loss = send, headers, on_loss
        self.has_begun = False
        self._quiet_since = trio.current_time()  # Infinite during a write, and after the last.
        self._keeping_alive = trio.Lock()

    async def write(self, body: bytes, *, more: bool = True) -> None:
        while self._keeping_alive.locked():
            async with self._keeping_alive:
                pass
        await self._write(body, more)

    async def _write(self, body: bytes, more: bool) -> None:
        self._quiet_since = math.inf
        try:
            if not self.has_begun:
                self.has_begun, every = True, {**_STREAM_HEADERS, **self._headers}
                headers = [(name.encode(), value.encode()) for name, value in every.items()]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
        except OSError:  # How ASGI 2.4 says that the client has gone.
            self._on_loss()
        if more:
            self._quiet_since = trio.current_time()

    async def keep_alive(self, seconds: float) -> None:
        while True:
            await trio.sleep_until(min(self._quiet_since, trio.current_time()) + seconds)
            async with self._keeping_alive:
                if trio.current_time() >= self._quiet_since + seconds:
                    await self._write(b": keep-alive\n\n", True)


class Follower:
    """Tells one client of one call, from its first event. A slow client never holds the call up.

    `reply` has the client's decisions, which are made once the replay has shown what waits.
    """

    def __init__(
        self,
        calls: UserCalls,
        client: Client,
        narrator: Narrator,
        conversation: str,
        reply: Reply | None = None,
    ) -> None:
        self._calls, self._client, self._narrator = calls, client, narrator
        self._conversation, self._reply = stored_as(client.user, conversation), reply
        self._after = 0

    async def run(self, begin: Callable[[], Awaitable[Opened | None]]) -> Response | None:
        """Gives a response only if it has sent none. `begin` gives `None` for an idle chat."""
        response = None
        async with trio.open_nursery() as nursery:
            scope = nursery.cancel_scope
            self._source = source = _EventSource(
                self._client.send, self._narrator.headers, scope.cancel
            )
            nursery.start_soon(watch, self._client.receive, scope)
            nursery.start_soon(source.keep_alive, self._calls.options.keep_alive)
            try:
                await self._tell(begin)
            except Exception as error:
                if isinstance(error, Refusal) and not source.has_begun:
                    response = error.response()
                else:
                    self._narrator.fail(report(error))
            if response is None:
                await source.write(self._narrator.take(), more=False)
            scope.cancel()
        return response

    async def _tell(self, begin: Callable[[], Awaitable[Opened | None]]) -> None:
        with trio.CancelScope(shield=self._client.background):
            opened = await begin()
        if opened is None:
            self._narrator.begin(Transcript(new_id()), None, is_new=False)
            self._narrator.transcript.changed.clear()
            self._narrator.transcript.status = COMMITTED
            await self._catch_up()
            return self._narrator.end()
        try:
            self._narrator.begin(opened.transcript, opened.rewound, is_new=opened.is_new)
            await self._follow(opened)
        finally:
            await let_go(self._calls, opened)
        await self._catch_up()
        self._narrator.end()

    async def _follow(self, opened: Opened) -> None:
        transcript = opened.transcript
        if opened.is_new:
            await self._write()
        while True:
            await self._relay(opened)
            has_all = not any(it.state in UNFINISHED for it in transcript.tools)
            if transcript.result is not None and has_all:
                transcript.status = COMMITTED
                return
            await look_up(self._calls, transcript)
            if transcript.status.state == "waiting":
                if await self._decide(opened):
                    continue
                if not self._client.waits:
                    return
                await self._wait_for_decision(transcript)
            elif transcript.status.is_final or self._calls.host.is_closing:
                return
            else:
                await trio.sleep(_PACE)  # It has gone on since its events ended.
            if self._calls.host.is_closing and not transcript.status.is_final:
                transcript.status = Status("moving", MOVING)
                opened.is_attached = False
                return

    async def _relay(self, opened: Opened) -> None:
        transcript, was_flowing = opened.transcript, False
        async with opened.handle.events(self._after) as events:
            while True:
                try:
                    batch = await events.next_batch()
                except Exception:  # The worker that had the call has logged it.
                    return
                if not batch:
                    return
                for self._after, event in batch:
                    transcript.take(event)
                if transcript.result is not None:
                    return
                await self._write()
                if was_flowing and transcript.is_flowing and len(batch) < _BACKLOG:
                    await trio.sleep(_PACE)
                was_flowing = transcript.is_flowing

    async def _decide(self, opened: Opened) -> bool:
        """Whether the client had anything to say that was still open."""
        reply, self._reply, chosen = self._reply, None, {}
        for tool in opened.transcript.tools if reply else ():
            if reply and tool.wait and tool.id in reply.decisions:
                seal, decision = reply.decisions[tool.id]
                fits = seal == tool.wait.seal or (seal is None and tool.wait.need == "answer")
                if fits and tool.wait.is_open_to_user(decision):
                    chosen[tool.wait.tool.call.id] = decision
        if chosen:
            opened.transcript.status = RUNNING
            with trio.CancelScope(shield=True):
                await decide(opened.handle, chosen, self._client.user.id)
        return bool(chosen)

    async def _wait_for_decision(self, transcript: Transcript) -> None:
        pause = _PACE
        while transcript.status.state == "waiting" and not self._calls.host.is_closing:
            self._narrator.tell_of_waits()
            await self._write()
            await trio.sleep(pause := min(pause * 1.5, _LONGEST_POLL))
            record = await self._calls.conversations.records.get(transcript.call)
            # What it has done since is for its events to tell.
            if record is not None and of_record(record).state == "waiting":
                adopt(transcript, record)
            else:
                transcript.status = RUNNING

    async def _catch_up(self) -> None:
        if self._narrator.needs_past():
            self._narrator.show_past(await self._calls.conversations.past(self._conversation))
        self._narrator.catch_up()

    async def _write(self) -> None:
        await self._catch_up()
        if body := self._narrator.take():
            await self._source.write(body)
