"""Keeps the app's runner open, and lends it each call's dependencies."""

from collections import OrderedDict
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import trio

from .._background.runner import Runner
from .._front.agent import Agent
from .._front.startup import recover_at_start
from .._ledger.records import CallRecord
from .._vocabulary.listening import logger
from ._access import User
from ._failures import Refusal

_MOST_LENT = 10_000


class _Session:
    """One stay in the runner."""

    runner: Runner[Any] | None = None
    then: Callable[[], None] | None = None

    def __init__(self) -> None:
        self.token = trio.lowlevel.current_trio_token()
        self.is_open, self.leave, self.has_left = trio.Event(), trio.Event(), trio.Event()


class Host:
    """The runner lives in a system task, as an app that is mounted may get no lifespan events."""

    def __init__(self, agent: Agent, output: object) -> None:
        self.is_closing = False
        # Calls with no conversation store nothing, so the runner does not have them.
        self.unstored: dict[trio.CancelScope, trio.Event] = {}
        self._agent, self._output = agent, output
        self._session: _Session | None = None
        self._lent = OrderedDict[str, Any]()

    async def start(self) -> None:
        self.is_closing = False
        await recover_at_start([self._agent])
        await self.runner()

    async def runner(self) -> Runner[Any]:
        if self.is_closing:
            raise Refusal(503, "shutting_down", "The server is shutting down.")
        if (session := self._session) is None or session.has_left.is_set():
            session = self._session = _Session()
            trio.lowlevel.spawn_system_task(self._hold, session, context=copy_context())
        if session.runner is None:
            await session.is_open.wait()
        if session.runner is None:
            raise RuntimeError("the app's runner could not be opened")
        return session.runner

    async def _hold(self, session: _Session) -> None:
        try:
            background = self._agent.background(output=self._output, dependencies_for=self._rebuild)
            async with background as session.runner:
                session.is_open.set()
                await session.leave.wait()
                for scope in self.unstored:
                    scope.cancel()
            while self.unstored:
                await next(iter(self.unstored.values())).wait()
        except Exception:
            logger.exception("the app's runner failed, and the next request opens another")
        finally:
            session.is_open.set()
            session.has_left.set()
            if session.then is not None:
                session.then()

    def close_soon(self, then: Callable[[], None] | None = None) -> None:
        """It may be called from any thread, and from a signal handler."""
        self.is_closing = True
        if (session := self._session) is not None and not session.has_left.is_set():
            session.then = then or session.then
            session.token.run_sync_soon(session.leave.set)
        elif then is not None:
            then()

    async def close(self) -> None:
        self.close_soon()
        with trio.CancelScope(shield=True):  # It is bounded by the calls' limits.
            await self.wait_until_closed()

    async def wait_until_closed(self) -> None:
        if self._session is not None:
            await self._session.has_left.wait()

    # Dependencies are never stored. A user's id can be made again anywhere. Any others are known
    # to the worker that began the call, and to each on which its user has since asked about it.

    def dependencies_of(self, user: User) -> Any:
        """An id that stands in for them gives way to the agent's `dependencies_for`."""
        is_rebuilt = user.dependencies is user.id and self._agent._plan.dependencies_for
        return None if is_rebuilt else user.dependencies

    def lend(self, call: str, user: User) -> bool:
        """Whether this worker has thereby learnt them."""
        if user.dependencies is None or user.dependencies is user.id or call in self._lent:
            return False
        self._lent[call] = user.dependencies
        if len(self._lent) > _MOST_LENT:
            self._lent.popitem(last=False)
        return True

    def forget(self, call: str) -> None:
        self._lent.pop(call, None)

    def _rebuild(self, record: CallRecord) -> Any:
        web = record.metadata.get("web")
        if isinstance(web, dict) and web.get("depends_on_id"):
            return record.metadata["user"]
        return self._lent.get(record.id)

    def dependencies_for(self, record: CallRecord) -> Any:
        """Those to lend an operator's request, unless the agent makes them itself."""
        return None if self._agent._plan.dependencies_for else self._rebuild(record)
