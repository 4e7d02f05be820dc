"""The default store."""

from collections.abc import Sequence
from typing import Self

from trio.lowlevel import checkpoint_if_cancelled

from .._vocabulary.messages import Message


class MemoryStore:
    """Keeps conversations in this process, until they are deleted."""

    def __init__(self) -> None:
        self._conversations: dict[str, list[Message]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """There is nothing to close."""

    async def read(self, conversation: str, /) -> list[Message]:
        await checkpoint_if_cancelled()
        return list(self._conversations.get(conversation, ()))

    async def add(self, conversation: str, messages: Sequence[Message], /) -> None:
        await checkpoint_if_cancelled()
        self._conversations.setdefault(conversation, []).extend(messages)

    async def replace(self, conversation: str, messages: Sequence[Message], /) -> None:
        await checkpoint_if_cancelled()
        self._conversations[conversation] = list(messages)

    async def delete(self, conversation: str, /) -> None:
        await checkpoint_if_cancelled()
        self._conversations.pop(conversation, None)
