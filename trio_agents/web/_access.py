"""Who may talk to the app."""

import hmac
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable, Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, TypeAlias
from urllib.parse import quote, urlsplit

from attrs import field, frozen
from starlette.exceptions import HTTPException
from starlette.requests import Request

from .._offload import require_async
from .._vocabulary.errors import DefinitionError, UsageError
from ._failures import Refusal

MIN_TOKEN_LENGTH = 16


@frozen
class User:
    """Whom a request is from.

    Attributes:
        dependencies: They reach the call's tools as their context's, and are never stored.
        metadata: JSON that is stored with each call, beside `"user"`, for `dependencies_for`.
    """

    id: str
    dependencies: Any = field(default=None, repr=False, eq=False)
    metadata: Mapping[str, Any] = field(factory=dict, kw_only=True, repr=False, eq=False)


Auth: TypeAlias = Callable[[Request], Awaitable[User | str | None]]
ConsoleAuth: TypeAlias = Callable[[Request], Awaitable[str | None]]

_OWNER = User("owner")


def stored_as(user: User, conversation: str) -> str:
    """The store's id for a conversation. No client can name another's, or the program's own."""
    return f"web/{quote(user.id, safe='')}/{conversation}"


def _check_secret(what: str, secret: str) -> None:
    if len(secret.strip()) < MIN_TOKEN_LENGTH:
        raise DefinitionError(
            f"{what} needs at least {MIN_TOKEN_LENGTH} characters; "
            "secrets.token_urlsafe() makes one"
        )


def _presents(request: Request, scheme: str, secret: bytes) -> bool:
    used, _, given = request.headers.get("authorization", "").partition(" ")
    return hmac.compare_digest(given.strip().encode("latin-1"), secret) and used.lower() == scheme


def operators(passwords: Mapping[str, str], /) -> ConsoleAuth:
    """A hook for `console=` that has the browser ask for one of these names and its password."""
    for password in passwords.values():
        _check_secret("an operator's password", password)
    secrets = {name: b64encode(f"{name}:{it}".encode()) for name, it in passwords.items()}

    async def admit(request: Request) -> str:
        if names := [name for name, it in secrets.items() if _presents(request, "basic", it)]:
            return names[0]
        challenge = {"www-authenticate": 'Basic realm="Console", charset="UTF-8"'}
        raise HTTPException(401, "The console needs an operator's name and password.", challenge)

    return admit


def _check_origin(request: Request, others: Iterable[str] = ()) -> None:
    authority, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
    own = f"http://{authority}", f"https://{authority}"
    if origin is not None and origin.lower() not in (*own, *others):
        raise Refusal(403, "forbidden", "This Origin is not in allowed_origins.")


async def identify_operator(hook: ConsoleAuth, request: Request) -> str:
    """Being a user counts for nothing here, and nor does `allowed_origins`."""
    _check_origin(request)
    name = await hook(request)
    if name is not None and not isinstance(name, str):
        raise UsageError("a console hook returns the operator's name, or None")
    if not name:
        raise Refusal(403, "forbidden", "The console is only for operators.")
    return name


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host.strip())
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def _host_name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _names(option: str, names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise DefinitionError(f"{option} takes a list: {option}=[{names!r}]")
    return [name.lower().rstrip("/") for name in names]


class Gate:
    """With neither a token nor an auth hook, it lets in this machine only."""

    def __init__(
        self, token: str | None, auth: Auth | None, hosts: Iterable[str], origins: Iterable[str]
    ) -> None:
        if token is not None and auth is not None:
            raise DefinitionError("pass token or auth, not both")
        if token is not None:
            _check_secret("a token", token)
        if auth is not None:
            require_async("auth hook", auth)
        self.has_credentials = token is not None or auth is not None
        self.origins = _names("allowed_origins", origins)
        self._hosts = {_host_name(host) for host in _names("allowed_hosts", hosts)}
        self._token = None if token is None else token.strip().encode()
        self._auth = auth
        if not all(urlsplit(origin).hostname for origin in self.origins):
            raise DefinitionError("each allowed origin is like 'http://localhost:3000'")

    def check_source(self, request: Request) -> None:
        """Keeps out other machines, and other sites' pages in a browser on this one."""
        headers = request.headers
        if not self.has_credentials:
            forwarded = ",".join(headers.getlist("x-forwarded-for"))
            peers = [
                request.client.host if request.client else "",
                *filter(None, forwarded.split(",")),
            ]
            if not all(map(is_loopback, peers)) or "forwarded" in headers:
                raise Refusal(403, "forbidden", "To serve other machines, set token= or auth=.")
        host = _host_name(headers.get("host", "").lower())
        # A page can point its own name at this machine, but it cannot do that to an address.
        is_address = self.has_credentials and _address(host) is not None
        if not (is_loopback(host) or is_address or host in self._hosts):
            raise Refusal(403, "forbidden", "This Host is not in allowed_hosts.")
        _check_origin(request, self.origins)

    async def identify(self, request: Request) -> User:
        user: User | str | None = _OWNER
        if self._auth is not None:
            user = await self._auth(request)
        elif self._token is not None and not _presents(request, "bearer", self._token):
            raise Refusal(401, "unauthorized", "The request lacks the app's token.", needs="token")
        if isinstance(user, str):
            user = User(user, user)
        if user is not None and not (isinstance(user, User) and isinstance(user.id, str)):
            raise UsageError("an auth hook returns a user's id as a string, a User, or None")
        if user is None or not user.id:
            raise Refusal(401, "unauthorized", "The request has no valid credentials.")
        return user
