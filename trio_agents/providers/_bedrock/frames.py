"""AWS event streams: bytes in, each message's headers and payload out."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from zlib import crc32

from ..._http.sse import MAX_EVENT_BYTES
from ..._vocabulary.errors import ModelConnectionError, ModelError

_PRELUDE = struct.Struct(">III")  # The message's length, its headers' length, and their checksum.
_CHECKSUM_BYTES = 4
_STRING = 7
# The size of a header's value, by its type. Other types state their own.
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class FrameDecoder:
    def __init__(self) -> None:
        self._pending = bytearray()
        self._needed = _PRELUDE.size

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The messages that are now whole, and have the right checksums. Read all of them."""
        if self._pending:
            self._pending += data
            if len(self._pending) < self._needed:
                return
            data = bytes(self._pending)
        at, size = 0, len(data)
        self._needed = _PRELUDE.size
        while size - at >= _PRELUDE.size:
            length, header_length, checksum = _PRELUDE.unpack_from(data, at)
            if crc32(data[at : at + 8]) != checksum:
                raise _damaged()
            if not header_length + _PRELUDE.size + _CHECKSUM_BYTES <= length <= MAX_EVENT_BYTES:
                raise ModelError(f"an event claims an impossible {length} bytes", status=200)
            if size - at < length:
                self._needed = length
                break
            end = at + length - _CHECKSUM_BYTES
            if crc32(data[at:end]) != int.from_bytes(data[end : at + length]):
                raise _damaged()
            start = at + _PRELUDE.size
            yield data[start : start + header_length], data[start + header_length : end]
            at += length
        self._pending = bytearray(data[at:])


def _damaged() -> ModelError:
    return ModelConnectionError("an event has a wrong checksum", status=200, retryable=True)


@lru_cache(maxsize=32)
def text_headers(data: bytes) -> dict[str, str]:
    """The headers that are strings. A stream repeats the same few."""
    headers, at = {}, 0
    while at < len(data):
        name = data[at + 1 : (at := at + 1 + data[at])].decode()
        kind, at = data[at], at + 1
        if (size := _FIXED_SIZES.get(kind)) is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
        if kind == _STRING:
            headers[name] = data[at : at + size].decode()
        at += size
    return headers
