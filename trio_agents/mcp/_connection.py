"""A connection that outlives its server's restarts, as a series of sessions."""

import os
from functools import partial
from typing import TypeVar

import trio

from .._calling.blocking import in_trio
from .._tools.context import ToolContext
from .._vocabulary.errors import UsageError
from ._errors import MCPServerError, silent
from ._session import OnProgress, Send, Server, Session
from ._waits import Wait

T = TypeVar("T")

# Between attempts to connect that fail, in seconds.
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 5.0


class Connection:
    """Whoever next needs a server that has gone starts a new session. Others wait for the same."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._sessions: list[Session] = []  # The last is the current one.
        self._owner: tuple[int, trio.lowlevel.TrioToken] | None = None
        self._delay = 0.0
        self._last_instructions = ""

    @property
    def instructions(self) -> str:
        connected = [session for session in self._sessions if session.connected]
        return connected[-1].instructions if connected else self._last_instructions

    async def open(self) -> None:
        if not in_trio():
            raise UsageError("from asyncio, use `async with enter_in_trio(MCPTools...)`")
        if self._owner is not None and self._owner[0] == os.getpid():
            raise UsageError(
                f"the connection to the MCP server {self.server.label} is open already"
            )
        await trio.lowlevel.checkpoint_if_cancelled()
        self._owner, self._delay = (os.getpid(), trio.lowlevel.current_trio_token()), 0.0
        self._sessions = [session := Session(self.server, None)]
        try:
            await session.settled.wait()
            if not session.connected:
                raise session.why_unusable()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Wait until the server's process has ended, even under cancellation."""
        if self._owner is None or self._owner[0] != os.getpid():
            self._owner = None  # A forked child leaves its parent's server alone.
            return
        self._check_owner()
        self._owner = None
        for session in (sessions := self._sessions):
            session.cancel()
        with trio.CancelScope(shield=True):
            for session in sessions:
                await session.ended.wait()

    def _check_owner(self) -> None:
        server = f"the MCP server {self.server.label}"
        if self._owner is None:
            raise UsageError(f"{server} is not connected: use `async with`")
        if self._owner[0] != os.getpid():
            raise UsageError(
                f"{server} was connected before a fork; enter it again in this process"
            )
        if self._owner[1] is not trio.lowlevel.current_trio_token():
            raise UsageError(
                f"{server} was connected in another Trio thread; give each thread an MCPTools of "
                "its own, and note that blocking calls such as run_sync have a thread of their own"
            )

    def _current(self) -> Session:
        self._check_owner()
        last = self._sessions[-1]
        if last.retired:
            self._last_instructions = self.instructions
            failed = min(max(2 * self._delay, _FIRST_DELAY), _LONGEST_DELAY)
            self._delay = 0.0 if last.connected else failed
            self._sessions = [session for session in self._sessions if not session.ended.is_set()]
            self._sessions.append(Session(self.server, partial(self._make_way, last, self._delay)))
        return self._sessions[-1]

    async def _make_way(self, last: Session, delay: float) -> None:
        if self.server.is_process:  # The old one may hold a lock or a port.
            await last.ended.wait()
        await trio.sleep(delay)

    def is_down(self) -> bool:
        """Whether the last attempt to connect failed. If so, another is under way."""
        return not self._current().connected and self._delay > 0

    def start_over(self) -> None:
        """Use a new session from now on, where that costs the server nothing."""
        if not self.server.is_process and self._sessions[-1].connected:
            self._sessions[-1].retire()

    async def request(
        self,
        send: Send[T],
        *,
        on_progress: OnProgress = None,
        context: ToolContext | None = None,
        may_ask: bool = True,
        patience: float | None = None,
    ) -> T:
        """`patience` replaces the timeout, and also bounds the wait for a new session.

        A request is sent again only if the server has refused it for an unknown session.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        seconds, is_first = min(patience or self.server.timeout, self.server.timeout), True
        while True:
            if not (session := self._current()).settled.is_set():
                with trio.move_on_after(patience or float("inf")):
                    await session.settled.wait()
                if not session.settled.is_set():
                    raise silent(self.server.label, seconds)
            try:
                return await session.request(
                    send, Wait(seconds, context, may_ask=may_ask), on_progress
                )
            except MCPServerError as error:
                was_lost = session.connected and session.retired and self._owner is not None
                if error.sent or not (is_first and was_lost):
                    raise
            is_first = False
