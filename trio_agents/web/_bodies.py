"""Reads a request's JSON, within limits of size and time."""

import mmap
import re
import tempfile
from contextlib import ExitStack, aclosing
from itertools import islice
from typing import IO, TypeVar

import anyio
import msgspec
from starlette.requests import Request

from .._vocabulary.json import loads
from ._failures import Refusal, bad_request

T = TypeVar("T")

BODY_SECONDS = 60
# The SDKs send the whole conversation, with every file that was ever attached to it.
CONVERSATION_FACTOR = 32

_SURROGATES = re.compile(
    rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)
_MOST_MENDED = 100_000


def check(data: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(data, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise bad_request(f"The request is not valid: {error}") from None


def _too_large(what: str, limit: int) -> Refusal:
    return Refusal(413, "too_large", f"The {what} is larger than {limit} bytes.")


async def read_body(request: Request, shape: type[T], limit: int) -> T:
    """If the shape has `messages`, only the newest of them count towards the limit."""
    # A form on another site can post any text without asking, but not with this type.
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise Refusal(415, "not_json", "The Content-Type must be application/json.")
    most = limit * (CONVERSATION_FACTOR if hasattr(shape, "messages") else 1)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most:
        raise _too_large("body", most)
    try:
        data = loads(await _receive(request, limit, most))
    except ValueError as error:
        raise bad_request(f"The body is not JSON: {error}") from None
    return check(data, shape)


async def _receive(request: Request, limit: int, most: int) -> bytes:
    """What is past `limit` waits in a file, so memory does not grow with the conversation."""
    held, size, file = bytearray(), 0, None
    with ExitStack() as stack:
        with anyio.move_on_after(BODY_SECONDS) as patience:
            async with aclosing(request.stream()) as chunks:
                async for chunk in chunks:
                    held += chunk
                    if (size := size + len(chunk)) > most:
                        raise _too_large("body", most)
                    if len(held) > limit:
                        file = file or stack.enter_context(tempfile.TemporaryFile())
                        await anyio.to_thread.run_sync(file.write, held)
                        held.clear()
        if patience.cancelled_caught:
            raise Refusal(408, "too_slow", f"The body did not arrive in {BODY_SECONDS} s.")
        if file is None:
            return bytes(held)
        return await anyio.to_thread.run_sync(_without_oldest, file, held, limit)


def _without_oldest(file: IO[bytes], rest: bytearray, limit: int) -> bytes:
    file.write(rest)
    file.flush()
    with mmap.mmap(file.fileno(), 0) as body:
        shortened = _shorten(body, limit)  # Its views of the file have to go before the file.
        if shortened is None and _mend_surrogates(body):
            shortened = _shorten(body, limit)
    if shortened is None:
        raise _too_large("request's last message", limit)
    return shortened


def _mend_surrogates(body: mmap.mmap) -> bool:
    """msgspec refuses half a pair, and one in an old message must not end the conversation."""
    halves = [it.start() for it in islice(_SURROGATES.finditer(body), _MOST_MENDED) if it[1]]
    for at in halves:
        body[at : at + 6] = rb"\ufffd"
    return bool(halves)


class _Conversation(msgspec.Struct):
    messages: msgspec.Raw


def _shorten(body: mmap.mmap, limit: int) -> bytes | None:
    try:
        listed = msgspec.json.decode(body, type=_Conversation).messages
        room = limit - (len(body) - len(listed))
        if room < 0 or _has_too_many_items(listed, limit):
            return None
        kept = []
        for message in reversed(msgspec.json.decode(listed, type=list[msgspec.Raw])):
            if (room := room - len(message)) < 0:
                break
            kept.append(message)
        fields: dict[str, object] = {**msgspec.json.decode(body, type=dict[str, msgspec.Raw])}
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return msgspec.json.encode(fields | {"messages": kept[::-1]}) if kept else None


def _has_too_many_items(text: msgspec.Raw, limit: int) -> bool:
    """Each costs memory, however short it is. Files, which are what grows, have no commas."""
    view = memoryview(text)
    blocks = range(0, len(view), 2**20)
    return sum(bytes(view[at : at + 2**20]).count(b",") for at in blocks) > limit // 4
