"""Brings an index up to date with a folder."""

import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import trio
from attrs import Factory, asdict, define, evolve, frozen

from .._vocabulary.errors import DefinitionError, UsageError
from .._vocabulary.json import dumps
from ._concurrency import gather
from ._embedding import TokenLimit
from ._filters import attributes_of, checked_text
from ._folder import Folder, patterns_of
from ._index import Document, Index
from ._injection import estimate_tokens
from ._reading.formats import kind_of, read_into, reader_version
from ._reading.outline import Outline, Reader, ReadOptions, UnreadableError
from ._reading.splitting import Splitter
from ._retrieval import require_positive

MAX_FILE_BYTES = 50_000_000
_FEWEST_TOKENS = 16
_NO_TEXT = "it has no text"
# While one worker reads or writes, the others keep the embedder busy.
_WORKERS = 3
_BATCH_PASSAGES = 64


@define
class IngestReport:
    """What `ingest` has done, by each file's path within the folder.

    `skipped` gives the cause for each file that could not be read, and `warnings` for each that
    was read in part, or by a guess. `ignored` files are of other types. `unread` gives the cause
    for these, and for every other file or folder that was not read.
    Of `total` files, `done` are dealt with. `moved_from` has the folder's earlier paths, whose
    passages this run has removed.
    """

    total: int = 0
    done: int = 0
    passages: int = 0
    added: list[str] = Factory(list)
    updated: list[str] = Factory(list)
    unchanged: list[str] = Factory(list)
    removed: list[str] = Factory(list)
    ignored: list[str] = Factory(list)
    skipped: dict[str, str] = Factory(dict)
    warnings: dict[str, str] = Factory(dict)
    unread: dict[str, str] = Factory(dict)
    moved_from: list[str] = Factory(list)


@frozen
class _Read:
    """A file's new passages, or why there are none. With neither, it is unchanged."""

    path: str
    document: Document | None = None
    failure: str | None = None
    warning: str | None = None


def _label(metadata: Mapping[str, Any]) -> str:
    """It starts each version, so that a later run can tell whose documents it would replace."""
    return hashlib.sha256(dumps(sorted(metadata.items()))).hexdigest()[:16]


@frozen
class _Reading:
    """The blocking side of one run. `stored` has the version of each document in the index."""

    folder: Folder
    options: ReadOptions
    limit: TokenLimit
    collection: str
    metadata: Mapping[str, Any]
    stored: Mapping[str, str]

    def _version(self, data: bytes, reader: object) -> str:
        digest = hashlib.sha256(data)
        digest.update(dumps([reader, self.limit.tokens, self.options.code_page]))
        return f"{_label(self.metadata)}-{digest.hexdigest()[:32]}"

    def _read(self, path: str) -> _Read:
        data, kind, outline = self.folder.bytes_of(path), kind_of(path), Outline(self.options)
        reader = reader_version(kind, self.options)
        if (version := self._version(data, reader)) == self.stored.get(path):
            return _Read(path)
        read_into(outline, data, kind)
        labels = {"collection": self.collection, **self.metadata}
        passages = list(Splitter(self.limit).passages(outline.sections, path, labels))
        if reader is None:  # Only what it gives can tell whether this reader has changed.
            version = self._version(data, [asdict(passage) for passage in passages])
        if version == self.stored.get(path):
            return _Read(path)
        warning = "; ".join([_NO_TEXT] * (not passages) + outline.warnings) or None
        if not passages and path not in self.stored:
            return _Read(path, warning=warning)
        return _Read(path, Document(path, version, passages), warning=warning)

    def next_batch(self, paths: Iterator[str]) -> list[_Read]:
        batch, size = [], 0
        for path in paths:
            trio.from_thread.check_cancelled()
            try:
                read = self._read(path)
            except UnreadableError as error:
                read = _Read(path, failure=str(error))
            batch.append(read)
            size += max(len(read.document.passages), 1) if read.document else 1
            if size >= _BATCH_PASSAGES:
                break
        return batch


async def _limit_of(index: Index, passage_tokens: int) -> TokenLimit:
    if (own := getattr(index.embedder, "token_limit", None)) is None:
        return TokenLimit(passage_tokens, estimate_tokens)
    limit: TokenLimit = await own()
    return evolve(limit, tokens=min(limit.tokens, passage_tokens))


def _options(max_bytes: int, code_page: str | None, readers: Mapping[str, Reader]) -> ReadOptions:
    require_positive(max_file_bytes=max_bytes)
    if code_page is not None:
        from ._reading.text import encoding_of

        try:
            encoding_of(b"", code_page)
        except ValueError:
            raise DefinitionError(f"the code page {code_page!r} is not known") from None
    for extension, reader in readers.items():
        if not extension.startswith(".") or "." in extension[1:]:
            raise DefinitionError(
                f"a reader's key is an extension such as '.dwg', not {extension!r}"
            )
        if not callable(reader) or inspect.iscoroutinefunction(reader):
            raise DefinitionError(
                f"the reader of {extension} must be a plain def; it gets a thread"
            )
    return ReadOptions(max_bytes, code_page, {key.lower(): each for key, each in readers.items()})


