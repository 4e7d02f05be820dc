"""One run of a pipeline: a task for each step, in a call that commits or undoes all they do.

Chunks go forwards on channels. Two kinds of news follow the same channels. A step that ends
abandons its input, which cancels the step before it. A step that is stopped closes its output as
not whole, which cancels the step after it once that has read what came before.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, TypeAlias

import trio
from attrs import Factory, frozen
from trio.lowlevel import (
    checkpoint,
    checkpoint_if_cancelled,
    disable_ki_protection,
    enable_ki_protection,
)

from .._runtime.call import Call
from .._vocabulary.requests import FinishReason
from .._vocabulary.results import Result
from ..stores._protocol import Store
from ._channel import BURST, ChunkChannel, Outlet
from ._chunks import Sum
from ._events import Path, Status, StepChunk, StepEnded, StepStarted

# A step's work. It is given its input, and yields chunks with `StepTask.send`.
Flow: TypeAlias = Callable[["StepTask", Any], Awaitable[None]]


@frozen
class Stage:
    """One step of a pipeline.

    Attributes:
        takes_whole: Whether `flow` is given the sum of its input, and not the chunks.
        waits_for_all: Whether it does nothing until its whole input has come.
        store: That of its agent, if that outlasts a crash.
        inner: The steps inside it.
    """

    name: str
    flow: Flow
    takes_whole: bool = False
    waits_for_all: bool = Factory(lambda self: self.takes_whole, takes_self=True)
    store: Store | None = None
    inner: Sequence["Stage"] = ()


def all_stages(stages: Sequence[Stage]) -> list[Stage]:
    return [it for stage in stages for it in (stage, *all_stages(stage.inner))]


class Run:
    """The work of a pipeline's call. A stream's `outlet` gets its chunks, or else its `events`.

    Attributes:
        error: That of a step, while the chunks before it go on to the stream's reader.
    """

    error: Exception | None = None
    _nursery: trio.Nursery

    def __init__(self, call: Call[Any], outlet: Outlet | None) -> None:
        self.call, self._outlet = call, outlet
        self.events = outlet if call.wants_events else None
        self.is_watched = call.wants_events or "on_step_chunk" in call.observer.hooks

    async def work(self, stages: Sequence[Stage], feed: Flow) -> Result[Any]:
        outlet, output = self._outlet, Sum()
        last = self.channel() if outlet is None or self.events else outlet
        if outlet is not None:
            outlet.on_overflow = self._stop
            outlet.when_abandoned(last.abandon)
        try:
            async with trio.open_nursery() as self._nursery:
                first = self.start(stages, last, only_summed=outlet is None)
                await StepTask(self, Stage("", feed), self.channel(), first, ()).live()
                if last is not outlet:
                    async for chunk in last:
                        if outlet is None:
                            output.add(chunk)
        finally:
            if self.error is not None:
                self.call.fail(self.error)
            if outlet is not None:
                outlet.close(whole=True)
                del outlet.on_overflow
        observer = self.call.observer
        reason: FinishReason = "interrupted" if outlet and outlet.abandoned else "stop"
        return Result(output.value(), observer.usage, (), reason, call_id=observer.invocation.id)

    def channel(self) -> ChunkChannel:
        limits = self.call.limits
        return ChunkChannel(min(BURST, limits.buffer), limits.buffer_bytes)

    def start(
        self,
        stages: Sequence[Stage],
        out: ChunkChannel,
        outer: "StepTask | None" = None,
        branch: Path = (),
        *,
        only_summed: bool = False,
    ) -> ChunkChannel:
        """Start a chain of steps that ends in `out`, and give the channel for its input."""
        for position, stage in reversed([*enumerate(stages)]):
            path = (*(outer.path if outer else ()), *branch, position)
            task = StepTask(self, stage, self.channel(), out, path, outer)
            task.is_last = outer is None and position == len(stages) - 1
            task.only_summed = only_summed and not self.is_watched
            self._nursery.start_soon(task.live, name=f"step {stage.name}")
            out, only_summed = task.source, only_summed and stage.waits_for_all
        return out

    def fail(self, error: BaseException) -> None:
        """In a stream, the chunks before the first error get `Limits.grace` to come through."""
        call, outlet = self.call, self._outlet
        if outlet and isinstance(error, Exception) and self.error is None and not call.stopped:
            self.error = error
            outlet.bypass()
            call.scope.deadline = trio.current_time() + call.limits.grace
        else:
            self._stop(error)
            call.fail(error)

    def _stop(self, error: BaseException) -> None:
        self.call.fail(self.error or error)


class StepTask:
    """One step in one run. The step with no `path` feeds the first, and is not reported.

    Attributes:
        only_summed: Whether nobody looks at its chunks until all have come, or leaves before.
    """

    is_last = only_summed = _has_started = False
    _sent = 0

    def __init__(
        self,
        run: Run,
        stage: Stage,
        source: ChunkChannel,
        out: ChunkChannel,
        path: Path,
        outer: "StepTask | None" = None,
    ) -> None:
        self.run, self.call, self.source, self.out, self.path = run, run.call, source, out, path
        self._stage, self._outer = stage, outer
        self._is_watched = run.is_watched and bool(path)
        self._scope = trio.CancelScope()

    @enable_ki_protection
    async def live(self) -> None:
        """Never raises."""
        status: Status = "stopped"
        self.out.when_abandoned(self.stop)
        try:
            with self._scope:
                await self._work()
                status = "stopped" if self._scope.cancel_called or self.out.abandoned else "done"
        except BaseException as error:
            self.run.fail(error)
            status = "failed" if isinstance(error, Exception) else "stopped"
        if self._has_started and self.run.events:
            self.run.events.put(StepEnded(self._stage.name, self.path, status))
        self.source.abandon()
        self.out.close(whole=status == "done")

    @disable_ki_protection
    async def _work(self) -> None:
        """The user's code, which Ctrl-C must be able to break into."""
        given: Any = _Input(self)
        if self._stage.takes_whole:
            whole = Sum()
            async for chunk in self.source:
                whole.add(chunk)
            await self.end_input()
            given = whole.value()
        await self._stage.flow(self, given)

    def stop(self) -> None:
        self._scope.cancel()

    def begin(self) -> None:
        """It has had input, or has something to yield."""
        if self._is_watched and not self._has_started:
            self._has_started = True
            if self._outer is not None:
                self._outer.begin()
            if self.run.events:
                self.run.events.put(StepStarted(self._stage.name, self.path))

    async def end_input(self) -> None:
        """Raises `Cancelled` unless the input was whole, lest the step take half for all of it."""
        if not self.source.is_whole or self.run.error is not None:
            self.stop()
        await checkpoint_if_cancelled()
        self.begin()

    async def send(self, chunk: Any) -> None:
        """Waits for room. If it raises, the chunk was not sent."""
        out = self.out
        self._sent += 1
        if not self._sent % BURST or out.abandoned:
            await checkpoint()
        if self._is_watched:
            await self._report(chunk)
        elif out.is_full:
            await out.wait_for_room()
        out.put(chunk)

    async def _report(self, chunk: Any) -> None:
        self.begin()
        events = self.run.events
        while full := next((it for it in (self.out, events) if it and it.is_full), None):
            await full.wait_for_room()
        self.call.observer.notify("on_step_chunk", self._stage.name, chunk)
        if events is not None:
            events.put(StepChunk(self._stage.name, self.path, chunk, self.is_last))


class _Input:
    """The chunks, for a step that takes them as they come."""

    def __init__(self, task: StepTask) -> None:
        self._task = task

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        task = self._task
        try:
            chunk = await anext(task.source)
        except StopAsyncIteration:
            pass
        else:
            task.begin()
            return chunk
        await task.end_input()
        raise StopAsyncIteration
