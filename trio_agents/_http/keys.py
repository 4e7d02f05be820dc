"""Finds a service's address and key, and keeps each vendor's key from other hosts."""

import os

import httpx
from attrs import frozen

from .._vocabulary.errors import AuthenticationError, DefinitionError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@frozen
class Vendor:
    """Where a vendor's SDK looks by default."""

    base_url: str
    key_variables: tuple[str, ...] = ()
    url_variable: str | None = None

    def resolve(self, base_url: str | None, api_key: str | None) -> tuple[httpx.URL, str]:
        """The address to use, and its key or `""`.

        A key from the environment goes only to the vendor, to the address that the environment
        names, or to this machine.
        """
        usual = (self.url_variable and os.environ.get(self.url_variable)) or self.base_url
        url = _parse(base_url or usual)
        if api_key is None:
            hosts = [httpx.URL(usual).host, httpx.URL(self.base_url).host, *_LOOPBACK]
            found = filter(None, map(os.environ.get, self.key_variables))
            api_key = next(found, "") if url.host in hosts else ""
            if not api_key and self.key_variables and url.host == httpx.URL(self.base_url).host:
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
