"""Keeps keys out of errors. Providers quote a wrong one back."""

import re
from collections.abc import Iterable, Mapping

from .._vocabulary.errors import ModelError

SECRET_NAME = re.compile("auth|key|token|secret", re.IGNORECASE)
_SHORTEST = 8  # A shorter key is a placeholder, and hiding it would garble messages.


def secrets_in(headers: Mapping[str, str], key_header: str) -> list[str]:
    return [
        value.split()[-1]
        for name, value in headers.items()
        if value.strip() and (name == key_header or SECRET_NAME.search(name))
    ]


def redact(error: ModelError, secrets: Iterable[str]) -> None:
    for secret in secrets:
        if len(secret) < _SHORTEST:
            continue
        error.code = error.code and error.code.replace(secret, "[key]")
        if (message := _without(secret, error.message)) != error.message:
            error.message = message
            error.args, error.__cause__, error.__context__ = (message,), None, None


def _without(secret: str, message: str) -> str:
    """A long message is cut, and the cut may fall inside the secret."""
    message = message.replace(secret, "[key]")
    before, start, rest = message.rpartition(secret[: 2 * _SHORTEST])
    is_cut = start and secret.startswith(start + rest.rstrip("'\""))
    return f"{before}[key]" if is_cut else message
