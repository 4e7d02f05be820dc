"""Calls on behalf of clients. Everything here runs on Trio."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import trio
from attrs import asdict, frozen
from starlette.responses import Response
from starlette.types import Receive, Send

from .._calling.options import CallOptions
from .._calling.streams import EventStream
from .._front.agent import Agent
from .._front.startup import recover_at_start
from .._tools.approval import Allow, ApprovalRequest, Deny
from .._vocabulary.errors import SlowConsumerError
from .._vocabulary.results import Result
from ._access import User, stored_as
from ._failures import Refusal, json_response, report
from ._narrator import ApprovalAsked, Narrator
from ._questions import Question

# A write costs far more than a token, and an eye cannot follow more than 20 a second.
_PACE = 0.05
_MAX_UNSENT = 256 * 1024
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",
    "x-accel-buffering": "no",
}


@frozen(kw_only=True)
class Options:
    output: object
    max_calls: int
    keep_alive: float
    approval_timeout: float


class LiveCall:
    """A call that has begun, and the ways to reach it from another request."""

    def __init__(self, user: User, conversation: str | None, approval_timeout: float) -> None:
        self.user = user
        self.conversation = conversation
        self.scope = trio.CancelScope()
        self.stream: EventStream[Any] | None = None
        self.approvals: dict[str, Callable[[bool], None]] = {}
        self.over = trio.Event()
        self._approval_timeout = approval_timeout

    def options(self) -> CallOptions:
        conversation = self.conversation and stored_as(self.user, self.conversation)
        return {"conversation": conversation, "dependencies": self.user.dependencies}

    def stop(self) -> None:
        """A client that reads a stream goes on reading, and sees the undoing."""
        if self.stream is None:
            self.scope.cancel()
        else:
            self.stream.cancel()

    async def ask(self, request: ApprovalRequest) -> Allow | Deny:
        assert self.stream is not None
        id = secrets.token_urlsafe(12)
        answer, answers = trio.open_memory_channel[bool](1)
        self.approvals[id] = answer.send_nowait
        try:
            await self.stream._channel.send([ApprovalAsked(request.call, id)])
            with trio.move_on_after(self._approval_timeout):
                return Allow() if await answers.receive() else Deny()
            return Deny("Nobody answered in time.")
        finally:
            self.approvals.pop(id, None)


_current: ContextVar[LiveCall | None] = ContextVar("trio_agents.web.call", default=None)


async def ask_browser(request: ApprovalRequest) -> Allow | Deny:
    """An approver that asks the client who reads the call's stream. With none, it denies."""
    live = _current.get()
    if live is None or live.stream is None or live.over.is_set():
        return Deny("Nobody is there to approve it.")
    return await live.ask(request)


