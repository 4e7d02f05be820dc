"""Answers in Gemini's generateContent format."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from ..._http.failures import error_from_body
from ..._vocabulary.deltas import Finish, TextEnd, ThinkingEnd, ToolCallDelta
from ..._vocabulary.errors import AuthenticationError, ModelError
from ..._vocabulary.events import PartialThinking
from ..._vocabulary.json import dumps, loads
from ..._vocabulary.messages import Citation, ProviderPart
from ..._vocabulary.requests import FinishReason, Usage
from .._decoder import EventStreamDecoder, citation, string
from .._encoding import Json, without_none
from .encoder import SIGNATURE

_FILTERS = (
    "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR ESCALATION "
    "IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION"
)
# Any other reason, such as MALFORMED_FUNCTION_CALL, means that the answer broke off.
_REASONS: dict[str, FinishReason | None] = {
    "STOP": None,
    "MAX_TOKENS": "length",
    **dict.fromkeys(_FILTERS.split(), "content_filter"),
}
_TAIL_BYTES = 8192
_BARE_JSON = re.compile(rb"^\{", re.MULTILINE)


class _Content(msgspec.Struct, gc=False):
    parts: list[Json] | None = None


class _Candidate(msgspec.Struct, gc=False, rename="camel"):
    content: _Content | None = None
    index: int = 0
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: Json | None = None
    citation_metadata: Json | None = None
    url_context_metadata: Json | None = None


class _Response(msgspec.Struct, gc=False, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: Json | None = None
    prompt_feedback: Json | None = None
    model_version: Any = None
    response_id: Any = None
    error: Any = None


_decode = msgspec.json.Decoder(_Response).decode


class GeminiDecoder(EventStreamDecoder):
    protocol = "gemini"

    def __init__(self) -> None:
        super().__init__()
        self._usage: Json = {}
        self._calls = 0
        self._is_named = False
        self._text_extra: Json | None = None
        self._citations: dict[Citation, None] = {}
        self._tail = b""

    def feed(self, data: bytes) -> None:
        self._tail = self._tail[-_TAIL_BYTES:] + data[-_TAIL_BYTES:]
        super().feed(data)

    def event(self, name: bytes, data: bytes) -> None:
        if data != b"[DONE]":
            self._response(self._read(data))

    def whole(self, body: bytes) -> None:
        # A proxy that drops `alt=sse` gets the whole stream as one array.
        is_array = body.lstrip().startswith(b"[")
        responses = self.parse(body, list[_Response]) if is_array else [self._read(body)]
        for response in responses:
            self._response(response)
        if self.finish is None and (is_array or not responses[0].candidates):
            raise ValueError("it has no finish reason")

    def _read(self, data: bytes) -> _Response:
        try:
            response: _Response = _decode(data)
        except (msgspec.DecodeError, UnicodeError):
            response = self.parse(data, _Response)
        if not (response.candidates or response.usage_metadata) and response == _Response():
            self.raw(loads(data))
        return response

    def _response(self, response: _Response) -> None:
        if response.error:
            raise with_details(error_from_body(response.error), response.error)
        if not self._is_named and (response.model_version or response.response_id):
            self._is_named = True
            self.answered_by(response.model_version, response.response_id)
        if response.usage_metadata:
            self._usage.update(response.usage_metadata)
        if response.prompt_feedback and (reason := response.prompt_feedback.get("blockReason")):
            self.finish = Finish("content_filter", reason)
        for candidate in response.candidates or ():
            if not candidate.index:
                self._candidate(candidate)
                break

    def _candidate(self, candidate: _Candidate) -> None:
        for part in (candidate.content and candidate.content.parts) or ():
            text = part.get("text")
            if type(text) is str and len(part) == 1 and self._text_extra is None:
                if text:
                    self.out.append(text)
            elif part:
                self._part(part)
        if grounding := candidate.grounding_metadata:
            for chunk in grounding.get("groundingChunks") or ():
                for source in chunk.values():
                    cited = citation(source.get("uri"), source.get("title"), source.get("text"))
                    self._citations[cited] = None
            self.raw({"groundingMetadata": grounding})
        if recited := candidate.citation_metadata:
            for source in recited.get("citationSources") or recited.get("citations") or ():
                self._citations[Citation(source.get("uri"), source.get("title"))] = None
        if candidate.url_context_metadata:
            self.raw({"urlContextMetadata": candidate.url_context_metadata})
        if (reason := candidate.finish_reason) and reason != "FINISH_REASON_UNSPECIFIED":
            self.finish = Finish(_REASONS.get(reason, "interrupted"), reason)
            if candidate.finish_message and reason != "STOP":
                self.raw({"finishMessage": candidate.finish_message})

    def _part(self, part: Json) -> None:
        if self._text_extra is not None:  # Signed text may not be joined to what follows.
            self.out.append(TextEnd(extra=self._text_extra))
            self._text_extra = None
        signature = string(part.get(SIGNATURE)) or None
        if call := part.get("functionCall"):
            id, arguments = call.get("id"), dumps(call.get("args") or {}).decode()
            extra = without_none({"id": id, SIGNATURE: signature}) or None
            # A call comes whole, so even `{}` is its arguments.
            name = string(call["name"])
            self.out.append(ToolCallDelta(self._calls, arguments, string(id), name, extra))
            self._calls += 1
        elif "text" not in part and part.keys() - {"thought", SIGNATURE}:
            self.out.append(ProviderPart(part))
            self.raw(part)
        elif part.get("thought"):
            self.out.append(PartialThinking(string(part.get("text", ""))))
            if signature:
                self.out.append(ThinkingEnd(signature))
        else:
            if part.get("text"):
                self.out.append(string(part["text"]))
            self._text_extra = {SIGNATURE: signature} if signature else None

    def close(self) -> None:
        # An error in mid-stream may come as bare JSON, outside any event.
        if self.finish is None and (found := _BARE_JSON.search(self._tail)):
            with suppress(ValueError):
                if (response := _decode(self._tail[found.start() :])).error:
                    self._response(response)
        super().close()

    def flush(self) -> None:
        if self._citations or self._text_extra:
            self.out.append(TextEnd(tuple(self._citations), self._text_extra))
        prompt, searched, answer, cached, thoughts = (
            int(self._usage.get(f"{kind}TokenCount") or 0)
            for kind in ("prompt", "toolUsePrompt", "candidates", "cachedContent", "thoughts")
        )
        self.out.append(Usage(prompt + searched, answer + thoughts, cached, 0, thoughts))


def with_details(error: ModelError, body: Any) -> ModelError:
    """Google tells of a retry delay, and of a bad key, only in the body."""
    for detail in (isinstance(body, dict) and body.get("details")) or ():
        if delay := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)s", detail.get("retryDelay", "")):
            error.retry_after = float(delay[1])
        if detail.get("reason") == "API_KEY_INVALID":
            return AuthenticationError(error.message, status=error.status, code=detail["reason"])
    return error
