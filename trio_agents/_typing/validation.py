"""Checks JSON against a JSON Schema that someone else wrote. No `$ref` is ever fetched."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from .._vocabulary.json import dumps, loads
from .mismatch import Fault, MismatchError, path_of


class SchemaError(ValueError):
    """A schema is not valid. `steps` lead to the fault, where it has a place."""

    def __init__(self, problem: str, steps: Iterable[str | int] = ()) -> None:
        self.steps = list(steps)
        super().__init__(f"${path_of(self.steps)}: {problem[:500]}")


def _refuse(uri: str) -> NoReturn:
    raise ValueError("a schema is never fetched; copy it into $defs")


class Validator:
    """Raises `SchemaError`. As the specification says, `format` only describes a value."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        import jsonschema_rs

        options: dict[str, Any] = {"validate_formats": False, "retriever": _refuse}
        drafts: list[Any] = [jsonschema_rs.validator_for]
        if "$schema" not in schema:  # Many are written in an older draft, and do not say so.
            drafts += [jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator]
        errors = []
        for draft in drafts:
            try:
                self._validator = draft(loads(dumps(schema)), **options)
                return
            except (ValueError, jsonschema_rs.ReferencingError, RecursionError) as error:
                errors.append(error)
        problem = getattr(errors[0], "message", None) or str(errors[0])
        raise SchemaError(problem, getattr(errors[0], "instance_path", ()))

    def check(self, value: Any) -> None:
        """Raises `MismatchError`."""
        try:
            if not self._validator.is_valid(value):
                raise MismatchError(_faults(self._validator.iter_errors(value)))
        except UnicodeEncodeError:  # Half a surrogate pair.
            self.check(loads(dumps(value)))


def _faults(errors: Iterable[Any]) -> Iterator[Fault]:
    for error in errors:
        yield path_of(error.instance_path), error.message
        for branch in getattr(error.kind, "context", ()):  # Why each alternative failed.
            yield from _faults(branch[:1])
