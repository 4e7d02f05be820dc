"""MCP's stdio framing, with a cap on a message. The SDK's own readers have none."""

from collections.abc import Iterator
from io import BytesIO

# The SDK's limit on an event over HTTP, 1 MiB, is less than a screenshot.
MAX_MESSAGE_BYTES = 64 * 1024 * 1024


class TooLarge(Exception):
    def __init__(self) -> None:
        super().__init__(f"a message was larger than {MAX_MESSAGE_BYTES:,} bytes")


class Exited(Exception):
    """The server has closed its output."""


class Lines:
    """It does no I/O: bytes go in, and whole lines come out."""

    def __init__(self) -> None:
        self._line: BytesIO | None = BytesIO()  # `None` while one is being dropped.

    def feed(self, data: bytes | bytearray) -> Iterator[bytes | TooLarge]:
        """A line that passes the cap is reported at once, and the rest of it is dropped."""
        for piece in BytesIO(data):
            if self._line is not None:
                self._line.write(piece)
                if self._line.tell() > MAX_MESSAGE_BYTES:
                    self._line = None
                    yield TooLarge()
            if piece.endswith(b"\n"):
                whole, self._line = self._line, BytesIO()
                if whole is not None and not (line := whole.getvalue()).isspace():
                    yield line
