"""The two kinds of a tool's parameters: a function's own, and those of a JSON Schema."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._typing.conversion import ObjectShape
from .._typing.fields import with_pydantic_field
from .._typing.foreign_schemas import with_nulls
from .._typing.inspection import NO_DEFAULT, Field, resolve
from .._typing.mismatch import expected, mismatch
from .._typing.repairs import Place, with_repairs
from .._typing.schema import object_schema
from .._typing.validation import SchemaError, Validator
from .._vocabulary.errors import DefinitionError
from .._vocabulary.json import copied, is_too_deep, loads
from .._vocabulary.messages import ToolCall
from .signatures import require_by_name

if TYPE_CHECKING:
    from .._typing.storage import Codec

_PYTHON_TYPES = {
    "string": str,
    "number": numbers.Real,
    "boolean": bool,
    "array": list,
    "object": dict,
}


def arguments_in(call: ToolCall) -> dict[str, Any]:
    """Some models write the whole object as a JSON string. Raises `MismatchError`."""
    if call.arguments is not None:
        return call.arguments
    with suppress(ValueError):
        value = loads(text) if type(text := loads(call.raw_arguments)) is str else None
        if type(value) is dict and not is_too_deep(value):
            return value
    raise mismatch(f"it is not a JSON object: {call.raw_arguments[:200]}")


class TypedParameters:
    """They are converted to their annotated types."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: list[inspect.Parameter],
        descriptions: Mapping[str, str],
        tool: str,
    ) -> None:
        self._fields = []
        for parameter in parameters:
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                require_by_name(parameter, tool)
            name, default = parameter.name, parameter.default
            hint = resolve(parameter.annotation, function)
            field = Field(name, hint, default is NO_DEFAULT, default, descriptions.get(name, ""))
            self._fields.append(with_pydantic_field(field))
        self.schema: Mapping[str, Any] = object_schema(self._fields, tool)
        self.types = {field.name: field.type for field in self._fields}
        self.names = [*self.types]
        self._shape = ObjectShape(self._fields)
        self._optional = [field for field in self._fields if not field.required]

    def convert(self, value: Any) -> dict[str, Any]:
        arguments = with_repairs(self._shape.convert, value, self.schema)
        for field in self._optional:
            if field.name not in arguments:
                arguments[field.name] = field.make_default(arguments)
        return arguments

    def keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments

    def codec(self) -> "Codec":
        from .._typing.storage import ArgumentsCodec

        return ArgumentsCodec(self._fields, self.convert)


class SchemaParameters:
    """They are validated, and passed as one dict."""

    def __init__(
        self, schema: Mapping[str, Any], parameters: list[inspect.Parameter], tool: str
    ) -> None:
        if not parameters:
            raise DefinitionError(f"the executor of {tool} must take the dict of arguments")
        self.names = [parameters[0].name]
        self.schema, self._checked_by = schema, with_nulls(schema)
        try:
            self._validator = Validator(self._checked_by)
        except SchemaError as error:
            raise DefinitionError(f"the schema of {tool} is not valid: {error}") from None

    @property
    def types(self) -> dict[str, Any]:
        top, types = Place(self._checked_by, [self._checked_by]), {}
        for name in top.keys:
            kinds = top.at_key(name).kinds - {"null"}
            types[name] = _PYTHON_TYPES[kinds.pop()] if len(kinds) == 1 else Any
        return types

    def convert(self, value: Any) -> dict[str, Any]:
        return with_repairs(self._checked, value, self._checked_by)

    def _checked(self, value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise expected("an object", value)
        self._validator.check(value)
        # A copy, or an executor that changed its arguments would change history.
        arguments: dict[str, Any] = copied(value)
        return arguments

    def keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(self.names, arguments)

    def codec(self) -> "Codec":
        from .._typing.storage import codec_for

        return codec_for(dict[str, Any])
