"""Keeps blocking code off the loop."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload
from weakref import WeakKeyDictionary

import trio

from ._vocabulary.errors import BlockingComponentError, DefinitionError

P = ParamSpec("P")
T = TypeVar("T")

# A blocking stream cannot be read from the loop.
_NOT_OFFLOADED = ("stream",)

DEFAULT_THREADS = 40

_Limiters = dict[tuple[int, bool, int], trio.CapacityLimiter]
_limiters = trio.lowlevel.RunVar[tuple[_Limiters, "WeakKeyDictionary[Any, _Limiters]"]](
    "trio_agents.limiters"
)


class Lane(NamedTuple):
    """Which limiter a call's threads wait for. No two that may wait for each other share one.

    Attributes:
        given: The call's `thread_limiter`. It serves the first lane, and sizes the others.
        depth: How many calls lie around this one.
        shielded: For undoing and store writes, which must not queue behind tools.
        threads: How many of this call's threads wait for the code that runs here.
    """

    given: trio.CapacityLimiter | None
    depth: int
    shielded: bool = False
    threads: int = 0

    def limiter(self) -> trio.CapacityLimiter:
        given, key = self.given, (self.depth, self.shielded, self.threads)
        if given is not None and not any(key):
            return given
        try:
            default, by_given = _limiters.get()
        except LookupError:
            default, by_given = {}, WeakKeyDictionary()
            _limiters.set((default, by_given))
        limiters = default if given is None else by_given.setdefault(given, {})
        if key not in limiters:
            size = DEFAULT_THREADS if given is None else max(given.total_tokens, 1)
            limiters[key] = trio.CapacityLimiter(size)
        return limiters[key]


current_lane: ContextVar[Lane | None] = ContextVar("trio_agents.lane", default=None)


@contextmanager
def shielded_lane() -> Iterator[None]:
    lane = current_lane.get()
    previous = current_lane.set(lane and Lane(lane.given, lane.depth, True, lane.threads))
    try:
        yield
    finally:
        current_lane.reset(previous)


def in_next_lane(function: Callable[[], T]) -> T:
    """Call it in a worker thread's own context, so that what it offloads cannot wait for it."""
    if (lane := current_lane.get()) is not None:
        current_lane.set(lane._replace(threads=lane.threads + 1))
    return function()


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
        call, lane = functools.partial(function, *args, **kwargs), current_lane.get()
        return await trio.to_thread.run_sync(
            in_next_lane,
            call,
            thread_name=name_of(function),
            limiter=limiter or (lane.limiter() if lane else None),
        )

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

    With no `limiter`, it uses the `thread_limiter` of the call that it runs in, or else Trio's
    default. A thread cannot be interrupted, so cancellation waits for one that has started.
    An offloaded model streams one chunk.
    """
    if inspect.isroutine(component) or isinstance(component, functools.partial):
        return component if is_async(component) else _in_thread(component, limiter)
    return _Offloaded(component, limiter)
