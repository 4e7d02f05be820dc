"""A query, and the protocol of each stage that it goes through."""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol, Self

from .._vocabulary.listening import current_observer
from .._vocabulary.messages import AssistantMessage, Message, UserMessage
from .._vocabulary.results import Content, Invocation

MAX_QUERY_CHARACTERS = 2000
_EARLIER_QUESTIONS = 5
_EARLIER_CHARACTERS = 200


class Query(str):
    """Text to search for. It knows its call's `invocation`, and the `history` before it."""

    invocation: Invocation | None
    history: Sequence[Message]

    def __new__(
        cls, text: str, *, invocation: Invocation | None = None, history: Sequence[Message] = ()
    ) -> Self:
        query = super().__new__(cls, text)
        observer = current_observer.get()
        query.invocation = invocation or (observer.invocation if observer else None)
        query.history = history
        return query

    def with_text(self, text: str) -> "Query":
        """Other words for the same call."""
        return Query(text, invocation=self.invocation, history=self.history)


def as_query(text: str) -> Query:
    return text if isinstance(text, Query) else Query(text)


def shortened(text: str, limit: int = MAX_QUERY_CHARACTERS) -> str:
    """The two ends of a long text, which is where people put their question."""
    if len(text) <= limit:
        return str(text)
    half = (limit - 1) // 2
    return f"{text[:half]} {text[-half:]}"


async def follow_up(query: Query, /) -> list[str]:
    """Searches for a message alone, with the last exchange, and with the last few questions.

    So "How long does it last?" finds what "it" was. It asks no model, as `Condense` does.
    """
    asked = [m.text for m in query.history if isinstance(m, UserMessage)][-_EARLIER_QUESTIONS:]
    said = [m.text for m in query.history[-1:] if isinstance(m, AssistantMessage)]
    # Citations in the answer are no words to search for.
    exchange = [*asked[-1:], *(re.sub(r"\[[\d, ]+\]", "", text) for text in said)]
    contexts = [[shortened(text, _EARLIER_CHARACTERS) for text in it] for it in (exchange, asked)]
    return [query, *("\n".join([*texts, query]) for texts in contexts)]


class Transformer(Protocol):
    """Gives the text, or the several texts, to search for in a query's place."""

    async def __call__(self, query: Query, /) -> str | Iterable[str]: ...


class Router(Protocol):
    """Names the retrievers that a query goes to."""

    async def __call__(self, query: Query, /) -> str | Iterable[str]: ...


class Retriever(Protocol):
    """Finds passages, best first."""

    async def __call__(self, query: Query, /) -> Sequence[Content]: ...


class Fuser(Protocol):
    """Makes one ranking of several."""

    async def __call__(self, rankings: Sequence[Sequence[Content]], /) -> Sequence[Content]: ...


class Reranker(Protocol):
    """Orders passages again, best first, and may drop some."""

    async def __call__(self, query: Query, contents: Sequence[Content], /) -> Sequence[Content]: ...


class Injector(Protocol):
    """Writes the text that goes before the user's message."""

    async def __call__(self, query: Query, contents: Sequence[Content], /) -> str: ...
