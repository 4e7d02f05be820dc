"""The two ways to reach a server."""

import os
import re
import shutil
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from io import BytesIO
from os import PathLike, fspath
from pathlib import Path
from typing import IO, Any

import trio

from .._http.secrets import hide_url_secrets, secrets_in_url
from .._vocabulary.errors import DefinitionError
from .._vocabulary.extras import needs_extra
from .._vocabulary.json import dumps
from ._child import child
from ._lines import MAX_MESSAGE_BYTES, TooLarge
from ._session import Transport
from ._waits import paused, waits_of_session

with needs_extra("mcp"):
    import httpx2
    from mcp import types
    from mcp.client.stdio import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

StrPath = str | PathLike[str]

_EXAMPLE = 'MCPTools.stdio("python", "server.py")'
# The SDK would report these as if the tool itself had answered with an error.
_REFUSED = (401, 403)
_NOT_FROM_THE_SERVER = (429, 502, 503, 504)
_NO_SESSION = re.compile(rb"session[ -]id|server not initialized", re.IGNORECASE)


def stdio(
    command: StrPath,
    args: Sequence[StrPath],
    env: Mapping[str, str] | None,
    cwd: StrPath | None,
    stderr: IO[Any] | int | None,
) -> tuple[str, Transport]:
    """A label and a transport. Arguments may hold secrets, so the label has none."""
    if not all(isinstance(word, str | PathLike) for word in (command, *args)):
        raise DefinitionError(f"the command and each argument must be a string: {_EXAMPLE}")
    program, search = fspath(command), (env or {}).get("PATH")
    if " " in program and not (
        os.path.exists(Path(cwd or "", program)) or shutil.which(program, path=search)
    ):
        raise DefinitionError(f"there is no such program; pass each argument apart: {_EXAMPLE}")
    if not all(isinstance(value, str) for value in (env or {}).values()):
        raise DefinitionError("each value in env must be a string")
    parameters = StdioServerParameters(
        command=program,
        args=[fspath(arg) for arg in args],
        env=dict(env or {}),
        cwd=None if cwd is None else fspath(cwd),
    )
    log: Any = stderr  # It goes straight to `open_process`.
    # On Windows the SDK finds the program, and ends its children through a job object.
    connect = stdio_client if sys.platform == "win32" else child
    return Path(command).name, lambda: connect(parameters, log)


class _Unhurried(httpx2.Auth):
    """Stops the clocks of silence while `auth` works, as it may wait for a person to sign in."""

    def __init__(self, auth: httpx2.Auth) -> None:
        self._auth = auth

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        response: Any = None
        async with aclosing(self._auth.async_auth_flow(request)) as flow:
            while True:
                try:
                    with paused(waits_of_session.get()):
                        request = await flow.asend(response)
                except StopAsyncIteration:
                    return
                response = yield request


async def _read_within_cap(response: httpx2.Response) -> bytes:
    """Replace the body with its decoded bytes, as a small compressed one can be huge."""
    coded = httpx2.Response(200, headers=response.headers, stream=response.stream)
    body = BytesIO()
    chunks: Any = coded.aiter_bytes()
    async with aclosing(chunks):
        async for chunk in chunks:
            body.write(chunk)
            if body.tell() > MAX_MESSAGE_BYTES:
                raise httpx2.TransportError(str(TooLarge()))
    response.headers.pop("content-encoding", None)
    response.stream = httpx2.ByteStream(whole := body.getvalue())
    return whole


def _name_status(response: httpx2.Response) -> None:
    """For an error with no JSON-RPC body, the SDK's own stand-in would not tell the status."""
    if response.is_error and response.status_code not in (*_REFUSED, 404):
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        error = {"code": types.INTERNAL_ERROR, "message": status}
        response.headers["content-type"] = "application/json"
        response.stream = httpx2.ByteStream(dumps({"jsonrpc": "2.0", "id": None, "error": error}))


def http(
    url: str, headers: Mapping[str, str] | None, auth: httpx2.Auth | None
) -> tuple[str, Transport]:
    """A label and a transport. A path or a query may hold secrets, so the label has neither."""
    try:
        address = httpx2.URL(url)
    except httpx2.InvalidURL:
        address = httpx2.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise DefinitionError("an MCP server's url must start with http:// or https://")
    if secrets_in_url(str(address)):
        hide_url_secrets("httpx2", "mcp.client.streamable_http")
    sent = {name: value.strip() for name, value in (headers or {}).items()}
    for name, value in sent.items():
        # The HTTP library's own error would quote the value.
        if not (value.isascii() and value.isprintable()):
            raise DefinitionError(f"the header {name} has a control or non-ASCII character")
    failures = _NOT_FROM_THE_SERVER if auth else _NOT_FROM_THE_SERVER + _REFUSED

    async def check(response: httpx2.Response) -> None:
        if response.request.method == "POST" and response.status_code in failures:
            raise httpx2.TransportError(f"HTTP {response.status_code} {response.reason_phrase}")
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            body = await _read_within_cap(response)
            # The protocol has 404 for a session that a restart has lost, but many servers say 400.
            had_session = "mcp-session-id" in response.request.headers
            if had_session and response.status_code == 400 and _NO_SESSION.search(body[:1000]):
                response.status_code = 404
            elif response.request.url == address and b'"jsonrpc"' not in body:
                _name_status(response)

    def make_client() -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=sent,
            auth=_Unhurried(auth) if isinstance(auth, httpx2.Auth) else auth,
            timeout=None,  # The connection times each request, and counts progress as life.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"response": [check]},
        )

    @asynccontextmanager
    async def connect() -> AsyncIterator[Any]:
        async with (
            await trio.to_thread.run_sync(make_client) as client,  # It reads the CA bundle.
            streamable_http_client(
                url,
                http_client=client,
                max_sse_event_size=MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    return address.netloc.decode(), connect
