"""How a tool's function, its compensator and its other hooks are called."""

import inspect
import math
from collections import abc
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, get_args

from attrs import evolve, frozen

from .._offload import is_async, name_of
from .._typing.compatibility import always_suits, is_instance, may_suit
from .._typing.hints import Hint
from .._typing.inspection import (
    NO_DEFAULT,
    NONE,
    defining_function,
    is_subclass,
    kind_of,
    members_of,
    resolve,
    signature_of,
    type_name,
)
from .._typing.names import Unresolved
from .._vocabulary.errors import DefinitionError
from .context import ToolContext

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BY_POSITION = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.POSITIONAL_ONLY)
_STREAMS = (abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator)


def is_generator(function: Callable[..., Any]) -> bool:
    """Whether it is an async generator function."""
    return inspect.isasyncgenfunction(defining_function(function))


def parameters_of(function: Callable[..., Any]) -> tuple[list[inspect.Parameter], bool]:
    """The parameters that a caller fills, and whether a `self` before them is still unbound."""
    if not callable(function) or isinstance(function, type):
        raise DefinitionError(f"{function!r} is not a function")
    if inspect.isgeneratorfunction(defining_function(function)):
        raise DefinitionError(f"{name_of(function)} is a generator; return one result instead")
    given = getattr(function, "keywords", ())  # What a partial has fixed is not the model's.
    parameters = [p for p in signature_of(function).parameters.values() if p.name not in given]
    unbound = bool(parameters) and parameters[0].name == "self"
    return parameters[unbound:], unbound


def result_type(function: Callable[..., Any]) -> Any:
    """What it gives once it is awaited, or summed."""
    returns = resolve(signature_of(function).return_annotation, function, lenient=True)
    wrappers = _STREAMS if is_generator(function) else (abc.Awaitable, abc.Coroutine)
    if kind_of(returns) not in wrappers:
        return returns
    return (get_args(returns) or [Any])[0 if is_generator(function) else -1]


def contexts_of(
    parameters: list[inspect.Parameter], function: Callable[..., Any]
) -> dict[str, Any]:
    """The parameters that take a `ToolContext`, each with the type of its dependencies."""
    found = {}
    for parameter in parameters:
        annotation = resolve(parameter.annotation, function, lenient=True)
        if members_of(annotation)[0] is Any and not _named_contexts(annotation):
            try:  # It may be an alias from a module that only type checkers have loaded.
                annotation = resolve(parameter.annotation, function)
            except DefinitionError:
                continue
        members = [member for member in members_of(annotation) if member is not NONE]
        if members and all(is_subclass(member, ToolContext) for member in members):
            found[parameter.name] = _dependencies(members[0]) if len(members) == 1 else Any
        elif named := _named_contexts(annotation):
            found[parameter.name] = (*named[0].arguments, Any)[0]
    return found


def _dependencies(context: Any) -> Any:
    if kind_of(context) is ToolContext:
        return (*get_args(context), Any)[0]
    bases = [it for it in getattr(context, "__orig_bases__", ()) if is_subclass(it, ToolContext)]
    return _dependencies(bases[0]) if bases else Any


def _named_contexts(annotation: Any) -> list[Unresolved]:
    """With no source to read, as in a notebook, only the name tells."""
    if isinstance(annotation, Unresolved):
        return [annotation] * (annotation.__name__ == "ToolContext")
    is_optional = NONE in get_args(annotation) or hasattr(annotation, "__metadata__")
    return [it for inner in get_args(annotation) * is_optional for it in _named_contexts(inner)]


def require_dependencies(dependencies: object, hints: Iterable[Hint], tool: str) -> None:
    for hint in hints:
        if not is_instance(dependencies, hint):
            wanted = " | ".join(map(type_name, hint.members))
            given = "none" if dependencies is None else f"a {type(dependencies).__name__}"
            raise DefinitionError(
                f"{tool} needs dependencies of the type {wanted}, but got {given}; "
                "pass dependencies= to the agent or the call"
            )


def positional_names(
    parameters: list[inspect.Parameter], filled: Container[str], through: inspect.Parameter | None
) -> list[str]:
    """Those of `filled` that go by position: all before a `/`, and all up to `through`."""
    last = (
        -1 if through is None or through.kind is through.KEYWORD_ONLY else parameters.index(through)
    )
    return [
        it.name
        for at, it in enumerate(parameters)
        if it.name in filled and (at <= last or it.kind is it.POSITIONAL_ONLY)
    ]


