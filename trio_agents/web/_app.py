"""The ASGI app. Requests are read on the server's loop, and calls run on Trio."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.resources import files
from typing import Any

import trio
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._calling.blocking import in_trio
from .._front.agent import Agent
from .._vocabulary import messages
from .._vocabulary.errors import DefinitionError
from ..asyncio import AsyncioAgent
from ..asyncio._either_loop import from_trio, on_trio, require_asyncio
from ._access import Auth, Gate, User, stored_as
from ._ag_ui import AGUIBody, AGUINarrator
from ._ai_sdk import AISDKBody, AISDKNarrator
from ._calls import Calls, Options
from ._failures import Refusal, json_response, report
from ._narrator import Narrator
from ._questions import ApprovalBody, ConversationBody, RunBody, read_body

_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class AgentApp:
    """An ASGI app for one agent. A client that leaves, or asks to stop, undoes its call.

    Args:
        output: The type of each answer.
        token: A secret that clients send as `Authorization: Bearer`. They all count as one user.
        auth: Gives a request's user, or `None` to refuse it. Each has conversations of their own.
        allowed_hosts: The names, besides `localhost`, by which clients reach the server.
        allowed_origins: Other sites whose pages may call the app.
        max_body: The size of a request, in bytes.
        max_calls: Calls at once. One more gets a 503.
        keep_alive: The longest silence on a stream, in seconds.
        approval_timeout: How long `ask_browser` waits before it denies, in seconds.
        page: Whether to serve the chat page.
    """

    def __init__(
        self,
        agent: Agent | AsyncioAgent,
        *,
        output: object = str,
        token: str | None = None,
        auth: Auth | None = None,
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
        max_body: int = 8 * 1024 * 1024,
        max_calls: int = 1000,
        keep_alive: float = 15.0,
        approval_timeout: float = 300.0,
        page: bool = True,
    ) -> None:
        self.agent = agent.agent if isinstance(agent, AsyncioAgent) else agent
        self._is_for_asyncio = isinstance(agent, AsyncioAgent)
        if not isinstance(self.agent, Agent):
            raise DefinitionError(f"AgentApp serves an Agent, not {type(agent).__name__}")
        if not min(max_body, max_calls, keep_alive, approval_timeout) > 0:
            raise DefinitionError(
                "max_body, max_calls, keep_alive and approval_timeout must be above zero"
            )
        self.agent.stream("", output=output)  # It is cold: this only refuses a bad type early.
        self._gate = Gate(token, auth, allowed_hosts, allowed_origins)
        self._max_body = max_body
        options = Options(
            output=output,
            max_calls=max_calls,
            keep_alive=keep_alive,
            approval_timeout=approval_timeout,
        )
        self._calls = Calls(self.agent, options)
        posts: dict[str, _Handler] = {
            "/run": self._run,
            "/ag-ui": partial(self._stream, AGUIBody, AGUINarrator),
            "/ai-sdk": partial(self._stream, AISDKBody, AISDKNarrator),
            "/stop": self._stop,
            "/approve": self._approve,
            "/history": self._history,
        }
        routes = [
            Route(path, _Endpoint(self._gate, handler), methods=["POST"])
            for path, handler in posts.items()
        ]
        for path, (name, kind) in _PAGE.items() if page else ():
            content = files(__package__).joinpath("page", name).read_bytes()
            response = Response(content, headers=_PAGE_HEADERS, media_type=kind)
            routes.append(Route(path, response, methods=["GET"]))
        self._router: ASGIApp = Router(routes, lifespan=self.lifespan)
        if self._gate.origins:
            self._router = CORSMiddleware(
                self._router,
                allow_origins=self._gate.origins,
                allow_methods=["POST"],
                allow_headers=["*"],
                allow_credentials=True,
            )

    async def shut_down(self) -> None:
        """Answer new calls with a 503, stop those that run, and wait until they are undone."""
        await on_trio(self._calls.stop_all)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Undoes dead calls at the start, and running ones at the end. A mount passes it on."""
        if self._is_for_asyncio:
            require_asyncio()
        await on_trio(self._calls.start)
        yield
        await self.shut_down()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        exchange = _Exchange(receive, send)
        try:
            self._gate.check_source(Request(scope))
        except Refusal as refusal:
            return await refusal.response()(scope, exchange.receive, exchange.send)
        await self._router(scope, exchange.receive, exchange.send)

    async def _run(self, request: Request, user: User, send: Send) -> Response:
        question = (await read_body(request, RunBody, self._max_body)).question()
        return await on_trio(self._calls.answer, user, question, from_trio(request.receive))

    async def _stream(
        self,
        shape: type[AGUIBody | AISDKBody],
        protocol: type[Narrator],
        request: Request,
        user: User,
        send: Send,
    ) -> None:
        narrator = protocol((await read_body(request, shape, self._max_body)).question())
        receive = from_trio(request.receive)
        await on_trio(self._calls.stream, user, narrator, receive, from_trio(send))

    async def _stop(self, request: Request, user: User, send: Send) -> Response:
        body = await read_body(request, ConversationBody, self._max_body)
        return json_response({"stopped": await on_trio(self._calls.stop, user, body.conversation)})

    async def _approve(self, request: Request, user: User, send: Send) -> Response:
        body = await read_body(request, ApprovalBody, self._max_body)
        await on_trio(self._calls.approve, user, body.approval, body.allow)
        return json_response({})

    async def _history(self, request: Request, user: User, send: Send) -> Response:
        body = await read_body(request, ConversationBody, self._max_body)
        stored = await on_trio(self.agent.store.read, stored_as(user, body.conversation))
        return json_response({"agent": self.agent.name, "messages": _for_display(stored)})


_Handler = Callable[[Request, User, Send], Awaitable[Response | None]]


class _Endpoint:
    def __init__(self, gate: Gate, handler: _Handler) -> None:
        self._gate = gate
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._handler(request, await self._gate.identify(request), send)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            response = refusal.response()
        except HTTPException as error:  # An auth hook's, written for Starlette or FastAPI.
            response = Refusal(error.status_code, "refused", str(error.detail)).response()
        except Exception as error:
            response = report(error).response()
        if response is not None:
            with suppress(OSError):  # How ASGI 2.4 says that the client has gone.
                await response(scope, receive, send)


class _Exchange:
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


def _for_display(stored: Sequence[messages.Message]) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = []
    arguments: dict[str, object] = {}
    for message in stored:
        match message:
            case messages.UserMessage():
                shown.append({"role": "user", "text": message.text})
            case messages.AssistantMessage():
                arguments = {call.id: call.arguments for call in message.tool_calls}
                if message.text:
                    cut = message.interrupted
                    shown.append({"role": "assistant", "text": message.text, "interrupted": cut})
            case messages.ToolResultMessage(id, name, _, status):
                call = {"name": name, "arguments": arguments.get(id), "status": status}
                shown.append({"role": "tool", "text": message.text, **call})
    return shown
