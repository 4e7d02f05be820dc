"""Keeps large files out of the JSON encoder, so that a call turns each into base64 once."""

import os
from base64 import b64encode
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve

from ..._vocabulary.messages import Media, Message
from ..._vocabulary.serialise import message_to_data, messages_to_json

_LARGE = 65_536
# A stand-in is this and a number. Both are a multiple of 3 bytes, so base64 keeps them apart.
_MARK = os.urandom(18)
_ENCODED_MARK = b64encode(_MARK)


class Files:
    """`data` has stand-ins for a message's large files, and `put_back` mends the JSON made of it.

    `memo` is the call's, in which the provider may have left a file's base64.
    """

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[bytes, bytes]] = {}
        self._encoded: dict[bytes, bytes] = {}

    def data(self, message: Message, memo: Mapping[Any, Any]) -> Any:
        return message_to_data(self._without(message, memo))

    def turn_json(self, turn: Iterable[Message]) -> bytes:
        return self.put_back(messages_to_json([self._without(it, {}) for it in turn]).encode())

    def _without(self, message: Any, memo: Mapping[Any, Any]) -> Any:
        parts = getattr(message, "parts", ())
        if not any(map(_is_large, parts)):
            return message
        parts = [
            evolve(it, data=self._stand_in(it.data, memo)) if _is_large(it) else it for it in parts
        ]
        return evolve(message, parts=parts)

    def _stand_in(self, file: bytes, memo: Mapping[Any, Any]) -> bytes:
        if id(file) not in self._stand_ins:
            number = len(self._stand_ins).to_bytes(3)
            self._stand_ins[id(file)] = file, _MARK + number  # It is kept, so its id is not reused.
            known, encoded = memo.get(id(file), (None, b""))
            self._encoded[b64encode(number)] = encoded if known is file else b64encode(file)
        return self._stand_ins[id(file)][1]

    def put_back(self, json: bytes) -> bytes:
        if not self._encoded:
            return json
        first, *rest = json.split(_ENCODED_MARK)
        return b"".join([first, *(it for p in rest for it in (self._encoded[p[:4]], p[4:]))])


def _is_large(part: object) -> bool:
    return isinstance(part, Media) and len(part.data or b"") >= _LARGE
