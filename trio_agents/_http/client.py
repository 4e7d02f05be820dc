"""The httpx client that a service gets when the user brings none."""

import urllib.request

import httpx

from .transport import MAX_IDLE, TrioTransport

DEFAULT_TIMEOUT = httpx.Timeout(600.0, connect=10.0)


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """Keep none: one client serves many users, and parsing them is dear."""


class _Client(httpx.AsyncClient):
    cookies = _NoCookies()  # type: ignore[override]


def default_client(url: httpx.URL) -> httpx.AsyncClient:
    """A client on our transport, or on httpx's own if the environment has a proxy for `url`."""
    proxies = urllib.request.getproxies()
    proxied = url.scheme in proxies or "all" in proxies
    if proxied and not urllib.request.proxy_bypass(url.netloc.decode()):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=MAX_IDLE)
        return _Client(limits=limits)
    return _Client(transport=TrioTransport())
