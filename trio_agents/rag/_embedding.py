"""What an embedder is, and what the models that do not chat share."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Protocol

from attrs import frozen

from .._vocabulary.results import Content
from ._fusion import scored


class Embedder(Protocol):
    """Turns texts into vectors, in order. An index records its `name`, and refuses another.

    It may also have `async embed_query(text)`, if it treats queries differently,
    `async token_limit()`, which gives a `TokenLimit`, and `async fluency(text)`, which says
    from 0 to 1 how well it reads that text's language.
    """

    @property
    def name(self) -> str: ...

    async def embed(self, texts: Sequence[str], /) -> Sequence[Sequence[float]]: ...


@frozen
class TokenLimit:
    """An embedder reads all of a text whose `count` is at most `tokens`."""

    tokens: int
    count: Callable[[str], int]


def searchable_text(content: Content) -> str:
    """A passage under its heading, which often names what the passage does not."""
    heading = content.metadata.get("heading")
    return f"{heading}\n{content.text}" if heading else content.text


def best_scored(
    contents: Sequence[Content], scores: Iterable[tuple[int, float]], top: int | None
) -> list[Content]:
    """The `top` passages by `scores`, each of which is a position and its score."""
    best = sorted(scores, key=itemgetter(1), reverse=True)[:top]
    return [scored(contents[position], score) for position, score in best]
