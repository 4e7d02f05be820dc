"""Methods for asyncio that are those of an object on Trio."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from ._to_trio import run_in_trio

P = ParamSpec("P")
T = TypeVar("T")


class Relay:
    _inner: Any

    async def _call(self, name: str, /, *args: Any, **options: Any) -> Any:
        return await run_in_trio(getattr(self._inner, name), *args, **options)


def relayed(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Relay, P], Coroutine[Any, Any, T]]:
    """The method of a `Relay`, with the signature and the docstring of the one that it calls."""

    @functools.wraps(method)
    async def call(self: Relay, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._call(method.__name__, *args, **kwargs)
        return result

    return call
