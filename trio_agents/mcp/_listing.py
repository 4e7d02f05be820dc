"""A server's lists, and its last list of tools for the time that it is down."""

from functools import partial
from typing import Any

import trio

from .._vocabulary.extras import needs_extra
from .._vocabulary.listening import logger
from ._connection import Connection
from ._errors import MCPServerError
from ._lines import MAX_MESSAGE_BYTES

with needs_extra("mcp"):
    from mcp import Client, types

MAX_PAGES = 1000
# How long a call waits for a newer list of tools, and then for how long no call does.
_PATIENCE, _REST = 5.0, 30.0


async def fetch_all(connection: Connection, kind: str, patience: float | None = None) -> list[Any]:
    """Every page of `tools`, `prompts`, `resources` or `resource_templates`."""
    send = partial(_pages, kind)
    return await connection.request(send, may_ask=False, patience=patience)


async def _pages(kind: str, client: Client, report: object) -> list[Any]:
    listed: list[Any] = []
    if getattr(client.server_capabilities, kind.replace("_template", "")) is None:
        return listed
    cursor, size = None, 0
    for _ in range(MAX_PAGES):
        page = await getattr(client, f"list_{kind}")(cursor=cursor)
        listed += getattr(page, kind)
        if not (cursor := page.next_cursor):
            return listed
        if (size := size + len(page.model_dump_json())) > MAX_MESSAGE_BYTES:
            raise ValueError(f"its list of {kind} is larger than {MAX_MESSAGE_BYTES:,} bytes")
    raise ValueError(f"its list of {kind} has over {MAX_PAGES} pages")


class ToolListing:
    """`names` has every tool that the server has ever listed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.names: set[str] = set()
        self._last: list[types.Tool] | None = None
        self._rests_until = float("-inf")
        self._is_stale = False

    async def begin(self) -> None:
        """Learn the tools of a new connection, in case the server dies before the first call."""
        self._rests_until = float("-inf")
        try:
            await self.fetch(_PATIENCE)
        except MCPServerError:
            self._last = None

    async def fetch(self, patience: float | None = None) -> list[types.Tool]:
        self._last = await fetch_all(self._connection, "tools", patience)
        self.names.update([remote.name for remote in self._last])
        self._is_stale = False
        return self._last

    async def newest(self) -> list[types.Tool]:
        """A server that is down must fail only the calls that use it."""
        if (last := self._last) is None:
            return await self.fetch()
        began = trio.current_time()
        if self._connection.is_down() or began < self._rests_until:
            await trio.lowlevel.checkpoint()
            return last
        try:
            return await self.fetch(_PATIENCE)
        except MCPServerError as error:
            if not self._is_stale:
                logger.warning("%s; calls get its last list of tools", error)
            self._is_stale = True
            if error.code is not None:  # It may have come back with another protocol.
                self._connection.start_over()
            elif trio.current_time() - began >= min(_PATIENCE, self._connection.server.timeout):
                self._rests_until = trio.current_time() + _REST
            return last
