"""Server-sent events, by the WHATWG standard: bytes in, each event's data out."""

from .._vocabulary.errors import ModelError

MAX_EVENT_BYTES = 32 * 1024 * 1024
_CR, _LF = b"\r\n"  # An integer is found several times sooner than bytes are.


class NamedEvent(bytes):
    """The data of an event whose type is not the default."""

    name: bytes


class SSEDecoder:
    """Events with no data are skipped, and so is one that the stream's end cuts off.

    With `names=False`, an event that has a name may come without it.
    """

    __slots__ = ("_after_cr", "_names", "_pending", "_started")

    def __init__(self, *, names: bool = True) -> None:
        self._names = names
        self._pending = bytearray()
        self._after_cr = self._started = False

    def feed(self, data: bytes) -> list[bytes]:
        if self._after_cr or _CR in data:
            data = self._to_line_feeds(data)
        pending = self._pending
        if pending or not data.endswith(b"\n\n"):
            searched = max(len(pending) - 1, 0)
            pending += data
            end = pending.rfind(b"\n\n", searched)
            if end < 0:
                if len(pending) > MAX_EVENT_BYTES:
                    raise ModelError(f"an event passes {MAX_EVENT_BYTES} bytes", status=200)
                return []
            data = bytes(pending[: end + 2])
            del pending[: end + 2]
        if not self._started:
            self._started = True
            data = data.removeprefix(b"\xef\xbb\xbf")
        if data.startswith(b"data: "):
            # The usual case, with no work in Python for each event: one data line apiece.
            events = data[6:-2].split(b"\n\ndata: ")
            if all(events) and _LF not in b"".join(events):
                return events
        elif not self._names and data.startswith(b"event: "):
            events = [it.partition(b"\ndata: ")[2] for it in data[:-2].split(b"\n\nevent: ")]
            if data.count(b"\n") == 3 * len(events) and all(events):
                return events
        return [event for block in data.split(b"\n\n") if (event := _parse_event(block))]

    def _to_line_feeds(self, data: bytes) -> bytes:
        if not data:
            return data
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _parse_event(block: bytes) -> bytes | None:
    name, lines = b"", []
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
    if not any(lines):
        return None
    data = b"\n".join(lines)
    if name in (b"", b"message"):
        return data
    event = NamedEvent(data)
    event.name = name
    return event
