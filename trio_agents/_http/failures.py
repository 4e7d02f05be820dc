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

STALE_CONNECTION = "stale_connection"

# These are looked for in an error's message and in its codes.
_TOO_LONG = (
    r"context[ _-](length|window|size)|too[ _]many[ _]\w*[ _]?tokens|input token count"
    r"|(prompt|input|messages) (is |are )?too (long|large)|input tokens exceed"
    r"|maximum (prompt length|model length|number of tokens)|model token limit"
    r"|reduce the length of the messages|range of input length|`inputs` tokens \+"
)
_CONTEXT_FULL_500 = r"context size has been exceeded|exceeds the (available )?context"
# Groq refuses what its model wrote, and another sample may do.
_GARBLED = r"tool_use_failed|output_parse_failed"
_WRONG_KEY = r"incorrect api key"  # xAI says so with a 400.
# Gemini words a rate limit as OpenAI words spent credit, so "quota" in a message tells nothing.
_NO_CREDIT = (
    r"insufficient[_ ](quota|balance)|exceeded_current_quota|credit_balance_exhausted"
    r"|spend(ing)?[_ ](limit|cap)|billing_hard_limit|available credits|credits are depleted"
)
# What an error in mid-stream, which has no status of its own, would have had.
_STATUS_OF_CODE = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "conflict_error": 409,
    "api_error": 500,
    "timeout_error": 504,
    "server_is_overloaded": 503,
    "server_error": 500,
    "overloaded_error": 529,
}


class StaleConnectionError(httpx.RemoteProtocolError):
    """A reused connection ended with no byte of a reply. The server may have had the request."""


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
    kind, retryable = _classify(like, " ".join([message, *names, _upstream(body)]).lower())
    return kind(message, status=status, code=next(iter(names), None), retryable=retryable)


def _upstream(body: Any) -> str:
    """OpenRouter's own message is general, and it passes the vendor's on beside it."""
    try:
        return str(body.get("error", body)["metadata"]["raw"])[:MAX_MESSAGE_CHARACTERS]
    except (AttributeError, LookupError, TypeError):
        return ""


def _classify(status: int, words: str) -> tuple[type[errors.ModelError], bool]:
    """The class of an error, and whether the same request may succeed later."""
    if status in (401, 403) or (status == 400 and re.search(_WRONG_KEY, words)):
        return errors.AuthenticationError, False
    if status == 429:
        spent = re.search(_NO_CREDIT, words)
        return (errors.ModelError, False) if spent else (errors.RateLimitError, True)
    if status in (408, 504):
        return errors.ModelTimeoutError, True
    if re.search(_TOO_LONG if status < 500 else _CONTEXT_FULL_500, words):
        return errors.ContextLengthError, False
    return errors.ModelError, status == 409 or status >= 500 or bool(re.search(_GARBLED, words))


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
    code = STALE_CONNECTION if isinstance(error, StaleConnectionError) else None
    message = f"the request to {host} failed ({detail})"
    return kind(message, status=status, code=code, retryable=True)


def not_the_protocol(data: bytes, reason: object = "") -> errors.ModelError:
    """The error for a reply that cannot be understood."""
    start = data[:MAX_MESSAGE_CHARACTERS].decode("utf-8", "replace")
    why = f" ({reason})" if reason else ""
    return errors.ModelError(f"the reply is not the expected protocol{why}: {start!r}", status=200)
