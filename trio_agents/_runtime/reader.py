"""The reader's side of a streamed call."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import copy_context
from typing import Any, Generic, Self, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from .._ledger import history
from .._offload import maybe_await
from .._vocabulary.errors import CallStoppedError, UsageError
from .._vocabulary.listening import logger
from .._vocabulary.messages import Message
from .._vocabulary.results import Result
from .call import Call
from .channel import EventChannel
from .limits import Limits
from .outcome import interrupt_in, leaves, notice_interrupt, one_error
from .state import DECIDED

T = TypeVar("T")


class Reader(Generic[T]):
    """One streamed call, from `async with` to the block's end. Subclasses shape what is read."""

    # These are set anew at each entry.
    _channel: EventChannel
    _cancelled: bool  # By `cancel`, so being undone is no error.
    _ended: bool  # There is nothing more to read.
    _told: bool  # The call's error has been raised.

    def __init__(self, make_call: Callable[[], Call[T] | Awaitable[Call[T]]]) -> None:
        self._make_call = make_call
        self._context = copy_context()
        self._call: Call[T] | None = None
        self._block: AbstractAsyncContextManager[trio.Nursery] | None = None

    @property
    def committed(self) -> bool:
        """Whether the call's effects and turn stand."""
        return self._call is not None and self._call.committed

    @property
    def result(self) -> Result[T]:
        """The result, once the call has committed."""
        if self._call is None or not self._call.committed or self._call.result is None:
            raise CallStoppedError("the call has not committed, so it has no result")
        return self._call.result

    @property
    def output(self) -> T:
        """The last round's answer, once the call has committed."""
        return self.result.output

    @property
    def messages(self) -> list[Message]:
        """The turn as history has it once the call is over, whether or not it committed."""
        if self.committed:
            return list(self.result.messages)
        return history.turn(self._call.entry) if self._call and self._call.entry else []

    @property
    def limits(self) -> Limits:
        """Those of the call, once the stream has been entered."""
        return self._entered().limits

    def cancel(self) -> None:
        """Stop the call and undo it. After the commit this does nothing."""
        call = self._entered()
        if call.state not in DECIDED:
            self._cancelled = True
            call.abort()
            self._channel.dismiss_reader()

    @enable_ki_protection
    async def finish(self) -> Result[T | str]:
        """Stop the call and keep what was done. The output is the text that has been read."""
        call = self._entered()
        if not call.committed:
            await checkpoint_if_cancelled()
            call.finish()
            self._channel.dismiss_reader()
            with trio.CancelScope(shield=True):
                await call.wait_until_over()
            self._channel.ready.clear()
            self._ended = True
            await self._conclude()
        return self.result

    @enable_ki_protection
    async def read_ahead(self) -> list[Any]:
        """For code that relays a stream in bulk: wait, and give all the items that are ready.

        Text comes as plain strings. It never commits: at the end it gives none, and an ordinary
        read must follow.
        """
        channel = self._channel
        await checkpoint_if_cancelled()
        with suppress(trio.EndOfChannel):
            while not (channel.ready or channel.is_drained or self._ended):
                await channel.refill()
        return [channel.take() for _ in range(len(channel.ready))]

    def set_delivered(self, characters: int) -> None:
        """For such code too: history is to hold only this much of the text that it has read."""
        self._channel.text_received = characters

    def _entered(self) -> Call[T]:
        if self._call is None:
            raise UsageError("a stream does nothing until it is entered: use `async with`")
        return self._call

    def __aiter__(self) -> Self:
        self._entered()
        return self

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise UsageError("this stream is open already; ask for another")
        self._call = call = await maybe_await(self._make_call())
        assert call.channel is not None
        self._channel = call.channel
        self._cancelled = self._told = self._ended = False
        self._block = trio.open_nursery()
        nursery = await self._block.__aenter__()
        self._context.run(lambda: nursery.start_soon(self._live, nursery, name="trio_agents call"))
        try:
            await self._channel.began_or_closed.wait()
            if not self._channel.began:
                await self._conclude()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    @enable_ki_protection
    async def _live(self, nursery: trio.Nursery) -> None:
        call = self._entered()
        await call.live()
        if call.errors and interrupt_in(*call.errors):
            nursery.cancel_scope.cancel()  # The block may not be reading, and Ctrl-C cannot wait.

    @enable_ki_protection
    async def _refill(self) -> bool:
        """Wait until something is ready, or the call is over. The call commits in here."""
        call, channel = self._entered(), self._channel
        try:
            while not channel.ready and not self._ended:
                if channel.is_drained and not channel.reader_done.is_set():
                    await checkpoint_if_cancelled()
                    channel.reader_done.set()
                elif call.state not in DECIDED:
                    await channel.refill()
                    continue
                with trio.CancelScope(shield=True):
                    await channel.refill()
            return bool(channel.ready)
        except trio.EndOfChannel:
            self._ended = True
        await self._conclude()
        return False

    async def _conclude(self) -> None:
        """Raise what ended the call, if the reader is to hear of it."""
        call = self._entered()
        if call.committed and not call.errors:
            return await notice_interrupt()
        if not call.committed:
            await checkpoint_if_cancelled()
        error = self._pending_error()
        self._told = True
        if isinstance(error, StopAsyncIteration):  # From a read, it would pass for the end.
            raise RuntimeError("the call failed with StopAsyncIteration") from error
        if error is not None:
            raise error
        if not self._cancelled:
            raise CallStoppedError("the call was stopped from outside, and has been undone")

    def _pending_error(self, *outside: BaseException) -> BaseException | None:
        call = self._entered()
        errors, unsettled = call.errors, call.unsettled
        if self._told:
            errors, unsettled = [], unsettled if interrupt_in(*outside) else []
        elif self._cancelled and not unsettled and not interrupt_in(*errors):
            for error in errors:
                logger.warning("a cancelled call also raised an error", exc_info=error)
            errors = []
        return call.explained(one_error([*outside, *errors], unsettled, committed=call.committed))

    @enable_ki_protection
    async def __aexit__(
        self, kind: object, raised: BaseException | None, traceback: object
    ) -> None:
        call = self._entered()
        assert self._block is not None
        if not call.is_over:
            call.abort()
            self._channel.dismiss_reader()
        outside = [] if raised is None else [raised]
        try:
            # The block's own exception does not go through the nursery, which would wrap it.
            await self._block.__aexit__(None, None, None)
            if raised is None and not call.committed:
                await checkpoint_if_cancelled()
        except BaseException as error:
            outside += leaves(error)
        self._channel.ready.clear()
        self._block, self._ended = None, True
        has_news = outside or call.errors or not call.committed
        error_out = self._pending_error(*outside) if has_news else None
        self._told = True
        if error_out is not None and error_out is not raised:
            raise error_out
