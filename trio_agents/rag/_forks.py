"""Keeps a fork from copying native code's state in mid-use.

SQLite, PDFium and ONNX Runtime hold locks of their own while they work. A child process would
inherit those locks without the threads that release them, so a fork waits for that work to end.
"""

import os
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary


class _ForkGate:
    """Any number of threads may be inside `with`, but none while the process forks."""

    def __init__(self) -> None:
        self._before: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._inside = self._forks = 0

    def __enter__(self) -> None:
        with self._changed:
            while self._forks:
                self._changed.wait()
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._inside -= 1
            if self._forks:
                self._changed.notify_all()

    def before_each_fork(self, owner: Any, prepare: Callable[[Any], None]) -> None:
        """Call `prepare(owner)` once no thread is inside, for as long as `owner` lives."""
        with self._changed:
            self._before[owner] = prepare

    def _close(self) -> None:
        with self._changed:
            self._forks += 1
            while self._inside:
                self._changed.wait()
            for owner, prepare in list(self._before.items()):
                prepare(owner)

    def _open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


no_fork = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork._close, after_in_parent=no_fork._open, after_in_child=no_fork._reset
    )
