"""Embeddings, reranking and web search over HTTP."""

import struct
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, Unpack

import msgspec

from .._http.keys import ApiKey, Vendor
from .._http.service import HTTPService, ServiceOptions
from .._vocabulary.json import dumps, loads
from .._vocabulary.listening import observed
from .._vocabulary.results import Content
from ..providers._decoder import string
from ..providers._endpoints import find_endpoint
from ..providers._profiles import Profile
from ._concurrency import gather
from ._embedding import TokenLimit, best_scored, searchable_text
from ._injection import estimate_tokens
from ._retrieval import require_positive
from ._stages import shortened

T = TypeVar("T")

COHERE = Vendor("https://api.cohere.com", ("CO_API_KEY", "COHERE_API_KEY"), "CO_API_URL")
TAVILY = Vendor("https://api.tavily.com", ("TAVILY_API_KEY",))

_COHERE_DOCUMENTS = 1000
_TAVILY_QUERY_CHARACTERS = 400


class _Service(HTTPService):
    def __init__(
        self,
        name: str,
        vendor: Vendor | Profile | str | None,
        base_url: str | None,
        api_key: ApiKey | None,
        options: ServiceOptions,
    ) -> None:
        if isinstance(vendor, Vendor):
            url, key = vendor.resolve(base_url, api_key)
            super().__init__(url, {}, key, **options)
        else:
            at = find_endpoint(vendor, base_url, api_key)
            super().__init__(at.url, at.headers, at.key, key_header=at.key_header, **options)
        self._model = name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r})"

    async def _ask(self, kind: str, path: str, body: object, decode: Callable[[Any], T]) -> T:
        with observed(kind, self._model):
            return await self._post(path, dumps(body), lambda data: decode(loads(data)))


