"""Keeps blocking code off the loop."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar, overload

import trio

from ._vocabulary.errors import BlockingComponentError, DefinitionError

P = ParamSpec("P")
T = TypeVar("T")

# A blocking stream cannot be read from the loop.
_NOT_OFFLOADED = ("stream",)


def is_async(function: object) -> bool:
    """Whether calling it gives a coroutine, seen through partials, decorators and `__call__`."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.iscoroutinefunction(function):
        return True
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        return is_async(wrapped)
    return callable(function) and inspect.iscoroutinefunction(type(function).__call__)


async def maybe_await(value: T | Awaitable[T]) -> T:
    """The value of a hook that may be plain or async."""
    return await value if inspect.isawaitable(value) else value


def name_of(component: object) -> str:
    return getattr(component, "__qualname__", None) or type(component).__name__


def require_async(role: str, component: object, *methods: str) -> None:
    """Refuse a component whose `methods`, or which itself if none is named, would block."""
    for method in methods or ("__call__",):
        function = getattr(component, method, None) if methods else component
        label = f"{name_of(component)}.{method}" if methods else name_of(component)
        if not callable(function):
            raise DefinitionError(f"the {role} {label} is missing or cannot be called")
        if not is_async(function):
            raise BlockingComponentError(
                f"the {role} {label} is a plain def, which would block the loop; "
                f"make it async def, or wrap it: offload({name_of(component)})"
            )


def _in_thread(
    function: Callable[P, T], limiter: trio.CapacityLimiter | None
) -> Callable[P, Awaitable[T]]:
    @functools.wraps(function, updated=())
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        call = functools.partial(function, *args, **kwargs)
        return await trio.to_thread.run_sync(call, limiter=limiter)

    return run


class _Offloaded:
    def __init__(self, component: object, limiter: trio.CapacityLimiter | None) -> None:
        self._component = component
        self._limiter = limiter

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_OFFLOADED or name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self._component, name)
        if inspect.isroutine(member) and not is_async(member):
            return _in_thread(member, self._limiter)
        return member

    async def __call__(self, *args: object, **kwargs: object) -> Any:
        return await _in_thread(self._component, self._limiter)(*args, **kwargs)  # type: ignore[arg-type]


@overload
def offload(
    component: Callable[P, T], *, limiter: trio.CapacityLimiter | None = None
) -> Callable[P, Awaitable[T]]: ...
@overload
def offload(component: object, *, limiter: trio.CapacityLimiter | None = None) -> Any: ...
def offload(component: object, *, limiter: trio.CapacityLimiter | None = None) -> Any:
    """Run a plain function, or each plain method of an object, in a worker thread.

    A thread cannot be interrupted, so cancellation waits for one that has started.
    An offloaded model streams one chunk.
    """
    if inspect.isroutine(component) or isinstance(component, functools.partial):
        return component if is_async(component) else _in_thread(component, limiter)
    return _Offloaded(component, limiter)