async def ingest(
    folder: str | os.PathLike[str],
    index: Index,
    *,
    metadata: Mapping[str, Any] | None = None,
    collection: str | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    readers: Mapping[str, Reader] | None = None,
    passage_tokens: int = 256,
    code_page: str | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
    progress: Callable[[IngestReport], object] | None = None,
) -> IngestReport:
    """Index a folder's documents, and remove those that have been deleted from it since.

    Every passage gets `metadata`. The index knows the folder by its absolute path, or by
    `collection`, without which other `metadata` than the last run's is refused.
    `include` and `exclude` take patterns as in `.gitignore`. `readers` maps an extension to a
    function that turns a file's bytes into Markdown.
    `code_page` is that of files which are not Unicode; by default it is detected.
    `progress` is called on the loop as files are done. However it is stopped, each document is
    wholly old or wholly new, and the next run goes on from there.
    """
    if passage_tokens < _FEWEST_TOKENS:
        raise DefinitionError(f"passage_tokens must be at least {_FEWEST_TOKENS}")
    metadata = dict(metadata or {})
    if taken := {"heading", "page", "source"} & attributes_of(metadata, None).keys():
        raise DefinitionError(f"ingest sets the metadata {sorted(taken)} itself")
    options = await trio.to_thread.run_sync(_options, max_file_bytes, code_page, readers or {})
    patterns = patterns_of(include, "include"), patterns_of(exclude, "exclude")
    source = await trio.to_thread.run_sync(Folder, folder, options, *patterns)
    name = source.name if collection is None else checked_text(collection, "collection")
    stored = await index._versions(name)
    labels = {version.partition("-")[0] for version in stored.values() if "-" in version}
    if collection is None and labels - {_label(metadata)}:
        raise UsageError(
            f"the index holds {name} with other metadata, perhaps another tenant's. Name a new "
            "collection to keep both, or give that path as the collection to replace it"
        )
    if await index._is_anothers(name, metadata):
        raise UsageError(
            f"the collection {name} is another tenant's. Name a new one, or remove that one first"
        )
    report = IngestReport(len(source.files), ignored=[*source.ignored], skipped=dict(source.closed))
    report.unread = source.closed | source.ignored | source.passed_over
    show = progress or (lambda report: None)

    async def work(next_batch: Callable[[], list[_Read]]) -> None:
        while batch := await trio.to_thread.run_sync(next_batch, limiter=one_at_a_time):
            await index._replace(name, [read.document for read in batch if read.document])
            for read in batch:
                _record(report, read, read.path in stored)
            show(report)

    if source.files:
        one_at_a_time, limit = trio.CapacityLimiter(1), await _limit_of(index, passage_tokens)
        reading = _Reading(source, options, limit, name, metadata, stored)
        show(report)
        await gather([partial(work, partial(reading.next_batch, iter(source.files)))] * _WORKERS)
    # Last, so that a file that has only moved finds its vectors still there.
    report.removed = sorted(path for path in stored if source.has_lost(path))
    await index._replace(name, [Document(path, "", []) for path in report.removed])
    if collection is None and report.added:
        report.moved_from = await _remove_earlier_paths(index, name)
    report.added.sort()
    report.updated.sort()
    report.unchanged.sort()
    return report


def missing_folders(collections: Iterable[str]) -> list[str]:
    """It blocks. A folder that only cannot be looked at is not missing."""
    missing = []
    for name in filter(os.path.isabs, collections):
        try:
            os.stat(name)
        except FileNotFoundError:
            missing.append(name)
        except OSError:
            continue
    return missing


async def _remove_earlier_paths(index: Index, name: str) -> list[str]:
    """A folder has moved here if it is gone, and most of its files are here, unchanged.

    A version covers the metadata too, so another tenant's copy is never taken for it.
    """
    earlier, here = [], await index._versions(name)
    for other in await trio.to_thread.run_sync(missing_folders, await index.collections()):
        there = await index._versions(other)
        same = sum(bool(version) and here.get(path) == version for path, version in there.items())
        if other != name and same * 2 > len(there):
            await index.delete_collection(other)
            earlier.append(other)
    return earlier


def _record(report: IngestReport, read: _Read, known: bool) -> None:
    report.done += 1
    if read.warning:
        report.warnings[read.path] = read.warning
        if read.warning.startswith(_NO_TEXT):
            report.unread[read.path] = read.warning
    if read.failure:
        report.skipped[read.path] = report.unread[read.path] = read.failure
    elif read.document:
        (report.updated if known else report.added).append(read.path)
        report.passages += len(read.document.passages)
    elif known:
        report.unchanged.append(read.path)
