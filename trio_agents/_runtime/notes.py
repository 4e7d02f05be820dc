"""What a tool remembers for its compensator."""

from typing import Any

from .._ledger import facts
from .._ledger.entries import RunEntry
from .._ledger.values import Value
from .._tools.context import Notes
from .._vocabulary import errors
from .call import Call
from .settling import any_codec


class DurableNotes(Notes):
    def __init__(self, call: Call[Any], run: RunEntry, strict: bool) -> None:
        super().__init__(run.remembered and run.remembered.load(any_codec))
        self._call, self._run, self._strict = call, run, strict

    async def keep(self, value: Any) -> None:
        if self._run.started is None or self._run.ended is not None:
            raise errors.CallStoppedError("only a tool that is running can remember")
        # A copy, so that the compensator gets the same whether or not there is a crash.
        kept = Value(snapshot(value), any_codec)
        if self._strict and kept.lost:
            raise errors.UsageError(f"that value would not outlast a crash: {kept.lost}")
        self._call.log.add(facts.Remembered(self._run.key, kept))
        await self._call.log.flush()
        self.value = value


def snapshot(value: Any) -> Any:
    """Plain containers are copied. Any other object may be a handle, which must stay itself."""
    if type(value) is dict:
        return {key: snapshot(it) for key, it in value.items()}
    return [*map(snapshot, value)] if type(value) is list else value
