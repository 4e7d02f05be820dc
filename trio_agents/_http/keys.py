"""Finds a service's address and key, and keeps each vendor's key from other hosts."""

import os
from collections.abc import Awaitable, Callable
from typing import TypeAlias
from urllib.parse import urlsplit

import httpx
from attrs import frozen

from .._vocabulary.errors import AuthenticationError, DefinitionError

#: A key, or an async function that gives the current one before each request.
ApiKey: TypeAlias = str | Callable[[], Awaitable[str]]

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@frozen
class Vendor:
    """Where a vendor's SDK looks by default. `domains` hold its other hosts."""

    base_url: str
    key_variables: tuple[str, ...] = ()
    url_variable: str | None = None
    domains: tuple[str, ...] = ()
    needs_key: bool = True

    def owns(self, host: str) -> bool:
        if host in _LOOPBACK:
            return False
        under = f".{host}".endswith(tuple([f".{domain}" for domain in self.domains]))
        return under or host == urlsplit(self.base_url).hostname

    def address(self, base_url: str | None) -> httpx.URL:
        if not (address := base_url or self._named_address() or self.base_url):
            raise DefinitionError(f"no address: set {self.url_variable or 'one'} or pass base_url=")
        return parse_url(address)

    def trusts(self, url: httpx.URL) -> bool:
        """Whether the environment's credentials may go there.

        They go only to the vendor, or to the server that its address variable names. The port
        counts, as any program may listen on another.
        """
        if self.owns(url.host):
            return True
        named = self._named_address()
        return bool(named) and _server(url) == _server(parse_url(named))

    def resolve(self, base_url: str | None, api_key: ApiKey | None) -> tuple[httpx.URL, ApiKey]:
        """The address to use, and its key or `""`."""
        url = self.address(base_url)
        if api_key is None:
            found = filter(None, map(os.environ.get, self.key_variables))
            api_key = next(found, "") if self.trusts(url) else ""
            if not api_key and self.owns(url.host) and self.needs_key and self.key_variables:
                raise AuthenticationError(f"no key: set {self.key_variables[0]} or pass api_key=")
        return url, checked_key(api_key) if isinstance(api_key, str) else api_key

    def _named_address(self) -> str:
        return os.environ.get(self.url_variable, "") if self.url_variable else ""


def checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise DefinitionError(f"a key must be a string, not {type(key).__name__}")
    if not ((key := key.strip()).isascii() and key.isprintable()):
        raise AuthenticationError("the key has a line break or a character that is not ASCII")
    return key


def _server(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, "localhost" if url.host in _LOOPBACK else url.host, url.port


def parse_url(address: str | httpx.URL) -> httpx.URL:
    try:
        url = httpx.URL(str(address).strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise DefinitionError("base_url must be an address that starts with http:// or https://")
    return url
