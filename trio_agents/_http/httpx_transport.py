"""httpx's own transport, for a proxy and for the test tools that patch it."""

import ssl
from typing import Any

import httpx
import trio

from .._per_run import PerRun
from .tcp import keep_alive
from .transport import MAX_IDLE

_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=MAX_IDLE)


async def _keep_alive_once_connected(event: str, details: dict[str, Any]) -> None:
    """httpcore does not pass `socket_options` on to a proxy's connections."""
    if event.endswith(".connect_tcp.complete"):
        keep_alive(details["return_value"].get_extra_info("socket"))


class _Pool:
    def __init__(self) -> None:
        self.opening = trio.Lock()
        self.transport: httpx.AsyncHTTPTransport | None = None


class HttpxTransport(httpx.AsyncBaseTransport):
    """Has a pool for each `trio.run`, so no two threads or forked workers share a connection."""

    def __init__(self, proxy: str | None) -> None:
        self._proxy = None if proxy is None else httpx.Proxy(proxy)
        self._tls: ssl.SSLContext | None = None
        self._pools = PerRun(_Pool)

    def _open(self) -> httpx.AsyncHTTPTransport:
        """Reading the authorities, and importing httpcore, block."""
        self._tls = self._tls or httpx.create_ssl_context()
        return httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, limits=_LIMITS)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        pool = self._pools.get()
        if (transport := pool.transport) is None:
            async with pool.opening:
                transport = pool.transport or await trio.to_thread.run_sync(self._open)
                pool.transport = transport
        request.extensions["trace"] = _keep_alive_once_connected
        return await transport.handle_async_request(request)

    async def aclose(self) -> None:
        """Close this run's connections. The next request opens others."""
        pool = self._pools.get()
        transport, pool.transport = pool.transport, None
        if transport is not None:
            await transport.aclose()
