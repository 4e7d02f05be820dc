"""The app's own format for turns, in which `/history` gives them and `/follow` streams them."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._vocabulary.messages import InputPart, Media
from .._vocabulary.results import Rewound
from ._conversations import Note, Past
from ._failures import Refusal
from ._ids import digest
from ._narrator import Narrator
from ._parts import Part, Sources, Steering, Tool, Words, files_in, text_of, url_of
from ._questions import without_context
from ._transcript import Transcript


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: it for name, it in fields.items() if it not in (None, False, [])}


def _content(parts: Sequence[InputPart]) -> dict[str, Any]:
    """Files stay as they are until `_with_files`, as a client may have them already."""
    return _given({"text": text_of(parts), "files": files_in(parts)})


def _part(part: Part) -> dict[str, Any] | None:
    fields: dict[str, Any]
    match part:
        case Words():
            fields = {"type": part.kind, "text": part.text, "growing": not part.is_whole}
        case Steering():
            fields = {"type": "user", **_content(part.message.parts)}
        case Sources():
            parent = part.parent and part.parent.id
            fields = {"type": "sources", "sources": part.passages, "parent": parent}
        case Tool():
            fields = {
                "type": "tool",
                "name": part.name,
                "arguments": part.arguments,
                "parent": part.parent and part.parent.id,
                "state": part.state,
                "result": _content(part.result) if part.result else None,
                "progress": part.progress[-1:],
                "waits_for": part.wait and part.wait.need,
                "decision": part.decision_id,
                "stands": part.stands,
                "incomplete": part.is_incomplete,
            }
        case _:
            return None
    return {"id": part.id, **_given(fields)}


def _turn(transcript: Transcript) -> dict[str, Any]:
    prompt, failure = transcript.prompt, transcript.failure()
    fields = {
        "at": transcript.at,
        "replaces": transcript.replaces,
        "stored": transcript.is_stored,
        "prompt": prompt and _content(without_context(prompt)),
        "queued": [_content(it.parts) for it in transcript.queued],
        "state": transcript.status.state,
        "until": transcript.status.until,
        "why": failure and failure.as_json(),
    }
    parts = [*filter(None, map(_part, transcript.parts))]
    return {"id": transcript.call, **_given(fields), "parts": parts}


def _with_files(value: Any, *, whole: bool = True) -> Any:
    if isinstance(value, Media):
        about = {"name": value.name, "media_type": value.media_type}
        return about | {"url": url_of(value) if whole else len(value.data or b"")}
    if isinstance(value, list):
        return [_with_files(it, whole=whole) for it in value]
    if isinstance(value, dict):
        nested = ("prompt", "queued", "parts", "result", "files")
        return {
            key: _with_files(it, whole=whole) if key in nested else it for key, it in value.items()
        }
    return value


def turns(past: Past, known: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Of a turn whose version the client has, it gets only that."""
    for it in past.turns:
        turn = {"id": it.id, "standing": it.standing} if isinstance(it, Note) else _turn(it)
        version = digest(_with_files(turn, whole=False))
        yield {"version": version} | ({} if version in known else _with_files(turn))


def flat_messages(past: Past) -> Iterator[dict[str, Any]]:
    """What was said and done, without sub-agents, files or calls that stored no turn."""
    for turn in past.turns:
        if isinstance(turn, Note) or not turn.is_stored:
            continue
        if turn.prompt is not None:
            yield {"role": "user", "text": text_of(without_context(turn.prompt))}
        for part in turn.parts:
            match part:
                case Steering():
                    yield {"role": "user", "text": part.message.text}
                case Words(kind="text"):
                    yield {"role": "assistant", "text": part.text, "interrupted": part.is_cut}
                case Tool(parent=None):
                    call = {"name": part.name, "arguments": part.arguments}
                    status = _STATUSES.get(part.state, part.state)
                    yield {"role": "tool", "text": part.text, **call, "status": status}


# As `ToolResultMessage` has them.
_STATUSES = {"denied": "error", "unanswered": "interrupted", "resolved": "undo_failed"}
_STATUSES |= {"requested": "waiting", "running": "waiting"}


class TurnNarrator(Narrator):
    """Sends `{"turn"}` first and last, and between them `{"part"}` or more `{"id", "text"}`."""

    def __init__(self) -> None:
        super().__init__()
        self._pieces: dict[Words, int] | None = None

    def begin(self, transcript: Transcript, rewound: Rewound | None, *, is_new: bool) -> None:
        self.transcript = transcript

    def _send_turn(self) -> None:
        transcript, turn = self.transcript, _turn(self.transcript)
        turn.pop("prompt", None)  # The client has it from the history, and it may be large.
        self._send({"turn": _with_files(turn)})
        self._pieces = {it: len(it.pieces) for it in transcript.parts if isinstance(it, Words)}
        transcript.changed, transcript.dropped = {}, []

    def catch_up(self) -> None:
        transcript, told = self.transcript, self._pieces
        if told is None or transcript.dropped:
            return self._send_turn()
        changed, transcript.changed = transcript.changed, {}
        for part in changed:
            if isinstance(part, Words) and part in told:
                text = "".join(part.pieces[told[part] :])
                self._send({"id": part.id, "text": text, "growing": not part.is_whole})
            elif shown := _part(part):
                self._send({"part": _with_files(shown)})
            if isinstance(part, Words):
                told[part] = len(part.pieces)
            elif isinstance(part, Tool):
                del part.progress[:-1]

    def end(self) -> None:
        self.transcript.end_words()
        self._send_turn()

    def fail(self, refusal: Refusal) -> None:
        self._send({"error": refusal.as_json()})
