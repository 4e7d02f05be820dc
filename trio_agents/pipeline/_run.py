"""One run of a pipeline. It is a `Call`, which commits or undoes all that its steps do."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar

import trio
from attrs import frozen
from trio.lowlevel import checkpoint_if_cancelled, disable_ki_protection, enable_ki_protection

from .._runtime.call import Call
from .._runtime.channel import EventChannel
from .._runtime.limits import DEFAULT_LIMITS, Limits
from .._runtime.reader import Reader
from .._vocabulary.errors import SlowConsumerError
from .._vocabulary.listening import Listener, hooks_of
from .._vocabulary.results import Result
from ._chunks import gather
from ._pipe import TURN, Pipe, Sink, Waiters

T_co = TypeVar("T_co", covariant=True)

# A flow is a step's task: it reads the pipe and writes to the sink.
Flow: TypeAlias = Callable[["PipelineCall", Pipe, Sink], Awaitable[None]]


@frozen
class TakingWhole:
    """A flow whose `work` is given the sum of its input."""

    work: Callable[["PipelineCall", Any, Sink], Awaitable[None]]

    async def __call__(self, call: "PipelineCall", source: Pipe, out: Sink) -> None:
        await self.work(call, await gather(source), out)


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


class _Outlet(Pipe):
    """The pipe to a stream's reader, who may leave it full only for so long."""

    def __init__(self, call: Call[Any]) -> None:
        super().__init__(call)
        self._capacity = call.limits.buffer
        self._patience = call.limits.slow_consumer_timeout

    def _on_first_chunk(self) -> None:
        assert self._call.channel is not None
        self._call.channel.begin()

    async def _wait_for_reader(self) -> None:
        with trio.move_on_after(self._patience):
            return await self._writers.wait()
        if self._call.errors:
            self._call.stop()
        else:
            message = f"the reader left the stream's buffer full for {self._patience:g} s"
            self._call.fail(SlowConsumerError(message))
        await trio.lowlevel.checkpoint()

    def stop_waiting(self) -> None:
        """Make room for what is still in the other pipes, and never wait for the reader again."""
        self._capacity += DEFAULT_LIMITS.buffer
        self._max_weight += DEFAULT_LIMITS.buffer_bytes
        self._patience = 0
        self._writers.wake()


class _Ending(EventChannel):
    """A stream's channel carries only the call's end. The chunks go by `outlet`, at less cost."""

    outlet: _Outlet

    def dismiss_reader(self) -> None:
        super().dismiss_reader()
        self.outlet.abandon()


class PipelineCall(Call[Any]):
    """`connect` starts the steps that lead to a sink, and gives the one for `feed` to write to."""

    def __init__(
        self,
        connect: Callable[["PipelineCall", Sink], Sink],
        feed: Callable[[Sink], Awaitable[None]],
        options: PipelineOptions,
        *,
        streamed: bool,
    ) -> None:
        limits = options.get("limits") or DEFAULT_LIMITS
        ending = _Ending(limits, text_only=True) if streamed else None
        super().__init__(
            partial(PipelineCall._run_steps, connect=connect, feed=feed),
            limits,
            hooks_of(options.get("listeners", ())),
            channel=ending,
            conversation=options.get("conversation"),
            dependencies=options.get("dependencies"),
        )
        if ending is None:
            self._output = Pipe(self)
            self._output.only_summed = True
        else:
            self._output = ending.outlet = _Outlet(self)
        self._tasks = 0
        self._tasks_over = Waiters()

    async def _run_steps(
        self,
        connect: Callable[["PipelineCall", Sink], Sink],
        feed: Callable[[Sink], Awaitable[None]],
    ) -> Result[Any]:
        first = connect(self, self._output)
        await self._write(partial(feed, first), first, trio.CancelScope())
        whole = None if isinstance(self._output, _Outlet) else await gather(self._output)
        if self._tasks:
            await self._tasks_over.wait()
        if self.errors:
            raise self.errors[0]
        self._output.let_go()
        cut_short = self._output.abandoned
        return Result(whole, self.observer.usage, (), "interrupted" if cut_short else "stop")

    def start(self, flow: Flow, out: Sink, name: str) -> Pipe:
        """Run a flow until it ends, its reader leaves, or its input ends in a failure."""
        scope = trio.CancelScope()
        source = Pipe(self, on_failure=scope.cancel)
        source.only_summed = out.only_summed and isinstance(flow, TakingWhole)
        work = partial(flow, self, source, out)
        self.start_task(partial(self._write, work, out, scope, source), name)
        return source

    def start_task(self, task: Callable[[], Awaitable[None]], name: str) -> None:
        """Spawn a task that must end before the run does."""

        @enable_ki_protection
        async def counted() -> None:
            try:
                await task()
            finally:
                self._tasks -= 1
                if not self._tasks:
                    self._tasks_over.wake()

        self._tasks += 1
        self.spawn(counted, name)

    @enable_ki_protection
    async def _write(
        self,
        work: Callable[[], Awaitable[None]],
        out: Sink,
        scope: trio.CancelScope,
        source: Pipe | None = None,
    ) -> None:
        out.when_abandoned(scope.cancel)
        try:
            with scope:
                if source is not None:  # A feed always starts, as it must close its generator.
                    await checkpoint_if_cancelled()
                await _interruptible(work)
        except BaseException as error:
            self.fail_in_order(error)
        if source is not None:
            source.abandon()
        out.close()

    def fail_in_order(self, error: BaseException) -> None:
        """Fail, but first give the chunks before the error `Limits.grace` to reach the stream."""
        output, is_first = self._output, not (self.stopped or self.errors)
        if not (is_first and isinstance(output, _Outlet) and isinstance(error, Exception)):
            return self.fail(error)
        self.errors.append(error)
        output.stop_waiting()
        self.stop_after(self.limits.grace)

    def stop_and_keep(self) -> None:
        # Stopping would undo the agents that are still running. This has them finish instead.
        self._output.abandon()


@disable_ki_protection
async def _interruptible(work: Callable[[], Awaitable[None]]) -> None:
    """The user's code, which Ctrl-C must be able to break into."""
    await work()


class ChunkStream(Reader[None], Generic[T_co]):
    """A pipeline, read as its chunks. It commits in the read that ends the iteration.

    Nothing happens before `async with`, and entry waits for the first chunk. Leaving the block
    before the commit undoes every step. The stream keeps no chunk, so its `output` is `None`.
    """

    _channel: _Ending

    @enable_ki_protection
    async def __anext__(self) -> T_co:
        outlet = self._channel.outlet
        if outlet.left_in_batch % TURN:
            await checkpoint_if_cancelled()
        elif not await outlet.refill():
            await self._refill()
            raise StopAsyncIteration
        chunk: T_co = outlet.take()
        return chunk
