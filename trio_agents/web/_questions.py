"""Reads requests. All that a client can add to a conversation is one message from the user."""

from contextlib import aclosing, suppress
from io import BytesIO
from typing import Annotated, Any, TypeVar

import anyio
import msgspec
from attrs import frozen
from starlette.requests import Request

from .._vocabulary.json import loads, mend_surrogates
from .._vocabulary.messages import Document, Image, InputPart, UserMessage
from ._failures import Refusal, bad_request

T = TypeVar("T")

BODY_SECONDS = 60

# Stores and logs cannot all hold a control character or half a surrogate pair.
Id = Annotated[str, msgspec.Meta(max_length=200, pattern=r"\A[^\x00-\x1f\ud800-\udfff]+\Z")]


@frozen
class Question:
    message: UserMessage
    conversation: str | None
    run_id: str | None = None


def check(data: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(data, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise bad_request(f"The request is not valid: {error}") from None


async def read_body(request: Request, shape: type[T], limit: int) -> T:
    # A form on another site can post any text without asking, but not with this type.
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise Refusal(415, "not_json", "The Content-Type must be application/json.")
    too_large = Refusal(413, "too_large", f"The body is larger than {limit} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    body = BytesIO()
    with anyio.move_on_after(BODY_SECONDS) as patience:
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                body.write(chunk)
                if body.tell() > limit:
                    raise too_large
    if patience.cancelled_caught:
        raise Refusal(408, "too_slow", f"The body did not arrive in {BODY_SECONDS} s.")
    try:
        data = loads(body.getvalue())
    except ValueError as error:
        raise bad_request(f"The body is not JSON: {error}") from None
    return check(data, shape)


def last_from_user(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Earlier messages come from the store, whatever the client says that they were."""
    if not messages or messages[-1].get("role") != "user":
        raise bad_request("The last message must be from the user.")
    return messages[-1]


def attachment(base64: str, media_type: str) -> InputPart:
    kind = media_type.strip().lower()
    with suppress(msgspec.ValidationError, ValueError):
        if data := msgspec.convert(base64, bytes):
            return (Image if kind.startswith("image/") else Document)(data, kind)
    raise bad_request("A file needs base64 data and a media type.")


def unsupported_part() -> Refusal:
    return bad_request("A message holds text, and images or documents as data rather than URLs.")


def user_message(parts: list[InputPart]) -> UserMessage:
    kept = [part for part in parts if not isinstance(part, str) or part.strip()]
    if not kept:
        raise bad_request("The message is empty.")
    return UserMessage([mend_surrogates(p) if isinstance(p, str) else p for p in kept])


class RunBody(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    conversation: Id | None = None

    def question(self) -> Question:
        return Question(user_message([self.prompt]), self.conversation)


class ConversationBody(msgspec.Struct):
    conversation: Id


class ApprovalBody(msgspec.Struct, forbid_unknown_fields=True):
    approval: str
    allow: bool
