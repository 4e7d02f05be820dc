"""Keeps the changes to a folder one after another, among all the tools of this process."""

import threading
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from .._per_run import PerRun


class Locks:
    """`order` is held from a change's first look until its tool returns, and so is recorded.

    Effects are undone in the reverse order of those records. `disk` is held while the folder is
    checked and changed, by compensators and other Trio threads too.
    """

    def __init__(self) -> None:
        self.order = PerRun(trio.Lock)
        self.disk = threading.Lock()


_by_root = WeakValueDictionary[Path, Locks]()
_registering = threading.Lock()


class RootLocks:
    """While it exists, the tools of this root and of any under it share their locks."""

    def __init__(self, root: Path) -> None:
        self._above = [*reversed(root.parents)]
        with _registering:
            self._own = _by_root.setdefault(root, Locks())

    def get(self) -> Locks:
        return next(filter(None, map(_by_root.get, self._above)), self._own)
