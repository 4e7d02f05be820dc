"""Reads what has a name in a folder, and puts something else there in one step."""

import hashlib
import os
import stat
import sys
from contextlib import suppress

from attrs import frozen

from ._folder import Folder, Kind, Names, opened


@frozen
class Access:
    """Who may use an entry. Access control lists are among its extended `attributes`."""

    mode: int
    user: int
    group: int
    attributes: dict[str, bytes]


@frozen
class Entry:
    """`data` is a link's target, or a file's contents, which may go on for `unread` more bytes.

    With no `access` it is new, and gets what any new file would.
    """

    kind: Kind
    data: bytes = b""
    access: Access | None = None
    unread: int = 0


def digest(entry: Entry | None) -> str | None:
    if entry is None:
        return None
    return f"{entry.kind}:{entry.unread}:{hashlib.sha256(entry.data).hexdigest()}"


def look(folder: Folder, names: Names, max_bytes: int) -> Entry | None:
    """What is at a path, if anything is."""
    if not names:
        return Entry("folder")
    with suppress(FileNotFoundError), folder.open(names[:-1]) as parent:
        return _read(parent, names[-1], max_bytes)
    return None


def _read(parent: int, name: str, max_bytes: int) -> Entry:
    status = os.lstat(name, dir_fd=parent)
    if stat.S_ISLNK(status.st_mode):
        return Entry("link", os.readlink(os.fsencode(name), dir_fd=parent), _access(status))
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return Entry("special")  # Even opening a device may do something.
    with opened(name, os.O_RDONLY, parent) as descriptor:
        status = os.fstat(descriptor)
        access = _access(status, descriptor)
        if stat.S_ISDIR(status.st_mode):
            return Entry("folder", access=access)
        with open(descriptor, "rb", closefd=False) as file:
            data = file.read(min(status.st_size, max_bytes))
        return Entry("file", data, access, status.st_size - len(data))


def _access(status: os.stat_result, descriptor: int | None = None) -> Access:
    attributes = {}
    if sys.platform == "linux" and descriptor is not None:
        with suppress(OSError):  # Not every file system has them.
            attributes = {it: os.getxattr(descriptor, it) for it in os.listxattr(descriptor)}
    return Access(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, attributes)


def create(parent: int, name: str, entry: Entry) -> None:
    """Until it has its own access, nobody else can open it."""
    if entry.kind == "link":
        os.symlink(entry.data, name, dir_fd=parent)
        if (access := entry.access) is not None:
            with suppress(OSError):
                os.chown(name, access.user, access.group, dir_fd=parent, follow_symlinks=False)
        return
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    if entry.kind == "folder":
        os.mkdir(name, 0o700, dir_fd=parent)
        flags = os.O_RDONLY
    with opened(name, flags, parent, 0o600 if entry.access else 0o666) as descriptor:
        rest = memoryview(entry.data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if entry.access is not None:
            _grant(descriptor, entry.access)
        os.fsync(descriptor)


def _grant(descriptor: int, access: Access) -> None:
    # Anyone may choose among their own groups, but only root may give a file away.
    for owner in ((-1, access.group), (access.user, -1)):
        with suppress(OSError):
            os.chown(descriptor, *owner)
    if sys.platform == "linux":
        with suppress(OSError):  # One that it has inherited from its folder.
            os.removexattr(descriptor, "system.posix_acl_access")
        for name, value in access.attributes.items():
            with suppress(OSError):
                os.setxattr(descriptor, name, value)
    status = os.fstat(descriptor)
    is_theirs = (status.st_uid, status.st_gid) == (access.user, access.group)
    os.chmod(descriptor, access.mode & ~(0 if is_theirs else stat.S_ISUID | stat.S_ISGID))


def remove(parent: int, name: str) -> None:
    """A file, a link or an empty folder, if it is there."""
    with suppress(FileNotFoundError):
        is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=parent)
