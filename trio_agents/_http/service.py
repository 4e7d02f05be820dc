"""What every remote service shares: its client, its key, its errors and its retries."""

import itertools
from base64 import b64encode
from collections.abc import Callable, Mapping
from typing import Self, TypedDict, TypeVar

import httpx
import trio

from .._offload import require_async
from .._per_run import PerRun
from .._vocabulary.errors import (
    AuthenticationError,
    DefinitionError,
    ModelError,
    TrioAgentsError,
)
from .body import Body
from .client import DEFAULT_TIMEOUT, LentClient, OwnClient
from .failures import (
    ILLEGAL_HEADER,
    REDIRECTED,
    error_from_response,
    error_from_transport,
    not_the_protocol,
)
from .keys import ApiKey, checked_key
from .reply import Reply
from .retry import wait_to_retry
from .secrets import hide_url_secrets, redact, secrets_in, secrets_in_url

T = TypeVar("T")

MAX_ERROR_BYTES = 1024 * 1024
# What code that picks a reply apart raises when the reply has another shape.
SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_HTTPX_TIMEOUT = httpx.Timeout(5.0)
_NO_KEY_SENT = (
    "No key was sent. One from the environment goes only to its vendor, or to the server in the "
    "vendor's address variable; for any other, pass api_key=."
)


class ServiceOptions(TypedDict, total=False):
    """The options that every remote service takes. `timeout` bounds each wait on the socket."""

    http_client: httpx.AsyncClient | None
    retries: int
    timeout: float | httpx.Timeout | None


