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
from contextlib import contextmanager, suppress
from pathlib import Path

from .driver import Unavailable

# A new owner's file is not locked for an instant, and must not be taken for a dead one's.
_OWNER_MIN_AGE = 60.0
# Each open connection holds a shared lock on these bytes: https://sqlite.org/walformat.html
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}

_creating = threading.Lock()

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


class Presence:
    """One store's locks: that it lives, that the database is in use, and that it is writing."""

    def __init__(self, database: Path, owner: Path) -> None:
        # Whoever may use the database may see who else does.
        mode = database.stat().st_mode & 0o666
        with suppress(FileExistsError):
            owner.parent.mkdir()
            owner.parent.chmod(mode | (mode & 0o444) >> 2)
        self._alive, self._writing = [
            os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
            for path in (owner, owner.with_name("writing"))
        ]
        _try_lock(self._alive)
        self._in_use: dict[int, tuple[int, int]] = {}
        if sys.platform == "linux":
            # Without these, the last other process to close would delete the log that we write to.
            for suffix, place in _IN_USE.items():
                self._in_use[os.open(f"{database}{suffix}", os.O_RDONLY)] = place
            self._mark_in_use(True)

    def _mark_in_use(self, used: bool) -> None:
        if sys.platform == "linux":
            for file, (start, length) in self._in_use.items():
                kind = fcntl.F_RDLCK if used else fcntl.F_UNLCK
                lock = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
                fcntl.fcntl(file, fcntl.F_OFD_SETLKW, lock)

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

    def let_sqlite_clean_up(self) -> None:
        """So that the last connection to close can fold the log into the file."""
        self._mark_in_use(False)

    def close(self) -> None:
        for file in (self._alive, self._writing, *self._in_use):
            os.close(file)
