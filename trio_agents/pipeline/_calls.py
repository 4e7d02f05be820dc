"""A run as a call: its options, its transaction, and the streams that read it."""

from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar

from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._calling.caller import Reads
from .._calling.options import checked_metadata
from .._front.transaction import begin_transaction
from .._ledger.facts import Answered
from .._runtime.call import Call
from .._runtime.channel import EventChannel
from .._runtime.limits import DEFAULT_LIMITS, Limits
from .._runtime.reader import Reader
from .._vocabulary.events import FinalResponse
from .._vocabulary.listening import Listener, hooks_of
from .._vocabulary.results import Result
from ..stores._protocol import Store
from ._channel import BURST, Outlet
from ._events import PipelineEvent
from ._functions import pour
from ._run import Run, Stage, all_stages

T_co = TypeVar("T_co", covariant=True)

_END: Any = object()


class PipelineOptions(TypedDict, total=False):
    """The options of one run.

    Attributes:
        conversation: Given to each agent step that names none of its own.
        dependencies: Given to each agent and tool step that names none of its own.
        store: Keeps the run's record, for recovery. By default, the first durable agent's does.
        metadata: A small JSON object that is stored with that record.
        listeners: They see each step's chunks, and all that happens in the steps.
    """

    conversation: str | None
    dependencies: Any
    store: Store | None
    metadata: Mapping[str, Any] | None
    listeners: Iterable[Listener]
    limits: Limits | None


def checked(options: PipelineOptions) -> PipelineOptions:
    known = PipelineOptions.__optional_keys__
    if unknown := options.keys() - known:
        raise TypeError(f"unknown option {min(unknown)!r}; there are {sorted(known)}")
    if (metadata := options.get("metadata")) is not None:
        options["metadata"] = checked_metadata(metadata)
    return {**options, "listeners": tuple(options.get("listeners", ()))}


class _Ending(EventChannel):
    """What the reader reads after its `outlet`: news of undoing, and the call's end."""

    outlet: Outlet

    def dismiss_reader(self) -> None:
        super().dismiss_reader()
        self.outlet.abandon()


class PipelineCall(Call[Any]):
    def __init__(
        self,
        stages: Sequence[Stage],
        chunks: AsyncIterable[Any] | Iterable[Any],
        options: PipelineOptions,
        reads: Reads,
    ) -> None:
        limits, store = options.get("limits") or DEFAULT_LIMITS, options.get("store")
        every, ending = all_stages(stages), None
        if store is None:  # Known now, so that a tool step before that agent is journaled too.
            store = next((it.store for it in every if it.store is not None), None)
        if reads is not None:
            ending = _Ending(limits, text_only=reads == "text")
            ending.outlet = Outlet(limits, ending, spare=2 * len(every))  # For starts and ends.
        super().__init__(
            partial(_work, stages, chunks, store),
            limits,
            hooks_of(options.get("listeners", ())),
            channel=ending,
            conversation=options.get("conversation"),
            dependencies=options.get("dependencies"),
            metadata=options.get("metadata"),
        )

    def finish(self) -> None:
        """Stopping would undo the agents that still run. They finish as their reader leaves."""


async def _work(
    stages: Sequence[Stage],
    chunks: AsyncIterable[Any] | Iterable[Any],
    store: Store | None,
    call: Call[Any],
) -> Result[Any]:
    begin_transaction(call, store)
    outlet = call.channel.outlet if isinstance(call.channel, _Ending) else None
    result = await Run(call, outlet).work(stages, lambda task, _: pour(chunks, task))
    assert call.entry is not None
    call.log.add(Answered(call.entry.key, result.finish_reason))
    return result


class _Stream(Reader[None]):
    _channel: _Ending
    _reads = 0

    async def _next(self) -> Any:
        """The next item, or `_END` once the run is over. It commits in here."""
        if not self._ended:
            self._reads += 1
            if not self._reads % BURST:
                await checkpoint()
            await checkpoint_if_cancelled()
            if (item := await anext(self._channel.outlet, _END)) is not _END:
                return item
        return self._channel.take() if await self._refill() else _END


class ChunkStream(_Stream, Generic[T_co]):
    """A pipeline, read as its chunks. It commits in the read that ends the iteration.

    Nothing happens before `async with`, and entry waits for the first chunk. Leaving the block
    before the commit undoes every step. The stream keeps no chunk, so its `output` is `None`.
    """

    @enable_ki_protection
    async def __anext__(self) -> T_co:
        chunk: T_co = await self._next()
        if chunk is _END:
            raise StopAsyncIteration
        return chunk


class PipelineEventStream(_Stream):
    """A pipeline, read as its steps' events. It commits in the read that yields `FinalResponse`.

    In all else it is like a `ChunkStream`.
    """

    @enable_ki_protection
    async def __anext__(self) -> PipelineEvent:
        had_ended = self._ended
        event: PipelineEvent = await self._next()
        if event is not _END:
            return event
        if had_ended or not self.committed:
            raise StopAsyncIteration
        return FinalResponse(self.result)