class HTTPService:
    """Posts JSON under one base URL, with `api_key` in `key_header`.

    Leaving the last `async with` closes its own connections, and never the user's client. It
    can be used again afterwards.
    """

    def __init__(
        self,
        base_url: httpx.URL,
        headers: Mapping[str, str],
        api_key: ApiKey,
        *,
        key_header: str = "authorization",
        http_client: httpx.AsyncClient | None = None,
        retries: int = 2,
        timeout: float | httpx.Timeout | None = None,
    ) -> None:
        if retries < 0:
            raise DefinitionError("retries must not be negative")
        if not isinstance(http_client, httpx.AsyncClient | None):
            kind = f"{type(http_client).__module__}.{type(http_client).__name__}"
            raise DefinitionError(f"http_client must be an httpx.AsyncClient, not {kind}")
        if not isinstance(timeout, int | float | httpx.Timeout | None):
            raise DefinitionError(f"timeout must be seconds or an httpx.Timeout, not {timeout!r}")
        self._retries = retries
        self._client = OwnClient(base_url) if http_client is None else LentClient(http_client)
        self._entered: PerRun[list[None]] = PerRun(list)
        self._url_secrets = [base_url.password, *secrets_in_url(str(base_url))]
        if base_url.query and any(self._url_secrets):
            hide_url_secrets("httpx")
        # httpx logs each URL, so a password moves into its header.
        self._base_url = base_url.copy_with(userinfo=b"") if base_url.userinfo else base_url
        self._urls: dict[str, httpx.URL] = {}
        self._headers = httpx.Headers({"host": base_url.netloc.decode()})
        self._headers.update(self._client.headers)
        self._headers.update({"content-type": "application/json", **headers})
        self._key_header = key_header.lower()
        self._get_key = None
        if callable(api_key):
            require_async("api_key", api_key)
            self._get_key = api_key
        elif key := checked_key(api_key):
            self._headers[key_header] = self._as_header(key)
        if base_url.userinfo:
            login = b64encode(f"{base_url.username}:{base_url.password}".encode())
            self._headers["authorization"] = f"Basic {login.decode()}"
        if timeout is None:
            # httpx's default of 5 s is nobody's choice for a model.
            theirs = self._client.httpx.timeout
            timeout = DEFAULT_TIMEOUT if theirs == _HTTPX_TIMEOUT else theirs
        self._extensions = {"timeout": httpx.Timeout(timeout).as_dict()}

    async def __aenter__(self) -> Self:
        self._entered.get().append(None)
        return self

    async def __aexit__(self, *exception: object) -> None:
        entered = self._entered.get()
        del entered[-1:]
        if not entered:
            await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. Never raises `Cancelled`, so it cannot hide a commit."""
        with trio.move_on_after(5, shield=True):
            await self._client.aclose()

    async def _authenticate(self, request: httpx.Request) -> None:
        """Add the credentials that cannot be prepared once. It is called for each attempt."""
        if self._get_key is not None:
            request.headers[self._key_header] = await self._current_key_header()

    def _as_header(self, key: str) -> str:
        return f"Bearer {key}" if self._key_header == "authorization" else key

    async def _current_key_header(self) -> str:
        assert self._get_key is not None
        try:
            key = await self._get_key()
        except TrioAgentsError:
            raise
        except Exception as error:
            kind = type(error).__name__
            raise AuthenticationError(f"the api_key function raised {kind}") from error
        if not (key := checked_key(key)):
            raise AuthenticationError("the api_key function gave an empty key")
        return self._as_header(key)

    def _refused(self, response: httpx.Response, body: bytes) -> ModelError | Reply:
        """The error for a status other than 2xx, or the answer that it stands for."""
        return error_from_response(response, body)

    def _redact(self, error: ModelError, request: httpx.Request) -> None:
        redact(error, [*self._url_secrets, *secrets_in(request.headers, self._key_header)])

    def _url(self, path: str) -> httpx.URL:
        if (url := self._urls.get(path)) is None:
            base, tail = self._base_url, httpx.URL(path)
            raw_path = base.raw_path.partition(b"?")[0].rstrip(b"/") + tail.raw_path
            url = base.copy_with(raw_path=raw_path)
            if params := self._client.httpx.params.merge(base.params):
                url = url.copy_merge_params(params)
            self._urls[path] = url
        return url

    async def _open(self, path: str, body: Body, headers: Mapping[str, str] | None) -> Reply:
        """Make one attempt, and return its reply if the status is 2xx."""
        self._client.check()
        request = httpx.Request(
            "POST", self._url(path), headers=self._headers, stream=body, extensions=self._extensions
        )
        request.headers["content-length"] = str(sum(map(len, body)))
        if headers:
            try:
                request.headers.update(headers)
            except UnicodeEncodeError:  # It holds the header's value, which may be a key.
                raise ModelError(ILLEGAL_HEADER) from None
        await self._authenticate(request)
        try:
            reply = await self._send(request)
            if 200 <= reply.response.status_code < 300:
                return reply
            return await self._raise_refusal(request, reply)
        except ModelError as error:
            self._redact(error, request)
            if error.status in (404, 405):
                error.add_note(f"The request went to {path}, under base_url.")
            raise

    async def _send(self, request: httpx.Request) -> Reply:
        try:
            return await self._client.send(request)
        except httpx.RequestError as error:
            cause = None if isinstance(error, httpx.LocalProtocolError) else error
            raise error_from_transport(error, request.url.host, None) from cause
        except httpx.InvalidURL:  # httpx parses a redirect's address even if it does not follow it.
            raise ModelError(REDIRECTED) from None

    async def _raise_refusal(self, request: httpx.Request, reply: Reply) -> Reply:
        try:
            explanation = await reply.read_all(MAX_ERROR_BYTES)
        except ModelError:
            explanation = b""
        finally:
            await reply.aclose()
        error = self._refused(reply.response, explanation)
        if isinstance(error, Reply):
            return error
        if isinstance(error, AuthenticationError):
            sent = request.headers.get(self._key_header)
            if self._get_key is not None:  # The key may have been rotated on the way.
                error.retryable = await self._current_key_header() != sent
            elif not secrets_in(request.headers, self._key_header):
                error.add_note(_NO_KEY_SENT)
        raise error

    async def _post_once(
        self, path: str, body: Body, decode: Callable[[bytes], T], headers: Mapping[str, str] | None
    ) -> T:
        """Make one attempt, and decode its whole reply. Every failure is a `ModelError`."""
        reply = await self._open(path, body, headers)
        try:
            try:
                data = await reply.read_all()
            finally:
                await reply.aclose()
            try:
                return decode(data)
            except SHAPE_ERRORS as error:
                raise not_the_protocol(data, error) from None
        except ModelError as error:
            self._redact(error, reply.response.request)
            raise

    async def _post(self, path: str, body: bytes, decode: Callable[[bytes], T]) -> T:
        """`_post_once`, with retries."""
        for retries_made in itertools.count():
            try:
                return await self._post_once(path, Body(body), decode, None)
            except ModelError as error:
                if not await wait_to_retry(error, retries_made, self._retries):
                    raise
        raise AssertionError("unreachable")
