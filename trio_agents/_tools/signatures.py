"""How a tool's function and its compensator are called."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from attrs import frozen

from .._offload import is_async, name_of
from .._typing.inspection import NO_DEFAULT, defining_function, kind_of, resolve, signature_of
from .._vocabulary.errors import DefinitionError
from .context import ToolContext

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BY_POSITION = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.POSITIONAL_ONLY)


def parameters_of(function: Callable[..., Any]) -> tuple[list[inspect.Parameter], bool]:
    """The parameters that a caller fills, and whether a `self` before them is still unbound."""
    if not callable(function) or isinstance(function, type):
        raise DefinitionError(f"{function!r} is not a function")
    defining = defining_function(function)
    if inspect.isgeneratorfunction(defining) or inspect.isasyncgenfunction(defining):
        raise DefinitionError(f"{name_of(function)} is a generator; return one result instead")
    given = getattr(function, "keywords", ())  # What a partial has fixed is not the model's.
    parameters = [p for p in signature_of(function).parameters.values() if p.name not in given]
    unbound = bool(parameters) and parameters[0].name == "self"
    return parameters[unbound:], unbound


def is_context(parameter: inspect.Parameter, function: Callable[..., Any]) -> bool:
    try:
        return kind_of(resolve(parameter.annotation, function)) is ToolContext
    except DefinitionError:
        return False


def require_by_name(parameter: inspect.Parameter, label: str) -> None:
    if parameter.kind not in _BY_NAME:
        raise DefinitionError(f"{label}: the parameter {parameter} cannot be passed by its name")


@frozen
class Compensator:
    """A function that undoes a tool's effect."""

    function: Callable[..., Any]
    when_unknown: bool
    is_async: bool
    unbound: bool
    context_names: tuple[str, ...]
    # Each argument that it wants, and what it gets if the call had none.
    wanted: Mapping[str, Any]

    @classmethod
    def fit(
        cls, function: Callable[..., Any], tool: str, arguments: Collection[str], when_unknown: bool
    ) -> "Compensator":
        label = f"the compensator {name_of(function)} of {tool}"
        parameters, unbound = parameters_of(function)
        if not parameters or parameters[0].kind not in _BY_POSITION:
            raise DefinitionError(f"{label} must take the tool's result first")
        if parameters[0].name in arguments and parameters[0].name != "result":
            raise DefinitionError(
                f"{label} gets the tool's result first, not its argument {parameters[0].name!r}"
            )
        contexts: list[str] = []
        wanted: dict[str, Any] = {}
        for parameter in parameters[1:]:
            if parameter.kind is inspect.Parameter.VAR_KEYWORD:
                wanted.update({name: None for name in arguments if name not in wanted})
                continue
            require_by_name(parameter, label)
            if is_context(parameter, function):
                contexts.append(parameter.name)
            elif parameter.name in arguments:
                wanted[parameter.name] = (
                    None if parameter.default is NO_DEFAULT else parameter.default
                )
            elif parameter.default is NO_DEFAULT:
                raise DefinitionError(
                    f"{label} wants {parameter.name!r}, but the tool's arguments are {[*arguments]}"
                )
        return cls(function, when_unknown, is_async(function), unbound, tuple(contexts), wanted)

    def keywords(self, arguments: Mapping[str, Any], context: ToolContext) -> dict[str, Any]:
        chosen = {name: arguments.get(name, absent) for name, absent in self.wanted.items()}
        return chosen | dict.fromkeys(self.context_names, context)
