"""The interface of a store."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from .._vocabulary.messages import Message

if TYPE_CHECKING:
    from ._database import Database


class Store(Protocol):
    """Holds conversations by id. Each method happens wholly or not at all."""

    async def read(self, conversation: str, /) -> Sequence[Message]:
        """The messages in order, or none for an unknown id."""

    async def add(self, conversation: str, messages: Sequence[Message], /) -> None:
        """Append messages."""

    async def replace(self, conversation: str, messages: Sequence[Message], /) -> None:
        """Make these the conversation's only messages."""

    async def delete(self, conversation: str, /) -> None:
        """Forget a conversation, if it exists."""


class Journaling:
    """Marks the stores that also keep a journal of calls, in their `database`."""

    @property
    def database(self) -> "Database":
        raise NotImplementedError
