"""For a server's handlers, which run on Trio or on asyncio as the server does."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from .._calling.blocking import in_trio
from .._vocabulary.errors import UsageError
from ._to_asyncio import on_asyncio
from ._to_trio import on_trio

__all__ = ["from_trio", "on_trio", "require_asyncio"]

T = TypeVar("T")


def require_asyncio() -> None:
    """For an `AsyncioAgent`. On Trio its compensators would fail, and recovery tries each once."""
    if in_trio():
        raise UsageError("an AsyncioAgent needs an asyncio server, such as uvicorn")


def from_trio(function: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    """One of the server's own functions, for what runs in `on_trio` to call."""
    return function if in_trio() else on_asyncio(function)
