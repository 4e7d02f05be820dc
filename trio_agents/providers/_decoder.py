"""The base of every provider's decoder: bytes in, deltas out, with no I/O."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from attrs import evolve

from .._http.sse import SSEDecoder
from .._vocabulary.deltas import Delta, Finish, ToolCallDelta
from .._vocabulary.errors import IncompleteResponseError
from .._vocabulary.events import PartialThinking, RawEvent
from .._vocabulary.json import dumps, loads, mend_surrogates
from .._vocabulary.messages import Citation

_decode_object = msgspec.json.Decoder(dict).decode


def string(value: object) -> str:
    """A field that must be a string, if it is there."""
    if value is not None and type(value) is not str:
        raise TypeError(f"a string is expected, not {type(value).__name__}")
    return value or ""


def citation(url: object, title: object, quote: object = None) -> Citation:
    return Citation(string(url) or None, string(title) or None, string(quote) or None)


class Decoder(ABC):
    """Decodes one answer. Deltas are appended to `out`, so those before an error are kept.

    A subclass sets `started` at the first event, `finish` at a finish reason, and `ended` at
    the end marker. That marker is enough only if it has set `answered`.
    It raises `ModelError` for an error that the provider reports. Any of `SHAPE_ERRORS`
    is taken to mean that the reply is not the protocol.
    """

    protocol: str

    def __init__(self) -> None:
        self.out: list[Delta] = []
        self.finish: Finish | None = None
        self.started = self.answered = self.ended = False
        self.last_unknown: object = None
        self.bare_call: int | None = None  # The index of a call that ended with no arguments.
        self._held: dict[object, str] | None = None

    @abstractmethod
    def feed(self, data: bytes) -> None:
        """Take the next bytes of a streamed answer, split anywhere."""

    @abstractmethod
    def whole(self, body: bytes) -> None:
        """Take an answer that was not streamed."""

    def raw(self, data: Any) -> None:
        """Pass on something that no delta stands for."""
        self.last_unknown = data
        self.out.append(RawEvent(self.protocol, data))

    def complete_bare_call(self) -> None:
        """Call it as the next block starts, which shows that no token limit cut that call off."""
        if self.bare_call is not None:
            self.out.append(ToolCallDelta(self.bare_call, "{}"))
            self.bare_call = None

    def flush(self) -> None:  # noqa: B027
        """Append what was held back for the end of the answer."""

    def close(self) -> None:
        """Append the last deltas and the one `Finish`, or raise if the answer was cut off."""
        if self.finish is None and not self.ended:
            raise IncompleteResponseError(
                "the stream ended with neither a finish reason nor its end marker",
                status=200,
                retryable=True,
            )
        if self.finish is None and not self.answered:
            said = (
                "" if self.last_unknown is None else f", after {dumps(self.last_unknown)[:2000]!r}"
            )
            raise IncompleteResponseError(
                f"the stream ended with no answer{said}", status=200, retryable=True
            )
        self.ended = True
        self.flush()
        self.out.append(self.finish or Finish())

    def add_to_call(
        self, index: int, arguments: object, id: object = "", name: object = "", extra: Any = None
    ) -> None:
        self.out.append(
            ToolCallDelta(index, string(arguments), string(id), string(name), extra or None)
        )

    def read_object(self, data: bytes) -> dict[str, Any]:
        fields: dict[str, Any]
        try:
            fields = _decode_object(data)
        except (msgspec.DecodeError, UnicodeError):
            fields = self.parse(data, dict)
        return fields

    def parse(self, data: bytes, shape: Any) -> Any:
        """The slow way to read JSON that msgspec refused. Half surrogate pairs are mended later."""
        value = loads(data)
        if self._held is None:
            self._held = {}
        return msgspec.convert(value, shape)

    def take(self) -> list[Delta]:
        deltas = self.out[:]
        self.out.clear()
        return deltas if self._held is None else self._mend(deltas, self._held)

    def _mend(self, deltas: list[Delta], held: dict[object, str]) -> list[Delta]:
        """Rejoin a character that was split between two deltas as UTF-16."""

        def mend(channel: object, text: str) -> str:
            text = held.pop(channel, "") + text
            if "\ud800" <= text[-1:] <= "\udbff":
                text, held[channel] = text[:-1], text[-1]
            return mend_surrogates(text)

        mended: list[Delta] = []
        for delta in deltas:
            if isinstance(delta, str):
                delta = mend(str, delta)
            elif isinstance(delta, PartialThinking):
                delta = PartialThinking(mend(PartialThinking, delta.text))
            elif isinstance(delta, ToolCallDelta):
                delta = evolve(delta, arguments=mend(delta.index, delta.arguments))
            elif isinstance(delta, Finish):
                delta = evolve(delta, refusal=mend_surrogates(delta.refusal))
                if str in held:
                    mended.append(mend_surrogates(held.pop(str)))
            mended.append(delta)
        return mended


class EventStreamDecoder(Decoder):
    """A decoder of server-sent events."""

    reads_event_names = True

    def __init__(self) -> None:
        super().__init__()
        self._events = SSEDecoder(names=self.reads_event_names)

    def feed(self, data: bytes) -> None:
        if events := self._events.feed(data):
            self.started = True
            self.decode_events(events)

    @abstractmethod
    def decode_events(self, events: list[bytes]) -> None:
        """Take the data of all the events of one network read."""
