"""Ranks the candidates that a database has found, in one way for every index.

Scores are added, not ranks: a rank cannot tell one sure match from the best of many poor ones.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from .._vocabulary.extras import needs_extra
from ._keywords import Keywords
from ._tables import Hit, Search, Tables

with needs_extra("rag"):
    import numpy as np
    from numpy.typing import NDArray

Scores: TypeAlias = NDArray[np.float64]

_KEYWORD_WEIGHT = 0.3  # Of the best keyword match, against a vector that equals the query's.
_FRAGMENT_SHARE = 0.6
_LEAST_FLUENCY = 0.03  # Enough to settle ties, and to rank where no keyword matches.
_LEAST_SPREAD = 0.15
_K1, _B = 1.2, 0.75  # BM25's usual constants.


def _relative(scores: Scores) -> Scores:
    return scores / (float(scores.max()) or 1)


def _by_fragments(fragments: Mapping[str, float], texts: Sequence[str]) -> Scores:
    """BM25 among the candidates alone, so that no index of fragments is needed."""
    counts = np.array([[*map(text.count, fragments)] for text in texts], float)
    having, sizes = (counts > 0).sum(axis=0), np.array([[len(text)] for text in texts])
    weights = np.log1p((len(texts) - having + 0.5) / (having + 0.5)) * [*fragments.values()]
    saturated = counts / (counts + _K1 * (1 - _B + _B * sizes / sizes.mean()))
    scores: Scores = (saturated * weights).sum(axis=1)
    return scores


def _by_codes(codes: Sequence[str], texts: Sequence[str]) -> Scores:
    """A code such as SKU-12345 decides if few passages have it. Vectors cannot tell codes apart."""
    found = np.array([[f" {code} " in text for code in codes] for text in texts], float)
    scores: Scores = (found / np.maximum(found.sum(axis=0), 1) ** 0.5).sum(axis=1)
    return scores


def _by_keywords(tables: Tables, keywords: Keywords, numbers: list[int], bm25: Scores) -> Scores:
    scores = _relative(bm25)
    if keywords.fragments or keywords.codes:
        terms = tables.terms(numbers)
        texts = [f" {terms[number]} " for number in numbers]
        if keywords.fragments:
            by_fragments = _relative(_by_fragments(keywords.fragments, texts))
            scores = _relative(scores + _FRAGMENT_SHARE * (by_fragments - scores))
        scores += _by_codes(keywords.codes, texts) / _KEYWORD_WEIGHT
    return scores


def _by_meaning(cosines: Scores, depth: int) -> Scores:
    """Embedders differ in the cosine that unrelated texts get, so the last candidate's is 0."""
    floor = float(np.sort(cosines)[-depth:][0])
    return np.maximum(cosines - floor, 0) / max(1 - floor, _LEAST_SPREAD)


def best(tables: Tables, search: Search) -> list[Hit]:
    if not (candidates := sorted(tables.candidates(search))):
        return []
    numbers = [candidate.number for candidate in candidates]
    _, scores, bm25 = np.array(candidates, float).T
    if search.keywords is not None:
        cosines, scores = scores, _by_keywords(tables, search.keywords, numbers, bm25)
        if search.vector is not None:
            meaning = max(search.fluency, _LEAST_FLUENCY) * _by_meaning(cosines, search.depth)
            scores = _KEYWORD_WEIGHT * scores + meaning
    order = (-scores).argsort(kind="stable")[: search.top]
    return tables.hits({numbers[at]: float(scores[at]) for at in order})
