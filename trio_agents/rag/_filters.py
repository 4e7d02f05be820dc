"""Metadata, and the filters on it. Every index gives them the same meaning."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from attrs import field, frozen

from .._vocabulary.errors import DefinitionError
from .._vocabulary.json import mend_surrogates

Scalar: TypeAlias = str | int | float | bool

MAX_CHOICES = 10_000


def _scalar(value: Any, what: str) -> Scalar:
    """Refuse what one of the databases would change or reject."""
    if isinstance(value, str):
        if "\0" not in value and (value.isascii() or mend_surrogates(value) == value):
            return str.__str__(value)
    elif isinstance(value, bool):
        return value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        return int(value)
    elif isinstance(value, float) and math.isfinite(value):
        return float(value)
    raise DefinitionError(
        f"{what} must be valid text, a bool, a 64-bit int or a finite float, not {value!r:.60}"
    )


def checked_text(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise DefinitionError(f"{what} must be a str, not {text!r:.60}")
    return str(_scalar(text, what))


def _choices(values: Iterable[Scalar]) -> tuple[Scalar, ...]:
    if isinstance(values, str):
        raise DefinitionError("AnyOf takes a list of values, not one str")
    choices = tuple(_scalar(value, "a value in AnyOf") for value in values)
    if len(choices) > MAX_CHOICES:
        raise DefinitionError(f"AnyOf takes at most {MAX_CHOICES:,} values, not {len(choices):,}")
    return choices


@frozen
class AnyOf:
    """Matches any of these values. With no values it matches nothing."""

    values: tuple[Scalar, ...] = field(converter=_choices)


@frozen(kw_only=True)
class Range:
    """Matches numbers, or text such as ISO dates, between bounds that are included."""

    at_least: str | float | None = None
    at_most: str | float | None = None

    def __attrs_post_init__(self) -> None:
        kinds = {type(_scalar(bound, "a Range's bound")) for bound in self.bounds.values()}
        if not kinds or not (kinds == {str} or kinds <= {int, float}):
            raise DefinitionError("a Range needs one or two bounds, both numbers or both text")

    @property
    def bounds(self) -> dict[str, str | float]:
        """Each bound that is set, by its operator."""
        both = {">=": self.at_least, "<=": self.at_most}
        return {operator: bound for operator, bound in both.items() if bound is not None}


Filter: TypeAlias = Mapping[str, Scalar | AnyOf | Range]
Conditions: TypeAlias = Mapping[str, AnyOf | Range]


def conditions_of(where: Filter | None) -> Conditions:
    """Operators are classes, so a value from outside cannot widen a filter. Nor can `None`."""
    if where is None:
        return {}
    if not isinstance(where, Mapping):
        raise DefinitionError(f"a filter is a dict, not {type(where).__name__}")
    return {
        checked_text(key, "a filter's key"): value
        if isinstance(value, AnyOf | Range)
        else AnyOf([_scalar(value, f"the filter on {key!r}, if it is no AnyOf or Range,")])
        for key, value in where.items()
    }


def attributes_of(metadata: Mapping[str, Any], source: str | None) -> dict[str, list[Scalar]]:
    """What filters see of a passage: under each key, the values that match."""
    attributes = {}
    for key, value in ({**metadata, "source": source} if source else metadata).items():
        values = value if isinstance(value, list | tuple) else [] if value is None else [value]
        what = f"the metadata {key!r}"
        attributes[checked_text(key, "a metadata key")] = [_scalar(each, what) for each in values]
    return attributes
