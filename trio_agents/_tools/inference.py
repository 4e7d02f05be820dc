"""Types that let a checker match a tool with its compensator and its dependencies.

A function fits a protocol with an overloaded `__call__` only if it fits each overload. So the first
captures its whole signature, and the second picks out one parameter.
"""

from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)

Later: TypeAlias = Awaitable[T] | AsyncIterable[T]


class First(Protocol[P, R_co, T_contra]):
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(self, it: T_contra, /, *args: Any, **kwargs: Any) -> Any: ...


class Second(Protocol[P, R_co, T_contra]):
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(self, a: Any, it: T_contra, /, *args: Any, **kwargs: Any) -> Any: ...


class Third(Protocol[P, R_co, T_contra]):
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(self, a: Any, b: Any, it: T_contra, /, *args: Any, **kwargs: Any) -> Any: ...


class Fourth(Protocol[P, R_co, T_contra]):
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(
        self, a: Any, b: Any, c: Any, it: T_contra, /, *args: Any, **kwargs: Any
    ) -> Any: ...


# In a method, the result comes after `self`.
TakesResult: TypeAlias = Callable[Concatenate[T, ...], R] | Callable[Concatenate[Any, T, ...], R]


class ResultDecorator(Protocol[R_co]):
    def __call__(self, function: TakesResult[R_co, R], /) -> Callable[..., R]: ...
