"""A cassette's file, and how a request is recognised in it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
from attrs import asdict

from .._vocabulary.chunks import ChatChunk
from .._vocabulary.deltas import Delta
from .._vocabulary.errors import FormatError
from .._vocabulary.json import dumps, loads
from .._vocabulary.requests import ChatRequest, ModelSettings
from .._vocabulary.serialise import message_to_data

_VERSION = 1
_KINDS = {kind.__name__: kind for kind in get_args(Delta)}
_SECRET = re.compile(r"(authorization|api_?key|token|secret|password|headers)$", re.IGNORECASE)


class Recording(NamedTuple):
    """The answer to the request with this fingerprint, or the message that it was `too_long`."""

    request: str
    ending: str
    chunks: Sequence[ChatChunk]
    too_long: str | None = None


def fingerprint(model: str, settings: ModelSettings, request: ChatRequest) -> str:
    """A hash that leaves out what differs between runs: keys, and the ids of tool calls."""
    messages = [message_to_data(message) for message in request.messages]
    for message in messages:
        message.pop("call_id", None)
        for part in message.get("parts", ()):
            if isinstance(part, dict) and part["type"] == "tool_call":
                del part["id"]
    given = [model, _without_secrets(asdict(settings)), request.tools, request.output, messages]
    return sha256(json.dumps(loads(dumps(given)), sort_keys=True).encode()).hexdigest()


def _without_secrets(value: Any) -> Any:
    """Unset values go too, so that a setting that a later release adds changes no hash."""
    if isinstance(value, Mapping):
        kept = [key for key in value if value[key] is not None and not _SECRET.search(str(key))]
        return {key: _without_secrets(value[key]) for key in kept}
    return list(map(_without_secrets, value)) if isinstance(value, list | tuple) else value


def to_json(recordings: Iterable[Recording]) -> bytes:
    def to_data(delta: Delta) -> object:
        return delta if isinstance(delta, str) else {type(delta).__name__: delta}

    answers = [
        it._replace(chunks=[list(map(to_data, chunk.deltas)) for chunk in it.chunks])._asdict()  # type: ignore[misc]
        for it in recordings
    ]
    return msgspec.json.format(dumps({"version": _VERSION, "answers": answers}), indent=1) + b"\n"


def from_json(text: bytes, path: Path) -> list[Recording]:
    def from_data(data: Any) -> Any:
        if isinstance(data, str):
            return data
        [(kind, fields)] = data.items()
        return msgspec.convert(fields, _KINDS[kind])

    try:
        document = loads(text)
        if document["version"] != _VERSION:
            raise ValueError(f"it has version {document['version']!r}; upgrade trio_agents")
        return [
            Recording(**it | {"chunks": [ChatChunk(list(map(from_data, c))) for c in it["chunks"]]})
            for it in document["answers"]
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is not a cassette that can be read: {error!r}") from error
