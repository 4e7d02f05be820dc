"""The base of every provider's decoder: bytes in, deltas out, with no I/O."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from attrs import evolve

from .._http.sse import SSEDecoder
from .._vocabulary.deltas import Delta, Finish, Origin, ToolCallDelta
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

    #: The `provider` of its raw events.
    protocol = ""

    def __init__(self) -> None:
        self.out: list[Delta] = []
        self.finish: Finish | None = None
        self.started = self.answered = self.ended = False
        self.last_unknown: object = None
        self.bare_call: int | None = None  # The index of a call that ended with no arguments.
        self._origin = Origin("")
        self._with_arguments: set[int] = set()
        self._with_placeholder: set[int] = set()
        self._held: dict[object, str] | None = None

    @abstractmethod
    def feed(self, data: bytes) -> None:
        """Take the next bytes of a streamed answer, split anywhere."""

    @abstractmethod
    def whole(self, body: bytes) -> None:
        """Take an answer that was not streamed."""

    def begin(self, origin: Origin) -> None:
        self._origin = origin
        self.out.append(origin)

    def answered_by(self, model: object, id: object) -> None:
        """Take the provider's own name of the model, and its id of the answer."""
        origin = self._origin
        model = model if model and type(model) is str else origin.model
        self.begin(Origin(origin.provider, model, origin.max_tokens, id if type(id) is str else ""))

    def raw(self, data: Any) -> None:
        """Pass on something that no delta stands for."""
        self.last_unknown = data
        self.out.append(RawEvent(self.protocol, data))

    def complete_bare_call(self) -> None:
        """Call it as the next block starts, which shows that no token limit cut that call off."""
        if self.bare_call is not None:
            self.out.append(ToolCallDelta(self.bare_call, "{}"))
            self._with_arguments.add(self.bare_call)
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
        for index in sorted(self._with_placeholder - self._with_arguments):
            self.out.append(ToolCallDelta(index, "{}"))
        self.out.append(self.finish or Finish())

    def add_to_call(
        self, index: int, arguments: object, id: object = "", name: object = "", extra: Any = None
    ) -> None:
        """More of a tool call. Some servers open with `{}`, and send the real arguments later.

        So that is held back until the answer ends, and no tool starts on it.
        """
        text = string(arguments)
        if index not in self._with_arguments and (bare := "".join(text.split())):
            if bare in ("{}", "null"):
                self._with_placeholder.add(index)
                text = ""
            else:
                self._with_arguments.add(index)
        self.out.append(ToolCallDelta(index, text, string(id), string(name), extra or None))

    def has_arguments(self, index: int) -> bool:
        return index in self._with_arguments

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

    def __init__(self) -> None:
        super().__init__()
        self._events = SSEDecoder()

    def feed(self, data: bytes) -> None:
        events = self._events.feed(data)
        self.started = self.started or bool(events)
        for name, event in events:
            self.event(name, event)
            if self.ended:
                return

    @abstractmethod
    def event(self, name: bytes, data: bytes) -> None:
        """Take one event. Its name is empty if the server gave none."""
