"""Steps that hold other steps: the branches of `parallel`, and a chain with a name."""

from collections.abc import Mapping, Sequence
from typing import Any

import trio

from ._channel import ChunkChannel
from ._chunks import Keyed
from ._run import Stage, StepTask


def parallel_stage(branches: Mapping[str, Sequence[Stage]]) -> Stage:
    inner = [stage for stages in branches.values() for stage in stages]
    return Stage("parallel", lambda task, _: _Branches(task).run(branches), inner=inner)


def named_stage(name: str, stages: Sequence[Stage]) -> Stage:
    return Stage(
        name,
        lambda task, _: _Branches(task).run({None: stages}),
        waits_for_all=all(stage.waits_for_all for stage in stages),
        inner=stages,
    )


class _Branches:
    """Their steps are the run's tasks, so that they are stopped as any step is: by a channel."""

    _input_failed = False

    def __init__(self, task: StepTask) -> None:
        self._task = task
        self._inputs: list[ChunkChannel] = []

    async def run(self, branches: Mapping[Any, Sequence[Stage]]) -> None:
        """The chunks of a branch with no key are passed on as they are."""
        task, run = self._task, self._task.run
        ends = {key: run.channel() for key in branches}
        for key, stages in branches.items():
            path, only_summed = ((), task.only_summed) if key is None else ((key,), False)
            self._inputs.append(run.start(stages, ends[key], task, path, only_summed=only_summed))
            self._inputs[-1].when_abandoned(self._stop_input_if_unread)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._distribute)
                async with trio.open_nursery() as collectors:
                    for key, end in ends.items():
                        collectors.start_soon(self._collect, key, end)
                nursery.cancel_scope.cancel()
        finally:
            for end in ends.values():
                end.abandon()
            for channel in self._inputs:
                channel.close(whole=channel.is_whole)
        if not all(end.is_whole for end in ends.values()):
            task.stop()

    def _stop_input_if_unread(self) -> None:
        if all(channel.abandoned for channel in self._inputs):
            self._task.source.abandon()

    async def _distribute(self) -> None:
        source = self._task.source
        async for chunk in source:
            self._task.begin()
            for channel in self._inputs:
                if channel.is_full:
                    await channel.wait_for_room()
                channel.put(chunk)
        self._input_failed = not (source.is_whole or source.abandoned)
        for channel in self._inputs:
            channel.close(whole=source.is_whole)

    async def _collect(self, key: str | None, end: ChunkChannel) -> None:
        task, silent = self._task, True
        chunk: Any
        async for chunk in end:
            silent = False
            await task.send(chunk if key is None else Keyed({key: chunk}))
        if end.is_whole and silent and key is not None:
            await task.send(Keyed({key: None}))
        # A failure before the branches passes through all of them, behind their chunks.
        if not (end.is_whole or self._input_failed):
            task.stop()
