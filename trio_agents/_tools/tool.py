"""`Tool`, and the decorator that makes one."""

import copy
import functools
import inspect
import re
import types
from collections.abc import Awaitable, Callable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    Unpack,
    overload,
)

from .._offload import is_async, name_of, require_async
from .._typing.docstrings import parse_docstring
from .._typing.hints import Hint, hint_for
from .._typing.inspection import defining_function
from .._typing.mismatch import MismatchError
from .._vocabulary.errors import DefinitionError, ToolArgumentsError
from .._vocabulary.messages import ToolCall
from .._vocabulary.requests import ToolSpec
from .context import ToolContext
from .generators import CONTEXT_KEYWORD, summed
from .inference import First, Fourth, Later, ResultDecorator, Second, TakesResult, Third
from .options import Approval, ToolOptions, UndoOptions
from .parameters import SchemaParameters, TypedParameters, arguments_in
from .results import result_codec
from .signatures import (
    Compensator,
    approval_contexts,
    contexts_of,
    is_generator,
    parameters_of,
    positional_names,
    require_dependencies,
    result_type,
)

__all__ = ["AnyTool", "Approval", "Tool", "ToolOptions", "UndoOptions", "tool"]

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)

if TYPE_CHECKING:
    import typing_extensions

    from .._typing.storage import Codec

    D_contra = typing_extensions.TypeVar("D_contra", contravariant=True, default=Any)
else:
    D_contra = TypeVar("D_contra", contravariant=True)

# What MCP allows. A provider maps a name that its vendor would refuse.
_VALID_NAME = re.compile(r"[a-zA-Z0-9_./:-]{1,128}")


