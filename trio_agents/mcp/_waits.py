"""The requests that wait for a server, each with a clock of the server's silence."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import trio

from .._tools.context import ToolContext

# The SDK runs some callbacks with the context variables of the request that led to them.
current_wait = ContextVar["Wait | None"]("trio_agents.mcp.wait", default=None)
waits_of_session = ContextVar[Iterable["Wait"]]("trio_agents.mcp.waits", default=())


class Wait:
    """`scope` is cancelled once the server has been silent for `seconds`.

    `may_ask` marks a request that may lead to an elicitation, and `context` says whose it is.
    """

    def __init__(
        self, seconds: float, context: ToolContext | None = None, *, may_ask: bool = False
    ) -> None:
        self.seconds, self.context, self.may_ask = seconds, context, may_ask
        self.scope = trio.CancelScope(deadline=trio.current_time() + seconds)
        self.ended = trio.Event()
        self.replied = False  # A request may take several exchanges, with questions between.
        self.failure: Exception | None = None
        # What the user's own handler raised, which comes out as itself.
        self.handler_error: Exception | None = None
        self._pauses = 0
        self._left = seconds

    def heard(self) -> None:
        self._left = self.seconds
        if not self._pauses:
            self.scope.deadline = trio.current_time() + self.seconds

    def give_up(self, error: Exception) -> None:
        self.failure = error
        self.scope.cancel()

    def pause(self) -> None:
        if not self._pauses:
            self._left = self.scope.deadline - trio.current_time()
            self.scope.deadline = math.inf
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self.scope.deadline = trio.current_time() + self._left


@contextmanager
def paused(waits: Iterable[Wait]) -> Iterator[None]:
    """Time that we spend, on a sign-in or a question, is not the server's silence."""
    stopped = list(waits)
    for wait in stopped:
        wait.pause()
    try:
        yield
    finally:
        for wait in stopped:
            wait.resume()
