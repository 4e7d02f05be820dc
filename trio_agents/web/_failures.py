"""What a client is told when things go wrong. The details stay in the server's log."""

import os
from typing import Any

from starlette.responses import Response

from .._vocabulary import errors
from .._vocabulary.json import dumps
from .._vocabulary.listening import logger

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}

# The first match counts.
_TOLD: tuple[tuple[type[Exception], int, str, str], ...] = (
    (errors.CompensationError, 500, "not_undone", "The call stopped, but was not wholly undone."),
    (errors.CommitUnknownError, 500, "commit_unknown", "The call may or may not have been saved."),
    (errors.CallParkedError, 409, "parked", "The call awaits a decision. What it did stands."),
    (errors.InputRejectedError, 422, "input_rejected", "The message was refused."),
    (errors.OutputRejectedError, 422, "output_rejected", "The answer was withheld."),
    (errors.ContextLengthError, 422, "too_long", "The conversation is too long for the model."),
    (errors.ModelError, 502, "model_error", "The model failed to answer."),
    (errors.AnswerError, 502, "bad_answer", "The model's answer could not be used."),
    (errors.LimitError, 500, "limit", "The call passed one of its limits."),
    (Exception, 500, "internal_error", "The call failed."),
)


def json_response(data: object, status: int = 200) -> Response:
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(dumps(data), status, headers | _HEADERS.get(status, {}), "application/json")


class Refusal(Exception):
    """An error that is fit for the client to see."""

    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.details = details

    def response(self) -> Response:
        error = {"code": self.code, "message": str(self), **self.details}
        return json_response({"error": error}, self.status)


def bad_request(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


def report(error: Exception) -> Refusal:
    """Log an error under a reference that the client can quote."""
    status, code, message = next(told[1:] for told in _TOLD if isinstance(error, told[0]))
    reference = os.urandom(4).hex()
    if isinstance(error, errors.InputRejectedError):
        logger.info("a request was refused (reference %s)", reference)
    else:
        logger.error("a request failed (reference %s)", reference, exc_info=error)
    details: dict[str, Any] = {"reference": reference}
    if isinstance(error, errors.CompensationError):
        details["effects"] = [
            {"name": effect.call.name, "arguments": effect.call.arguments, "state": effect.state}
            for effect in error.effects
        ]
    return Refusal(status, code, message, **details)
