"""Answers in the Converse format."""

from base64 import b64decode, b64encode

from ..._http.failures import error_from_body
from ..._vocabulary.deltas import Finish, TextEnd, ThinkingEnd
from ..._vocabulary.errors import ModelError
from ..._vocabulary.events import PartialThinking
from ..._vocabulary.json import dumps, loads
from ..._vocabulary.messages import Citation, ProviderPart
from ..._vocabulary.requests import FinishReason, Usage
from .._decoder import Decoder, citation, string
from .._encoding import Json
from .frames import FrameDecoder, text_headers

_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "content_filter",
    "content_filtered": "content_filter",
    "refusal": "refusal",
    "malformed_model_output": "interrupted",
    "malformed_tool_use": "interrupted",
}
# The status that an exception has outside a stream. Any other is the server's fault.
_STATUSES = {
    "validationexception": 400,
    "accessdeniedexception": 403,
    "modeltimeoutexception": 408,
    "throttlingexception": 429,
}


class _Block:
    """A content block that is still open. Text and reasoning have no `start`."""

    __slots__ = ("citations", "pieces", "reasoning", "results", "start")

    def __init__(self, start: Json) -> None:
        self.start = start
        self.pieces: list[str] = []
        self.results: list[Json] = []
        self.citations: list[Citation] = []
        self.reasoning: dict[str, list[str]] | None = None

    @property
    def is_our_call(self) -> bool:
        return "toolUse" in self.start and self.start["toolUse"].get("type") != "server_tool_use"


class ConverseDecoder(Decoder):
    protocol = "bedrock"

    def __init__(self) -> None:
        super().__init__()
        self._frames = FrameDecoder()
        self._blocks: dict[int, _Block] = {}

    def feed(self, data: bytes) -> None:
        for headers, payload in self._frames.feed(data):
            self.started = True
            self._message(headers, payload)

    def _message(self, raw_headers: bytes, payload: bytes) -> None:
        headers = text_headers(raw_headers)
        if headers.get(":message-type", "event") != "event":
            raise _error(headers, payload)
        kind, event = headers.get(":event-type"), self.read_object(payload or b"{}")
        index = event.get("contentBlockIndex", 0)
        match kind:
            case "contentBlockDelta":
                self._delta(index, event["delta"])
            case "contentBlockStart":
                self._start(index, event.get("start") or {})
            case "contentBlockStop":
                self._stop(index)
            case "messageStop" | "metadata":
                self._outcome(event)
                self.ended = self.finish is not None and "usage" in event
            case _ if kind != "messageStart":
                self.raw({kind: event})

    def whole(self, body: bytes) -> None:
        response = self.read_object(body)
        for index, block in enumerate(response["output"]["message"]["content"]):
            for delta in self._as_stream(index, block):
                self._delta(index, delta)
            self._stop(index)
        self._outcome(response)

    def _as_stream(self, index: int, block: Json) -> list[Json]:
        """Start a whole block, and give the deltas that would have made it."""
        if call := block.get("toolUse"):
            self._start(index, block)
            return [{"toolUse": {"input": dumps(call.get("input") or {}).decode()}}]
        if cited := block.get("citationsContent"):
            return [
                *cited.get("content", ()),
                *({"citation": c} for c in cited.get("citations", ())),
            ]
        if reasoning := block.get("reasoningContent"):
            return [{"reasoningContent": reasoning.get("reasoningText") or reasoning}]
        if "text" in block:
            return [block]
        self._start(index, block)
        return []

    def _start(self, index: int, start: Json) -> None:
        self.complete_bare_call()
        block = self._blocks[index] = _Block(start)
        if block.is_our_call:
            call = start["toolUse"]
            self.add_to_call(index, "", call["toolUseId"], call["name"])

    def _delta(self, index: int, delta: Json) -> None:
        block = self._blocks.get(index) or self._blocks.setdefault(index, _Block({}))
        if "text" in delta:
            self.out.append(string(delta["text"]))
        elif "toolUse" in delta:
            block.pieces.append(piece := delta["toolUse"].get("input") or "")
            if piece and block.is_our_call:
                self.add_to_call(index, piece)
        elif reasoning := delta.get("reasoningContent"):
            block.reasoning = block.reasoning or {"signature": [], "redactedContent": []}
            if reasoning.get("text"):
                self.out.append(PartialThinking(string(reasoning["text"])))
            for key in reasoning.keys() & block.reasoning.keys():
                block.reasoning[key].append(reasoning[key] or "")
        elif "citation" in delta:
            block.citations.append(_citation(delta["citation"]))
        elif "toolResult" in delta:
            block.results += delta["toolResult"]
        else:
            self.raw(delta)

    def _stop(self, index: int) -> None:
        block = self._blocks.pop(index, None) or _Block({})
        if block.reasoning is not None:
            hidden = b"".join(map(b64decode, block.reasoning["redactedContent"]))
            extra = {"redactedContent": b64encode(hidden).decode()} if hidden else None
            self.out.append(ThinkingEnd("".join(block.reasoning["signature"]) or None, extra))
        elif not block.start:
            self.out.append(TextEnd(tuple(block.citations)))
        elif block.is_our_call:
            self.bare_call = None if self.has_arguments(index) else index
        else:
            self._provider_block(block)

    def _provider_block(self, block: _Block) -> None:
        whole = block.start
        if call := whole.get("toolUse"):
            call["name"] = string(call["name"])
            try:
                call["input"] = loads("".join(block.pieces) or "{}")
            except ValueError:  # The token limit cut it off.
                return self.raw(whole)
        elif result := whole.get("toolResult"):
            result.setdefault("content", block.results)
        if whole.keys() & {"toolUse", "toolResult"}:
            self.out.append(ProviderPart(whole))
        return self.raw(whole)

    def _outcome(self, fields: Json) -> None:
        if reason := fields.get("stopReason"):
            self.finish = Finish(_REASONS.get(reason), reason)
        if usage := fields.get("usage"):
            given, made, read, written = (
                int(usage.get(f"{kind}Tokens") or 0)
                for kind in ("input", "output", "cacheReadInput", "cacheWriteInput")
            )
            self.out.append(Usage(given + read + written, made, read, written))
        for key in ("trace", "additionalModelResponseFields"):
            if fields.get(key):
                self.raw({key: fields[key]})


def _citation(cited: Json) -> Citation:
    url = cited.get("location", {}).get("web", {}).get("url") or cited.get("source")
    quote = "".join([source.get("text", "") for source in cited.get("sourceContent") or ()])
    return citation(url, cited.get("title"), quote or None)


def _error(headers: dict[str, str], payload: bytes) -> ModelError:
    code = headers.get(":exception-type") or headers.get(":error-code") or ""
    try:
        body = loads(payload)
    except ValueError:
        body = headers.get(":error-message") or payload.decode("utf-8", "replace") or code
    error = error_from_body(body, like=_STATUSES.get(code.lower(), 500))
    error.code = code
    return error
