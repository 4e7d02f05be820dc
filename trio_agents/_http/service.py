"""What every remote service shares: its client, its errors and its retries."""

import itertools
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from typing import Self, TypedDict, TypeVar

import httpx
import trio

from .._vocabulary.errors import DefinitionError, ModelError
from .client import DEFAULT_TIMEOUT, default_client
from .failures import (
    ILLEGAL_HEADER,
    REDIRECTED,
    error_from_response,
    error_from_transport,
    not_the_protocol,
)
from .reply import Reply
from .retry import wait_to_retry

T = TypeVar("T")

MAX_ERROR_BYTES = 1024 * 1024
# What code that picks a reply apart raises when the reply has another shape.
SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_HTTPX_TIMEOUT = httpx.Timeout(5.0)
_NO_AUTH = httpx.Auth()
_SECRET = re.compile("auth|key|token|secret", re.IGNORECASE)
_SHORTEST_SECRET = 8  # A shorter key is a placeholder, and hiding it would garble messages.


class ServiceOptions(TypedDict, total=False):
    """The options that every remote service takes. `timeout` bounds each wait on the socket."""

    http_client: httpx.AsyncClient | None
    retries: int
    timeout: float | httpx.Timeout | None


class Body(httpx.ByteStream):
    """A request's body, in pieces that are sent without being joined.

    httpx's own is a generator, which its transport leaves suspended if a write is cancelled.
    """

    def __init__(self, *pieces: bytes) -> None:
        self._pieces = pieces

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._pieces)

    def __aiter__(self) -> Self:
        self._rest = iter(self)
        return self

    async def __anext__(self) -> bytes:
        for data in self._rest:
            return data
        raise StopAsyncIteration


def _without(secret: str, message: str) -> str:
    """A long message is cut, and the cut may fall inside the secret."""
    message = message.replace(secret, "[key]")
    before, start, rest = message.rpartition(secret[: 2 * _SHORTEST_SECRET])
    is_cut = start and secret.startswith(start + rest.rstrip("'\""))
    return f"{before}[key]" if is_cut else message


class HTTPService:
    """Posts JSON under one base URL. Closing it closes its own client, and never the user's."""

    def __init__(
        self,
        base_url: httpx.URL,
        headers: Mapping[str, str],
        api_key: str,
        *,
        http_client: httpx.AsyncClient | None = None,
        retries: int = 2,
        timeout: float | httpx.Timeout | None = None,
    ) -> None:
        if retries < 0:
            raise DefinitionError("retries must not be negative")
        self._retries = retries
        self._owns_client = http_client is None
        self._client = client = http_client or default_client(base_url)
        self._auth = client.auth or _NO_AUTH
        self._secrets = {api_key, base_url.password}
        # httpx logs each URL, so a password moves into its header.
        self._base_url = base_url.copy_with(userinfo=b"") if base_url.userinfo else base_url
        self._urls: dict[str, httpx.URL] = {}
        self._headers = httpx.Headers({"host": base_url.netloc.decode()})
        if http_client is None:
            self._headers.update({"user-agent": "trio_agents", "accept-encoding": "identity"})
        else:
            self._headers.update(client.headers)
        self._headers.update({"content-type": "application/json", **headers})
        if base_url.userinfo:
            login = b64encode(f"{base_url.username}:{base_url.password}".encode())
            self._headers["authorization"] = f"Basic {login.decode()}"
        if timeout is None:
            # httpx's default of 5 s is nobody's choice for a model.
            timeout = DEFAULT_TIMEOUT if client.timeout == _HTTPX_TIMEOUT else client.timeout
        self._extensions = {"timeout": httpx.Timeout(timeout).as_dict()}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. Never raises `Cancelled`, so it cannot hide a commit."""
        if self._owns_client:
            with trio.move_on_after(5, shield=True):
                await self._client.aclose()

    async def _sign(self, request: httpx.Request) -> None:
        """Add what cannot be prepared once. It is called for each attempt."""

    def _explain(self, response: httpx.Response, body: bytes) -> ModelError:
        """The error for a status other than 2xx."""
        return error_from_response(response, body)

    def _redact(self, error: ModelError, headers: Mapping[str, str] | None) -> None:
        """Providers quote a wrong key back."""
        sent = [*self._headers.items(), *(headers or {}).items()]
        keys = [value.split()[-1] for name, value in sent if value.strip() and _SECRET.search(name)]
        for secret in (*self._secrets, *keys):
            if len(secret) < _SHORTEST_SECRET:
                continue
            error.code = error.code and error.code.replace(secret, "[key]")
            if (message := _without(secret, error.message)) != error.message:
                error.message = message
                error.args, error.__cause__, error.__context__ = (error.message,), None, None

    def _url(self, path: str) -> httpx.URL:
        if (url := self._urls.get(path)) is None:
            base, tail = self._base_url, httpx.URL(path)
            raw_path = base.raw_path.partition(b"?")[0].rstrip(b"/") + tail.raw_path
            url = base.copy_with(raw_path=raw_path)
            if params := self._client.params.merge(base.params):
                url = url.copy_merge_params(params)
            self._urls[path] = url
        return url

    async def _open(self, path: str, body: Body, headers: Mapping[str, str] | None) -> Reply:
        """Make one attempt, and return its reply if the status is 2xx."""
        request = httpx.Request(
            "POST",
            self._url(path),
            headers=self._headers,
            stream=body if self._owns_client else Body(b"".join(body)),
            extensions=self._extensions,
        )
        if not self._owns_client:
            request.read()  # For its hooks and its auth.
        request.headers["content-length"] = str(sum(map(len, body)))
        if headers:
            try:
                request.headers.update(headers)
            except UnicodeEncodeError:  # It holds the header's value, which may be a key.
                raise ModelError(ILLEGAL_HEADER) from None
        await self._sign(request)
        try:
            response = await self._client.send(
                request, stream=True, auth=self._auth, follow_redirects=False
            )
        except httpx.RequestError as error:
            cause = None if isinstance(error, httpx.LocalProtocolError) else error
            raise error_from_transport(error, request.url.host, None) from cause
        except httpx.InvalidURL:  # httpx parses a redirect's address even if it does not follow it.
            raise ModelError(REDIRECTED) from None
        reply = Reply(response)
        if 200 <= response.status_code < 300:
            return reply
        try:
            explanation = await reply.read_all(MAX_ERROR_BYTES)
        except ModelError:
            explanation = b""
        finally:
            await reply.aclose()
        raise self._explain(response, explanation)

    async def _pause_or_raise(
        self, error: ModelError, retries_made: int | None, headers: Mapping[str, str] | None
    ) -> None:
        """Wait for the next attempt, if there is to be one. With no count it is too late."""
        self._redact(error, headers)
        if retries_made is None or not await wait_to_retry(error, retries_made, self._retries):
            raise error

    async def _post(
        self,
        path: str,
        body: bytes | Body,
        decode: Callable[[bytes], T],
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """Post with retries, and decode the whole reply. Every failure is a `ModelError`."""
        body = Body(body) if isinstance(body, bytes) else body
        for retries_made in itertools.count():
            try:
                reply = await self._open(path, body, headers)
                try:
                    data = await reply.read_all()
                finally:
                    await reply.aclose()
                try:
                    return decode(data)
                except SHAPE_ERRORS as error:
                    raise not_the_protocol(data, error) from None
            except ModelError as error:
                await self._pause_or_raise(error, retries_made, headers)
        raise AssertionError("unreachable")
