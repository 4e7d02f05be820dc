"""Answers in the Messages format."""

from ..._http.failures import error_from_body
from ..._vocabulary.deltas import Finish, TextEnd, ThinkingEnd
from ..._vocabulary.events import PartialThinking
from ..._vocabulary.json import dumps, loads
from ..._vocabulary.messages import Citation, ProviderPart
from ..._vocabulary.requests import FinishReason, Usage
from .._decoder import EventStreamDecoder, citation, string
from .._encoding import Json, without_none
from .encoder import CONTAINER

_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "paused",
    "schema_enforcement_failed": "interrupted",
}


class _Block:
    """A content block that is still open."""

    __slots__ = ("citations", "fields", "kind", "pieces")

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.kind: str = fields["type"]
        self.pieces: list[str] = []
        self.citations: list[Json] = list(fields.get("citations") or ())


class MessagesDecoder(EventStreamDecoder):
    protocol = "anthropic"

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int, _Block] = {}
        self._usage: Json = {}
        self._container = ""

    def event(self, name: bytes, data: bytes) -> None:
        if data.strip() != b"[DONE]":
            self._event(self.read_object(data))

    def whole(self, body: bytes) -> None:
        message = self.read_object(body)
        if message.get("error"):
            raise error_from_body(message)
        self.answered_by(message.get("model"), message.get("id"))
        for index, block in enumerate(message["content"] or ()):
            self._start(index, block)
            self._stop(index)
        self._outcome(message, message.get("usage"))

    def _event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._delta(event)
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "content_block_stop":
                self._stop(event["index"])
            case "message_start":
                self.answered = True
                message = event["message"]
                self.answered_by(message.get("model"), message.get("id"))
                self._outcome({CONTAINER: message.get(CONTAINER)}, message.get("usage"))
                # Code that goes on after a tool's result has its next call here, whole.
                for index, block in enumerate(message.get("content") or ()):
                    self._start(-1 - index, block)
                    self._stop(-1 - index)
            case "message_delta":
                self._outcome(event["delta"], event.get("usage"))
            case "message_stop":
                self.ended = True
            case kind if kind == "error" or event.get("error"):
                raise error_from_body(event)
            case kind if kind != "ping":
                self.raw(event)

    def _start(self, index: int, fields: Json) -> None:
        self.complete_bare_call()
        block = self._blocks[index] = _Block(fields)
        if block.kind == "text" and fields.get("text"):
            self.out.append(string(fields["text"]))
        elif block.kind == "thinking" and fields.get("thinking"):
            self.out.append(PartialThinking(string(fields["thinking"])))
        elif block.kind == "tool_use":
            arguments = dumps(fields["input"]).decode() if fields.get("input") else ""
            extra = without_none({key: fields.get(key) for key in ("caller", "toolset_name")})
            if extra.get("caller") == {"type": "direct"}:
                del extra["caller"]
            self.add_to_call(index, arguments, fields.get("id"), fields["name"], extra)

    def _delta(self, event: Json) -> None:
        index, delta = event["index"], event["delta"]
        match delta["type"]:
            case "text_delta":
                self.out.append(string(delta["text"]))
            case "thinking_delta":
                self.out.append(PartialThinking(string(delta["thinking"])))
            case "input_json_delta":
                block = self._blocks[index]
                block.pieces.append(piece := string(delta["partial_json"]))
                if piece and block.kind == "tool_use":
                    self.add_to_call(index, piece)
            case "signature_delta":
                self._blocks[index].pieces.append(delta["signature"])
            case "citations_delta":
                self._blocks[index].citations.append(delta["citation"])
            case "compaction_delta":
                self._blocks[index].fields.update(without_none({**delta, "type": None}))
            case _:
                self.raw(event)

    def _stop(self, index: int) -> None:
        if (block := self._blocks.pop(index, None)) is None:
            return
        fields, joined = block.fields, "".join(block.pieces)
        if block.kind == "text":
            # Those of documents are by position, which a memory window would falsify.
            wanted_back = [cited for cited in block.citations if "encrypted_index" in cited]
            extra = {"citations": wanted_back} if wanted_back else None
            self.out.append(TextEnd(tuple(map(_citation, block.citations)), extra))
        elif block.kind == "thinking":
            self.out.append(ThinkingEnd(joined or string(fields.get("signature")) or None))
        elif block.kind == "redacted_thinking":
            self.out.append(ThinkingEnd(extra={"data": fields["data"]}))
        elif block.kind == "tool_use":
            self.bare_call = None if self.has_arguments(index) else index
        else:
            try:
                whole = {**fields, "input": loads(joined)} if joined else fields
            except ValueError:  # The token limit cut it off.
                self.raw({**fields, "input": joined})
            else:
                self.out.append(ProviderPart(whole))
                self.raw(whole)

    def _outcome(self, fields: Json, usage: Json | None) -> None:
        if usage:
            self._usage.update(without_none(usage))
            self.out.append(_usage(self._usage))
        if container := fields.get(CONTAINER):
            self._container = string(container["id"])
            self.raw({CONTAINER: container})
        if reason := fields.get("stop_reason"):
            why = (fields.get("stop_details") or {}).get("explanation") or ""
            self.finish = Finish(_REASONS.get(reason), reason, why if reason == "refusal" else "")

    def flush(self) -> None:
        if self._container:
            self.out.append(ProviderPart({"type": CONTAINER, "id": self._container}))


def _citation(cited: Json) -> Citation:
    title = cited.get("title") or cited.get("document_title")
    return citation(cited.get("url") or cited.get("source"), title, cited.get("cited_text"))


def _usage(usage: Json) -> Usage:
    read = int(usage.get("cache_read_input_tokens", 0))
    written = int(usage.get("cache_creation_input_tokens", 0))
    return Usage(
        int(usage.get("input_tokens", 0)) + read + written,
        int(usage.get("output_tokens", 0)),
        read,
        written,
        int(usage.get("output_tokens_details", {}).get("thinking_tokens") or 0),
    )
