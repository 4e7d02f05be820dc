"""Whether a value of one type suits another. Only what is surely wrong is called wrong."""

from typing import Any, get_args

from .hints import Hint, hint_for, is_collection
from .inspection import NONE, is_alias, is_typed_dict, kind_of


def always_suits(given: Any, wanted: Any) -> bool:
    """False if some alternative of `given` cannot be a `wanted`."""
    return all(_verdicts(hint_for(given), hint_for(wanted)))


def may_suit(given: Any, wanted: Any) -> bool:
    """False if no alternative of `given` can be a `wanted`. `None` counts only if it is alone."""
    members = hint_for(given).members
    return any(
        _verdicts(hint_for(*[it for it in members if it is not NONE] or members), hint_for(wanted))
    )


def _verdicts(given: Hint, wanted: Hint) -> list[bool]:
    if given.open or wanted.open:
        return [True]
    others = [*wanted.classes, *map(type, wanted.choices)]
    return [wanted.allows(choice) for choice in given.choices] + [
        any(_overlaps(member, other) for other in others) for member in given.classes
    ]


def _class_of(member: Any) -> Any:
    kind = kind_of(member)
    generic = getattr(kind, "__pydantic_generic_metadata__", {}).get("origin")
    return dict if is_typed_dict(member) else generic or kind


def _overlaps(given: Any, wanted: Any) -> bool:
    ours, theirs = _class_of(given), _class_of(wanted)
    if not (issubclass(ours, theirs) or issubclass(theirs, ours)):
        return issubclass(ours, int) and theirs is float
    pairs = get_args(given), get_args(wanted)
    # Going no deeper than classes written in place ends at a recursive alias.
    if is_collection(given) and len(pairs[0]) == len(pairs[1]) and ... not in pairs[0] + pairs[1]:
        return all(may_suit(*pair) for pair in zip(*pairs, strict=True) if _is_finite(pair))
    return True


def _is_finite(annotations: tuple[Any, ...]) -> bool:
    return not any(is_alias(it) or not _is_finite(get_args(it)) for it in annotations)


def is_instance(value: object, wanted: Hint) -> bool:
    """`isinstance` as far as it can be told. A mock passes for anything."""
    if value is None:  # It is no instance of a protocol.
        return Any in wanted.members or NONE in wanted.members
    kind = value.__class__
    return bool(
        wanted.open
        or wanted.matching(kind)
        or wanted.allows(value)
        or kind.__module__ == "unittest.mock"
    )
