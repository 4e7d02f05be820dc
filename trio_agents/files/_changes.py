"""A change to the folder, how it is made, and how it is undone.

Each takes effect in one rename or removal. What undoes it is plain data, which is remembered
before anything is touched. Undoing looks at what is there, so it is right wherever the change, or
an earlier undo, was cut off. Stored calls hold the fields of `Restore` and `MoveBack` by name.
"""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from attrs import evolve, field, frozen

from .._vocabulary.errors import ToolError
from ._entries import Access, Entry, create, digest, look, remove
from ._folder import TEMPORARY, Folder, Kind, Names, shown


def _names(names: Iterable[str]) -> Names:
    return tuple(names)


class FileChangedError(ToolError):
    """What is at a path is not what these tools last saw there."""

    def __init__(self, names: Names) -> None:
        super().__init__(f"someone else has changed {shown(names)}, so it was left as it is")


@frozen(kw_only=True)
class Restore:
    """Undoes a write, an edit or a deletion. `before` and `after` are digests.

    The old contents are the first `head` bytes of the new, then `middle`, then their last `tail`.
    So a small edit of a large file stores little.
    """

    path: Names = field(converter=_names)
    new_folders: int
    temporary: str
    before: str | None
    after: str | None
    max_bytes: int
    kind: Kind
    access: Access | None
    head: int
    middle: bytes
    tail: int

    @classmethod
    def of(cls, folder: Folder, path: Names, before: Entry | None, after: Entry | None) -> Self:
        old, new = before.data if before else b"", after.data if after else b""
        head = _common_length(old, new)
        tail = _common_length(old[head:][::-1], new[head:][::-1])
        return cls(
            path=path,
            new_folders=folder.count_missing(path[:-1]),
            temporary=TEMPORARY.format(os.urandom(8).hex()),
            before=digest(before),
            after=digest(after),
            max_bytes=max(len(old), len(new)),
            kind=before.kind if before else "file",
            access=before.access if before and not after else None,
            head=head,
            middle=old[head : len(old) - tail],
            tail=tail,
        )

    def apply(self, folder: Folder, after: Entry | None) -> None:
        """If it raises, nothing has changed."""
        with _new_folders(folder, self.path, self.new_folders):
            self._replace(folder, self.before, lambda _: after)

    def undo(self, folder: Folder) -> None:
        with suppress(FileNotFoundError), folder.open(self.path[:-1]) as parent:
            remove(parent, self.temporary)
        if digest(look(folder, self.path, self.max_bytes)) != self.before:
            self._replace(folder, self.after, self._old_entry)
        _remove_folders(folder, self.path, self.new_folders)

    def _old_entry(self, present: Entry | None) -> Entry | None:
        new = present.data if present else b""
        old = new[: self.head] + self.middle + new[len(new) - self.tail :]
        return Entry(self.kind, old, self.access) if self.before else None

    def _replace(
        self, folder: Folder, expected: str | None, make: Callable[[Entry | None], Entry | None]
    ) -> None:
        present = look(folder, self.path, self.max_bytes)
        if digest(present) != expected:
            raise FileChangedError(self.path)
        with folder.open(self.path[:-1]) as parent:
            if (entry := make(present)) is None:
                remove(parent, self.path[-1])
            else:
                try:
                    access = present.access if present else entry.access
                    create(parent, self.temporary, evolve(entry, access=access))
                    # That waited for the disk, which is long enough for an editor to save.
                    if look(folder, self.path, self.max_bytes) != present:
                        raise FileChangedError(self.path)
                    os.rename(self.temporary, self.path[-1], src_dir_fd=parent, dst_dir_fd=parent)
                finally:
                    remove(parent, self.temporary)
            _flush(parent)


@frozen(kw_only=True)
class MoveBack:
    """Undoes the move from `source` to `path` of what has the digest `moved`."""

    path: Names = field(converter=_names)
    new_folders: int
    source: Names = field(converter=_names)
    moved: str | None
    max_bytes: int

    def apply(self, folder: Folder) -> None:
        """If it raises, nothing has changed."""
        with _new_folders(folder, self.path, self.new_folders):
            self._move(folder, self.source, self.path)

    def undo(self, folder: Folder) -> None:
        if look(folder, self.path, 0) or not look(folder, self.source, 0):
            self._move(folder, self.path, self.source)
        _remove_folders(folder, self.path, self.new_folders)

    def _move(self, folder: Folder, source: Names, destination: Names) -> None:
        if digest(look(folder, source, self.max_bytes)) != self.moved:
            raise FileChangedError(source)
        if look(folder, destination, 0):
            raise FileChangedError(destination)
        with folder.open(source[:-1]) as old, folder.open(destination[:-1]) as new:
            os.rename(source[-1], destination[-1], src_dir_fd=old, dst_dir_fd=new)
            _flush(new)
            _flush(old)


def from_remembered(data: dict[str, Any]) -> Restore | MoveBack:
    """The reverse of `attrs.asdict`."""
    if "source" in data:
        return MoveBack(**data)
    fields: dict[str, Any] = data | {"access": data["access"] and Access(**data["access"])}
    return Restore(**fields)


def _flush(descriptor: int) -> None:
    """The change has been made by now, and some file systems cannot flush a folder."""
    with suppress(OSError):
        os.fsync(descriptor)


@contextmanager
def _new_folders(folder: Folder, path: Names, count: int) -> Iterator[None]:
    """The last `count` folders above a path, which stay unless the block raises."""
    try:
        for depth in range(len(path) - 1 - count, len(path) - 1):
            with folder.open(path[:depth]) as parent, suppress(FileExistsError):
                os.mkdir(path[depth], dir_fd=parent)
                _flush(parent)
        yield
    except Exception:
        _remove_folders(folder, path, count)
        raise


def _remove_folders(folder: Folder, path: Names, count: int) -> None:
    """One that someone else has put something in stays."""
    for depth in reversed(range(len(path) - 1 - count, len(path) - 1)):
        try:
            with folder.open(path[:depth]) as parent:
                os.rmdir(path[depth], dir_fd=parent)
                _flush(parent)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise


def _common_length(one: bytes, other: bytes) -> int:
    """Of their beginnings."""
    same, shortest = 0, min(len(one), len(other))
    for step in (16_384, 128, 1):
        while same + step <= shortest and one[same : same + step] == other[same : same + step]:
            same += step
    return same
