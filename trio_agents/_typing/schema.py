"""JSON Schema from annotations. A type with no schema here is not supported."""

import enum
from collections.abc import Hashable, Iterable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from .._vocabulary.errors import DefinitionError
from .._vocabulary.json import dumps, loads
from .docstrings import parse_docstring
from .fields import fields_of
from .inspection import (
    ARRAYS,
    MAPPINGS,
    NO_DEFAULT,
    SCALARS,
    Field,
    is_named_tuple,
    is_pydantic,
    is_record,
    is_union,
    kind_of,
    unalias,
)
from .registry import registration_of

Schema = dict[str, Any]


def object_schema(fields: Iterable[Field], path: str) -> Schema:
    """The schema of an object with these fields. Errors name `path`."""
    writer = _Writer()
    schema = writer.object(fields, path)
    return {**schema, "$defs": writer.definitions} if writer.definitions else schema


class _Writer:
    """Writes types in place, which small models follow best. Only recursive ones go in `$defs`."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._open: list[Any] = []
        self._recursive: dict[Any, str] = {}

    def object(self, fields: Iterable[Field], path: str) -> Schema:
        properties, required = {}, []
        for field in fields:
            if field.key in properties:
                raise DefinitionError(f"{path}: two fields are named {field.key}")
            schema = properties[field.key] = dict(self._write(field.type, f"{path}.{field.name}"))
            notes = getattr(unalias(field.type), "__metadata__", ())
            if field.description and not any(isinstance(note, str) for note in notes):
                # Its type may have a description too.
                texts = dict.fromkeys([field.description, schema.get("description", "")])
                schema["description"] = "\n\n".join(filter(None, texts))
            if field.required:
                required.append(field.key)
            elif isinstance(field.default, int | float | str | enum.Enum):
                schema["default"] = loads(dumps(field.default))
        closed = {"required": required, "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    def _write(self, annotation: Any, path: str) -> Schema:
        if annotation in self._open:
            name = self._recursive.setdefault(
                annotation, f"{kind_of(annotation).__name__}{len(self._recursive) or ''}"
            )
            return {"$ref": f"#/$defs/{name}"}
        self._open.append(annotation)
        schema = self._write_new(unalias(annotation), path)
        self._open.pop()
        for recursive, name in self._recursive.items():
            if recursive == annotation:
                self.definitions[name] = schema
                return {"$ref": f"#/$defs/{name}"}
        return schema

    def _write_new(self, annotation: Any, path: str) -> Schema:
        kind, arguments = kind_of(annotation), get_args(annotation)
        if annotation is NO_DEFAULT:
            raise DefinitionError(f"{path} needs a type annotation")
        if annotation is Any or annotation is object:
            return {}
        if known := registration_of(annotation):
            return self._registered(known.schema, kind.__name__)
        if is_pydantic(annotation):
            return self._pydantic(annotation, path)
        if get_origin(annotation) is Annotated:
            return self._annotated(arguments[0], arguments[1:], path)
        if is_union(annotation):
            return {"anyOf": [self._write(member, path) for member in arguments]}
        if kind is Literal:
            return _choices(arguments)
        if isinstance(kind, type):
            if kind in SCALARS:
                return dict(SCALARS[kind])
            if issubclass(kind, enum.Enum) and not issubclass(kind, enum.Flag):
                return _choices(kind)
            if is_record(annotation) or is_named_tuple(annotation):
                return self._record(annotation, path)
            if kind is tuple and arguments and arguments[-1] is not ...:
                items = [self._write(item, f"{path}[]") for item in arguments]
                size = {"minItems": len(items), "maxItems": len(items)}
                each = items[0] if items.count(items[0]) == len(items) else {"anyOf": items}
                return {"type": "array", "prefixItems": items, "items": each, **size}
            if kind in ARRAYS:
                return {"type": "array", "items": self._write((*arguments, Any)[0], f"{path}[]")}
            if kind in MAPPINGS:
                return self._mapping(*(arguments or (str, Any)), path=path)
        raise DefinitionError(
            f"{path}: the type {annotation!r} is not supported; see register_type"
        )

    def _annotated(self, annotation: Any, notes: tuple[Any, ...], path: str) -> Schema:
        if any(type(note).__module__.startswith("msgspec") for note in notes):
            raise DefinitionError(f"{path}: msgspec's constraints are not supported")
        if not all(isinstance(note, Hashable) for note in notes):
            raise DefinitionError(f"{path}: the metadata in Annotated must be hashable")
        schema = self._write(annotation, path)
        texts = [note for note in notes if isinstance(note, str)]
        return {**schema, "description": " ".join(texts)} if texts else schema

    def _record(self, record: Any, path: str) -> Schema:
        kind = kind_of(record)
        docstring = vars(kind).get("__doc__") or ""
        # A dataclass with no docstring is given its signature as one.
        generated = docstring.startswith(f"{kind.__name__}(")
        description, described = parse_docstring("" if generated else docstring)
        fields = [
            field._replace(description=field.description or described.get(field.name, ""))
            for field in fields_of(record)
        ]
        schema = self.object(fields, path)
        return {"description": description, **schema} if description else schema

    def _mapping(self, key: Any, value: Any, *, path: str) -> Schema:
        names = self._write(key, f"{path} (keys)")
        if names.get("type", "string") != "string" or "anyOf" in names:
            raise DefinitionError(f"{path}: the keys of a JSON object are strings, not {key!r}")
        schema = {"type": "object", "additionalProperties": self._write(value, f"{path}[]") or True}
        return {**schema, "propertyNames": names} if len(names) > 1 else schema

    def _registered(self, schema: Mapping[str, Any], name: str) -> Schema:
        """One with references of its own moves to `$defs` whole, and they move with it."""
        text = dumps(schema).decode()
        if '"$ref":"#' not in text:
            return dict(schema)
        self.definitions[name] = loads(text.replace('"$ref":"#', f'"$ref":"#/$defs/{name}'))
        return {"$ref": f"#/$defs/{name}"}

    def _pydantic(self, annotation: Any, path: str) -> Schema:
        try:
            from pydantic import TypeAdapter

            schema: Schema = TypeAdapter(annotation).json_schema()
        except (ImportError, TypeError, RuntimeError) as error:
            raise DefinitionError(f"{path}: pydantic cannot describe it: {error}") from error
        for name, definition in schema.pop("$defs", {}).items():
            if self.definitions.setdefault(name, definition) != definition:
                raise DefinitionError(f"{path}: two different classes are named {name}")
        return schema


def _choices(members: Iterable[Any]) -> Schema:
    values = loads(dumps(list(members)))
    kinds = {type(value) for value in values}
    shared = SCALARS.get(kinds.pop(), {}) if len(kinds) == 1 else {}
    return {**shared, "enum": values}
