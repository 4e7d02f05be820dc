"""Reciprocal rank fusion (Cormack, Clarke and Büttcher, 2009)."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from .._vocabulary.results import Content

_DAMPING = 60


def scored(content: Content, score: float) -> Content:
    return Content(
        content.text, source=content.source, score=score, metadata=content.metadata, id=content.id
    )


def _key(content: Content) -> Hashable:
    return content.source, str(content.metadata.get("collection")), content.text


async def reciprocal_rank(rankings: Sequence[Sequence[Content]]) -> list[Content]:
    """One ranking, with each text of a source once. A lone ranking keeps its own scores."""
    found: dict[Hashable, Content] = {}
    scores: defaultdict[Hashable, float] = defaultdict(float)
    for ranking in rankings:
        own: dict[Hashable, Content] = {}
        for content in ranking:
            own.setdefault(_key(content), content)
        for rank, (key, content) in enumerate(own.items(), _DAMPING + 1):
            found.setdefault(key, content)
            scores[key] += 1 / rank
    if len(rankings) == 1:
        return list(found.values())
    return [scored(found[key], scores[key]) for key in sorted(found, key=lambda k: -scores[k])]
