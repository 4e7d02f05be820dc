"""What a client is told when things go wrong. The details stay in the server's log."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from starlette.responses import Response

from .._vocabulary import errors
from .._vocabulary.json import dumps
from .._vocabulary.listening import logger
from .._vocabulary.results import ToolExecution, UnsettledEffect

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class Cause(NamedTuple):
    """What happened and what to do about it. `reason` tells a model's errors apart."""

    status: int
    code: str
    message: str
    advice: str = ""
    reason: str | None = None


def _of_model(reason: str, message: str, advice: str) -> Cause:
    return Cause(502, "model_error", message, advice, reason)


_AGAIN = "Try again in a moment."
_REWORD = "Try putting it another way."
_STAFF = "Please tell the people who run this service."

NOT_UNDONE = Cause(
    500, "not_undone", "The call stopped, but was not wholly undone.", f"Do not repeat it. {_STAFF}"
)
INCOMPLETE = Cause(
    200, "incomplete", "This is done, but a step that was to follow it failed.", _STAFF
)
PARKED = Cause(409, "parked", "The call awaits a decision. What it did stands.")

# The first match counts.
_CAUSES: Mapping[type[Exception], Cause] = {
    errors.CompensationError: NOT_UNDONE,
    errors.CommitUnknownError: Cause(
        500, "commit_unknown", "The call may or may not have been saved.", "Check before you retry."
    ),
    errors.CallParkedError: PARKED,
    errors.InputRejectedError: Cause(422, "input_rejected", "The message was refused.", _REWORD),
    errors.OutputRejectedError: Cause(422, "output_rejected", "The answer was withheld.", _REWORD),
    errors.ContextLengthError: Cause(
        422, "too_long", "The conversation is too long for the model.", "Start a new one."
    ),
    errors.RateLimitError: _of_model(
        "rate_limit", "The model's provider is limiting requests.", "Wait a little, and try again."
    ),
    errors.AuthenticationError: _of_model(
        "bad_key",
        "The model's provider refused this service's key.",
        "Whoever runs it has to fix the key; then try again.",
    ),
    errors.ModelTimeoutError: _of_model("timeout", "The model took too long to answer.", _AGAIN),
    errors.IncompleteResponseError: _of_model("cut_off", "The model's answer broke off.", _AGAIN),
    errors.ModelConnectionError: _of_model(
        "connection", "The connection to the model failed.", _AGAIN
    ),
    errors.ModelError: _of_model("failed", "The model failed to answer.", _AGAIN),
    errors.AnswerError: Cause(502, "bad_answer", "The model's answer could not be used.", _REWORD),
    errors.LimitError: Cause(
        500, "limit", "The call passed one of its limits.", "Try asking for less at once."
    ),
    errors.UnsupportedFeatureError: Cause(
        422,
        "unsupported",
        "The model cannot take this request.",
        "If you attached a file, try without it.",
    ),
    errors.StoreError: Cause(500, "store_error", "The service's database failed.", _AGAIN),
    Exception: Cause(500, "internal_error", "The call failed.", _AGAIN),
}


def cause_of(kind: type | str | None) -> Cause:
    """For a class of error, or its name as it is on record."""
    found = getattr(errors, kind, None) if isinstance(kind, str) else kind
    known = found if isinstance(found, type) and issubclass(found, Exception) else Exception
    return next(cause for base, cause in _CAUSES.items() if issubclass(known, base))


def json_response(data: object, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    usual = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    every = {**usual, **_HEADERS.get(status, {}), **headers}
    return Response(dumps(data), status, every, "application/json")


class Refusal(Exception):
    """An error that is fit for the client to see."""

    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.details = {name: it for name, it in details.items() if it not in (None, "")}

    @classmethod
    def of(cls, cause: Cause, **details: Any) -> "Refusal":
        return cls(*cause[:3], advice=cause.advice, reason=cause.reason, **details)

    def as_json(self) -> dict[str, Any]:
        return {"code": self.code, "message": str(self), **self.details}

    def response(self, headers: Mapping[str, str] = {}) -> Response:
        return json_response({"error": self.as_json()}, self.status, headers)


def bad_request(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


def named(effects: Iterable[UnsettledEffect | ToolExecution]) -> list[dict[str, Any]]:
    return [
        {"name": it.call.name, "arguments": it.call.arguments}
        | ({"state": it.state} if isinstance(it, UnsettledEffect) else {})
        for it in effects
    ]


def report(error: Exception) -> Refusal:
    """Log an error under a reference that the client can quote."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, errors.CallParkedError):
        return Refusal.of(PARKED, reference=error.call_id)
    reference = os.urandom(4).hex()
    if isinstance(error, errors.InputRejectedError):
        logger.info("a request was refused (reference %s)", reference)
    else:
        logger.error("a request failed (reference %s)", reference, exc_info=error)
    effects = named(error.effects) if isinstance(error, errors.CompensationError) else None
    return Refusal.of(cause_of(type(error)), reference=reference, effects=effects)
