"""Credentials from the vendors' own libraries, which block and so run in a thread."""

import copy
import math
import os
import time
from abc import ABC, abstractmethod
from datetime import UTC
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

import trio

from .._offload import is_async
from .._per_run import PerRun
from .._vocabulary.errors import AuthenticationError, DefinitionError
from .._vocabulary.extras import needs_extra

T = TypeVar("T")

AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"
GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# Both libraries renew a token within this time of its end, and give the old one until then.
_MARGIN_SECONDS = 200


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def require(extra: str, *modules: str) -> None:
    """Check for an extra without importing it, which is left to the thread."""
    with needs_extra(extra):
        for module in modules:
            if not is_installed(module):
                raise ModuleNotFoundError(name=module)


class Renewed(ABC, Generic[T]):
    """A credential that is fetched when it is due, once for all the requests that wait for it."""

    _what: str

    def __init__(self, source: Any = None) -> None:
        self._given = self._source = source  # The library's object.
        self._value: T | None = None
        self._failure: AuthenticationError | None = None
        self._process = os.getpid()
        self._turn = PerRun(trio.Lock)

    @abstractmethod
    def _is_due(self) -> bool: ...

    @abstractmethod
    def _fetch(self) -> T:
        """Runs in a thread."""

    def forget(self) -> None:
        """Look for credentials afresh before the next request."""
        self._source, self._value = self._given, None

    async def current(self) -> T:
        if self._process != os.getpid():  # The library's connections are the parent's.
            self._process = os.getpid()
            self.forget()
        if (value := self._value) is not None and not self._is_due():
            return value
        earlier = self._failure
        async with self._turn.get():
            if self._failure is not None and self._failure is not earlier:
                raise copy.copy(self._failure)
            if self._value is not None and self._value is not value:
                return self._value
            try:
                # The thread changes only this cache, so a cancelled call need not wait for it.
                value = await trio.to_thread.run_sync(self._fetch, abandon_on_cancel=True)
            except Exception as error:
                self._failure = AuthenticationError(f"cannot get {self._what}: {error}")
                raise self._failure from error
            self._value = value
            return value


class _Token:
    __slots__ = ("expires", "text")

    def __init__(self, text: str, expires: float) -> None:
        self.text = text
        self.expires = expires


class BearerToken(Renewed[_Token]):
    """An `api_key` that gives an OAuth access token."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _is_due(self) -> bool:
        return self._value is None or time.time() >= self._value.expires - _MARGIN_SECONDS

    async def __call__(self) -> str:
        return (await self.current()).text


class EntraToken(BearerToken):
    """An `api_key` of Microsoft Entra tokens, for Azure.

    `credential` is one of `azure.identity`'s, and not of `azure.identity.aio`, which needs
    asyncio. The default is `DefaultAzureCredential()`, which needs the `azure` extra.
    """

    _what = "an Entra token"

    def __init__(self, credential: Any = None, *, scope: str = AZURE_SCOPE) -> None:
        if credential is None:
            require("azure", "azure.identity")
        elif is_async(credential.get_token):
            raise DefinitionError("pass a credential of azure.identity, not of azure.identity.aio")
        super().__init__(credential)
        self._scope = scope

    def _fetch(self) -> _Token:
        if self._source is None:
            from azure.identity import DefaultAzureCredential

            self._source = DefaultAzureCredential()
        token = self._source.get_token(self._scope)
        return _Token(token.token, token.expires_on)


class GoogleToken(BearerToken):
    """An `api_key` of Google's access tokens, for Vertex AI. It needs the `vertex` extra.

    `credentials` are `google.auth`'s. The default is the Application Default Credentials. Once a
    token has been fetched, `project` and `quota_project` are those that the credentials name.
    """

    _what = "Google's credentials"

    def __init__(self, credentials: Any = None) -> None:
        require("vertex", "google.auth", "requests")
        super().__init__(credentials)
        self.project: str | None = getattr(credentials, "project_id", None)
        self.quota_project: str | None = None

    def _fetch(self) -> _Token:
        import requests
        from google import auth
        from google.auth.transport.requests import Request

        source = self._source
        if source is None:
            source, self.project = auth.default(scopes=[GOOGLE_SCOPE])
        elif getattr(source, "requires_scopes", False):
            source = source.with_scopes([GOOGLE_SCOPE])
        if not source.valid:
            with requests.Session() as session:
                source.refresh(Request(session))
        self._source, self.quota_project = source, source.quota_project_id
        expiry = source.expiry
        return _Token(source.token, expiry.replace(tzinfo=UTC).timestamp() if expiry else math.inf)
