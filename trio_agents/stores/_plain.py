"""Makes any store a `DurableStore`, so that the runtime knows only one kind."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, cast

import trio

from .._offload import require_async
from .._vocabulary.errors import CommitUnknownError, DefinitionError, StoreError
from .._vocabulary.messages import Message
from ._memory import MemoryStore
from ._protocol import Change, DurableStore, History, Holder, Lease, Store, Turn

_METHODS = [
    name
    for name, member in vars(DurableStore).items()
    if inspect.iscoroutinefunction(member) and not name.startswith("_")
]
# On a durable store, the runtime calls these in the place of each of the two.
_TWINS = {"add": ("write", "write_later"), "read": ("history", "lock")}
_MOST_LOOKED_AT = 100  # Of the items in one of a store's attributes, which may be its data.


def is_durable(store: Any) -> bool:
    """Whether it can be used as it is. Raises if it would silently lose a journal or a method."""
    require_async("store", store, "read", "add")
    name = type(store).__name__
    if not all(hasattr(store, method) for method in _METHODS):
        if _wraps_a_persistent_store(store):
            raise DefinitionError(
                f"the store {name} wraps a durable store, but lacks its methods for calls, so "
                "nothing would be undone after a crash; forward all of stores.DurableStore"
            )
        return False
    for plain, twins in _TWINS.items():
        if any(_depth(store, plain) < _depth(store, twin) for twin in twins):
            if not store.persistent:
                return False
            raise DefinitionError(
                f"the store {name} overrides {plain}, which calls on a durable store do not use; "
                f"override {' and '.join(twins)} too"
            )
    require_async("store", store, *_METHODS)
    return True


def _wraps_a_persistent_store(store: object) -> bool:
    """It looks in attributes, in collections that are attributes, and on in the stores it finds."""
    stores = [store]
    for outer in stores:
        slots = [name for kind in type(outer).__mro__ for name in vars(kind).get("__slots__", ())]
        attributes = [*getattr(outer, "__dict__", {}).values()]
        for attribute in attributes + [getattr(outer, name, None) for name in slots]:
            items = attribute.values() if isinstance(attribute, dict) else attribute
            is_many = isinstance(attribute, dict | list | tuple)
            for it in islice(items, _MOST_LOOKED_AT) if is_many else [attribute]:
                if getattr(it, "persistent", None) is True:
                    return True
                if hasattr(type(it), "add") and hasattr(type(it), "read"):
                    stores += [] if any(it is known for known in stores) else [it]
    return False


def _depth(store: object, method: str) -> int:
    """How far from the object itself the method is defined. Forwarding is the farthest."""
    places = [getattr(store, "__dict__", {}), *map(vars, type(store).__mro__)]
    return next((at for at, place in enumerate(places) if method in place), len(places))


class PlainStore(MemoryStore):
    """Keeps calls in memory, and hands finished turns to a store that has only four methods.

    Such a store cannot change a turn, so that of an open call stays in memory too.
    """

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._before: dict[str, Sequence[Message]] = {}

    async def history(self, conversation: str, /, last: int | None = None) -> History:
        messages = await self._store.read(conversation)
        waiting = (await super().history(conversation)).turns
        length = len(messages) + sum(len(turn.messages) for turn in waiting)
        return History([Turn("", messages), *waiting], length)

    async def lock(
        self, lease: Lease, conversation: str, /, last: int | None, take_from: str | None = None
    ) -> History | Holder:
        if isinstance(holder := await super().lock(lease, conversation, 0, take_from), Holder):
            return holder
        history = await self.history(conversation)
        self._before[conversation] = list(history.turns[0].messages)
        return history

    async def write(self, lease: Lease, change: Change, /, seconds: float) -> None:
        waiting = {
            (id, turn.id) for id, _ in change.rewrite for turn in self._history(id, None).turns
        }
        turns = [it for it in change.rewrite if (it[0], it[1].id) in waiting] + [*change.append]
        finished = [(id, turn) for id, turn in turns if not turn.details.get("open")]
        for at, conversation in enumerate(dict.fromkeys(id for id, _ in finished)):
            messages = [it for id, turn in finished if id == conversation for it in turn.messages]
            try:
                await self._add(conversation, messages, seconds)
            except Exception as error:
                if not at:
                    raise
                # Undoing would make a lie of the turns that are stored already.
                raise CommitUnknownError(
                    f"the call's turn in conversation {conversation!r} may not be stored, while "
                    f"those in its other conversations are; nothing was undone: {error!r}"
                ) from error
        await self.write_later(lease, change)

    async def write_later(self, lease: Lease, change: Change, /) -> None:
        await super().write_later(lease, change)
        for id, turn in (*change.rewrite, *change.append):
            if (kept := self._conversations.get(id)) and not turn.details.get("open"):
                kept.turns.pop(turn.id, None)
                if not kept.turns:
                    del self._conversations[id]
        for id in change.unlock:
            self._before.pop(id, None)

    async def _add(self, conversation: str, messages: list[Message], seconds: float) -> None:
        try:
            with trio.move_on_after(seconds):
                return await self._store.add(conversation, messages)
            raise StoreError(f"the store did not take the turn in {seconds:g} s")
        except Exception as error:
            landed = None
            with trio.move_on_after(seconds), suppress(Exception):
                after = list(await self._store.read(conversation))
                landed = _has_landed(messages, self._before.get(conversation), after)
            if landed is None:
                raise CommitUnknownError(
                    f"writing to conversation {conversation!r} failed, and reading it back did "
                    "not show whether the turn is stored; nothing was undone"
                ) from error
            if not landed:
                raise


def _has_landed(
    turn: list[Message], before: Sequence[Message] | None, after: list[Message]
) -> bool | None:
    """Such a store keeps no turn's id, so the turn is known by its messages. `None` is unknown."""
    if after == before:
        return False

    def copies(messages: Sequence[Message]) -> int:
        starts = [at for at, message in enumerate(messages) if message == turn[0]]
        return sum(messages[at : at + len(turn)] == turn for at in starts)

    if copies(after) > copies(before or ()):
        return True
    # A store that keeps only its newest messages may have dropped the turn's first ones.
    return True if after and after[-len(turn) :] == turn[-len(after) :] else None


def as_durable(store: Store) -> DurableStore:
    return cast(DurableStore, store) if is_durable(store) else PlainStore(store)
