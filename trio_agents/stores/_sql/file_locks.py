"""Locks beside a SQLite file that belong to a descriptor, and not to the process.

SQLite's own are POSIX locks, which a process loses as soon as it closes any descriptor of the
file, as a backup or a search tool in that process does.
"""

import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .driver import Unavailable

# A new owner's file is not locked for an instant, and must not be taken for a dead one's.
_OWNER_MIN_AGE = 60.0
# Each open connection holds a shared lock on these bytes: https://sqlite.org/walformat.html
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}

_creating = threading.Lock()
_marking = threading.Lock()
_marks: dict[tuple[int, int], "_InUseMark"] = {}

if sys.platform == "win32":
    import msvcrt

    def _try_lock(file: int, *, shared: bool = False) -> None:
        msvcrt.locking(file, msvcrt.LK_NBLCK, 1)

    def _unlock(file: int) -> None:
        msvcrt.locking(file, msvcrt.LK_UNLCK, 1)
else:
    import fcntl

    def _try_lock(file: int, *, shared: bool = False) -> None:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def _unlock(file: int) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)


def create_private(path: Path) -> bool:
    """Whether it had to be created."""
    with _creating, suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
        return True
    return False


def is_held(path: Path) -> bool:
    try:
        file = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        _try_lock(file, shared=True)
    except (BlockingIOError, PermissionError):
        return True
    finally:
        os.close(file)
    return False


def delete_unheld(folder: Path) -> None:
    for file in folder.glob("[0-9]*"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _OWNER_MIN_AGE and not is_held(file):
                file.unlink()


class _InUseMark:
    """Without it, the last other process to close would delete the log that we write to.

    A process has one for each file, as closing a second would take SQLite's locks from the first.
    """

    def __init__(self, database: Path) -> None:
        self.users = 0
        self._places: dict[int, tuple[int, int]] = {}
        if sys.platform == "linux":
            for suffix, place in _IN_USE.items():
                self._places[os.open(f"{database}{suffix}", os.O_RDONLY)] = place
        self.set(True)

    def set(self, used: bool) -> None:
        if sys.platform == "linux":
            for file, (start, length) in self._places.items():
                kind = fcntl.F_RDLCK if used else fcntl.F_UNLCK
                lock = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
                fcntl.fcntl(file, fcntl.F_OFD_SETLKW, lock)

    def close(self) -> None:
        for file in self._places:
            os.close(file)


def forget_parents_marks() -> None:
    while _marks:
        _marks.popitem()[1].close()


class Presence:
    """One store's locks: that it lives, that the database is in use, and that it is writing."""

    def __init__(self, database: Path, owner: Path) -> None:
        found = database.stat()
        self._owner, self._file = owner, (found.st_dev, found.st_ino)
        # Whoever may use the database may see who else does.
        mode = found.st_mode & 0o666
        with suppress(FileExistsError):
            owner.parent.mkdir()
            owner.parent.chmod(mode | (mode & 0o444) >> 2)
        self._alive, self._writing = [
            os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
            for path in (owner, owner.with_name("writing"))
        ]
        _try_lock(self._alive)
        with _marking:
            if self._file not in _marks:
                _marks[self._file] = _InUseMark(database)
            _marks[self._file].users += 1

    @contextmanager
    def writing(self, seconds: float) -> Iterator[None]:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(BlockingIOError, PermissionError):
                _try_lock(self._writing)
                break
            if time.monotonic() > deadline:
                raise Unavailable("the database is locked by another connection")
            time.sleep(0.001)
        try:
            yield
        finally:
            _unlock(self._writing)

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Close the connections in the block. The last one then folds the log into the file."""
        with _marking, ExitStack() as afterwards:
            afterwards.callback(self.disown)
            with suppress(OSError):
                self._owner.unlink()
            (mark := _marks[self._file]).users -= 1
            if not mark.users:
                mark.set(False)
                afterwards.callback(_marks.pop(self._file).close)
            yield

    def disown(self) -> None:
        os.close(self._alive)
        os.close(self._writing)
