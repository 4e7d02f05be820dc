"""An httpx transport for Trio whose cost does not grow with the number of connections."""

import os
import ssl
import threading
import time
import weakref
from collections import defaultdict, deque
from functools import partial

import httpx
import trio

from .._per_run import PerRun
from .connection import Connection, start_tls
from .exchange import Exchange, encode_head, patience
from .failures import StaleConnectionError
from .tcp import Dialer

IDLE_SECONDS = 30.0
MAX_IDLE = 1024
MAX_HANDSHAKES = 48

_Origin = tuple[bytes, bytes, int | None]


def _close_idle(pools: dict[_Origin, deque[Connection]]) -> None:
    for pool in pools.values():
        while pool:
            pool.pop().close()


class TrioTransport(httpx.AsyncBaseTransport):
    """HTTP/1.1 with keep-alive, and no cap on open connections. `verify` is as in httpx.

    It does what `HTTPService` needs: no HEAD request, and no body that is not at hand. It never
    sends a request twice, and it can be used again after it is closed.
    """

    def __init__(self, *, verify: ssl.SSLContext | bool = True) -> None:
        self._verify = verify
        self._tls: ssl.SSLContext | None = None
        self._idle: dict[_Origin, deque[Connection]] = defaultdict(deque)
        # Blocking callers use a model from another Trio thread.
        self._pool_lock = threading.Lock()
        self._tls_lock = threading.Lock()
        self._closed = False
        self._dialer = Dialer()
        self._handshakes = PerRun(lambda: trio.Semaphore(MAX_HANDSHAKES))
        self._process = os.getpid()
        weakref.finalize(self, _close_idle, self._idle)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if self._process != os.getpid():
            # A forked child that shared a socket would read another user's answer.
            self._process, self._pool_lock = os.getpid(), threading.Lock()
            self._tls_lock = threading.Lock()
            _close_idle(self._idle)
        self._closed = False
        url, head = request.url, encode_head(request)
        origin = url.raw_scheme, url.raw_host, url.port
        pool = self._idle[origin]
        release = partial(self._release, pool)
        if connection := self._checkout(pool):
            exchange = Exchange(request, connection, release)
            try:
                return await exchange.start(head)
            except (httpx.ReadError, httpx.RemoteProtocolError) as error:
                if exchange.answered:
                    raise
                with self._pool_lock:  # The others have been idle for longer.
                    _close_idle({origin: pool})
                raise StaleConnectionError("the server closed a reused connection") from error
        return await Exchange(request, await self._connect(request), release).start(head)

    def _checkout(self, pool: deque[Connection]) -> Connection | None:
        with self._pool_lock:
            while pool:
                connection = pool.pop()
                if (
                    time.monotonic() - connection.idle_since < IDLE_SECONDS
                    and connection.is_quiet()
                ):
                    return connection
                connection.close()
        return None

    def _release(self, pool: deque[Connection], connection: Connection) -> None:
        connection.idle_since = now = time.monotonic()
        with self._pool_lock:
            pool.append(connection)
            while pool and (
                self._closed or len(pool) > MAX_IDLE or now - pool[0].idle_since >= IDLE_SECONDS
            ):
                pool.popleft().close()

    def _load_tls(self) -> None:
        with self._tls_lock:
            self._tls = self._tls or httpx.create_ssl_context(verify=self._verify)

    async def _connect(self, request: httpx.Request) -> Connection:
        url = request.url
        if url.scheme not in ("http", "https"):
            raise httpx.UnsupportedProtocol("the URL must start with http:// or https://")
        secure = url.scheme == "https"
        if secure and self._tls is None:
            await trio.to_thread.run_sync(self._load_tls)  # Reading the authorities blocks.
        host, port = url.raw_host.decode(), url.port or (443 if secure else 80)
        seconds = patience(request, "connect")
        try:
            raw = None
            with trio.move_on_after(seconds):
                raw = await self._dialer.open(host, port)
            if raw is None:
                raise TimeoutError
            if self._tls is None or not secure:
                return Connection(raw)
            return await start_tls(raw, host, self._tls, self._handshakes.get(), seconds)
        except TimeoutError:
            raise httpx.ConnectTimeout(f"no connection after {seconds:g} s") from None
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error

    async def aclose(self) -> None:
        """Close idle connections now, and the others as their responses end."""
        with self._pool_lock:
            self._closed = True
            _close_idle(self._idle)
