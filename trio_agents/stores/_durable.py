"""What `SQLiteStore` and `PostgresStore` share."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Self, TypedDict, Unpack

import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._vocabulary.errors import DefinitionError, UsageError
from .._vocabulary.messages import Message
from .._vocabulary.serialise import messages_to_json
from ._database import Database, check_id
from ._driver import Driver, Session
from ._protocol import Journaling
from ._tables import ADD_TURN, READ_TURNS, Change, Write, messages_of
from ._writer import Writer


class StoreOptions(TypedDict, total=False):
    """All are in seconds.

    Attributes:
        timeout: How long a locked or unreachable database is waited for, where
            `Limits.store_timeout` does not apply. 30 by default.
        resumable_for: How long after its last step a dead call with a `call_id` may be resumed.
            An hour by default.
        keep_results_for: How long a finished call's `call_id` is remembered. A week by default.
    """

    timeout: float
    resumable_for: float
    keep_results_for: float


_DEFAULTS = StoreOptions(timeout=30.0, resumable_for=3600.0, keep_results_for=7 * 86_400.0)
_CLOSE_SECONDS = 5.0


def _close(writer: Writer, process: int) -> None:
    if process == os.getpid():
        writer.close()
        if not threading.main_thread().is_alive():  # Python is exiting, and would not wait.
            writer.join(_CLOSE_SECONDS)


class DurableStore(Journaling):
    """It opens on first use, from any Trio thread, and again if it is used after closing."""

    def __init__(self, **options: Unpack[StoreOptions]) -> None:
        for name, value in options.items():
            if name not in _DEFAULTS:
                raise TypeError(f"unknown option {name!r}; there are {[*_DEFAULTS]}")
            if not isinstance(value, int | float) or not value >= 0:
                raise DefinitionError(f"{name} is a number of seconds, not {value!r}")
        self._options = _DEFAULTS | options
        self._guard = threading.Lock()
        self._database: Database | None = None
        self._process = self._entries = 0

    def _driver(self) -> Driver:
        raise NotImplementedError

    @property
    def database(self) -> Database:
        with self._guard:
            if self._database is None:
                self._database = Database(self._driver(), **self._options)
                self._process = os.getpid()
                weakref.finalize(self, _close, self._database.writer, self._process)
            if self._process != os.getpid():
                raise UsageError("this store was opened before a fork; make one in each process")
            return self._database

    async def __aenter__(self) -> Self:
        self._entries += 1
        try:
            await self.database.open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._entries -= 1
        if not self._entries:
            await self.aclose()

    async def aclose(self) -> None:
        """Close the connections, and give up the lock that marks this store's calls as live."""
        with self._guard:
            database, self._database = self._database, None
        if database is not None:
            database.writer.close()
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(database.writer.join, _CLOSE_SECONDS)

    async def read(self, conversation: str, /) -> list[Message]:
        check_id(conversation, "conversation's id")
        return await self.database.read(lambda it: messages_of(it.run(READ_TURNS, conversation)))

    async def add(self, conversation: str, messages: Sequence[Message], /) -> None:
        turns = [(conversation, messages_to_json(messages))] if messages else []
        await self._write(conversation, Change(turns=turns))

    async def replace(self, conversation: str, messages: Sequence[Message], /) -> None:
        database, turn = self.database, messages_to_json(messages) if messages else None

        def replace(session: Session) -> None:
            session.run("DELETE FROM trio_agents_turns WHERE conversation = ?", conversation)
            if turn is None:
                database.forget_calls(conversation, session)
            else:
                session.run(ADD_TURN, conversation, turn)

        await self._write(conversation, replace)

    async def delete(self, conversation: str, /) -> None:
        await self.replace(conversation, [])

    async def _write(self, conversation: str, write: Write) -> None:
        check_id(conversation, "conversation's id")
        await checkpoint_if_cancelled()
        database = self.database
        await database.writer.write(write, database.timeout)
