"""The options that the built-in stores share."""

from typing import TypedDict

from .._vocabulary.errors import DefinitionError


class StoreOptions(TypedDict, total=False):
    """All are in seconds.

    Attributes:
        timeout: How long a locked or unreachable database is waited for, where
            `Limits.store_timeout` does not apply. 30 by default.
        resumable_for: How long after its last step a dead call with a `call_id` may be resumed.
            An hour by default.
        keep_results_for: How long a finished call's `call_id` is remembered. A week by default.
    """

    timeout: float
    resumable_for: float
    keep_results_for: float


_DEFAULTS = StoreOptions(timeout=30.0, resumable_for=3600.0, keep_results_for=7 * 86_400.0)


def with_defaults(options: StoreOptions) -> StoreOptions:
    for name, value in options.items():
        if name not in _DEFAULTS:
            raise TypeError(f"unknown option {name!r}; there are {[*_DEFAULTS]}")
        if not isinstance(value, int | float) or not value >= 0:
            raise DefinitionError(f"{name} is a number of seconds, not {value!r}")
    return _DEFAULTS | options