class OpenAIEmbeddings(_Service):
    """An embedding model of OpenAI's, or of any server that speaks its protocol.

    A request holds at most `batch_size` texts and `batch_tokens` tokens, and `concurrency`
    of them run at once. `max_tokens` is the model's limit for one text. `input_tokens` adds up
    what the server says that it has read.
    """

    def __init__(
        self,
        name: str = "text-embedding-3-small",
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        profile: Profile | str | None = None,
        dimensions: int | None = None,
        max_tokens: int = 8192,
        batch_size: int = 96,
        batch_tokens: int = 300_000,
        concurrency: int = 4,
        **options: Unpack[ServiceOptions],
    ) -> None:
        require_positive(
            dimensions=dimensions,
            max_tokens=max_tokens,
            batch_size=batch_size,
            batch_tokens=batch_tokens,
            concurrency=concurrency,
        )
        super().__init__(name, profile, base_url, api_key, options)
        self.name = f"{name} ({dimensions} dimensions)" if dimensions else name
        self.input_tokens = 0
        self._max_tokens, self._concurrency = max_tokens, concurrency
        self._batch_size, self._batch_tokens = batch_size, batch_tokens
        self._fields: dict[str, object] = {"model": name}
        if dimensions:
            self._fields["dimensions"] = dimensions
        if self._base_url.host.endswith(".openai.com"):  # Not every other server knows it.
            self._fields["encoding_format"] = "base64"

    async def token_limit(self) -> TokenLimit:
        """The server's tokenizer is unknown, but no token is shorter than a byte."""
        return TokenLimit(self._max_tokens // 3, estimate_tokens)

    async def embed(self, texts: Sequence[str], /) -> list[Sequence[float]]:
        """One vector for each text, in order."""
        jobs = [partial(self._embed_batch, batch) for batch in self._batches(texts)]
        return [vector for batch in await gather(jobs, self._concurrency) for vector in batch]

    def _batches(self, texts: Sequence[str]) -> Iterator[list[str]]:
        batch: list[str] = []
        total = 0
        for text in texts:
            size = min(len(text.encode(errors="replace")), self._max_tokens)
            if batch and (len(batch) == self._batch_size or total + size > self._batch_tokens):
                yield batch
                batch, total = [], 0
            batch.append(text or " ")  # An empty string is refused.
            total += size
        if batch:
            yield batch

    async def _embed_batch(self, texts: list[str]) -> list[Sequence[float]]:
        def decode(reply: Any) -> list[Sequence[float]]:
            # A server that writes protocol buffers as JSON leaves out an index of zero.
            items = sorted(reply["data"], key=lambda item: item.get("index") or 0)
            if len(items) != len(texts):
                raise ValueError(f"{len(items)} vectors for {len(texts)} texts")
            vectors = [_vector(item["embedding"]) for item in items]
            self.input_tokens += (reply.get("usage") or {}).get("prompt_tokens") or 0
            return vectors

        return await self._ask("embeddings", "/embeddings", self._fields | {"input": texts}, decode)


def _vector(embedding: Any) -> Sequence[float]:
    if isinstance(embedding, list):
        return msgspec.convert(embedding, list[float])
    data = b64decode(embedding, validate=True)
    if len(data) % 4:
        raise ValueError("a vector is cut short")
    return struct.unpack(f"<{len(data) // 4}f", data)


class CohereReranker(_Service):
    """Keeps the `top` passages, by Cohere's reranker or any server that speaks its protocol.

    `base_url` is a bare host, as in Cohere's SDK, or ends with its version, as in `.../v1`.
    """

    def __init__(
        self,
        name: str = "rerank-v3.5",
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        top: int | None = 5,
        **options: Unpack[ServiceOptions],
    ) -> None:
        require_positive(top=top)
        super().__init__(name, COHERE, base_url, api_key, options)
        self._top = top
        versioned = self._base_url.path.rstrip("/").endswith(("/v1", "/v2"))
        self._path = "/rerank" if versioned else "/v2/rerank"

    async def __call__(self, query: str, contents: Sequence[Content], /) -> list[Content]:
        texts = [searchable_text(content) for content in contents]

        async def score(start: int) -> list[tuple[int, float]]:
            documents = texts[start : start + _COHERE_DOCUMENTS]

            def decode(reply: Any) -> list[tuple[int, float]]:
                scores = {r["index"]: float(r["relevance_score"]) for r in reply["results"]}
                if not all(position in range(len(documents)) for position in scores):
                    raise ValueError("it scores a document that was not sent")
                return [(start + int(position), value) for position, value in scores.items()]

            top = min(self._top or len(documents), len(documents))
            body = {
                "model": self._model,
                "query": shortened(query),
                "documents": documents,
                "top_n": top,
            }
            return await self._ask("rerank", self._path, body, decode)

        starts = range(0, len(texts), _COHERE_DOCUMENTS)
        batches = await gather([partial(score, start) for start in starts], 4)
        return best_scored(contents, (pair for batch in batches for pair in batch), self._top)


class TavilySearch(_Service):
    """A retriever that searches the web. Each passage's `source` is its URL.

    `parameters` are more of Tavily's own, such as `search_depth` or `include_domains`. If they
    ask for an answer, it is the first passage.
    """

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        top: int = 5,
        parameters: Mapping[str, Any] | None = None,
        **options: Unpack[ServiceOptions],
    ) -> None:
        require_positive(top=top)
        super().__init__("tavily", TAVILY, base_url, api_key, options)
        self._fields = {"max_results": top, **(parameters or {})}

    async def __call__(self, query: str, /) -> list[Content]:
        if not query.strip():
            return []
        body = self._fields | {"query": shortened(query, _TAVILY_QUERY_CHARACTERS)}
        return await self._ask("search", "/search", body, _web_passages)


def _web_passages(reply: Any) -> list[Content]:
    answer = string(reply.get("answer"))
    return [Content(answer, source="Tavily")] * bool(answer) + [
        Content(
            string(result["content"]),
            source=string(result["url"]),
            score=msgspec.convert(result.get("score"), float | None),
            metadata={"heading": string(result.get("title")) or None},
        )
        for result in reply["results"]
    ]
