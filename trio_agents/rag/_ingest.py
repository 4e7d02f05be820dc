"""Brings an index up to date with a folder."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import trio
from attrs import Factory, define, evolve, frozen

from .._vocabulary.errors import DefinitionError, UsageError
from .._vocabulary.json import dumps
from ._concurrency import gather
from ._embedding import TokenLimit
from ._filters import attributes_of, checked_text
from ._index import Document, Index
from ._injection import estimate_tokens
from ._readers import READERS, ReadOptions, UnreadableError, read_outline
from ._retrieval import require_positive
from ._splitting import Splitter

MAX_FILE_BYTES = 50_000_000
_FEWEST_TOKENS = 16
# Raise it when the same file would give other passages, so that files are read again.
_READING_VERSION = 2
# While one worker reads or writes, the others keep the embedder busy.
_WORKERS = 3
_BATCH_PASSAGES = 64


@define
class IngestReport:
    """What `ingest` has done, by each file's path within the folder.

    `skipped` gives the cause for each file that could not be read, and `warnings` for each that
    was read in part, or by a guess. `ignored` files are of other types.
    Of `total` files, `done` are dealt with.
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


def _printable(path: str) -> str:
    """A name that is not UTF-8 keeps its bytes, as escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")


@frozen
class _Read:
    """A file's new passages, or why there are none."""

    path: str
    document: Document | None = None
    failure: str | None = None
    warning: str | None = None


class _Folder:
    """The blocking side of one run."""

    def __init__(
        self, folder: str | os.PathLike[str], metadata: Mapping[str, Any], options: ReadOptions
    ) -> None:
        self.root = Path(folder).expanduser().resolve()
        self.name = _printable(str(self.root))
        self._metadata, self._options = metadata, options
        # It starts each version, so that a later run can tell whose documents it would replace.
        self.label = hashlib.sha256(dumps(sorted(metadata.items()))).hexdigest()[:16]
        self.files: dict[str, str] = {}
        self.ignored: list[str] = []
        self.closed: dict[str, str] = {}
        self._list()

    def _relative(self, path: str) -> str:
        return _printable(Path(path).relative_to(self.root).as_posix())

    def _list(self) -> None:
        def note(error: OSError) -> None:
            if error.filename == str(self.root):
                raise error
            self.closed[self._relative(error.filename)] = f"it cannot be read ({error.strerror})"

        for parent, folders, names in os.walk(self.root, onerror=note):
            trio.from_thread.check_cancelled()
            folders[:] = sorted(name for name in folders if not _is_hidden(parent, name))
            for path in (os.path.join(parent, name) for name in folders):
                if os.path.islink(path):
                    self.closed[self._relative(path)] = "it is a link to a folder"
            for name in sorted(name for name in names if not _is_hidden(parent, name)):
                path = os.path.join(parent, name)
                if Path(name).suffix.lower() in READERS:
                    self.files[self._relative(path)] = path
                else:
                    self.ignored.append(self._relative(path))

    def has_lost(self, path: str) -> bool:
        """Whether a file is known to be gone. An empty folder may be a disk that is not mounted."""
        hidden = any(str(parent) in self.closed for parent in Path(path).parents)
        return bool(self.files) and path not in self.files and not hidden

    def _bytes_of(self, path: str) -> bytes:
        file = Path(os.path.realpath(self.files[path]))
        if not file.is_relative_to(self.root):
            raise UnreadableError("it is a link to a file outside the folder")
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("it is not a regular file")
        if status.st_size > self._options.max_bytes:
            raise self._options.too_large()
        return file.read_bytes()

    def read(self, path: str, stored: str | None, limit: TokenLimit) -> _Read:
        try:
            data = self._bytes_of(path)
            digest = hashlib.sha256(data)
            settings = _READING_VERSION, limit.tokens, self._options.code_page
            digest.update(dumps(settings))
            if (version := f"{self.label}-{digest.hexdigest()[:32]}") == stored:
                return _Read(path)
            outline = read_outline(data, Path(path).suffix, self._options)
        except UnreadableError as error:
            return _Read(path, failure=str(error))
        except OSError as error:
            return _Read(path, failure=f"it cannot be read ({error.strerror})")
        passages = list(Splitter(limit).passages(outline.sections, path, self._metadata))
        if not passages and stored is None:
            return _Read(path, warning="it has no text")
        return _Read(path, Document(path, version, passages), warning=outline.warning)


