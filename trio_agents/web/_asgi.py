"""The plumbing between a server and the app's handlers."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import PurePath

import trio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from .._calling.blocking import in_trio
from ._failures import Refusal, json_response, report

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class PageFile:
    """One of the files in `page/`, which a browser fetches again only if it has changed."""

    def __init__(self, name: str) -> None:
        self._content = files(__package__).joinpath("page", name).read_bytes()
        self._media_type = _MEDIA_TYPES[PurePath(name).suffix]
        self._tag = f'"{hashlib.sha256(self._content).hexdigest()[:16]}"'

    @staticmethod
    def assets() -> list[str]:
        names = [it.name for it in files(__package__).joinpath("page").iterdir()]
        return [name for name in names if name.endswith((".css", ".js"))]

    async def __call__(self, request: Request, send: Send) -> Response:
        headers = {**_PAGE_HEADERS, "etag": self._tag}
        if self._tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(self._content, headers=headers, media_type=self._media_type)


class Endpoint:
    """Its handler gives JSON, a response, or `None` if it has sent one or the client has gone."""

    def __init__(self, handler: Callable[[Request, Send], Awaitable[object]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._handler(Request(scope, receive), send)
        except ClientDisconnect:
            return
        except HTTPException as error:  # A hook's, written for Starlette or FastAPI.
            refusal = Refusal(error.status_code, "refused", str(error.detail))
            headers = {name.lower(): it for name, it in (error.headers or {}).items()}
            answer = refusal.response(headers)
        except Exception as error:
            answer = report(error).response()
        if answer is not None:
            response = answer if isinstance(answer, Response) else json_response(answer)
            with suppress(OSError):  # How ASGI 2.4 says that the client has gone.
                await response(scope, receive, send)


class Exchange:
    """Discards the unread part of a body during the reply, or hypercorn would wait for ever."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._body_is_read = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._body_is_read = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if self._body_is_read or not in_trio():
            return await self._send(message)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._discard)
            await self._send(message)
            nursery.cancel_scope.cancel()

    async def _discard(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
