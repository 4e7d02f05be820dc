"""Races a second request against one that is slow to begin."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from .._models.protocol import Begun, FullModel, Model, whole_answer
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import DefinitionError
from .._vocabulary.requests import ChatRequest, ChatResponse
from ._wrapper import Wrapper, begin


class Hedge(Wrapper):
    """Asks `backup`, or `model` again, if no content has come after `delay` seconds.

    The first to give content wins, and the other is cancelled. One that fails loses, and when no
    request is left the first error is raised.
    """

    def __init__(self, model: Model, backup: Model | None = None, *, delay: float) -> None:
        super().__init__(model, model if backup is None else backup)
        if not delay >= 0:
            raise DefinitionError("delay must not be negative")
        self._delay = delay

    async def chat(self, request: ChatRequest) -> ChatResponse:
        """It streams inside, so that a long answer is not taken for a slow one."""
        return await whole_answer(self.stream(request))

    @asynccontextmanager
    async def stream(self, request: ChatRequest) -> AsyncIterator[AsyncIterator[ChatChunk]]:
        race, failure = _Race(request), None
        try:
            async with trio.open_nursery() as nursery:
                race.enter(nursery, self.models[0])
                with trio.move_on_after(self._delay):
                    await race.decided.wait()
                if not race.decided.is_set():
                    race.enter(nursery, self.models[1])
                    await race.decided.wait()
                yield race.result()
                race.read.set()
        except BaseExceptionGroup as group:
            faults = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)]
            failure, *others = faults or group.exceptions[:1]
            for other in others:
                failure.add_note(f"At the same time: {other!r}")
        if failure is not None:
            raise failure


class _Race:
    """Each request opens and closes its stream in a task of its own, as a stream may hold tasks."""

    def __init__(self, request: ChatRequest) -> None:
        self.decided = trio.Event()
        self.read = trio.Event()
        self._request = request
        self._scopes: list[trio.CancelScope] = []
        self._errors: list[Exception] = []
        self._winner: Begun | None = None

    def enter(self, nursery: trio.Nursery, model: FullModel) -> None:
        self._scopes.append(scope := trio.CancelScope())
        nursery.start_soon(self._run, model, scope)

    async def _run(self, model: FullModel, scope: trio.CancelScope) -> None:
        won = False
        with scope:
            try:
                async with AsyncExitStack() as stack:
                    chunks = await begin(model, self._request, stack)
                    if self._winner is None:
                        self._winner, won = chunks, True
                        for other in self._scopes:
                            if other is not scope:
                                other.cancel()
                        self.decided.set()
                        await self.read.wait()
            except Exception as error:
                if won:
                    raise
                self._errors.append(error)
                if len(self._errors) == len(self._scopes):
                    self.decided.set()

    def result(self) -> Begun:
        if self._winner is not None:
            return self._winner
        first, *others = self._errors
        for error in others:
            first.add_note(f"The other request failed too: {type(error).__name__}: {error}")
        raise first
