"""The decoding of one attempt's reply, with no I/O."""

from collections.abc import Mapping

from .._http.failures import not_the_protocol
from .._http.reply import MAX_BODY_BYTES
from .._http.service import SHAPE_ERRORS
from .._models.output_modes import AnswerToolAsText
from .._models.think_tags import ThinkTags
from .._vocabulary.deltas import Delta
from .._vocabulary.errors import ContextLengthError, ModelError
from .._vocabulary.requests import Usage
from ._decoder import Decoder
from ._wire_tools import with_real_names

MAX_STREAM_BYTES = 256 * 1024 * 1024
_START_BYTES = 256
_SMALLEST_CONTEXT = 256  # A shorter prompt is never cut, whatever count a mock gives.


class Answer:
    """Bytes in, and deltas out as the caller is to see them. It is `over` at its `Finish`."""

    __slots__ = (
        "_as_text",
        "_held",
        "_names",
        "_size",
        "_start",
        "_tags",
        "_words",
        "decoder",
        "over",
    )

    def __init__(
        self,
        decoder: Decoder,
        *,
        real_names: Mapping[str, str],
        by_tool: bool,
        think_tags: bool,
        labelled_json: bool,
        prompt_words: int,
    ) -> None:
        self._words = prompt_words if prompt_words > _SMALLEST_CONTEXT else 0
        self.decoder = decoder
        self.over = False
        self._names = real_names
        self._as_text = AnswerToolAsText() if by_tool else None
        self._tags = ThinkTags() if think_tags else None
        self._held: list[bytes] | None = [] if labelled_json else None
        self._size = 0
        self._start = b""

    def feed(self, data: bytes) -> None:
        """Take the next bytes of the reply to a stream's request, and `b""` at its end."""
        if self._size < _START_BYTES:
            self._start += data[:_START_BYTES]
            # Some servers answer a stream's request in one piece, and some mislabel a stream.
            if self._start.lstrip()[:1] not in b"{[":
                self._held = None
        self._size += len(data)
        limit = MAX_STREAM_BYTES if self._held is None else MAX_BODY_BYTES
        if self._size > limit:
            raise ModelError(f"the stream passes {limit} bytes", status=200)
        if not data and self._start.lstrip().startswith(b"<"):
            raise not_the_protocol(self._start)
        try:
            if self._held is None:
                self.decoder.feed(data)
                if self._words:
                    self._check_prompt_was_read()
                if not data or self.decoder.ended:
                    self._close()
            elif data:
                self._held.append(data)
            else:
                self.whole(data := b"".join(self._held))
        except SHAPE_ERRORS as error:
            raise not_the_protocol(data, error) from None

    def whole(self, body: bytes) -> None:
        self.decoder.whole(body)
        if self._words:
            self._check_prompt_was_read()
        self.decoder.started = self.decoder.answered = self.decoder.ended = True
        self._close()

    def _check_prompt_was_read(self) -> None:
        """A word is at least one token, so fewer tokens show that some were dropped."""
        for delta in self.decoder.out:
            if type(delta) is Usage and 0 < delta.input_tokens < self._words:
                raise ContextLengthError(
                    f"the server read only {delta.input_tokens} tokens of a prompt of "
                    f"{self._words} words; raise its context length (OLLAMA_CONTEXT_LENGTH)",
                    status=200,
                )

    def _close(self) -> None:
        self.decoder.close()
        self.over = True

    def take(self) -> list[Delta]:
        """The deltas that have come since the last time."""
        deltas = self.decoder.take() if self.decoder.started else []
        if self._tags is not None:
            deltas = self._tags(deltas)
            self._tags = None if self._tags.is_done else self._tags
        if self._names:
            deltas = with_real_names(deltas, self._names)
        return deltas if self._as_text is None else self._as_text(deltas, last=self.over)
