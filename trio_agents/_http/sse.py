"""Server-sent events, by the WHATWG standard: bytes in, events out."""

from io import BytesIO

from .._vocabulary.errors import ModelError

MAX_EVENT_BYTES = 32 * 1024 * 1024
_CR, _LF, _SPACE = b"\r\n "


class SSEDecoder:
    """Events with no data are skipped, and so is one that the stream's end cuts off."""

    __slots__ = ("_after_cr", "_data", "_line", "_name", "_size", "_started")

    def __init__(self) -> None:
        self._line: list[bytes] = []  # The pieces of a line that has not ended.
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = self._started = False

    def feed(self, data: bytes) -> list[tuple[bytes, bytes]]:
        """The name and the data of each event that is now whole. The default name is empty."""
        events = []
        name, values = self._name, self._data
        for line in self._lines(data):
            if line == b"\n":
                if any(values):
                    events.append((name, b"\n".join(values)))
                name, values = b"", []
            elif line[:5] == b"data:":
                values.append(line[6 if line[5] == _SPACE else 5 : -1])
            elif line[:6] == b"event:":
                name = line[6:-1].removeprefix(b" ")
            elif line == b"data\n":
                values.append(b"")
        self._name, self._data = name, values
        self._size = 0 if events or not (values or self._line) else self._size + len(data)
        if self._size > MAX_EVENT_BYTES:
            raise ModelError(f"an event passes {MAX_EVENT_BYTES} bytes", status=200)
        return events

    def _lines(self, data: bytes) -> list[bytes]:
        """The lines that have now ended, each with an LF in place of its CR, LF or both."""
        if not data:
            return []
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        if _CR in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = BytesIO(data).readlines()
        rest = lines.pop() if lines and data[-1] != _LF else None
        if lines and (self._line or not self._started):
            lines[0] = b"".join([*self._line, lines[0]])
            if not self._started:
                lines[0] = lines[0].removeprefix(b"\xef\xbb\xbf")
            self._line, self._started = [], True
        if rest:
            self._line.append(rest)
        return lines
