"""One run of a pipeline. It is a `Call`, which commits or undoes all that its steps do."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled, disable_ki_protection, enable_ki_protection

from .._runtime.call import Call
from .._runtime.channel import EventChannel
from .._runtime.limits import DEFAULT_LIMITS, Limits
from .._runtime.reader import Reader
from .._vocabulary.listening import Listener, hooks_of
from .._vocabulary.results import Result
from ._pipe import CAPACITY, Pipe

T_co = TypeVar("T_co", covariant=True)

# A flow is a step's task: it reads the first pipe and writes the second.
Flow: TypeAlias = Callable[["PipelineCall", Pipe, Pipe], Awaitable[None]]


class PipelineOptions(TypedDict, total=False):
    """The options of one run.

    Attributes:
        conversation: Given to each agent step that names none of its own.
        dependencies: Given to each agent and tool step that names none of its own.
        listeners: They see each step's chunks, and all that happens in the steps.
    """

    conversation: str | None
    dependencies: Any
    listeners: Iterable[Listener]
    limits: Limits | None


class _ChunkChannel(EventChannel):
    """Accounts for a batch at a time: each of its chunks counts for an equal share."""

    async def send_batch(self, chunks: list[Any], weight: int) -> None:
        share, sent = weight // len(chunks) + 1, 0
        while sent < len(chunks) and not self._sealed:
            if (room := self._room()) <= 0:
                await self._wait_for_room()
                continue
            fit = (self.limits.buffer_bytes - self._other_bytes) // share or 1
            part = chunks[sent : sent + min(room, fit, CAPACITY)]
            sent += len(part)
            self._sizes += [share] * len(part)
            self._other_bytes += share * len(part)
            self._put(part)

    def take(self) -> Any:
        self._other_bytes -= self._sizes.popleft()
        if self._producer_waits:
            self._wake_one()
        return self.ready.popleft()


class PipelineCall(Call[Any]):
    """Runs each step in a task of its own. `wire` starts them, and gives the last one's pipe."""

    def __init__(
        self, wire: Callable[["PipelineCall"], Pipe], options: PipelineOptions, *, streamed: bool
    ) -> None:
        limits = options.get("limits") or DEFAULT_LIMITS
        self._chunks = _ChunkChannel(limits, text_only=True) if streamed else None
        super().__init__(
            lambda _: self._run_steps(wire),
            limits,
            hooks_of(options.get("listeners", ())),
            channel=self._chunks,
            conversation=options.get("conversation"),
            dependencies=options.get("dependencies"),
        )
        self._steps_running = 0
        self._steps_over = trio.Event()

    async def _run_steps(self, wire: Callable[["PipelineCall"], Pipe]) -> Result[Any]:
        self._last = last = wire(self)
        output = None
        if (channel := self._chunks) is None:
            output = await last.gather()
        else:
            while batch := await last.take():
                channel.begin()
                await channel.send_batch([*batch], last.batch_weight)
        await self._steps_over.wait()
        if self.errors:
            raise self.errors[0]
        return Result(output, self.observer.usage, (), "interrupted" if last.abandoned else "stop")

    def start(self, flow: Flow, source: Pipe, name: str) -> Pipe:
        """Run a flow until it ends, its reader leaves, or its input ends in a failure."""
        out, scope = Pipe(self), trio.CancelScope()
        out.on_abandon = source.on_failure = scope.cancel
        self._steps_running += 1
        self.spawn(partial(self._run_step, flow, source, out, scope), name)
        return out

    @enable_ki_protection
    async def _run_step(self, flow: Flow, source: Pipe, out: Pipe, scope: trio.CancelScope) -> None:
        try:
            with scope:
                await checkpoint_if_cancelled()
                await _interruptible(flow, self, source, out)
        except BaseException as error:
            self.fail_in_order(error)
        source.abandon()
        out.close()
        self._steps_running -= 1
        if not self._steps_running:
            self._steps_over.set()

    def fail_in_order(self, error: BaseException) -> None:
        """Fail, but first give the chunks before the error `Limits.grace` to reach the stream."""
        if self._chunks is None or self.stopped or self.errors or not isinstance(error, Exception):
            return self.fail(error)
        self.errors.append(error)
        self._chunks.stop_waiting(self.stop)
        self.stop_after(self.limits.grace)

    def stop_and_keep(self) -> None:
        # Stopping would undo the agents that are still running. This has them finish instead.
        self._last.abandon()


@disable_ki_protection
async def _interruptible(flow: Flow, call: PipelineCall, source: Pipe, out: Pipe) -> None:
    """The user's code, which Ctrl-C must be able to break into."""
    await flow(call, source, out)


class ChunkStream(Reader[None], Generic[T_co]):
    """A pipeline, read as its chunks. It commits in the read that ends the iteration.

    Nothing happens before `async with`, and entry waits for the first chunk. Leaving the block
    before the commit undoes every step. The stream keeps no chunk, so its `output` is `None`.
    """

    @enable_ki_protection
    async def __anext__(self) -> T_co:
        if self._channel.ready:
            await checkpoint_if_cancelled()
        elif not await self._refill():
            raise StopAsyncIteration
        chunk: T_co = self._channel.take()
        return chunk
