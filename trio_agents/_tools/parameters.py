"""The two kinds of a tool's parameters: a function's own, and those of a JSON Schema."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .._typing.conversion import ObjectShape
from .._typing.fields import with_pydantic_field
from .._typing.inspection import NO_DEFAULT, Field, resolve
from .._typing.schema import object_schema
from .signatures import require_by_name

if TYPE_CHECKING:
    from .._typing.storage import Codec


class TypedParameters:
    """They are converted to their annotated types, and passed by keyword."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: list[inspect.Parameter],
        descriptions: Mapping[str, str],
        tool: str,
    ) -> None:
        self._fields = []
        for parameter in parameters:
            require_by_name(parameter, tool)
            name, default = parameter.name, parameter.default
            hint = resolve(parameter.annotation, function)
            field = Field(name, hint, default is NO_DEFAULT, default, descriptions.get(name, ""))
            self._fields.append(with_pydantic_field(field))
        self.schema: Mapping[str, Any] = object_schema(self._fields, tool)
        self.types = {field.name: field.type for field in self._fields}
        self._shape = ObjectShape(self._fields)
        self._optional = [field for field in self._fields if not field.required]

    def convert(self, value: Any) -> dict[str, Any]:
        arguments = self._shape.convert(value)
        for field in self._optional:
            if field.name not in arguments:
                arguments[field.name] = field.make_default(arguments)
        return arguments

    def call(self, function: Callable[..., Any], arguments: Any, contexts: dict[str, Any]) -> Any:
        return function(**arguments, **contexts)

    def codec(self) -> "Codec":
        from .._typing.storage import ArgumentsCodec

        return ArgumentsCodec(self._fields, self.convert)


class SchemaParameters:
    """They are validated, and passed as one dict."""

    def __init__(self, schema: Mapping[str, Any], tool: str) -> None:
        self.schema = schema
        self.types = dict.fromkeys(schema.get("properties", {}), Any)

    def convert(self, value: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = copy.deepcopy(value)
        return arguments

    def call(self, function: Callable[..., Any], arguments: Any, contexts: dict[str, Any]) -> Any:
        return function(arguments, **contexts)

    def codec(self) -> "Codec":
        from .._typing.storage import codec_for

        return codec_for(dict[str, Any])
