"""Finds a service's address and key, and keeps each vendor's key from other hosts."""

import os
from urllib.parse import urlsplit

import httpx
from attrs import frozen

from .._vocabulary.errors import AuthenticationError, DefinitionError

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

    def resolve(self, base_url: str | None, api_key: str | None) -> tuple[httpx.URL, str]:
        """The address to use, and its key or `""`.

        A key from the environment goes only to the vendor, to the address that the environment
        names, or to this machine.
        """
        usual = (self.url_variable and os.environ.get(self.url_variable)) or self.base_url
        if not (base_url or usual):
            raise DefinitionError(f"no address: set {self.url_variable or 'one'} or pass base_url=")
        url = _parse(base_url or usual)
        if api_key is None:
            at_home = self.owns(url.host)
            trusted = at_home or url.host in (*_LOOPBACK, httpx.URL(usual).host)
            found = filter(None, map(os.environ.get, self.key_variables))
            api_key = next(found, "") if trusted else ""
            if not api_key and at_home and self.needs_key and self.key_variables:
                raise AuthenticationError(f"no key: set {self.key_variables[0]} or pass api_key=")
        api_key = api_key.strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise AuthenticationError("the key has a line break or a character that is not ASCII")
        return url, api_key


def _parse(address: str) -> httpx.URL:
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise DefinitionError("base_url must be an address that starts with http:// or https://")
    return url