class Calls:
    """The calls that are running. One that fails is reported, and the others go on."""

    def __init__(self, agent: Agent, options: Options) -> None:
        self.closing = False
        self._agent = agent
        self._options = options
        self._live: set[LiveCall] = set()

    async def start(self) -> None:
        self.closing = False
        await recover_at_start([self._agent])

    @contextmanager
    def _admit(self, user: User, question: Question) -> Iterator[LiveCall]:
        if self.closing:
            raise Refusal(503, "shutting_down", "The server is shutting down.")
        if len(self._live) >= self._options.max_calls:
            raise Refusal(503, "busy", "The server has too many calls; try again shortly.")
        live = LiveCall(user, question.conversation, self._options.approval_timeout)
        self._live.add(live)
        previous = _current.set(live)
        try:
            yield live
        finally:
            _current.reset(previous)
            self._release(live)

    def _release(self, live: LiveCall) -> None:
        self._live.discard(live)
        live.over.set()

    async def stop(self, user: User, conversation: str) -> int:
        calls = [it for it in self._live if it.user == user and it.conversation == conversation]
        for live in calls:
            live.stop()
        return len(calls)

    async def stop_all(self) -> None:
        """Refuse new calls, stop those that run, and wait until they have been undone."""
        self.closing = True
        for live in (calls := list(self._live)):
            live.stop()
        for live in calls:
            await live.over.wait()

    async def approve(self, user: User, id: str, allow: bool) -> None:
        for live in self._live:
            if live.user == user and id in live.approvals:
                return live.approvals.pop(id)(allow)
        raise Refusal(404, "not_found", "No tool call is waiting for this approval.")

    async def answer(self, user: User, question: Question, receive: Receive) -> Response:
        with self._admit(user, question) as live:
            response = Refusal(409, "stopped", "The call was stopped and undone.").response()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_watch, receive, live)
                try:
                    with live.scope:
                        result = await self._agent.run(
                            question.message, output=self._options.output, **live.options()
                        )
                        response = json_response(_summary(result))
                except Exception as error:
                    response = report(error).response()
                nursery.cancel_scope.cancel()
            return response

    async def stream(self, user: User, narrator: Narrator, receive: Receive, send: Send) -> None:
        with self._admit(user, narrator.question) as live:
            async with trio.open_nursery() as watching:
                watching.start_soon(_watch, receive, live)
                async with trio.open_nursery() as writing:
                    writer = _Writer(narrator, send, live, self._options.keep_alive)
                    narrator.begin()
                    writing.start_soon(writer.run)
                    narrator.end(await self._narrate(live, narrator, writer))
                    self._release(live)  # A client that has stopped reading holds no place.
                    writer.close()
                watching.cancel_scope.cancel()

    async def _narrate(
        self, live: LiveCall, narrator: Narrator, writer: "_Writer"
    ) -> Result[Any] | Refusal | None:
        message, patience = narrator.question.message, self._agent.limits.slow_consumer_timeout
        try:
            with live.scope:
                live.stream = stream = self._agent.stream(
                    message, output=self._options.output, **live.options()
                )
                async with stream:
                    channel = stream._channel
                    async for event in stream:
                        narrator.tell(event)
                        while channel.ready and narrator.size < _MAX_UNSENT:
                            narrator.tell(channel.take())
                        writer.wake()
                        if narrator.size >= _MAX_UNSENT and not stream.committed:
                            await writer.wait_for_room(patience)
        except Exception as error:
            return report(error)
        return stream.result if stream.committed else None


async def _watch(receive: Receive, live: LiveCall) -> None:
    """No server cancels a plain handler when its client leaves, and not all cancel a stream."""
    while (await receive())["type"] != "http.disconnect":
        pass
    live.scope.cancel()


class _Writer:
    """Sends in a task of its own, so that a client that stops reading cannot hold up an undo."""

    def __init__(self, narrator: Narrator, send: Send, live: LiveCall, keep_alive: float) -> None:
        self._narrator = narrator
        self._send = send
        self._live = live
        self._keep_alive = keep_alive
        self._closed = False
        self._waits_for_news = False
        self._nap = trio.CancelScope()
        self._room = trio.lowlevel.ParkingLot()

    def wake(self) -> None:
        if self._waits_for_news and self._narrator.size:
            self._nap.cancel()

    def close(self) -> None:
        self._closed = True
        self._nap.cancel()

    async def wait_for_room(self, seconds: float) -> None:
        self._nap.cancel()
        with trio.move_on_after(max(seconds, _PACE)):
            return await self._room.park()
        raise SlowConsumerError(f"the client read nothing for {seconds:g} s")

    async def _sleep(self, seconds: float, *, until_news: bool) -> None:
        self._waits_for_news = until_news
        with trio.move_on_after(seconds) as self._nap:
            await trio.sleep_forever()
        self._waits_for_news = False

    async def run(self) -> None:
        narrator = self._narrator
        headers = [
            (k.encode(), v.encode()) for k, v in {**_STREAM_HEADERS, **narrator.headers}.items()
        ]
        with suppress(OSError):  # How ASGI 2.4 says that the client has gone.
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            while True:
                was_flowing = narrator.is_flowing  # Pacing never delays the first token.
                more, body = not self._closed, narrator.take() or b": keep-alive\n\n"
                self._room.unpark_all()
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
                del body  # It may be large, and the next wait long.
                if not more:
                    return
                if was_flowing and not self._closed and narrator.size < _MAX_UNSENT:
                    await self._sleep(_PACE, until_news=False)
                if not (narrator.size or self._closed):
                    await self._sleep(self._keep_alive, until_news=True)
        self._live.scope.cancel()


def _summary(result: Result[Any]) -> dict[str, Any]:
    return {
        "output": result.output,
        "finish_reason": result.finish_reason,
        "usage": asdict(result.usage),
        "tools": [
            {"name": it.name, "arguments": it.call.arguments, "status": it.message.status}
            for it in result.tool_executions
        ],
        "sources": [{"source": it.source, "text": it.text} for it in result.sources],
    }