class Tool(Generic[P, R_co, D_contra]):
    """A function that a model may call. It can still be called as it was written.

    Its type has the function's parameters and result, and the dependencies that it needs.
    """

    if TYPE_CHECKING:  # See `_Function` in toolbox.py.
        __sizeof__: None  # type: ignore[assignment]
    else:  # Before Python 3.13, `Generic` knows no default for the last of them.
        __class_getitem__ = classmethod(types.GenericAlias)

    def __init__(
        self,
        function: Callable[P, R_co],
        name: str | None = None,
        *,
        description: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        timeout: float | None = None,
        approval: Approval = False,
        sequential: bool = False,
        ends_call: bool = False,
        external: bool = False,
        _schema: Mapping[str, Any] | None = None,
    ) -> None:
        parameters, self.unbound = parameters_of(function)
        defining = defining_function(function)
        own_name = getattr(function, "__name__", None) or getattr(defining, "__name__", "")
        self.name = name or (type(function).__name__ if own_name == "__call__" else own_name)
        if not _VALID_NAME.fullmatch(self.name):
            raise DefinitionError(
                f"a tool's name is 1 to 128 of a-z, A-Z, 0-9 and _-./:, not {self.name!r}; "
                "pass name="
            )
        if timeout is not None and not timeout > 0:
            raise DefinitionError(f"the timeout of {self.name} must be above zero")
        self._written = function
        self.function: Callable[..., Any] = function
        self._contexts = contexts_of(parameters, function)
        own = [p for p in parameters if p.name not in self._contexts]
        if is_generator(function):
            self.function = summed(function, self.name)
            self._contexts[CONTEXT_KEYWORD] = Any
        self.is_async = is_async(self.function)
        self.read_only, self.idempotent, self.timeout = read_only, idempotent, timeout
        self.sequential, self.ends_call, self.external = sequential, ends_call, external
        self.approval = approval
        self._approval_contexts = (
            approval_contexts(approval, self.name) if callable(approval) else {}
        )
        self.compensator: Compensator | None = None
        self.commit_action: Compensator | None = None
        self.agent_plan: Any = None  # The `Plan` of the agent that this tool is.
        self.instructions = ""  # For the system message, as from the tool's MCP server.
        self.__doc__ = inspect.getdoc(function if hasattr(function, "__name__") else defining)
        summary, described = parse_docstring(self.__doc__)
        self._parameters = (
            TypedParameters(function, own, described, self.name)
            if _schema is None
            else SchemaParameters(_schema, own, self.name)
        )
        filled = {*self._contexts, *self._parameters.names}
        self._positional = positional_names(parameters, filled, None if _schema is None else own[0])
        description = summary if description is None else description
        self.spec = ToolSpec(self.name, description, self._parameters.schema)

    @staticmethod
    def from_schema(
        name: str,
        parameters: Mapping[str, Any],
        executor: Callable[..., Later[R]],
        **options: Unpack[ToolOptions],
    ) -> "Tool[..., Awaitable[R]]":
        """A tool from a JSON Schema. `executor` takes the arguments as one dict, once they fit it.

        It may also have a `ToolContext` parameter.
        """
        if not (callable(executor) and is_generator(executor)):
            require_async("executor", executor)
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise DefinitionError(f"the schema of {name} must be that of an object")
        made: AnyTool = Tool(executor, name, _schema=parameters, **options)
        return made

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        return self._written(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Concatenate[Any, Q], R, T]", instance: object, owner: type, /
    ) -> "Tool[Q, R, T]": ...
    def __get__(self, instance: object, owner: type, /) -> Any:
        if instance is None or not self.unbound:
            return self
        bound = copy.copy(self)
        bound.function, bound.unbound = self.function.__get__(instance, owner), False
        bound._written = self._written.__get__(instance, owner)
        bound.compensator = self.compensator and self.compensator.bound_to(instance, owner)
        bound.commit_action = self.commit_action and self.commit_action.bound_to(instance, owner)
        return bound

    # Each form comes twice: for an async tool, and for a plain one.
    @overload
    def compensate(
        self: "Tool[..., Later[T]]",
        function: TakesResult[T, R],
        /,
        *,
        when_unknown: bool = False,
        **options: Unpack[UndoOptions],
    ) -> Callable[..., R]: ...
    @overload
    def compensate(
        self: "Tool[..., T]",
        function: TakesResult[T, R],
        /,
        *,
        when_unknown: bool = False,
        **options: Unpack[UndoOptions],
    ) -> Callable[..., R]: ...
    @overload
    def compensate(
        self: "Tool[..., Later[T]]",
        /,
        *,
        when_unknown: Literal[True],
        **options: Unpack[UndoOptions],
    ) -> ResultDecorator[T | None]: ...
    @overload
    def compensate(
        self: "Tool[..., T]", /, *, when_unknown: Literal[True], **options: Unpack[UndoOptions]
    ) -> ResultDecorator[T | None]: ...
    @overload
    def compensate(
        self: "Tool[..., Later[T]]",
        /,
        *,
        when_unknown: bool = False,
        **options: Unpack[UndoOptions],
    ) -> ResultDecorator[T]: ...
    @overload
    def compensate(
        self: "Tool[..., T]", /, *, when_unknown: bool = False, **options: Unpack[UndoOptions]
    ) -> ResultDecorator[T]: ...
    def compensate(self, function: Any = None, /, **options: Any) -> Any:
        """Register the function that undoes this tool. It takes the result, then arguments by name.

        With `when_unknown=True` it is also called, with `result=None`, when nobody knows whether
        the tool took effect. With `idempotent=True` it is tried again if it raises. `rewind_for`
        is for how many seconds after the commit a rewind may call it.
        """
        if function is None:
            return functools.partial(self.compensate, **options)
        self.compensator = self._fit("compensator", self.compensator, function, options)
        return function

    @overload
    def on_commit(
        self: "Tool[..., Later[T]]",
        function: TakesResult[T, R],
        /,
        *,
        idempotent: bool = False,
    ) -> Callable[..., R]: ...
    @overload
    def on_commit(
        self: "Tool[..., T]", function: TakesResult[T, R], /, *, idempotent: bool = False
    ) -> Callable[..., R]: ...
    @overload
    def on_commit(
        self: "Tool[..., Later[T]]", /, *, idempotent: bool = False
    ) -> ResultDecorator[T]: ...
    @overload
    def on_commit(self: "Tool[..., T]", /, *, idempotent: bool = False) -> ResultDecorator[T]: ...
    def on_commit(self, function: Any = None, /, *, idempotent: bool = False) -> Any:
        """Register a function that runs once the call has committed, and never if it is undone.

        It takes what a compensator takes. With `idempotent=True` it is tried again if it raises.
        """
        if function is None:
            return functools.partial(self.on_commit, idempotent=idempotent)
        options = {"idempotent": idempotent}
        self.commit_action = self._fit("commit action", self.commit_action, function, options)
        return function

    def _fit(
        self, role: str, present: Compensator | None, function: Any, options: dict[str, Any]
    ) -> Compensator:
        if self.read_only or self.external or present:
            why = (
                "has one already" if present else "is external" if self.external else "is read_only"
            )
            raise DefinitionError(f"{self.name} cannot take a {role}: it {why}")
        function = function._written if isinstance(function, Tool) else function
        label = f"the {role} {name_of(function)} of {self.name}"
        result = result_type(self._written)
        action = Compensator.fit(function, label, result, self._parameters.types, **options)
        if action.unbound and not self.unbound:
            raise DefinitionError(f"the {role} of {self.name} is a method with no instance")
        for cached in ("result_codec", "dependency_hints"):
            vars(self).pop(cached, None)
        return action

    def convert(self, call: ToolCall) -> dict[str, Any]:
        """The arguments as their annotated types, with defaults. Raises `ToolArgumentsError`."""
        try:
            return self._parameters.convert(arguments_in(call))
        except MismatchError as error:
            raise ToolArgumentsError(f"Wrong arguments for {self.name}. {error}") from None
        except RecursionError:
            raise ToolArgumentsError(f"The arguments for {self.name} nest too deeply.") from None

    async def needs_approval(self, arguments: dict[str, Any], context: ToolContext) -> bool:
        """Whether someone must approve a call with these converted arguments."""
        if not callable(self.approval):
            return bool(self.approval)
        predicate: Callable[..., Any] = self.approval
        verdict = predicate(arguments, **dict.fromkeys(self._approval_contexts, context))
        return bool(await verdict if inspect.isawaitable(verdict) else verdict)

    @property
    def wants_context(self) -> bool:
        return bool(self._contexts)

    def invoke(self, arguments: dict[str, Any], context: ToolContext[D_contra] | None) -> Any:
        """Call the function with converted arguments. An async one gives its coroutine."""
        keywords = self._parameters.keywords(arguments) | dict.fromkeys(self._contexts, context)
        return self.function(*[keywords.pop(name) for name in self._positional], **keywords)

    @property
    def _actions(self) -> list[Compensator]:
        return [action for action in (self.compensator, self.commit_action) if action]

    @functools.cached_property
    def result_codec(self) -> "Codec":
        """By the return annotation, or else by what the compensator or commit action takes.

        Raises `DefinitionError` if one of those needs a result that can never be stored.
        """
        return result_codec(self._written, self._actions, self.name)

    @functools.cached_property
    def arguments_codec(self) -> "Codec":
        """For what `convert` gives."""
        return self._parameters.codec()

    @functools.cached_property
    def dependency_hints(self) -> list[Hint]:
        """What it and its hooks ask for with `ToolContext[D]`."""
        contexts = [self._contexts, self._approval_contexts, *[it.contexts for it in self._actions]]
        hints = [hint_for(wanted) for each in contexts for wanted in each.values()]
        return [hint for hint in hints if Any not in hint.members]

    def check_dependencies(self, dependencies: D_contra) -> None:
        """Raise `DefinitionError` if they are missing, or not of the class that it asks for."""
        require_dependencies(dependencies, self.dependency_hints, self.name)


