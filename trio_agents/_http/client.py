"""The httpx client of a service: its own, or one that the user lends it."""

import os
import sys
import threading
import urllib.request
from collections.abc import Callable
from weakref import WeakKeyDictionary

import httpx

from .._vocabulary.errors import UsageError
from .httpx_transport import HttpxTransport
from .reply import Reply
from .transport import TrioTransport

DEFAULT_TIMEOUT = httpx.Timeout(600.0, connect=10.0)

_NO_AUTH = httpx.Auth()

# Each is called before a request on a service's own client, and may raise. Tests block with one.
request_checks: list[Callable[[httpx.URL], None]] = []


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """Keep none: one client serves many users, and parsing them is dear."""


class _Client(httpx.AsyncClient):
    cookies = _NoCookies()  # type: ignore[override]


class _Direct(httpx.AsyncBaseTransport):
    """vcrpy and respx see only httpx's transport, so on ours a test would reach the real host."""

    def __init__(self) -> None:
        self._ours, self._theirs = TrioTransport(), HttpxTransport(None)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        is_test = "vcr" in sys.modules or "respx" in sys.modules
        return await (self._theirs if is_test else self._ours).handle_async_request(request)

    async def aclose(self) -> None:
        await self._ours.aclose()
        await self._theirs.aclose()


class OwnClient:
    """Serves any process and Trio thread. It goes through the environment's proxy for `url`."""

    def __init__(self, url: httpx.URL) -> None:
        self._url = url
        proxies = urllib.request.getproxies()
        proxy = proxies.get(url.scheme) or proxies.get("all")
        self._transport: httpx.AsyncBaseTransport
        if proxy and not urllib.request.proxy_bypass(url.netloc.decode()):
            self._transport = HttpxTransport(proxy if "://" in proxy else f"http://{proxy}")
        else:
            self._transport = _Direct()
        headers = {"user-agent": "trio_agents", "accept-encoding": "identity"}
        self.httpx = _Client(transport=self._transport, timeout=DEFAULT_TIMEOUT)
        self.headers = httpx.Headers(headers)

    def check(self) -> None:
        """Raise if no request may be made. Call it before fetching a credential."""
        for check in request_checks:
            check(self._url)

    async def send(self, request: httpx.Request) -> Reply:
        return Reply(
            await self.httpx.send(request, stream=True, auth=_NO_AUTH, follow_redirects=False)
        )

    async def aclose(self) -> None:
        """Close the connections. The next request opens others."""
        await self._transport.aclose()


class _Use:
    """Where a lent client has been used, by any service."""

    def __init__(self) -> None:
        self.process: int | None = None
        self.threads: list[int] = []  # One for each open request.


_uses: WeakKeyDictionary[httpx.AsyncClient, _Use] = WeakKeyDictionary()


class LentClient:
    """The user's client. httpx's pool is safe in only one process, and one thread at a time."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self.httpx = client
        self.headers = client.headers
        self._use = _uses.setdefault(client, _Use())

    def check(self) -> None:
        """Raise if no request may be made. Call it before fetching a credential."""
        if self._use.process not in (None, os.getpid()):
            raise UsageError(
                "this http_client was used before a fork, so its connections are shared with "
                "another process; make a client in each process, or leave http_client out"
            )

    async def send(self, request: httpx.Request) -> Reply:
        self._use.process, threads, thread = os.getpid(), self._use.threads, threading.get_ident()
        threads.append(thread)
        try:
            if threads[0] != thread:
                raise UsageError(
                    "this http_client is in use on another Trio thread; make a client for each "
                    "thread, or leave http_client out"
                )
            # Its hooks and its auth may read the body.
            assert isinstance(request.stream, httpx.ByteStream)
            request.stream = type(request.stream)(request.read())
            response = await self.httpx.send(request, stream=True, follow_redirects=False)
        except BaseException:
            threads.remove(thread)
            raise
        return Reply(response, on_close=lambda: threads.remove(thread))

    async def aclose(self) -> None:
        """Only its owner closes it."""
