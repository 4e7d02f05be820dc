"""The only way to the files, which never leads out of the root.

A path is first resolved, links and all, to names under the root. Those are then opened one at a
time, following no link, so a link that appears in between is an error and not a way out.
"""

import os
import re
import sys
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import translate
from pathlib import Path
from typing import Literal, TypeAlias

from .._vocabulary.errors import VisibleToolError

Names: TypeAlias = tuple[str, ...]
Kind: TypeAlias = Literal["file", "folder", "link", "special"]

MAX_PATH, MAX_NAME = 1024, 255
TEMPORARY = ".trio-agents-{}.tmp"
_BESIDE_A_DATABASE = re.compile(r"-(?:wal|shm|owners)\Z")


def shown(names: Names) -> str:
    """A name on disk need not be UTF-8."""
    return os.fsencode("/".join(names) or ".").decode(errors="replace")


@contextmanager
def opened(name: str, flags: int, folder: int | None, mode: int = 0o666) -> Iterator[int]:
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class Folder:
    """`root` has no link in it. A name that matches one of `hide` is out of reach, at any depth.

    As in `.gitignore`, the last pattern that matches decides, and `!` reverses one.
    """

    def __init__(self, root: Path, hide: Sequence[str]) -> None:
        self.root = root
        hidden = "(?!)"
        for pattern in (*hide, TEMPORARY.format("*")):
            names = translate(pattern.removeprefix("!"))
            hidden = f"(?!{names})(?:{hidden})" if pattern.startswith("!") else f"{names}|{hidden}"
        # In any case, as `.GIT` is `.git` on some file systems.
        self._is_hidden = re.compile(hidden, re.IGNORECASE).match

    def resolve(self, path: str, *, follow: bool = True) -> Names:
        """Unless it is to `follow` it, a link at the end of the path stands for itself."""
        _check_spelling(path)
        whole = self.root / path
        if follow or whole.name == "..":
            real = Path(os.path.realpath(whole))
        else:
            real = Path(os.path.realpath(whole.parent), whole.name)
        if not real.is_relative_to(self.root) or path.partition("/")[0] == "~":
            raise VisibleToolError(
                f"{path} is outside the folder. Give a path inside it, such as notes/todo.txt."
            )
        names = real.relative_to(self.root).parts
        if any(map(self._is_hidden, names)):
            raise VisibleToolError(f"{path} is hidden from these tools.")
        for depth, name in enumerate(names):
            if os.path.lexists(self.root.joinpath(*names[:depth], _shared_memory_of(name))):
                raise VisibleToolError(f"{path} belongs to a SQLite database that is in use.")
        return names

    @contextmanager
    def open(self, names: Names) -> Iterator[int]:
        """The descriptor of a folder."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        descriptor = os.open(self.root, flags)
        try:
            for name in names:
                outer, descriptor = descriptor, os.open(name, flags, dir_fd=descriptor)
                os.close(outer)
            yield descriptor
        finally:
            os.close(descriptor)

    def count_missing(self, names: Names) -> int:
        """How many of the last folders of this path do not exist."""
        for missing in range(len(names)):
            with suppress(FileNotFoundError), self.open(names[: len(names) - missing]):
                return missing
        return len(names)

    def walk(self, start: Names) -> Generator[tuple[Names, Kind], None, None]:
        """All that is under a folder, shallowest first. It enters no link."""
        folders = deque([start])
        while folders:
            try:
                found = self._list(names := folders.popleft())
            except OSError:
                if names == start:
                    raise
                continue
            for name, kind in found:
                yield (*names, name), kind
                folders += [(*names, name)] * (kind == "folder")

    def _list(self, names: Names) -> list[tuple[str, Kind]]:
        with self.open(names) as descriptor, os.scandir(descriptor) as entries:
            kinds = {entry.name: _kind(entry) for entry in entries}
        return [
            (name, kind)
            for name, kind in sorted(kinds.items())
            if not self._is_hidden(name) and _shared_memory_of(name) not in kinds
        ]


def _check_spelling(path: str) -> None:
    try:
        spelled = path.encode(sys.getfilesystemencoding())
    except UnicodeEncodeError as error:
        raise VisibleToolError(f"A path cannot hold {path[error.start]!a} here.") from None
    if b"\x00" in spelled:
        raise VisibleToolError("A path cannot hold a NUL.")
    if len(path) > MAX_PATH or max(map(len, spelled.split(b"/"))) > MAX_NAME:
        raise VisibleToolError(
            f"A path may have {MAX_PATH} characters at most, and a name {MAX_NAME} bytes."
        )


def _shared_memory_of(name: str) -> str:
    """The file that SQLite keeps beside an open database, which may be the agent's own store."""
    return f"{_BESIDE_A_DATABASE.sub('', name)}-shm"


def _kind(entry: os.DirEntry[str]) -> Kind:
    if entry.is_symlink():
        return "link"
    return "folder" if entry.is_dir() else "file" if entry.is_file() else "special"