AnyTool: TypeAlias = Tool[..., Any, Any]


class _Decorator(Protocol):
    @overload
    def __call__(self, function: First[P, R, ToolContext[T]], /) -> Tool[P, R, T]: ...
    @overload
    def __call__(self, function: Second[P, R, ToolContext[T]], /) -> Tool[P, R, T]: ...
    @overload
    def __call__(self, function: Third[P, R, ToolContext[T]], /) -> Tool[P, R, T]: ...
    @overload
    def __call__(self, function: Fourth[P, R, ToolContext[T]], /) -> Tool[P, R, T]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R, object]: ...


@overload
def tool(function: First[P, R, ToolContext[T]], /) -> Tool[P, R, T]: ...
@overload
def tool(function: Second[P, R, ToolContext[T]], /) -> Tool[P, R, T]: ...
@overload
def tool(function: Third[P, R, ToolContext[T]], /) -> Tool[P, R, T]: ...
@overload
def tool(function: Fourth[P, R, ToolContext[T]], /) -> Tool[P, R, T]: ...
@overload
def tool(
    function: Callable[P, R], /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Tool[P, R, object]: ...
@overload
def tool(name: str | None = None, **options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(function: Any = None, /, name: str | None = None, **options: Any) -> Any:  # type: ignore[misc]
    """Make a `Tool` of a function or a method. Its annotations and docstring give the schema."""
    if function is None or isinstance(function, str):
        return functools.partial(Tool, name=function or name, **options)
    return Tool(function, name, **options)