def require_by_name(parameter: inspect.Parameter, label: str) -> None:
    if parameter.kind not in _BY_NAME:
        raise DefinitionError(f"{label}: the parameter {parameter} cannot be passed by its name")


def approval_contexts(predicate: Callable[..., Any], tool: str) -> dict[str, Any]:
    """As `contexts_of`. A lambda has no annotations, so there it is the second parameter."""
    label = f"the approval predicate of {tool}"
    try:
        parameters = list(signature_of(predicate).parameters.values())
    except ValueError:  # A built-in, such as `bool`.
        return {}
    contexts = contexts_of(parameters, predicate)
    if not parameters or parameters[0].name in contexts:
        raise DefinitionError(f"{label} must take the dict of arguments first")
    for at, parameter in enumerate(parameters[1:]):
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name not in contexts and parameter.default is NO_DEFAULT and not is_variadic:
            if at or parameter.annotation not in (NO_DEFAULT, Any, "Any"):
                raise DefinitionError(f"{label} wants {parameter.name!r}, which is no ToolContext")
            contexts[parameter.name] = Any
        if parameter.name in contexts:
            require_by_name(parameter, label)
    return contexts


@frozen
class Compensator:
    """A function that undoes a tool's effect, or a commit action, which completes it."""

    function: Callable[..., Any]
    when_unknown: bool
    is_async: bool
    unbound: bool
    # Each parameter that takes the context, and the type of its dependencies.
    contexts: Mapping[str, Any]
    # Each argument that it wants, and what it gets if the call had none.
    wanted: Mapping[str, Any]
    idempotent: bool = False
    rewind_for: float | None = None
    result_type: Any = Any

    @classmethod
    def fit(
        cls,
        function: Callable[..., Any],
        label: str,
        result: Any,
        arguments: Mapping[str, Any],
        *,
        when_unknown: bool = False,
        idempotent: bool = False,
        rewind_for: float | None = None,
    ) -> "Compensator":
        """Check it against the types of the tool's result and arguments."""
        parameters, unbound = parameters_of(function)
        if is_generator(function):
            raise DefinitionError(f"{label} is a generator, whose body would never run")
        if rewind_for is not None and not (
            type(rewind_for) in (int, float) and 0 < rewind_for <= math.inf
        ):
            raise DefinitionError(f"{label}: rewind_for is seconds above zero, not {rewind_for!r}")
        contexts = contexts_of(parameters, function)
        if (
            not parameters
            or parameters[0].kind not in _BY_POSITION
            or parameters[0].name in contexts
        ):
            raise DefinitionError(f"{label} must take the tool's result first")
        if parameters[0].name in arguments and parameters[0].name != "result":
            raise DefinitionError(
                f"{label} gets the tool's result first, not its argument {parameters[0].name!r}"
            )
        types = {p.name: resolve(p.annotation, function, lenient=True) for p in parameters}
        if not may_suit(result, takes := types[parameters[0].name]):
            raise DefinitionError(
                f"{label} takes {type_name(takes)}, but the tool's result is {type_name(result)}"
            )
        wanted: dict[str, Any] = {}
        for parameter in parameters[1:]:
            name, default = parameter.name, parameter.default
            if parameter.kind is inspect.Parameter.VAR_KEYWORD:
                wanted.update({name: None for name in arguments if name not in types})
                continue
            require_by_name(parameter, label)
            if name in contexts:
                continue
            if name in arguments:
                if not always_suits(arguments[name], types[name]):
                    raise DefinitionError(
                        f"{label} takes {name} as {type_name(types[name])}, "
                        f"but the tool's is {type_name(arguments[name])}"
                    )
                wanted[name] = None if default is NO_DEFAULT else default
            elif default is NO_DEFAULT:
                raise DefinitionError(
                    f"{label} wants {name!r}, but the tool's arguments are {[*arguments]}"
                )
        waits = is_async(function)
        return cls(
            function, when_unknown, waits, unbound, contexts, wanted, idempotent, rewind_for, takes
        )

    def bound_to(self, instance: object, owner: type | None) -> "Compensator":
        if not self.unbound:
            return self
        return evolve(self, function=self.function.__get__(instance, owner), unbound=False)

    def keywords(self, arguments: Mapping[str, Any], context: ToolContext) -> dict[str, Any]:
        chosen = {name: arguments.get(name, absent) for name, absent in self.wanted.items()}
        return chosen | dict.fromkeys(self.contexts, context)
