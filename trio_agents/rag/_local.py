"""An embedder and a reranker that run in this process, with no key and no server."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal, Self, TypeVar

import trio

from .._per_run import PerRun
from .._vocabulary.errors import DefinitionError
from .._vocabulary.listening import observed
from .._vocabulary.results import Content
from ._concurrency import gather
from ._embedding import TokenLimit, best_scored, searchable_text
from ._retrieval import require_positive
from ._stages import shortened

if TYPE_CHECKING:
    from ._encoder import Encoder

T = TypeVar("T")

_TEXTS_PER_JOB = 4
# Bytes to a token. An English model gets about 5 from English, 3 from German and 1 from Chinese.
_HALTING, _FLUENT = 3.7, 4.3


def _load(name: str) -> "Encoder":
    from ._encoder import Encoder

    return Encoder(name)


class _LocalModel:
    def __init__(self, name: str | os.PathLike[str], threads: int | None) -> None:
        require_positive(threads=threads)
        self._model = os.fspath(name)
        self._threads = threads or min(os.cpu_count() or 1, 8)
        self._working, self._loading = (
            PerRun(partial(trio.CapacityLimiter, self._threads)),
            PerRun(partial(trio.CapacityLimiter, 1)),
        )
        self._encoder: Encoder | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r})"

    async def __aenter__(self) -> Self:
        """Load the model now, not on first use."""
        await self._loaded()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._encoder = None

    async def _loaded(self) -> "Encoder":
        if self._encoder is None:
            async with self._loading.get():
                # A download cannot be interrupted. If it is left, it only fills the cache.
                self._encoder = self._encoder or await trio.to_thread.run_sync(
                    _load, self._model, abandon_on_cancel=True
                )
        return self._encoder

    async def _map(
        self, kind: str, function: Callable[["Encoder", str], T], texts: Sequence[str]
    ) -> list[T]:
        """Cancellation waits only for the texts that the model is reading."""

        def work(start: int) -> list[T]:
            results = []
            for text in texts[start : start + _TEXTS_PER_JOB]:
                trio.from_thread.check_cancelled()
                results.append(function(encoder, text))
            return results

        with observed(kind, self._model):
            encoder = await self._loaded()
            jobs = [
                partial(trio.to_thread.run_sync, work, start, limiter=self._working.get())
                for start in range(0, len(texts), _TEXTS_PER_JOB)
            ]
            return [result for batch in await gather(jobs, self._threads) for result in batch]


class LocalEmbeddings(_LocalModel):
    """A sentence encoder, by its name on Hugging Face or its folder, run on `threads` cores.

    Models such as E5 want a `query_prefix` and a `passage_prefix`. `pooling` is read from the
    model's settings, and is `"mean"` where it has none.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        query_prefix: str = "",
        passage_prefix: str = "",
        pooling: Literal["mean", "cls"] | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__(name, threads)
        if pooling not in (None, "mean", "cls"):
            raise DefinitionError(f"pooling is 'mean' or 'cls', not {pooling!r}")
        self._query_prefix, self._passage_prefix = query_prefix, passage_prefix
        self._pooling = pooling
        variant = ", ".join(repr(option) for option in (pooling, passage_prefix) if option)
        self.name = f"{self._model} ({variant})" if variant else self._model

    async def token_limit(self) -> TokenLimit:
        encoder = await self._loaded()
        marks = encoder.count(self._passage_prefix)
        bare = encoder.count("")
        return TokenLimit(encoder.max_tokens - marks, lambda text: encoder.count(text) - bare)

    async def fluency(self, text: str, /) -> float:
        """From 0 to 1, how well the model reads this language, to judge by its vocabulary."""
        encoder = await self._loaded()
        if encoder.is_multilingual:
            return 1
        size = encoder.bytes_per_token(shortened(text))
        return min(max((size - _HALTING) / (_FLUENT - _HALTING), 0), 1)

    async def embed(self, texts: Sequence[str], /) -> list[list[float]]:
        """One unit vector for each text. What lies past the model's token limit is not read."""
        return await self._map("embeddings", partial(self._vector, self._passage_prefix), texts)

    async def embed_query(self, text: str, /) -> list[float]:
        [vector] = await self._map("embeddings", partial(self._vector, self._query_prefix), [text])
        return vector

    def _vector(self, prefix: str, encoder: "Encoder", text: str) -> list[float]:
        tokens = encoder.run(prefix + text)
        if tokens.ndim != 2:
            raise DefinitionError(f"{self._model} is not an embedding model")
        first = self._pooling == "cls" if self._pooling else encoder.pools_first
        pooled = tokens[0] if first else tokens.mean(axis=0)
        vector: list[float] = (pooled / (pooled @ pooled) ** 0.5).tolist()
        return vector


class LocalReranker(_LocalModel):
    """Keeps the `top` passages, by a cross-encoder's name on Hugging Face or its folder."""

    def __init__(
        self,
        name: str | os.PathLike[str] = "cross-encoder/ms-marco-MiniLM-L6-v2",
        *,
        top: int | None = 5,
        threads: int | None = None,
    ) -> None:
        super().__init__(name, threads)
        require_positive(top=top)
        self._top = top

    async def __call__(self, query: str, contents: Sequence[Content], /) -> list[Content]:
        def score(encoder: "Encoder", text: str) -> float:
            logits = encoder.run(shortened(query), text)
            if logits.size != 1:
                raise DefinitionError(f"{self._model} is not a cross-encoder with one score")
            return float(logits.item())

        scores = await self._map("rerank", score, [searchable_text(each) for each in contents])
        return best_scored(contents, enumerate(scores), self._top)
