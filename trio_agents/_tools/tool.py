"""`Tool`, and the decorator that makes one."""

import copy
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from attrs import evolve

from .._offload import is_async, require_async
from .._typing.conversion import MismatchError, ObjectShape
from .._typing.docstrings import parse_docstring
from .._typing.inspection import NO_DEFAULT, Field, defining_function, resolve
from .._typing.schema import object_schema
from .._vocabulary.errors import DefinitionError, ToolArgumentsError
from .._vocabulary.messages import ToolCall
from .._vocabulary.requests import ToolSpec
from .context import ToolContext
from .signatures import Compensator, is_context, parameters_of, require_by_name

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_VALID_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class ToolOptions(TypedDict, total=False):
    """`read_only` lets a tool start while the model streams. `timeout` is in seconds.

    `approval` is `True`, or a predicate on the dict of converted arguments. `idempotent` says
    that running twice with one idempotency key has the effect of running once.
    """

    description: str | None
    read_only: bool
    idempotent: bool
    timeout: float | None
    approval: bool | Callable[[dict[str, Any]], bool | Awaitable[bool]]


class Tool(Generic[P, R]):
    """A function that a model may call. It can still be called as it was written."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        *,
        description: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        timeout: float | None = None,
        approval: bool | Callable[[dict[str, Any]], bool | Awaitable[bool]] = False,
        _schema: Mapping[str, Any] | None = None,
    ) -> None:
        parameters, self.unbound = parameters_of(function)
        defining = defining_function(function)
        own_name = getattr(function, "__name__", None) or getattr(defining, "__name__", "")
        self.name = name or (type(function).__name__ if own_name == "__call__" else own_name)
        if not _VALID_NAME.fullmatch(self.name):
            raise DefinitionError(
                f"a tool's name is 1 to 64 of a-z, A-Z, 0-9, _ and -, not {self.name!r}; pass name="
            )
        if timeout is not None and not timeout > 0:
            raise DefinitionError(f"the timeout of {self.name} must be above zero")
        self.function = function
        self.is_async = is_async(function)
        self.read_only, self.idempotent = read_only, idempotent
        self.timeout, self.approval = timeout, approval
        self.compensator: Compensator | None = None
        self.inner_tools: Any = None  # The `ToolSupply` of the agent that this tool is.
        self.__doc__ = inspect.getdoc(function if hasattr(function, "__name__") else defining)
        summary, described = parse_docstring(self.__doc__)
        self._context_names = [p.name for p in parameters if is_context(p, function)]
        self._shape: ObjectShape | None = None
        self._defaults: dict[str, Any] = {}
        if _schema is None:
            fields = []
            for parameter in parameters:
                require_by_name(parameter, self.name)
                if (key := parameter.name) not in self._context_names:
                    hint, default = resolve(parameter.annotation, function), parameter.default
                    fields.append(
                        Field(key, hint, default is NO_DEFAULT, default, described.get(key, ""))
                    )
            _schema, self._shape = object_schema(fields, self.name), ObjectShape(fields)
            self._defaults = {field.name: field.default for field in fields if not field.required}
        self.spec = ToolSpec(self.name, summary if description is None else description, _schema)

    @staticmethod
    def from_schema(
        name: str,
        parameters: Mapping[str, Any],
        executor: Callable[..., Awaitable[R]],
        **options: Unpack[ToolOptions],
    ) -> "Tool[..., Awaitable[R]]":
        """A tool from a JSON Schema. `executor` takes the model's arguments as one unchecked dict.

        It may also have a `ToolContext` parameter.
        """
        require_async("executor", executor)
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise DefinitionError(f"the schema of {name} must be that of an object")
        return Tool(executor, name, _schema=parameters, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: type, /
    ) -> "Tool[Q, R]": ...
    def __get__(self, instance: object, owner: type, /) -> Any:
        if instance is None or not self.unbound:
            return self
        bound = copy.copy(self)
        bound.function, bound.unbound = self.function.__get__(instance, owner), False
        if (undo := self.compensator) and undo.unbound:
            method = undo.function.__get__(instance, owner)
            bound.compensator = evolve(undo, function=method, unbound=False)
        return bound

    @overload
    def compensate(self, function: F, /, *, when_unknown: bool = False) -> F: ...
    @overload
    def compensate(self, /, *, when_unknown: bool = False) -> Callable[[F], F]: ...
    def compensate(self, function: Any = None, /, *, when_unknown: bool = False) -> Any:
        """Register the function that undoes this tool. It takes the result, then arguments by name.

        With `when_unknown=True` it is also called, with `result=None`, when nobody knows whether
        the tool took effect.
        """
        if function is None:
            return functools.partial(self.compensate, when_unknown=when_unknown)
        if self.read_only or self.compensator is not None:
            why = "is read_only" if self.read_only else "has one already"
            raise DefinitionError(f"{self.name} cannot take a compensator: it {why}")
        names = self.spec.parameters.get("properties", {})
        compensator = Compensator.fit(function, self.name, names, when_unknown)
        if compensator.unbound and not self.unbound:
            raise DefinitionError(f"the compensator of {self.name} is a method with no instance")
        self.compensator = compensator
        return function

    def convert(self, call: ToolCall) -> dict[str, Any]:
        """The arguments as their annotated types, with defaults. Raises `ToolArgumentsError`."""
        try:
            if call.arguments is None:
                raise MismatchError([("", f"it is not a JSON object: {call.raw_arguments[:200]}")])
            if self._shape is None:
                return copy.deepcopy(call.arguments)
            return self._defaults | self._shape.convert(call.arguments)
        except MismatchError as error:
            raise ToolArgumentsError(f"Wrong arguments for {self.name}. {error}") from None
        except RecursionError:
            raise ToolArgumentsError(f"The arguments for {self.name} nest too deeply.") from None

    @property
    def wants_context(self) -> bool:
        return bool(self._context_names)

    def invoke(self, arguments: dict[str, Any], context: ToolContext | None) -> Any:
        """Call the function with converted arguments. An async one gives its coroutine."""
        function: Callable[..., Any] = self.function
        contexts = dict.fromkeys(self._context_names, context)
        if self._shape is None:
            return function(arguments, **contexts)
        return function(**arguments, **contexts)


AnyTool = Tool[..., Any]


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(
    function: Callable[P, R], /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Tool[P, R]: ...
@overload
def tool(name: str | None = None, **options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(function: Any = None, /, name: str | None = None, **options: Any) -> Any:  # type: ignore[misc]
    """Make a `Tool` of a function or a method. Its annotations and docstring give the schema."""
    if function is None or isinstance(function, str):
        return functools.partial(Tool, name=function or name, **options)
    return Tool(function, name, **options)
