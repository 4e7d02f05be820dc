"""What every index does. A database only keeps rows, and ranks them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any, Literal, Self, TypeAlias, TypeVar

import trio
from attrs import frozen

from .._offload import require_async
from .._vocabulary.errors import DefinitionError, FormatError, ModelError, UsageError
from .._vocabulary.json import loads
from .._vocabulary.results import Content, Invocation
from ._embedding import Embedder, searchable_text
from ._filters import Filter, checked_text, conditions_of
from ._keywords import Keywords, keywords_of, storable
from ._local import LocalEmbeddings
from ._ranking import best
from ._rows import Row, row_of, tenants_of
from ._stages import Query, Retriever, as_query, shortened
from ._tables import FORMAT_VERSION, Hit, Search, Tables, set_up
from ._vectors import Vector, unit_vectors

T = TypeVar("T")
Mode: TypeAlias = Literal["hybrid", "vectors", "keywords"]

MAX_TOP = 1000
_CANDIDATES = 50
_PASSAGES_PER_REQUEST = 1024
_FEW_VECTORS = 16  # Scaling so many takes less of the loop than a hop to a thread does.
_UNKNOWN_FLUENCY = 0.5


@frozen
class Document:
    """A file's passages. Its `version` changes whenever they would."""

    path: str
    version: str
    passages: Sequence[Content]


def _check_search(top: int, mode: str) -> None:
    if not 0 < top <= MAX_TOP:
        raise DefinitionError(f"top must be from 1 to {MAX_TOP}, not {top}")
    if mode not in ("hybrid", "vectors", "keywords"):
        raise DefinitionError(f"mode is 'hybrid', 'vectors' or 'keywords', not {mode!r}")


