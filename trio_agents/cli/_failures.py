"""What the user is told of an error, and the exit code that it gives."""

import os
import sys

from .._runtime.outcome import leaves
from .._vocabulary.errors import (
    CommitUnknownError,
    CompensationError,
    ModelError,
    TrioAgentsError,
    UsageError,
)
from ._terminal import one_line

NOT_UNDONE = 4
NOT_APPROVED = 5
INTERRUPTED = 130
PIPE_CLOSED = 141

# The first match counts. Any other error is a bug, and keeps its traceback.
_EXIT_CODES: tuple[tuple[type[BaseException], int], ...] = (
    (CompensationError, NOT_UNDONE),
    (CommitUnknownError, NOT_UNDONE),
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
        # Python flushes stdout as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return code
    message = "interrupted" if code == INTERRUPTED else str(error)
    notes = getattr(error, "__notes__", ())
    print(f"trio-agents: {one_line(' '.join([message, *notes]))}", file=sys.stderr)
    return code
