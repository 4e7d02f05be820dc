"""Answers in the Chat Completions format, with the quirks of compatible servers."""

from typing import Any, Literal

import msgspec

from ..._http.failures import error_from_body
from ..._http.service import SHAPE_ERRORS
from ..._http.sse import NamedEvent
from ..._vocabulary.deltas import Finish, TextEnd, ThinkingEnd, ToolCallDelta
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


def _with_only(shape: type[msgspec.Struct], **kept: Any) -> Any:
    """A shape that fits only if each other field is null or absent."""
    fields = [(name, kept.get(name), None) for name in shape.__struct_fields__]
    return msgspec.defstruct(shape.__name__, fields, gc=False)


# Nearly every event is one piece of text and nothing else, which msgspec can check in C.
_Piece = _with_only(_Message, content=str, role=str | None)
_PieceChoice = _with_only(_Choice, index=Literal[0], delta=_Piece)
_decode_piece = msgspec.json.Decoder(
    _with_only(_Completion, choices=tuple[_PieceChoice])  # type: ignore[valid-type]
).decode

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
        self._only_text: bool | None = None  # True from the first text, until anything else comes.
        self._citations: dict[str, Citation] = {}

    def decode_events(self, events: list[bytes]) -> None:
        for data in events:
            if type(data) is NamedEvent and self._named_event(data):
                continue
            if self._only_text:
                try:
                    if text := _decode_piece(data).choices[0].delta.content:
                        self.out.append(text)
                        continue
                except SHAPE_ERRORS:
                    self._only_text = False
            try:
                completion = _decode(data)
            except (msgspec.DecodeError, UnicodeError):
                if (stripped := data.strip()) == b"[DONE]":
                    self.ended = True
                    return
                if not stripped:
                    continue
                completion = self.parse(data, _Completion)
            if completion.choices is None and not (completion.usage or completion.error):
                self._unknown(loads(data))
            self._completion(completion, streamed=True)

    def whole(self, body: bytes) -> None:
        try:
            completion = _decode(body)
        except (msgspec.DecodeError, UnicodeError):
            completion = self.parse(body, _Completion)
        if not completion.error:
            choice = completion.choices[0] if completion.choices else _Choice()
            if choice.message is None and not choice.error:
                raise ValueError("it has no message")
        self._completion(completion, streamed=False)

    def _named_event(self, event: NamedEvent) -> bool:
        """Deal with an event that is no part of the answer, and say whether this was one."""
        try:
            data = loads(bytes(event))
        except ValueError:
            data = event.decode("utf-8", "replace")
        if event.name == b"error":
            raise error_from_body(data)
        if data == "[DONE]" or (isinstance(data, dict) and "choices" in data):
            return False
        if event.name != b"ping":
            self._unknown(data)
        return True

    def _unknown(self, data: Any) -> None:
        if isinstance(data, dict) and _is_error(data):
            raise error_from_body(data)
        self.raw(data)

    def _completion(self, completion: _Completion, *, streamed: bool) -> None:
        if completion.error:
            raise error_from_body(completion.error)
        usage = completion.usage
        for choice in completion.choices or ():
            if choice.index and streamed:  # One of several answers, asked for with `n`.
                continue
            self.answered = True
            if choice.error:
                raise error_from_body(choice.error)
            if message := (choice.delta if streamed else choice.message):
                self._message(message, choice, streamed)
            if reason := choice.finish_reason:
                if reason in _FAILED_REASONS:
                    raise IncompleteResponseError(
                        f"the provider gave up in mid-answer: {reason}", status=200, retryable=True
                    )
                # Some servers follow "length" with a last chunk that says "stop".
                if self.finish is None or self.finish.reason is None:
                    self.finish = Finish(_REASONS.get(reason), reason)
            usage = usage or choice.usage
            break
        if completion.citations:
            for url in completion.citations:
                if isinstance(url, str):
                    self._citations.setdefault(url, Citation(url))
        if usage or (completion.x_groq and (usage := completion.x_groq.get("usage"))):
            self.out.append(_usage(usage, self._counts_reasoning_apart))

    def _message(self, message: _Message, choice: _Choice, streamed: bool) -> None:
        if message.reasoning_content or message.reasoning or message.reasoning_details:
            self._reasoning(message)
        content = message.content
        if type(content) is str:
            # Beside a role or anything else, an empty string is filler and not a piece of text.
            if content or (streamed and not choice.finish_reason and message == _Message("")):
                if self._thinking_field:
                    self._end_thinking()
                self.out.append(content)
                if self._only_text is None:
                    self._only_text = True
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
        self.out.append(ToolCallDelta(position, arguments, id, name, extra))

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
        return None if name and position in self._closed and restarts else position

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
