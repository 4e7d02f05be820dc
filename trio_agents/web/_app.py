"""The ASGI app. Requests are read on the server's loop, and calls run on Trio."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from .._calling.options import DEFAULT
from .._front.agent import Agent
from .._offload import require_async
from .._vocabulary.errors import DefinitionError
from ..asyncio import AsyncioAgent
from ..asyncio._either_loop import from_trio, on_trio, require_asyncio
from . import _console, _endpoints
from ._access import Auth, ConsoleAuth, Gate, identify_operator
from ._asgi import Endpoint, Exchange, PageFile
from ._bodies import check, read_body
from ._calls import Options, UserCalls
from ._failures import Refusal
from ._following import Client
from ._lifetime import Lifetime

_LONGEST_APPROVAL = 365 * 86_400.0  # JSON, in which a call keeps it, has no infinity.


class AgentApp:
    """An ASGI app for one agent. Any number of workers may serve it from one durable store.

    A background call goes on when its client leaves. Any other is undone then.

    Args:
        output: The type of each answer, if not the agent's.
        token: A secret that clients send as `Authorization: Bearer`. They all count as one user.
        auth: Gives a request's user, or `None` to refuse it. Each has conversations of their own.
        console: Gives the name of a request's operator, or `None`. Without it there is no console.
        background: Whether every call is a background call, and not only those that ask.
        client_tools: Whether a client may offer the model tools that it runs itself.
        client_context: Whether a client may add context to a message.
        allowed_hosts: The names, besides `localhost`, by which clients reach the server.
        allowed_origins: Other sites whose pages may call the app.
        max_body: The size of a request, in bytes, without the messages before its last.
        max_calls: Calls at once on this worker. One more gets a 503.
        keep_alive: The longest silence on a stream, in seconds.
        approval_timeout: How long a call waits for `ask_browser` before it is undone, in seconds.
        page: Whether to serve the chat page.
    """

    def __init__(
        self,
        agent: Agent | AsyncioAgent,
        *,
        output: object = DEFAULT,
        token: str | None = None,
        auth: Auth | None = None,
        console: ConsoleAuth | None = None,
        background: bool = False,
        client_tools: bool = False,
        client_context: bool = False,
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
        if console is not None:
            require_async("console hook", console)
        self.agent.stream("", output=output)  # It is cold: this only refuses a bad type early.
        self._gate = Gate(token, auth, allowed_hosts, allowed_origins)
        self._options = Options(
            output=output,
            background=background,
            client_tools=client_tools,
            client_context=client_context,
            max_body=max_body,
            max_calls=max_calls,
            keep_alive=keep_alive,
            approval_timeout=min(approval_timeout, _LONGEST_APPROVAL),
        )
        self._calls = UserCalls(self.agent, self._options)
        self._lifetime = Lifetime(self._calls.host)
        self._router: ASGIApp = Router([*self._routes(page, console)], lifespan=self.lifespan)
        if self._gate.origins:
            self._router = CORSMiddleware(
                self._router,
                allow_origins=self._gate.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_credentials=True,
            )

    def _routes(self, page: bool, console: ConsoleAuth | None) -> Iterator[Route]:
        for method, table in (("POST", _endpoints.POSTS), ("GET", _endpoints.GETS)):
            for path, (shape, handler) in table.items():
                yield Route(
                    path, Endpoint(partial(self._for_user, shape, handler)), methods=[method]
                )
        if page:
            yield Route("/", Endpoint(PageFile("index.html")), methods=["GET"])
        for name in PageFile.assets() if page or console else ():
            yield Route(f"/{name}", Endpoint(PageFile(name)), methods=["GET"])
        if console is not None:
            show = partial(self._console_page, console, PageFile("console.html"))
            yield Route("/console", Endpoint(show), methods=["GET"])
            for path, (shape, act) in _console.POSTS.items():
                for_operator = partial(self._for_operator, console, shape, act)
                yield Route(path, Endpoint(for_operator), methods=["POST"])

    async def shut_down(self) -> None:
        """Answer new calls with a 503, hand background calls over, and undo the others."""
        await on_trio(self._calls.host.close)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Recovers calls at the start, and shuts down at the end. A mount passes it on."""
        if self._is_for_asyncio:
            require_asyncio()
        async with self._lifetime.lifespan():
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        exchange = Exchange(receive, send)
        try:
            self._gate.check_source(Request(scope))
        except Refusal as refusal:
            return await refusal.response()(scope, exchange.receive, exchange.send)
        await self._router(scope, exchange.receive, exchange.send)

    async def _for_user(
        self, shape: type[Any], handler: _endpoints.Handler, request: Request, send: Send
    ) -> object:
        # Before the hook, whose context variables the runner's own calls must not inherit.
        await self._lifetime.ensure_started()
        user = await self._gate.identify(request)
        if request.method == "POST":
            body = await read_body(request, shape, self._options.max_body)
        else:
            body = check(request.path_params, shape)
        client = Client(
            user,
            from_trio(request.receive),
            from_trio(send),
            background=self._options.background or _has_flag(request, "background"),
            waits=_has_flag(request, "wait"),
        )
        return await on_trio(handler, self._calls, client, body)

    async def _console_page(
        self, hook: ConsoleAuth, file: PageFile, request: Request, send: Send
    ) -> object:
        await identify_operator(hook, request)
        return await file(request, send)

    async def _for_operator(
        self,
        hook: ConsoleAuth,
        shape: type[Any],
        act: Callable[..., Awaitable[object]],
        request: Request,
        send: Send,
    ) -> object:
        operator = await identify_operator(hook, request)
        body = await read_body(request, shape, self._options.max_body)
        return await on_trio(act, self._calls, operator, body)


def _has_flag(request: Request, name: str) -> bool:
    if not request.scope.get("query_string"):
        return False
    return request.query_params.get(name, "0").lower() not in ("0", "false")
