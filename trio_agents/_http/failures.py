"""Turns what providers say about a failure into the right `ModelError`."""

import math
import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx

from .._vocabulary import errors
from .._vocabulary.json import dumps, loads

MAX_MESSAGE_CHARACTERS = 2000
REDIRECTED = "the server redirects, and keys never follow a redirect; correct base_url"
ILLEGAL_HEADER = "the request has a header with an illegal character"

_TOO_LONG = (
    r"context[ _-](length|window|size)|too[ _]many[ _]\w*[ _]?tokens|input token count"
    r"|(prompt|input|messages) (is|are) too (long|large)|maximum (prompt length|number of tokens)"
    r"|input tokens exceed"
)
# What an error in mid-stream, which has no status of its own, would have had.
_STATUS_OF_CODE = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "conflict_error": 409,
    "api_error": 500,
    "timeout_error": 504,
    "server_is_overloaded": 503,
    "server_error": 500,
    "overloaded_error": 529,
}


def _describe(body: Any) -> tuple[str, list[Any]]:
    """The message in an error body of any usual shape, and the codes beside it."""
    if isinstance(body, list) and body:
        body = body[0]
    codes: list[Any] = []
    while isinstance(body, dict):
        codes[:0] = [
            body[key] for key in ("code", "status_code", "status", "type") if body.get(key)
        ]
        inner = next(
            (body[key] for key in ("error", "message", "Message", "detail") if body.get(key)), None
        )
        if inner is None:
            break
        body = body["message"] if isinstance(inner, str) and body.get("message") else inner
    return body if isinstance(body, str) else dumps(body).decode(), codes


def error_from_body(body: Any, status: int = 200, *, like: int | None = None) -> errors.ModelError:
    """The error for a parsed error body. It is classed by `like`, if given, not by `status`."""
    message, codes = _describe(body)
    message = message[:MAX_MESSAGE_CHARACTERS]
    names = [code for code in codes if isinstance(code, str)]
    if like is None and status == 200:
        statuses = (_STATUS_OF_CODE.get(c) if isinstance(c, str) else c for c in codes)
        like = next((s for s in statuses if isinstance(s, int) and 400 <= s < 600), None)
    like = like or status
    kind = errors.ModelError
    if like in (401, 403):
        kind = errors.AuthenticationError
    elif like == 429:
        kind = errors.RateLimitError
    elif like in (408, 504):
        kind = errors.ModelTimeoutError
    elif like < 500 and re.search(_TOO_LONG, " ".join([message, *names]), re.IGNORECASE):
        kind = errors.ContextLengthError
    retryable = like in (408, 409, 429) or like >= 500
    return kind(message, status=status, code=next(iter(names), None), retryable=retryable)


def error_from_response(response: httpx.Response, body: bytes) -> errors.ModelError:
    """The error for a status other than 2xx. Retry advice is read as OpenAI's SDK reads it."""
    try:
        parsed = loads(body)
    except ValueError:
        parsed = body.decode("utf-8", "replace").strip() or response.reason_phrase
    if response.has_redirect_location:
        parsed = REDIRECTED
    error = error_from_body(parsed, response.status_code)
    error.retry_after = _retry_after(response.headers)
    if (advice := response.headers.get("x-should-retry")) in ("true", "false"):
        error.retryable = advice == "true"
    return error


def _retry_after(headers: httpx.Headers) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            seconds = float(headers[name]) / per_second
        except (KeyError, ValueError):
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return None if date is None else max(mktime_tz(date) - time.time(), 0.0)
    except (ValueError, OverflowError):
        return None


def error_from_transport(
    error: httpx.RequestError, host: str, status: int | None
) -> errors.ModelError:
    """The error for a connection that failed before any reply, or in one with this `status`."""
    kind: type[errors.ModelError] = errors.ModelConnectionError
    if isinstance(error, httpx.TimeoutException):
        kind = errors.ModelTimeoutError
    elif status is not None:
        kind = errors.IncompleteResponseError
    if isinstance(error, httpx.LocalProtocolError):
        # h11 quotes the header's value, which may be a key.
        return kind(ILLEGAL_HEADER)
    detail = f"{type(error).__name__}: {error}".removesuffix(": ")
    return kind(f"the request to {host} failed ({detail})", status=status, retryable=True)


def not_the_protocol(data: bytes, reason: object = "") -> errors.ModelError:
    """The error for a reply that cannot be understood."""
    start = data[:MAX_MESSAGE_CHARACTERS].decode("utf-8", "replace")
    why = f" ({reason})" if reason else ""
    return errors.ModelError(f"the reply is not the expected protocol{why}: {start!r}", status=200)