def _is_hidden(parent: str, name: str) -> bool:
    """`~$` starts the name of Word's lock files."""
    if name.startswith((".", "~$")):
        return True
    status = os.lstat(os.path.join(parent, name)) if os.name == "nt" else None
    return bool(getattr(status, "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_HIDDEN)


async def _limit_of(index: Index, passage_tokens: int) -> TokenLimit:
    if (own := getattr(index.embedder, "token_limit", None)) is None:
        return TokenLimit(passage_tokens, estimate_tokens)
    limit: TokenLimit = await own()
    return evolve(limit, tokens=min(limit.tokens, passage_tokens))


async def ingest(
    folder: str | os.PathLike[str],
    index: Index,
    *,
    metadata: Mapping[str, Any] | None = None,
    collection: str | None = None,
    passage_tokens: int = 256,
    code_page: str | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
    progress: Callable[[IngestReport], object] | None = None,
) -> IngestReport:
    """Index a folder's documents, and remove those that have been deleted from it since.

    Every passage gets `metadata`. The index knows the folder by its absolute path, or by
    `collection`, without which other `metadata` than the last run's is refused.
    `code_page` is that of files which are not Unicode; by default it is detected.
    `progress` is called on the loop as files are done. However it is stopped, each document is
    wholly old or wholly new, and the next run goes on from there.
    """
    require_positive(max_file_bytes=max_file_bytes)
    if passage_tokens < _FEWEST_TOKENS:
        raise DefinitionError(f"passage_tokens must be at least {_FEWEST_TOKENS}")
    metadata = dict(metadata or {})
    if taken := {"heading", "page", "source"} & attributes_of(metadata, None).keys():
        raise DefinitionError(f"ingest sets the metadata {sorted(taken)} itself")
    options = ReadOptions(max_file_bytes, code_page)
    source = await trio.to_thread.run_sync(_Folder, folder, metadata, options)
    name = source.name if collection is None else checked_text(collection, "collection")
    stored = await index._versions(name)
    labels = {version.partition("-")[0] for version in stored.values() if "-" in version}
    if collection is None and labels - {source.label}:
        raise UsageError(
            f"the index holds {name} with other metadata, perhaps another tenant's. Name a new "
            "collection to keep both, or give that path as the collection to replace it"
        )
    report = IngestReport(len(source.files), ignored=source.ignored, skipped=dict(source.closed))
    show = progress or (lambda report: None)

    def read_batch(paths: Iterator[str], limit: TokenLimit) -> list[_Read]:
        batch, size = [], 0
        for path in paths:
            trio.from_thread.check_cancelled()
            batch.append(read := source.read(path, stored.get(path), limit))
            size += max(len(read.document.passages), 1) if read.document else 1
            if size >= _BATCH_PASSAGES:
                break
        return batch

    async def work(next_batch: Callable[[], list[_Read]]) -> None:
        while batch := await trio.to_thread.run_sync(next_batch, limiter=reading):
            await index._replace(name, [read.document for read in batch if read.document])
            for read in batch:
                _record(report, read, read.path in stored)
            show(report)

    if source.files:
        reading = trio.CapacityLimiter(1)
        next_batch = partial(read_batch, iter(source.files), await _limit_of(index, passage_tokens))
        show(report)
        await gather([partial(work, next_batch)] * _WORKERS)
    # Last, so that a file that has only moved finds its vectors still there.
    report.removed = sorted(path for path in stored if source.has_lost(path))
    await index._replace(name, [Document(path, "", []) for path in report.removed])
    report.added.sort()
    report.updated.sort()
    report.unchanged.sort()
    return report


def _record(report: IngestReport, read: _Read, known: bool) -> None:
    report.done += 1
    if read.warning:
        report.warnings[read.path] = read.warning
    if read.failure:
        report.skipped[read.path] = read.failure
    elif read.document:
        (report.updated if known else report.added).append(read.path)
        report.passages += len(read.document.passages)
    elif known:
        report.unchanged.append(read.path)
