"""The stream of an `HTTPModel`."""

from typing import Protocol, Self

import trio

from .._http.reply import Reply
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import ModelConnectionError, ModelError, ModelTimeoutError
from ._answer import Answer


class Attempts(Protocol):
    async def open(self) -> tuple[Reply, Answer]:
        """Send the request once."""

    async def recover(self, error: ModelError) -> bool:
        """Wait until the request may be sent again, or return `False` if it may not."""

    def redact(self, error: ModelError, reply: Reply) -> None: ...


class Stream:
    """One chunk for each network read. It retries until a chunk with content has been given.

    From entry to exit it holds a nursery, whose only child is the stall timer.
    """

    _answer: Answer

    def __init__(self, attempts: Attempts, *, retries: bool = True) -> None:
        self._attempts = attempts
        self._reply: Reply | None = None
        self._first: ChatChunk | None = None
        self._error: ModelError | None = None
        self._may_retry = retries
        self._over = False

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Self:
        self._manager = trio.open_nursery()
        self._nursery = await self._manager.__aenter__()
        try:
            self._first = await self.__anext__()
        except BaseException:
            await self._close()
            raise
        return self

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None and self._over and self._reply is not None:
                await self._reply.drain()
        finally:
            await self._close()

    async def _close(self) -> None:
        """The nursery is never told of the block's error, so that comes out as itself."""
        self._over = True
        try:
            await self._close_reply()
        finally:
            try:
                await self._manager.__aexit__(None, None, None)
            except BaseExceptionGroup as group:
                # The timer's cancellation must not replace that error. Ctrl-C may.
                if (rest := group.split(trio.Cancelled)[1]) is not None:
                    raise rest.exceptions[0] from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        if (chunk := self._first) is not None:
            self._first = None
            return chunk
        while not self._over:
            if self._error is not None:
                raise self._error
            try:
                reply = self._reply or await self._open()
                try:
                    data = await reply.read()
                except (ModelConnectionError, ModelTimeoutError):
                    if self._answer.decoder.finish is None:
                        raise
                    data = b""  # The answer is whole.
                self._answer.feed(data)
                self._over = self._answer.over
            except ModelError as error:
                had_reply = self._reply is not None
                if await self._retry(error):
                    continue
                self._error = error
                if not had_reply:
                    raise
            # What came before an error goes first.
            if deltas := self._answer.take():
                chunk = ChatChunk(deltas)
                self._may_retry = self._may_retry and not chunk.has_content
                if self._error is None or chunk.has_content:
                    return chunk
        raise StopAsyncIteration

    async def _open(self) -> Reply:
        self._reply, self._answer = await self._attempts.open()
        self._reply.use_nursery(self._nursery)
        return self._reply

    async def _retry(self, error: ModelError) -> bool:
        if self._reply is not None:
            self._attempts.redact(error, self._reply)
        await self._close_reply()
        return self._may_retry and await self._attempts.recover(error)

    async def _close_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            await reply.aclose()
