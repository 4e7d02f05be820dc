"""Answers in the Responses format, with the quirks of compatible servers."""

from ..._http.failures import error_from_body
from ..._vocabulary.deltas import Finish, TextEnd, ThinkingEnd
from ..._vocabulary.errors import IncompleteResponseError
from ..._vocabulary.events import PartialThinking
from ..._vocabulary.messages import ProviderPart
from ..._vocabulary.requests import FinishReason, Usage
from .._decoder import EventStreamDecoder, citation, string
from .._encoding import Json

_REASONS: dict[str, FinishReason | None] = {
    "completed": None,
    "max_output_tokens": "length",
    "max_tokens": "length",
    "content_filter": "content_filter",
}
_CALL_FIELDS = ("id", "namespace", "caller", "async")  # What goes back with a call.
_TEXT = "response.output_text.delta"
_THINKING = frozenset(
    f"response.{name}.delta" for name in ("reasoning_summary_text", "reasoning_text", "reasoning")
)
# These say nothing that the finished item does not.
_REDUNDANT = (
    "response.created",
    "response.queued",
    "response.in_progress",
    "response.content_part.",
    "response.output_text.",
    "response.reasoning",
    "response.refusal.",
    "response.function_call_arguments.",
    "keepalive",
    "ping",
)


class ResponsesDecoder(EventStreamDecoder):
    protocol = "openai-responses"

    def __init__(self) -> None:
        super().__init__()
        self._said = self._thought = self._saw_item = False
        self._refusal = ""
        self._positions: dict[object, int] = {}  # By item id, call id and output index.
        self._calls: list[tuple[Json, list[str]]] = []  # The extra and the arguments sent so far.

    def event(self, name: bytes, data: bytes) -> None:
        if data.strip() != b"[DONE]":
            self._event(self.read_object(data))

    def whole(self, body: bytes) -> None:
        response = self.read_object(body)
        if not response.get("error") and "output" not in response:
            raise ValueError("it has no output")
        self._end(response, "completed")

    def _event(self, event: Json) -> None:
        kind = event.get("type") or ""
        if kind == _TEXT:
            self._say(event["delta"])
        elif kind == "response.function_call_arguments.delta":
            position = self._position(event.get("item_id"), event.get("output_index"))
            self._arguments(len(self._calls) - 1 if position is None else position, event["delta"])
        elif kind in _THINKING:
            self._think(string(event["delta"]))
        elif kind == "response.output_item.added":
            if event["item"]["type"] == "function_call":
                self._start_call(event["item"], event.get("output_index"))
            elif event["item"]["type"] not in ("message", "reasoning"):
                self.raw(event)
        elif kind == "response.output_item.done":
            self._item(event["item"], event.get("output_index"))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._end(event["response"], kind.removeprefix("response."))
        elif kind in ("error", "response.error") or event.get("error"):
            raise error_from_body(event)
        elif not kind.startswith(_REDUNDANT):
            self.raw(event)

    def _say(self, text: str) -> None:
        self._said = True
        self.out.append(string(text))

    def _think(self, text: str) -> None:
        self._thought = True
        self.out.append(PartialThinking(text))

    def _item(self, item: Json, index: int | None) -> None:
        """Close an item, and supply whatever of it was not streamed."""
        self._saw_item = True
        if item["type"] == "message":
            self._message(item)
        elif item["type"] == "reasoning":
            if not self._thought:
                blocks = [*(item.get("summary") or ()), *(item.get("content") or ())]
                texts = dict.fromkeys([block.get("text") or "" for block in blocks])
                self._think("".join(texts))
            self._thought = False
            extra = {"summary": [], **_fields(item, "id", "summary", "content")}
            self.out.append(ThinkingEnd(string(item.get("encrypted_content")) or None, extra))
        elif item["type"] == "function_call":
            self._end_call(item, index)
        else:
            self.out.append(ProviderPart(item))
            self.raw(item)

    def _message(self, item: Json) -> None:
        streamed, citations = self._said, []
        for block in item.get("content") or ():
            if block["type"] == "refusal":
                self._refusal += block["refusal"]
            elif "text" not in block:
                self.raw(block)
            elif not streamed:
                self._say(block["text"])
            for note in block.get("annotations") or ():
                if note.get("type", "").endswith("citation"):
                    title = note.get("title") or note.get("filename")
                    citations.append(citation(note.get("url"), title))
                else:
                    self.raw(note)
        if self._said:
            self.out.append(TextEnd(tuple(citations), _fields(item, "id", "phase") or None))
        self._said = False

    def _position(self, *keys: object) -> int | None:
        """Servers change ids between events, and omit or repeat indexes."""
        for key in keys:
            if key in self._positions:
                return self._positions[key]
        return None

    def _start_call(self, item: Json, index: int | None) -> int:
        position, call_id = len(self._calls), item.get("call_id") or ""
        for key in (item.get("id"), call_id, index):
            if key not in (None, ""):
                self._positions[key] = position
        extra = _fields(item, *_CALL_FIELDS)
        self._calls.append((extra, []))
        self.add_to_call(position, "", call_id, item.get("name"), extra)
        return position

    def _arguments(self, position: int, piece: str) -> None:
        self.add_to_call(position, piece)
        if self.has_arguments(position):
            self._calls[position][1].append(string(piece))

    def _end_call(self, item: Json, index: int | None) -> None:
        position = self._position(item.get("call_id"), item.get("id"), index)
        if position is None:
            position = self._start_call(item, index)
        known, pieces = self._calls[position]
        sent, whole = "".join(pieces), item.get("arguments") or ""
        rest = whole[len(sent) :] if whole.startswith(sent) else ""
        extra = _fields(item, *_CALL_FIELDS)
        if rest or extra != known:
            pieces.append(rest)
            id, name = item.get("call_id") or "", item.get("name") or ""
            self.add_to_call(position, rest, id, name, extra)

    def _end(self, response: Json, status: str) -> None:
        if response.get("error"):
            raise error_from_body(response["error"])
        status = response.get("status") or status
        if status not in ("completed", "incomplete"):
            raise IncompleteResponseError(
                f"the response ended as {status!s:.80}", status=200, retryable=status == "failed"
            )
        if not self._saw_item:
            for index, item in enumerate(response.get("output") or ()):
                self._item(item, index)
        self.answered_by(response.get("model"), response.get("id"))
        if usage := response.get("usage"):
            self.out.append(_usage(usage))
        reason = (response.get("incomplete_details") or {}).get("reason") or status
        self.finish = Finish(_REASONS.get(reason, "interrupted"), reason, self._refusal)
        self.ended = True


def _fields(item: Json, *keys: str) -> Json:
    return {key: item[key] for key in keys if item.get(key)}


def _usage(usage: Json) -> Usage:
    given = usage.get("input_tokens_details") or {}
    made = usage.get("output_tokens_details") or {}
    return Usage(
        int(usage.get("input_tokens") or 0),
        int(usage.get("output_tokens") or 0),
        int(given.get("cached_tokens") or 0),
        int(given.get("cache_write_tokens") or 0),
        int(made.get("reasoning_tokens") or 0),
    )
