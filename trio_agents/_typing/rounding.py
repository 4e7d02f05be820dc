"""JSON's numbers are read as floats, which may have lost digits that an exact type would keep."""

import sys
from contextvars import ContextVar
from decimal import Decimal

from .mismatch import mismatch

# Set for what a tool has already run on, as nobody can write that again.
accepts_rounded = ContextVar("trio_agents.accepts_rounded", default=False)


def refuse_if_rounded(value: float, kind: type[int | Decimal]) -> None:
    """Raises `MismatchError` if the number that was written may not be the one that was read."""
    if kind is int:
        is_exact, cure = abs(value) < 2**53, "with no point or exponent"
    else:
        is_exact, cure = float(f"{value:.{sys.float_info.dig}g}") == value, "as a string"
    if not (is_exact or accepts_rounded.get()):
        raise mismatch(f"the number has too many digits to be read exactly; write it {cure}")
