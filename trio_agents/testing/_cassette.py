"""Records a model's answers in a file, and replays them."""

import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from os import PathLike
from pathlib import Path
from typing import Self

import trio

from .._models.output_modes import OutputMode
from .._models.protocol import Begun, FullModel, Model, full_model, whole_answer
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import ContextLengthError, DefinitionError, UsageError
from .._vocabulary.requests import NO_SETTINGS, ChatRequest, ChatResponse
from ._recordings import Recording, fingerprint, from_json, to_json


class Cassette:
    """A model that replays what `model` once answered to the same request, chunk by chunk.

    A request that the file at `path` lacks goes to `model` and is added; with `record=False` it
    raises. `model` may be a string for `open_model`, which is opened only to record, so replaying
    needs no key. The file holds the answers, and of each request only a hash and its last words.
    """

    output_mode: OutputMode = "native"  # The model inside gets its output in its own way.

    def __init__(
        self, model: Model | str, path: str | PathLike[str], *, record: bool = True
    ) -> None:
        self._given = model
        self._model = None if isinstance(model, str) else full_model(model)
        self.name = model if isinstance(model, str) else str(getattr(model, "name", ""))
        self.settings = self._model.settings if self._model else NO_SETTINGS
        self._path = Path(path)
        self._record = record
        self._recordings: list[Recording] = []
        if self._path.exists():
            self._recordings = from_json(self._path.read_bytes(), self._path)
        elif not record:
            raise DefinitionError(f"there is no cassette at {self._path}; record it first")
        self._stored: dict[str, list[Recording]] = {}
        for recording in self._recordings:
            self._stored.setdefault(recording.request, []).append(recording)
        self._played: Counter[str] = Counter()
        self._saving = threading.Lock()
        self._stack = AsyncExitStack()
        self._is_open = self._was_asked = False

    def __repr__(self) -> str:
        return f"Cassette({self.name!r}, {os.fspath(self._path)!r})"

    async def __aenter__(self) -> Self:
        """Enters the model only if there is nothing to replay, as that may load one."""
        if not self._stored and isinstance(self._given, AbstractAsyncContextManager):
            await self._stack.enter_async_context(self._given)
            self._is_open = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        model = self._model if isinstance(self._given, str) else self._given
        if self._was_asked and not self._is_open and isinstance(model, AbstractAsyncContextManager):
            await self._stack.enter_async_context(model)
        self._is_open = self._was_asked = False
        await self._stack.aclose()

    async def chat(self, request: ChatRequest) -> ChatResponse:
        return await whole_answer(self._play(request, streamed=False))

    def stream(self, request: ChatRequest) -> AbstractAsyncContextManager[AsyncIterator[ChatChunk]]:
        """An answer is recorded whole before its first chunk is given, as a reader may stop."""
        return self._play(request, streamed=True)

    @asynccontextmanager
    async def _play(
        self, request: ChatRequest, *, streamed: bool
    ) -> AsyncIterator[AsyncIterator[ChatChunk]]:
        await trio.lowlevel.checkpoint()
        key = fingerprint(self.name, self.settings | request.settings, request)
        if stored := self._stored.get(key):
            # A request that was made twice had two answers. After the last, the first comes again.
            recording = stored[self._played[key] % len(stored)]
            self._played[key] += 1
        else:
            recording = await self._make_recording(key, request, streamed)
        if recording.too_long is not None:
            raise ContextLengthError(recording.too_long, status=400)
        first, *rest = recording.chunks or [ChatChunk()]
        yield Begun(first, _Playback(rest))

    async def _make_recording(self, key: str, request: ChatRequest, streamed: bool) -> Recording:
        """A failure is not recorded, but for the one that the same request always gets."""
        ending = request.messages[-1].text[-80:] if request.messages else ""
        if not self._record:
            raise UsageError(
                f"{self._path} has no answer to the request that ends {ending!r}; if the prompt, "
                "the tools or the settings have changed, record it again"
            )
        model, self._was_asked = self._opened_model(), True
        try:
            if streamed:
                async with model.stream(request) as stream:
                    recording = Recording(key, ending, [chunk async for chunk in stream])
            else:
                chunk = ChatChunk.from_response(await model.chat(request))
                recording = Recording(key, ending, [chunk])
        except ContextLengthError as error:
            recording = Recording(key, ending, [], error.message)
        self._recordings.append(recording)
        with trio.CancelScope(shield=True):  # It has been paid for.
            await trio.to_thread.run_sync(self._save)
        return recording

    def _opened_model(self) -> FullModel:
        if self._model is None:
            from ..providers import open_model

            self._model = open_model(self.name)
        return self._model

    def _save(self) -> None:
        with self._saving:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
            draft.write_bytes(to_json(list(self._recordings)))
            draft.replace(self._path)


class _Playback:
    """Each chunk is a scheduling point, at which a sweep can cancel."""

    def __init__(self, chunks: Iterable[ChatChunk]) -> None:
        self._chunks = iter(chunks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        await trio.lowlevel.checkpoint()
        for chunk in self._chunks:
            return chunk
        raise StopAsyncIteration
