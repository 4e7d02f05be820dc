"""Finds the component that blocks the loop."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

_OUR_FOLDERS = (str(Path(__file__).parents[1]), str(Path(trio.__file__).parent))


class LoopStalledError(AssertionError):
    """Some code kept the loop from every other task."""


class _Watch(trio.abc.Instrument):
    def __init__(self, seconds: float) -> None:
        self.stalls: list[str] = []
        self.done = threading.Event()
        self._seconds = seconds
        self._loop_thread = threading.get_ident()
        self._step_began: float | None = None
        self._culprit = ""

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._culprit, self._step_began = "", time.perf_counter()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        began, self._step_began = self._step_began, None
        if began is not None and (took := time.perf_counter() - began) > self._seconds:
            self.stalls.append(f"{self._culprit or task.name} held the loop for {took:.3f} s")

    def sample(self) -> None:
        while not self.done.wait(self._seconds / 4):
            began = self._step_began
            if began is not None and time.perf_counter() - began > self._seconds / 2:
                self._culprit = self._culprit or self._component()

    def _component(self) -> str:
        """The function that this library or Trio called last."""
        name = ""
        for frame, line in traceback.walk_stack(sys._current_frames()[self._loop_thread]):
            code = frame.f_code
            if not code.co_filename.startswith(_OUR_FOLDERS):
                name = f"{code.co_qualname} ({code.co_filename}:{line})"
            elif name:
                break
        return name


@contextmanager
def no_stalls(seconds: float = 0.1) -> Iterator[None]:
    """Raise `LoopStalledError`, naming the function, if a task step in the block takes longer."""
    watch = _Watch(seconds)
    sampler = threading.Thread(target=watch.sample, daemon=True)
    sampler.start()
    trio.lowlevel.add_instrument(watch)
    try:
        yield
    finally:
        trio.lowlevel.remove_instrument(watch)
        watch.done.set()
        sampler.join()
    if watch.stalls:
        raise LoopStalledError("; ".join(watch.stalls))
