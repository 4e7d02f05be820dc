"""Keeps a test from reaching a real service."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from .._vocabulary.errors import UsageError


class RequestBlockedError(UsageError):
    """A request was made inside `block_requests`. Nothing retries it or falls back from it."""


@contextmanager
def block_requests(*, allow: Iterable[str] = ()) -> Iterator[None]:
    """Make each HTTP request raise `RequestBlockedError`, in every thread, but to `allow`ed hosts.

    It covers this library's transport and httpx's async one. A client on `httpx.MockTransport`
    goes on working. It is a decorator of plain functions too.
    """
    from unittest.mock import patch

    import httpx

    from .._http.client import request_checks

    allowed = {allow} if isinstance(allow, str) else set(allow)
    send = httpx.AsyncHTTPTransport.handle_async_request

    def check(url: httpx.URL) -> None:
        if url.host not in allowed:
            raise RequestBlockedError(
                f"block_requests() stopped a request to {url.host}; use a ScriptedModel, "
                "record it in a Cassette, or pass allow="
            )

    async def checked(self: httpx.AsyncHTTPTransport, request: httpx.Request) -> httpx.Response:
        check(request.url)
        return await send(self, request)

    request_checks.append(check)
    try:
        with patch.object(httpx.AsyncHTTPTransport, "handle_async_request", checked):
            yield
    finally:
        request_checks.remove(check)
