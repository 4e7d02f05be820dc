"""Answers in the Chat Completions format, with the quirks of compatible servers."""

from typing import Any

import msgspec

from ..._http.failures import error_from_body
from ..._http.service import SHAPE_ERRORS
from ..._vocabulary.deltas import Finish, TextEnd, ThinkingEnd
from ..._vocabulary.errors import IncompleteResponseError
from ..._vocabulary.events import PartialThinking
from ..._vocabulary.json import dumps, loads
from ..._vocabulary.messages import Citation, ProviderPart
from ..._vocabulary.requests import FinishReason, Usage
from .._decoder import EventStreamDecoder

_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
    "sensitive": "content_filter",
    "refusal": "refusal",
}
_FAILED_REASONS = ("error", "abort", "network_error", "insufficient_system_resource")
_REFUSED_CALL = "tool_use_failed"


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Message(msgspec.Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    role: str | None = None
    tool_calls: list[_Call] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    refusal: str | None = None
    annotations: list[dict[str, Any]] | None = None
    extra_content: Any = None
    executed_tools: Any = None
    images: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


class _Completion(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    x_groq: dict[str, Any] | None = None
    citations: list[Any] | None = None
    error: Any = None


class _Head(msgspec.Struct, gc=False):
    """What every event repeats, and so is read from the first."""

    id: Any = None
    model: Any = None


_NO_MESSAGE = _Message()
_decode_head = msgspec.json.Decoder(_Head).decode
_decode = msgspec.json.Decoder(_Completion).decode


class ChatDecoder(EventStreamDecoder):
    protocol = "openai-chat"

    def __init__(self, *, counts_reasoning_apart: bool = False) -> None:
        super().__init__()
        self._counts_reasoning_apart = counts_reasoning_apart
        self._positions: dict[int | None, int] = {}
        self._calls: list[tuple[str, str]] = []  # The id and the name at each position.
        self._closed: set[int] = set()
        self._thinking_field: str | None = None
        self._details: list[dict[str, Any]] = []
        self._extra_content: Any = None
        self._refusal: list[str] = []
        self._citations: dict[str, Citation] = {}

    def event(self, name: bytes, data: bytes) -> None:
        if name and self._named_event(name, data):
            return
        try:
            completion = _decode(data)
        except (msgspec.DecodeError, UnicodeError):
            if (stripped := data.strip()) in (b"[DONE]", b""):
                self.ended = bool(stripped)
                return
            completion = self.parse(data, _Completion)
        if completion.error:
            return self._error(completion.error)
        for choice in completion.choices or ():
            if not choice.index:  # Any other is one of several answers, asked for with `n`.
                if not self.answered:
                    self._head(data)
                self._choice(choice, choice.delta or _NO_MESSAGE, True)
                break
        if completion.usage or completion.citations or completion.x_groq:
            self._totals(completion)
        elif completion.choices is None:
            self._unknown(loads(data))

    def whole(self, body: bytes) -> None:
        try:
            completion = _decode(body)
        except (msgspec.DecodeError, UnicodeError):
            completion = self.parse(body, _Completion)
        if completion.error:
            return self._error(completion.error)
        choice = completion.choices[0] if completion.choices else _Choice()
        if choice.message is None and not choice.error:
            raise ValueError("it has no message")
        self._head(body)
        self._choice(choice, choice.message or _NO_MESSAGE, False)
        self._totals(completion)

    def _head(self, data: bytes) -> None:
        try:
            head = _decode_head(data)
        except (msgspec.DecodeError, UnicodeError):
            head = self.parse(data, _Head)
        self.answered = True
        self.answered_by(head.model, head.id)

    def _named_event(self, name: bytes, event: bytes) -> bool:
        """Deal with an event that is no part of the answer, and say whether this was one."""
        if name == b"message":
            return False
        try:
            data = loads(event)
        except ValueError:
            data = event.decode("utf-8", "replace")
        if name == b"error":
            self._error(data)
        elif data == "[DONE]" or (isinstance(data, dict) and "choices" in data):
            return False
        elif name != b"ping":
            self._unknown(data)
        return True

    def _error(self, body: Any) -> None:
        """Raise it, unless it is a call that Groq refused: an agent can tell the model why."""
        if (call := _refused_call(body)) is None:
            raise error_from_body(body)
        self._end_thinking()
        self._tool_call(_Call(function=call), streamed=False)
        self.finish = Finish(None, _REFUSED_CALL)
        self.answered = self.ended = True

    def _unknown(self, data: Any) -> None:
        if isinstance(data, dict) and _is_error(data):
            raise error_from_body(data)
        self.raw(data)

    def _totals(self, completion: _Completion) -> None:
        for url in completion.citations or ():
            if isinstance(url, str):
                self._citations.setdefault(url, Citation(url))
        if usage := completion.usage or (completion.x_groq or {}).get("usage"):
            self.out.append(_usage(usage, self._counts_reasoning_apart))

    def _finish(self, reason: str) -> None:
        if reason in _FAILED_REASONS:
            raise IncompleteResponseError(
                f"the provider gave up in mid-answer: {reason}", status=200, retryable=True
            )
        # Some servers follow "length" with a last chunk that says "stop".
        if self.finish is None or self.finish.reason is None:
            self.finish = Finish(_REASONS.get(reason), reason)

    def _choice(self, choice: _Choice, message: _Message, streamed: bool) -> None:
        if choice.error:
            raise error_from_body(choice.error)
        if message.reasoning_content or message.reasoning or message.reasoning_details:
            self._reasoning(message)
        content = message.content
        if type(content) is str:
            # Beside a role or anything else, an empty string is filler and not a piece of text.
            if content or (streamed and not choice.finish_reason and message == _Message("")):
                if self._thinking_field:
                    self._end_thinking()
                self.out.append(content)
        elif isinstance(content, list):
            self._content_blocks(content)
        if message.tool_calls:
            self._end_thinking()
            for call in message.tool_calls:
                self._tool_call(call, streamed)
        if message.refusal:
            self._refusal.append(message.refusal)
        if message.annotations or message.extra_content or message.executed_tools or message.images:
            self._rare_fields(message)
        if choice.finish_reason:
            self._finish(choice.finish_reason)
        if choice.usage:
            self.out.append(_usage(choice.usage, self._counts_reasoning_apart))

    def _reasoning(self, message: _Message) -> None:
        details = message.reasoning_details or []
        self._details += details
        text = message.reasoning_content or message.reasoning
        if text and not details:
            self._thinking_field = "reasoning_content" if message.reasoning_content else "reasoning"
        # The details repeat the text, if there is one.
        if text := text or "".join([d.get("text") or d.get("summary") or "" for d in details]):
            self.out.append(PartialThinking(text))

    def _end_thinking(self) -> None:
        if self._thinking_field:
            self.out.append(ThinkingEnd(extra={"field": self._thinking_field}))
            self._thinking_field = None

    def _content_blocks(self, blocks: list[dict[str, Any]]) -> None:
        for block in blocks:
            if block.get("type") == "text":
                self.out.append("".join([block["text"]]))
            elif block.get("type") == "thinking":
                inner = block["thinking"]
                pieces = [inner] if isinstance(inner, str) else [p.get("text", "") for p in inner]
                self.out.append(PartialThinking("".join(pieces)))
            else:
                self._unknown(block)

    def _tool_call(self, call: _Call, streamed: bool) -> None:
        function = call.function or _Function()
        id, name, arguments = call.id or "", function.name or "", function.arguments or ""
        if not isinstance(arguments, str):
            arguments = dumps(arguments).decode()
        position = self._position(call.index, id, name, arguments) if streamed else None
        if position is None:
            position = len(self._calls)
            self._calls.append((id, name))
        elif id or name:
            known_id, known_name = self._calls[position]
            self._calls[position] = (known_id or id, known_name or name)
        self._positions[call.index] = self._positions[None] = position
        if arguments.rstrip().endswith("}"):
            self._closed.add(position)
        elif arguments:
            self._closed.discard(position)
        extra = {"extra_content": call.extra_content} if call.extra_content else None
        self.add_to_call(position, arguments, id, name, extra)

    def _position(self, index: int | None, id: str, name: str, arguments: str) -> int | None:
        """Which call a delta continues. Servers omit or reuse indexes, and repeat ids and names."""
        position = self._positions.get(index)
        if position is None or not (id or name):
            return position
        known_id, known_name = self._calls[position]
        if id and known_id and id != known_id:
            # With no name, it returns to an earlier call, or each delta gets a fresh id.
            earlier = (at for at, (other, _) in enumerate(self._calls) if other == id)
            return next(earlier, None if name else position)
        if name and known_name and name != known_name:
            return None
        restarts = arguments.lstrip().startswith("{") or (
            index is None and not id and not arguments
        )
        if not (name and position in self._closed and restarts):
            return position
        # So far it has only `{}`, which may have stood in for these arguments.
        follows = arguments.strip() != "{}" and (bool(id) or index is not None)
        return position if follows and not self.has_arguments(position) else None

    def _rare_fields(self, message: _Message) -> None:
        for annotation in message.annotations or ():
            if cited := annotation.get("url_citation"):
                url = cited["url"]
                self._citations[url] = Citation(url, cited.get("title"), cited.get("content"))
            else:
                self._unknown(annotation)
        if message.extra_content:
            self._extra_content = message.extra_content
        if message.executed_tools:
            self._unknown({"executed_tools": message.executed_tools})
        if message.images:
            self._unknown({"images": message.images})

    def flush(self) -> None:
        self._end_thinking()
        if self._citations:
            self.out.append(TextEnd(tuple(self._citations.values())))
        if self._details:
            self.out.append(ProviderPart({"reasoning_details": _join_details(self._details)}))
        if self._extra_content:
            self.out.append(ProviderPart({"extra_content": self._extra_content}))
        if self._refusal:
            finish = self.finish or Finish()
            self.finish = Finish(finish.reason, finish.raw_reason, "".join(self._refusal))


def _refused_call(body: Any) -> _Function | None:
    """Groq checks each call itself, and puts one that does not fit its tool in an error."""
    try:
        error = body.get("error", body)
        # The same code refuses a call that `tool_choice` forbade, which must not run.
        if error["code"] != _REFUSED_CALL or "validation failed" not in error["message"]:
            return None
        call = loads(error["failed_generation"])
        return _Function(call["name"], call["arguments"]) if type(call["name"]) is str else None
    except SHAPE_ERRORS:
        return None


def holds_refused_call(body: bytes) -> bool:
    try:
        return _refused_call(loads(body)) is not None
    except ValueError:
        return False


def _is_error(event: dict[str, Any]) -> bool:
    """Gateways put their own error bodies into the stream."""
    if "error" in (event.get("object"), event.get("type")) or event.keys() == {"detail"}:
        return True
    return "message" in event and type(event.get("code")) is int and event["code"] >= 400


def _join_details(pieces: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put streamed `reasoning_details` together again, as their signatures require."""
    blocks: list[tuple[dict[str, Any], list[str]]] = []
    for piece in pieces:
        field = "summary" if "summary" in piece else "text"
        last = blocks[-1][0] if blocks else {}
        same = all(piece.get(key) == last.get(key) for key in ("type", "index"))
        if not (blocks and same) or "data" in piece or last.get("signature"):
            blocks.append(({}, []))
        block, texts = blocks[-1]
        block.update({key: value for key, value in piece.items() if value or key not in block})
        texts.append(piece.get(field) or "")
    for block, texts in blocks:
        if any(texts):
            block["summary" if "summary" in block else "text"] = "".join(texts)
    return [block for block, _ in blocks]


def _usage(usage: dict[str, Any], counts_reasoning_apart: bool) -> Usage:
    given = usage.get("prompt_tokens_details") or {}
    made = usage.get("completion_tokens_details") or {}
    reasoning = int(made.get("reasoning_tokens") or 0)
    return Usage(
        int(usage.get("prompt_tokens") or 0),
        int(usage.get("completion_tokens") or 0) + reasoning * counts_reasoning_apart,
        int(given.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0),
        int(given.get("cache_write_tokens") or 0),
        reasoning,
    )
