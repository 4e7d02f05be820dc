"""Reciprocal rank fusion (Cormack, Clarke and Büttcher, 2009)."""

from collections.abc import Hashable, Iterable, Sequence
from operator import itemgetter
from typing import TypeVar

from .._vocabulary.results import Content

K = TypeVar("K", bound=Hashable)

DAMPING = 60


def fuse_keys(rankings: Iterable[Iterable[K]]) -> list[tuple[K, float]]:
    """Each key with its score, best first. Of equals, the one that was seen first leads."""
    scores: dict[K, float] = {}
    for ranking in rankings:
        for rank, key in enumerate(dict.fromkeys(ranking), DAMPING + 1):
            scores[key] = scores.get(key, 0.0) + 1 / rank
    return sorted(scores.items(), key=itemgetter(1), reverse=True)


def scored(content: Content, score: float) -> Content:
    return Content(
        content.text, source=content.source, score=score, metadata=content.metadata, id=content.id
    )


async def reciprocal_rank(rankings: Sequence[Sequence[Content]]) -> list[Content]:
    """One ranking, with each text of a source once. A lone ranking keeps its own scores."""
    found: dict[tuple[str | None, str], Content] = {}
    for ranking in rankings:
        for content in ranking:
            found.setdefault((content.source, content.text), content)
    if len(rankings) == 1:
        return list(found.values())
    fused = fuse_keys([(c.source, c.text) for c in ranking] for ranking in rankings)
    return [scored(found[key], score) for key, score in fused]
