"""The error for data that does not fit a type."""

from collections.abc import Iterable
from itertools import islice

from .._vocabulary.json import dumps

MAX_FAULTS = 10
MAX_FAULT_CHARACTERS = 1000

Fault = tuple[str, str]


class MismatchError(ValueError):
    """JSON does not fit a type. Each fault is a path and what is wrong there."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = list(islice(faults, MAX_FAULTS))

    def __str__(self) -> str:
        return "; ".join(_without_middle(f"${path}: {problem}") for path, problem in self.faults)

    def under(self, step: str) -> "MismatchError":
        """The same faults, seen from the value that holds this one at `step`."""
        return MismatchError([(step + path, problem) for path, problem in self.faults])


def _without_middle(fault: str) -> str:
    half = MAX_FAULT_CHARACTERS // 2
    return fault if len(fault) <= 2 * half else f"{fault[: half - 3]}...{fault[-half:]}"


def mismatch(problem: str) -> MismatchError:
    return MismatchError([("", problem)])


def expected(wanted: str, value: object) -> MismatchError:
    shown = dumps(value).decode()
    return mismatch(f"expected {wanted}, got {shown if len(shown) <= 80 else shown[:80] + '...'}")


def path_of(steps: Iterable[object]) -> str:
    return "".join([f"[{step}]" if type(step) is int else f".{step}" for step in steps])
