"""Finds a journaled tool again, and gives its result its type back."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from ..._tools.signatures import Compensator, parameters_of
from ..._tools.tool import AnyTool
from ..._tools.toolbox import ToolSupply
from ..._typing.conversion import ObjectShape
from ..._typing.inspection import NO_DEFAULT, Field, defining_function, resolve, signature_of
from ..._typing.schema import object_schema
from ..._vocabulary.errors import DefinitionError
from ..._vocabulary.results import Invocation

_SCRIPTS = ("__main__", "__mp_main__")


def qualified_name(compensator: Compensator) -> str:
    function = defining_function(compensator.function)
    return f"{getattr(function, '__module__', '')}:{function.__qualname__}"


def is_compensated_by(tool: AnyTool, recorded: str) -> bool:
    """A script's module has another name when it is imported, so there only the rest counts."""
    if tool.compensator is None:
        return False
    module, _, name = qualified_name(tool.compensator).partition(":")
    was_in, _, was_named = recorded.partition(":")
    return name == was_named and (module == was_in or module in _SCRIPTS or was_in in _SCRIPTS)


async def tools_within(supply: ToolSupply, invocation: Invocation) -> list[AnyTool]:
    """An agent's tools, and after them those of the agents among them."""
    found: list[AnyTool] = []
    supplies = [supply]
    for supply in supplies:
        toolbox = await supply.for_call(invocation) if supply.varies else supply.fixed
        for tool in toolbox.by_name.values():
            found.append(tool)
            if tool.inner_tools is not None and tool.inner_tools not in supplies:
                supplies.append(tool.inner_tools)
    return found


def _reader(annotation: Any) -> Callable[[Any], Any]:
    field = Field("result", annotation, required=True)
    try:
        object_schema([field], "the tool")
    except DefinitionError:
        # msgspec wrote it, and reads some types that a model is never asked for, such as bytes.
        msgspec.json.schema(annotation)
        return functools.partial(msgspec.convert, type=annotation, str_keys=True)
    shape = ObjectShape([field])
    return lambda value: shape.convert({"result": value})["result"]


@functools.lru_cache(maxsize=1024)
def result_reader(tool: AnyTool) -> Callable[[Any], Any]:
    """By the tool's return annotation, or else by that of its compensator's first parameter."""
    hints = [(signature_of(tool.function).return_annotation, tool.function)]
    if (undo := tool.compensator) is not None:
        hints.append((parameters_of(undo.function)[0][0].annotation, undo.function))
    hints = [hint for hint in hints if hint[0] is not NO_DEFAULT]
    for annotation, function in sorted(hints, key=lambda hint: hint[0] in (Any, object)):
        with suppress(TypeError, NameError):
            return _reader(resolve(annotation, function))
    if hints and undo is not None:
        raise DefinitionError(
            f"{tool.name} returns {hints[0][0]!r}, which cannot be rebuilt from JSON, so it could "
            "not be undone after a crash; return plain data, a dataclass, or an attrs or pydantic "
            "class that is defined at the top of a module"
        )
    return lambda value: value


def typed_if_possible(tools: Iterable[AnyTool], name: str, value: Any) -> Any:
    for tool in tools:
        if tool.name == name:
            with suppress(Exception):
                return result_reader(tool)(value)
    return value
