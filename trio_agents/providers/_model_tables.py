"""How a model's name finds its rules in its vendor's table."""

import re
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

Rules = TypeVar("Rules")

#: Patterns, each with the rules of the names in which it is found. The first match counts.
Table: TypeAlias = Sequence[tuple[str, Rules]]


def look_up(table: Table[Rules], name: str, newest: Rules) -> Rules:
    """A name that is not in the table is taken for a model of the newest family."""
    name = name.lower()
    return next((rules for pattern, rules in table if re.search(pattern, name)), newest)