class Index(ABC):
    """Passages that can be searched by meaning and by keyword. An index is itself a retriever.

    It opens on first use, and `async with` closes it. Each write is atomic: if it is cancelled,
    it has happened wholly or not at all. Each tenant, which the metadata `tenant_key` names, has
    ids of its own.
    """

    def __init__(
        self, embedder: Embedder | None, *, create: bool = True, tenant_key: str = "tenant"
    ) -> None:
        self.embedder = LocalEmbeddings() if embedder is None else embedder
        require_async("embedder", self.embedder, "embed")
        if not isinstance(getattr(self.embedder, "name", None), str):
            raise DefinitionError("an embedder needs a name, for the index to record")
        for method in ("embed_query", "fluency"):
            if hasattr(self.embedder, method):
                require_async("embedder", self.embedder, method)
        self._tenant_key = checked_text(tenant_key, "tenant_key")
        self._create = create
        self._ready = False
        self._dimensions: int | None = None

    @abstractmethod
    async def _transact(self, work: Callable[[Tables], T], *, write: bool = False) -> T:
        """Run `work` without blocking the loop. If it is to `write`, it is one transaction."""

    @abstractmethod
    async def aclose(self) -> None:
        """Close the database, but not the embedder. Never raises `Cancelled`."""

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _open(self) -> None:
        if self._ready:
            return
        settings = await self._transact(lambda tables: tables.settings())
        if not settings and not self._create:
            raise FormatError(f"{self!r} holds no index")
        if not settings or settings.get("format") == "1":
            self._check_embedder(settings)  # An index that is refused is left as it was.
            settings = await self._transact(set_up, write=True)
        self._check(settings)
        self._ready = True

    def _check(self, settings: Mapping[str, str]) -> None:
        if settings.get("format") != str(FORMAT_VERSION):
            raise FormatError(
                f"{self!r} has format {settings.get('format')}, "
                f"and this release reads formats up to {FORMAT_VERSION}"
            )
        self._check_embedder(settings)

    def _check_embedder(self, settings: Mapping[str, str]) -> None:
        # It is recorded with the first vectors, so a mistyped name does not spoil a new index.
        if "embedder" not in settings:
            return
        if settings["embedder"] != self.embedder.name:
            raise FormatError(
                f"{self!r} was built with the embedder {settings['embedder']!r}, not "
                f"{self.embedder.name!r}; use that one, or build a new index"
            )
        self._dimensions = int(settings["dimensions"])

    def _fits(self, size: int | None, tables: Tables) -> bool:
        """Whether the index has had vectors yet. Raises if a `size` is given that is not theirs."""
        if self._dimensions is None:
            self._check(tables.settings())
        if size is not None and self._dimensions not in (None, size):
            raise FormatError(
                f"{self!r} holds vectors of {self._dimensions} dimensions, "
                f"but {self.embedder.name} now gives {size}"
            )
        return self._dimensions is not None

    async def upsert(self, contents: Iterable[Content]) -> list[str]:
        """Add passages, or replace those with the same `id` and tenant, and return their ids.

        A passage with no id gets one from its text, source and metadata. Text that the index
        already holds is not embedded again.
        """
        contents = list(contents)
        rows = await trio.to_thread.run_sync(lambda: [row_of(each) for each in contents])
        await self._write(rows, contents)
        return [row.id for row in rows]

    async def _replace(self, collection: str, documents: Sequence[Document]) -> None:
        def rows() -> list[Row]:
            return [
                row_of(
                    passage,
                    (collection, document.path, position),
                    f"{document.version}:{len(document.passages)}",
                )
                for document in documents
                for position, passage in enumerate(document.passages)
            ]

        if documents:
            passages = [passage for document in documents for passage in document.passages]
            paths = [document.path for document in documents]
            await self._write(await trio.to_thread.run_sync(rows), passages, collection, paths)

    async def _versions(self, collection: str) -> dict[str, str]:
        """Each document's version, or `""` if some of its passages have been deleted since."""
        await self._open()
        found = await self._transact(lambda tables: list(tables.versions(collection)))
        return {
            path: version.removesuffix(f":{count}") if version.endswith(f":{count}") else ""
            for path, version, count in found
        }

    def _tenants(self, metadata: str) -> frozenset[object]:
        return tenants_of(loads(metadata), self._tenant_key)

    async def _is_anothers(self, collection: str, metadata: Mapping[str, Any]) -> bool:
        """Whether a collection belongs to a tenant that `metadata` does not name."""
        held = await self._transact(lambda tables: tables.metadata_in(collection))
        theirs = self._tenants(held or "{}") - {None}
        return bool(theirs) and theirs.isdisjoint(tenants_of(metadata, self._tenant_key))

    def _supersede(self, tables: Tables, rows: Sequence[Row]) -> list[Row]:
        """Delete the passages that `rows` replace, and give the rows that no later one does."""
        owners: set[tuple[str, object]] = set()
        latest = []
        for row in reversed(rows):
            own = {(row.id, tenant) for tenant in self._tenants(row.metadata)}
            if owners.isdisjoint(own):
                latest.append(row)
            owners |= own
        tables.remove(
            [
                number
                for number, id, metadata in tables.holders(list({row.id for row in rows}), {})
                if any((id, tenant) in owners for tenant in self._tenants(metadata))
            ]
        )
        return latest[::-1]

    async def _write(
        self,
        rows: Sequence[Row],
        contents: Sequence[Content],
        collection: str = "",
        replaced: Sequence[str] = (),
    ) -> None:
        await self._open()
        wanted = {row.digest: content for row, content in zip(rows, contents, strict=True)}
        vectors = await self._transact(
            lambda tables: tables.vectors(list(wanted)) if self._fits(None, tables) else {}
        )
        missing = [digest for digest in wanted if digest not in vectors]
        for start in range(0, len(missing), _PASSAGES_PER_REQUEST):
            digests = missing[start : start + _PASSAGES_PER_REQUEST]
            texts = [storable(searchable_text(wanted[digest])) for digest in digests]
            answer = await self.embedder.embed(texts)
            scale = partial(unit_vectors, answer, len(texts))
            units = scale() if len(texts) <= _FEW_VECTORS else await trio.to_thread.run_sync(scale)
            vectors.update(zip(digests, units, strict=True))

        def write(tables: Tables) -> None:
            sizes = set(map(len, vectors.values()))
            if not all([self._fits(size, tables) for size in sizes]):  # noqa: C419
                if len(sizes) > 1:
                    raise ModelError(f"the embedder gave vectors of the sizes {sorted(sizes)}")
                tables.record({"embedder": self.embedder.name, "dimensions": str(*sizes)})
            tables.delete_documents(collection, replaced)
            tables.insert(self._supersede(tables, rows), vectors)

        await self._transact(write, write=True)

    async def delete(self, ids: Iterable[str] | None = None, *, where: Filter | None = None) -> int:
        """Delete the passages that have one of `ids` and match `where`, and return how many.

        Raises `UsageError` if an id would match the passages of several tenants.
        """

        def delete(tables: Tables) -> int:
            if chosen is None:
                return tables.delete(conditions)
            held = tables.holders(chosen, conditions)
            if len({id for _, id, _ in held}) < len(held) and self._tenant_key not in conditions:
                raise UsageError(
                    f"several tenants use one of these ids, so give {self._tenant_key!r} in where"
                )
            tables.remove([number for number, _, _ in held])
            return len(held)

        conditions = conditions_of(where)
        if ids is None and not conditions:
            raise DefinitionError("delete needs ids, or a filter that is not empty")
        listed = [ids] if isinstance(ids, str) else ids
        chosen = None if listed is None else list({checked_text(id, "an id") for id in listed})
        await self._open()
        return await self._transact(delete, write=True)

    async def collections(self) -> list[str]:
        """What `ingest` has put here: each folder's absolute path, or the name it was given."""
        await self._open()
        return await self._transact(lambda tables: sorted(tables.collections()))

    async def delete_collection(self, collection: str) -> int:
        """Delete the documents of one of `collections`, and return how many."""

        def delete(tables: Tables) -> int:
            paths = [path for path, _, _ in tables.versions(collection)]
            tables.delete_documents(collection, paths)
            return len(paths)

        checked_text(collection, "collection")
        await self._open()
        return await self._transact(delete, write=True)

    async def count(self, *, where: Filter | None = None) -> int:
        """How many passages match."""
        conditions = conditions_of(where)
        await self._open()
        return await self._transact(lambda tables: tables.count(conditions))

    async def search(
        self, query: str, *, top: int = 5, where: Filter | None = None, mode: Mode = "hybrid"
    ) -> list[Content]:
        """The best passages among those that match `where`. Any text is a safe query."""
        _check_search(top, mode)
        conditions, text = conditions_of(where), storable(shortened(query))
        await self._open()
        if not text.strip():
            return []
        vector = None if mode == "keywords" else await self._embed_query(text)
        keywords = None if mode == "vectors" else keywords_of(text)
        fluency = await self._fluency(text, keywords) if keywords and vector is not None else 1
        depth = top if keywords is None else max(top, _CANDIDATES)
        size = self._dimensions if vector is None else len(vector)
        if size != self._dimensions and not await self._transact(partial(self._fits, size)):
            return []
        hits = await self._search(
            partial(best, search=Search(vector, keywords, conditions, depth, top, fluency))
        )
        return [
            Content(text, source=source, score=score, metadata=loads(metadata), id=id)
            for id, text, source, metadata, score in hits
        ]

    async def _search(self, search: Callable[[Tables], list[Hit]]) -> list[Hit]:
        return await self._transact(search)

    async def _fluency(self, text: str, keywords: Keywords) -> float:
        if (own := getattr(self.embedder, "fluency", None)) is None:
            return _UNKNOWN_FLUENCY
        # Rare words and code make English look foreign to a vocabulary.
        return 1 if keywords.is_english else float(await own(text))

    async def _embed_query(self, text: str) -> Vector:
        own = getattr(self.embedder, "embed_query", None)
        return unit_vectors([await own(text)] if own else await self.embedder.embed([text]), 1)[0]

    async def __call__(self, query: str, /) -> list[Content]:
        return list(await self.retriever()(as_query(query)))

    def retriever(
        self,
        *,
        top: int = 5,
        where: Filter | Callable[[Invocation], Filter | Awaitable[Filter]] | None = None,
        mode: Mode = "hybrid",
    ) -> Retriever:
        """`search` with these options. `where` may be a function of the call's invocation.

        With no `where`, it raises `UsageError` if it finds a passage that has a tenant.
        """
        _check_search(top, mode)
        if not callable(where):
            conditions_of(where)

        async def search_index(query: Query, /) -> list[Content]:
            chosen = await _filter_for(query, where) if callable(where) else where
            found = await self.search(query, top=top, where=chosen, mode=mode)
            key = self._tenant_key
            if where is None and any(tenants_of(it.metadata, key) != {None} for it in found):
                raise UsageError(
                    f"{self!r} holds tenants' passages, so its retriever needs a filter: "
                    f"index.retriever(where={{{key!r}: ...}}), or where={{}} for those of all"
                )
            return found

        return search_index


async def _filter_for(query: str, where: Callable[[Invocation], Any]) -> Filter:
    """Whatever goes wrong here, nothing is searched."""
    if (invocation := as_query(query).invocation) is None:
        raise UsageError("this retriever's filter depends on the invocation, so it needs a call")
    chosen = where(invocation)
    if isawaitable(chosen):
        chosen = await chosen
    if not isinstance(chosen, Mapping):
        raise UsageError(f"the filter function must return a dict, not {type(chosen).__name__}")
    return chosen
