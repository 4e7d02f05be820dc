"""Prompt templates. Values are put in once, and are never read as templates themselves."""

import enum
from collections.abc import Mapping
from string import Formatter

from .errors import DefinitionError
from .json import dumps


class Template:
    """Text with `{name}` placeholders. `{{` and `}}` stand for braces."""

    def __init__(self, text: str) -> None:
        try:
            parsed = list(Formatter().parse(text))
        except ValueError as error:
            raise DefinitionError(
                f"bad template {text!r}: {error}; double a literal brace"
            ) from None
        for _, name, spec, conversion in parsed:
            if name is not None and (not name.isidentifier() or spec or conversion):
                raise DefinitionError(
                    f"bad template {text!r}: write a plain {{name}}, and double a literal brace"
                )
        self._pieces = [(literal, name) for literal, name, _, _ in parsed]
        self.names = frozenset(name for _, name in self._pieces if name)

    def render(self, values: Mapping[str, object]) -> str:
        return "".join(
            [text + as_text(values[name]) if name else text for text, name in self._pieces]
        )


def as_text(value: object) -> str:
    """Strings, dates and enums as bare text, and anything else as JSON."""
    if type(value) is str:
        return value
    if isinstance(value, enum.Enum):
        return as_text(value.value)
    encoded = dumps(value).decode()
    return str(value) if encoded.startswith('"') else encoded
