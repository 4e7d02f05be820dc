"""Facts and turns as rows. A large value goes to a table of its own, so that it is stored once."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from ..._vocabulary.errors import FormatError
from ..._vocabulary.json import dumps, loads, mend_surrogates
from ..._vocabulary.storing import LARGE, message_from_stored, message_to_stored
from .._protocol import Turn

Large: TypeAlias = str | bytes

NEVER = 1e300  # A time. JSON has no infinity.


def new_id() -> int:
    """A random number that fits a signed 64-bit column."""
    return int.from_bytes(os.urandom(8)) >> 1


class Packed(NamedTuple):
    """`refs` is the JSON of `[path, id, is_text]` for each value that `data` has `null` for."""

    refs: str | None
    data: str
    values: Mapping[int, Large]


class Packer:
    """Gives equal values one id.

    `pinned` has, for each call of a lease, the ids that its stored facts use. Those values cannot
    go while the lease has the call, so they are not sent again.
    """

    def __init__(self) -> None:
        self.ids: dict[Large, int] = {}
        self.pinned: dict[str, set[int]] = {}

    def pack(self, data: Any) -> Packed:
        refs: list[Any] = []
        values: dict[int, Large] = {}
        if has_large(data):
            data = self._without_large(data, (), refs, values)
        return Packed(dumps(refs).decode() if refs else None, dumps(data).decode(), values)

    def _without_large(
        self, item: Any, path: tuple[int | str, ...], refs: list[Any], values: dict[int, Large]
    ) -> Any:
        inner = self._without_large
        if type(item) is dict:
            return {key: inner(it, (*path, key), refs, values) for key, it in item.items()}
        if type(item) in (list, tuple):
            return [inner(it, (*path, at), refs, values) for at, it in enumerate(item)]
        if type(item) is bytes or (type(item) is str and len(item) >= LARGE):
            id = self.ids.get(item) or self.ids.setdefault(item, new_id())
            values[id] = item
            refs.append([path, id, type(item) is str])
            return None
        return item

    def pack_turn(self, turn: Turn) -> Packed:
        return self.pack({"messages": [*map(message_to_stored, turn.messages)], **turn.details})


def has_large(data: Any) -> bool:
    pending = [data]
    for item in pending:
        kind = type(item)
        if kind is str:
            if len(item) >= LARGE:
                return True
        elif kind is dict:
            pending += item.values()
        elif kind is list or kind is tuple:
            pending += item
        elif kind is bytes:
            return True
    return False


def as_bytes(value: Large) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        return value.encode()
    except UnicodeEncodeError:
        return mend_surrogates(value).encode()


def unpack(
    refs: str | None, data: str, values: Mapping[int, bytes], ids: dict[Large, int] | None = None
) -> Any:
    """The large values that it meets are added to `ids`."""
    try:
        whole = loads(data)
        for path, id, is_text in loads(refs) if refs else ():
            place = whole
            for step in path[:-1]:
                place = place[step]
            place[path[-1]] = value = values[id].decode() if is_text else bytes(values[id])
            if ids is not None:
                ids[value] = id
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"a stored row is damaged: {error!r}") from error
    return whole


def unpack_turn(id: str, refs: str | None, data: str, values: Mapping[int, bytes]) -> Turn:
    details = unpack(refs, data, values)
    if type(details) is not dict or type(messages := details.pop("messages", None)) is not list:
        raise FormatError(f"the stored turn {id} has no messages")
    return Turn(id, tuple(map(message_from_stored, messages)), details)
