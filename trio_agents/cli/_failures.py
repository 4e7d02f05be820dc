"""What the user is told of an error, and the exit code that it gives."""

import signal
import sys

from .._runtime.outcome import leaves
from .._signals import discard_output
from .._vocabulary.errors import (
    CommitUnknownError,
    CompensationError,
    ModelError,
    OnCommitError,
    TrioAgentsError,
    UsageError,
)
from ._terminal import one_line

NOT_UNDONE = 4
NOT_APPROVED = 5
NOT_COMPLETED = 6
SIGNALLED = 128  # Plus the signal's number, as in a shell.
INTERRUPTED = 130
PIPE_CLOSED = 141


class Signalled(Exception):
    """A signal has cancelled the command, and its calls are undone."""

    def __init__(self, received: signal.Signals) -> None:
        super().__init__(f"stopped by {received.name}")
        self.received = received


# The first match counts. Any other error is a bug, and keeps its traceback.
_EXIT_CODES: tuple[tuple[type[BaseException], int], ...] = (
    (CompensationError, NOT_UNDONE),
    (CommitUnknownError, NOT_UNDONE),
    (OnCommitError, NOT_COMPLETED),
    (Signalled, SIGNALLED),
    (KeyboardInterrupt, INTERRUPTED),
    (BrokenPipeError, PIPE_CLOSED),
    (ModelError, 3),
    (UsageError, 2),
    (TrioAgentsError, 1),
    (OSError, 1),
)


def report(raised: BaseException) -> int:
    """Print one line for an expected error and return its exit code. Raise any other again."""
    errors = list(leaves(raised))
    if not all(isinstance(error, tuple(kind for kind, _ in _EXIT_CODES)) for error in errors):
        raise raised
    error, code = next((e, c) for kind, c in _EXIT_CODES for e in errors if isinstance(e, kind))
    if code == PIPE_CLOSED:
        discard_output(sys.stdout.fileno())  # Python flushes it as it exits, and would fail again.
        return code
    message = "interrupted" if code == INTERRUPTED else str(error)
    notes = getattr(error, "__notes__", ())
    try:
        print(f"trio-agents: {one_line(' '.join([message, *notes]))}", file=sys.stderr)
    except OSError:  # The terminal has gone, and only the exit code is left to tell.
        discard_output(sys.stderr.fileno())
    return code + error.received if isinstance(error, Signalled) else code
