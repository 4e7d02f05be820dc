"""Turns the signals that ask a process to end into a cancellation."""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

import trio
from attrs import define

_SIGNALS = [it for it in signal.Signals if it.name in ("SIGTERM", "SIGHUP")]


@define(eq=False)
class SignalScope:
    """What `cancel_on_signals` gives. `received` is the first signal that came, if one has."""

    received: signal.Signals | None = None


def discard_output(descriptor: int) -> None:
    """From now on, writes to it succeed and go nowhere."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


class _Unfailing:
    """A terminal, or the reader of a pipe, may outlast the signal by an instant."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
        except OSError:
            discard_output(self.stream.fileno())
        return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError:
            discard_output(self.stream.fileno())


@contextmanager
def _output_that_cannot_fail() -> Iterator[None]:
    """A compensator that prints, or starts a program that does, must not fail for it."""
    if hasattr(select, "poll"):
        outputs = select.poll()
        for descriptor in (1, 2):
            outputs.register(descriptor, 0)
        for descriptor, state in outputs.poll(0):
            if state & (select.POLLHUP | select.POLLERR):
                discard_output(descriptor)
    streams = {name: _Unfailing(it) for name in ("stdout", "stderr") if (it := getattr(sys, name))}
    vars(sys).update(streams)
    try:
        yield
    finally:
        for name, unfailing in streams.items():
            if getattr(sys, name) is unfailing:
                unfailing.flush()
                setattr(sys, name, unfailing.stream)


# A process has one handler for each signal, so all open blocks share it.
_blocks: dict[SignalScope, Callable[[], None]] = {}
_restore = ExitStack()


def _handle(number: int, frame: object) -> None:
    if not any(block.received for block in _blocks):
        _restore.enter_context(_output_that_cannot_fail())
    for block, cancel in _blocks.items():
        block.received = block.received or signal.Signals(number)
        cancel()


@contextmanager
def _handling(block: SignalScope, cancel: Callable[[], None]) -> Iterator[None]:
    _blocks[block] = cancel
    try:
        for number in _SIGNALS:
            if (before := signal.getsignal(number)) not in (signal.SIG_IGN, _handle):
                _restore.callback(signal.signal, number, before or signal.SIG_DFL)
                signal.signal(number, _handle)
        yield
    finally:
        _blocks.pop(block, None)
        if not _blocks:
            _restore.close()


@contextmanager
def cancel_on_signals() -> Iterator[SignalScope]:
    """A cancel scope, for `with` in Trio, that SIGTERM and SIGHUP cancel.

    The calls in the block are undone, and the program goes on after it. Further signals do nothing
    until then, and output to a terminal or pipe that has gone is dropped. A signal cancels every
    open block. One that the process ignores, as SIGHUP under `nohup`, stays ignored. Python gives
    signals only to the main thread, so in any other this does nothing.
    """
    block, token = SignalScope(), trio.lowlevel.current_trio_token()
    with trio.CancelScope() as scope, ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.enter_context(_handling(block, lambda: token.run_sync_soon(scope.cancel)))
        yield block


def _in_forked_child() -> None:
    """It has no Trio loop to cancel, and `multiprocessing` ends its workers with SIGTERM."""
    _blocks.clear()
    _restore.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
