"""Keeps keys out of errors and logs. Providers quote a wrong one back."""

import logging
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote_plus

from .._vocabulary.errors import ModelError

SECRET_NAME = re.compile("auth|key|token|secret", re.IGNORECASE)
_SHORTEST = 8  # A shorter key is a placeholder, and hiding it would garble messages.
# A password, or the value of a parameter with a name such as `api_key`.
_IN_URL = re.compile(
    rf"(://[^/:@\s]*:(?=[^/@\s]+@)|[?&](?:[\w.-]*(?:{SECRET_NAME.pattern})[\w.-]*|code|sig)=)"
    r"((?<=:)[^@]+|[^&#\s]+)",
    re.IGNORECASE,
)


def secrets_in(headers: Mapping[str, str], key_header: str) -> list[str]:
    return [
        value.split()[-1]
        for name, value in headers.items()
        if value.strip() and (name == key_header or SECRET_NAME.search(name))
    ]


def secrets_in_url(url: str) -> list[str]:
    """Each as it is written there, and decoded."""
    return [it for _, value in _IN_URL.findall(url) for it in (value, unquote_plus(value))]


def hide_url_secrets(*loggers: str) -> None:
    """HTTP libraries log the URL of each request."""
    for name in loggers:
        logging.getLogger(name).addFilter(_without_url_secrets)


def _without_url_secrets(record: logging.LogRecord) -> bool:
    message, found = _IN_URL.subn(r"\1[key]", record.getMessage())
    if found:
        record.msg, record.args = message, ()
    return True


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
