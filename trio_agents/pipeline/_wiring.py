"""Joins the steps of one run, from the last to the first."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from attrs import frozen
from trio.lowlevel import checkpoint

from ._chunks import Keyed
from ._functions import Converting, pour
from ._pipe import Pipe, Sink
from ._relay import Converter, Relay
from ._run import Flow, PipelineCall

_MOST_WITHOUT_TASK = 16  # In a row. Each adds frames to the stack of the task before it.


@frozen
class Branching:
    branches: Mapping[str, Sequence["Stage"]]


class Stage(NamedTuple):
    """What a step does, and the names under which listeners see its chunks, its own first."""

    work: Flow | Branching
    names: tuple[str, ...]


def connect(stages: Sequence[Stage], call: PipelineCall, out: Sink) -> Sink:
    """Start the stages, the last of which writes to `out`, and give the sink for their input."""
    converters: list[Converter] = []
    watched, without_task = "on_step_chunk" in call.observer.hooks, 0
    for work, names in reversed(stages):
        if watched:
            converters.insert(0, partial(_watched, call, names))
        if isinstance(work, Converting) and without_task < _MOST_WITHOUT_TASK:
            if work.may_flood:
                out, converters = _through(converters, call, out), []
            converters.insert(0, work.converter)
            without_task += 1
            continue
        out, converters = _through(converters, call, out), []
        if isinstance(work, Branching):
            if without_task >= _MOST_WITHOUT_TASK:
                out, without_task = call.start(_pass_on, out, names[0]), 0
            out = _Fork(call, work.branches, out)
            without_task += max(map(len, work.branches.values()))
        else:
            out, without_task = call.start(work, out, names[0]), 0
    return _through(converters, call, out)


def _through(converters: Sequence[Converter], call: PipelineCall, out: Sink) -> Sink:
    return Relay(call, converters, out) if converters else out


async def _pass_on(call: PipelineCall, source: Pipe, out: Sink) -> None:
    await pour(source, out)


async def _watched(
    call: PipelineCall, names: Sequence[str], chunks: AsyncIterator[Any]
) -> AsyncGenerator[Any, None]:
    async for chunk in chunks:
        for name in names:
            call.observer.notify("on_step_chunk", name, chunk)
        yield chunk


class _Fork(Sink):
    """Gives each chunk to every branch that still reads. All the branches write to `out`."""

    def __init__(
        self, call: PipelineCall, branches: Mapping[str, Sequence[Stage]], out: Sink
    ) -> None:
        super().__init__()
        self.out, self.call = out, call
        self._input_failed = False
        self._ends = [_BranchEnd(self, key) for key in branches]
        self._inputs = [connect(branches[end.key], call, end) for end in [*self._ends]]
        self._reading = self._inputs
        self._full: list[Sink] = []
        for sink in self._inputs:
            sink.when_abandoned(partial(self._stopped_reading, sink))
        out.when_abandoned(self._stop_branches)

    def put(self, chunk: Any) -> bool:
        self._full = [sink for sink in self._reading if sink.put(chunk)]
        return bool(self._full) or self.abandoned

    async def room(self) -> None:
        if not self._inputs:  # A writer that comes after `close` must hear that it is cancelled.
            await checkpoint()
        for sink in self._full or self._inputs:
            await sink.room()

    def close(self) -> None:
        super().close()
        self._input_failed = bool(self.call.errors)
        for sink in self._inputs:
            sink.close()
        self._inputs = self._reading = self._full = []  # They refer back to this.

    def _stopped_reading(self, sink: Sink) -> None:
        self._reading = [other for other in self._reading if other is not sink]
        if not self._reading:
            self.abandon()

    def _stop_branches(self) -> None:
        for end in self._ends:
            end.abandon()

    def branch_ended(self, end: "_BranchEnd") -> None:
        if end not in self._ends:
            return
        self._ends.remove(end)
        # A failure before the fork passes through the branches, behind their chunks.
        if not self._ends or (self.call.errors and not self._input_failed):
            self._stop_branches()
            self._ends.clear()
            self.out.close()


class _BranchEnd(Sink):
    def __init__(self, fork: _Fork, key: str) -> None:
        super().__init__()
        self.key, self._fork, self._silent = key, fork, True

    def put(self, chunk: Any) -> bool:
        self._silent = False
        keyed = Keyed()
        keyed[self.key] = chunk
        return self.abandoned or self._fork.out.put(keyed)

    async def room(self) -> None:
        await self._fork.out.room()

    def close(self) -> None:
        super().close()
        if self._silent and not (self._fork.call.errors or self._fork.call.stopped):
            self.put(None)
        self._fork.branch_ended(self)
