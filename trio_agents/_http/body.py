"""A request's body, and the one place where files are spliced into it as base64."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Self, cast

import httpx
import msgspec

from .._vocabulary.json import dumps
from .._vocabulary.listening import current_observer

_GAP = b"\0"  # JSON never holds it.
_LARGE_FILE = 16 * 1024  # A smaller one costs less to encode again than to send by itself.


class Base64:
    """A file that becomes a JSON string, after `prefix`, only as the body is written."""

    __slots__ = ("data", "prefix")

    def __init__(self, data: bytes | None, prefix: str = "") -> None:
        self.data = data or b""
        self.prefix = prefix

    def __str__(self) -> str:
        return self.prefix + b64encode(self.data).decode()


class Body(httpx.ByteStream):
    """A request's body, in pieces that are sent without being joined.

    httpx's own is a generator, which its transport leaves suspended if a write is cancelled.
    """

    def __init__(self, *pieces: bytes) -> None:
        self.pieces = pieces

    @classmethod
    def from_json(cls, fields: object) -> Self:
        """Copies no large file, and keeps its base64 in the call's memo for the next request."""
        files: list[bytes] = []

        def leave_gap(value: object) -> msgspec.Raw:
            if type(value) is not Base64 or len(value.data) < _LARGE_FILE:
                return msgspec.Raw(dumps(value))
            files.append(value.data)
            return msgspec.Raw(dumps(value.prefix)[:-1] + _GAP + b'"')

        try:
            text = msgspec.json.encode(fields, enc_hook=leave_gap)
        except UnicodeEncodeError:
            return cls(dumps(fields))
        if not files:
            return cls(text)
        # An entry holds its file, so that no other can come to have the same id.
        memo = observer.memo if (observer := current_observer.get()) else {}
        for gone in memo.keys() - map(id, files):
            del memo[gone]
        first, *afters = text.split(_GAP)
        pieces = [first]
        for file, after in zip(files, afters, strict=True):
            if id(file) not in memo:
                memo[id(file)] = file, _as_base64(file)
            pieces += memo[id(file)][1], after
        return cls(*pieces)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.pieces)

    def __aiter__(self) -> Self:
        self._rest = iter(self)
        return self

    async def __anext__(self) -> bytes:
        for data in self._rest:
            return data
        raise StopAsyncIteration


def _as_base64(file: bytes) -> bytes:
    # `b64encode` reserves too much for malloc to reuse, and then takes twice as long.
    return cast(bytes, memoryview(msgspec.json.encode(file))[1:-1])
