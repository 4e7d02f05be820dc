"""Unit vectors, and exact search among them."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from .._vocabulary.errors import ModelError
from .._vocabulary.extras import needs_extra

with needs_extra("rag"):
    import numpy as np
    from numpy.typing import NDArray

Vector: TypeAlias = NDArray[np.float32]

_STORED = np.dtype("<f4")
_CHEAPER_TO_SORT = 256


def _as_rows(answer: Sequence[Sequence[float]], count: int) -> Vector:
    try:
        if type(answer) is list and answer and all(type(row) is list for row in answer):
            pack = struct.Struct(f"<{len(answer[0])}f").pack  # Thrice as fast as numpy on lists.
            rows = from_bytes(b"".join([pack(*row) for row in answer])).reshape(len(answer), -1)
        else:
            rows = np.asarray(answer, _STORED)
    except (ValueError, TypeError, OverflowError, struct.error):
        raise ModelError("the embedder's vectors are not numbers, or differ in size") from None
    if rows.ndim != 2 or len(rows) != count or not rows.size:
        raise ModelError(f"the embedder gave an array of shape {rows.shape} for {count} texts")
    return rows


def _unit(row: Vector) -> Vector:
    if not math.isfinite(length := math.sqrt(np.vdot(row, row))):
        raise ModelError("the embedder gave a vector that is not finite")
    return row / (length or 1)


def unit_vectors(answer: Sequence[Sequence[float]], count: int) -> list[Vector]:
    """What an embedder gave, scaled so that a dot product is a cosine."""
    return [*map(_unit, _as_rows(answer, count))]


def as_vector(values: Sequence[float]) -> Vector:
    return np.array(values, _STORED)


def to_bytes(vector: Vector) -> bytes:
    return vector.astype(_STORED, copy=False).tobytes()


def from_bytes(data: bytes) -> Vector:
    return np.frombuffer(data, _STORED)


class Matrix:
    """Vectors in one block of memory, each with its row's number. The numbers ascend."""

    def __init__(self) -> None:
        self._numbers = np.empty(0, np.int64)
        self._rows = np.empty((0, 0), np.float32)
        self._size = 0

    @property
    def last(self) -> int:
        return int(self._numbers[self._size - 1]) if self._size else 0

    def extend(self, rows: Iterable[tuple[int, bytes]], count: int) -> None:
        """Add `count` rows, whose numbers are above `last`."""
        for number, data in rows:
            vector = from_bytes(data)
            if (size := self._size) == len(self._numbers):
                room = size + max(count, size // 4)
                grown = np.empty((room, len(vector)), np.float32)
                if size:
                    grown[:size] = self._rows
                self._numbers, self._rows = np.resize(self._numbers, room), grown
            self._numbers[size], self._rows[size] = number, vector
            self._size += 1

    def keep(self, numbers: Iterable[int]) -> None:
        kept = np.isin(self._numbers[: self._size], np.fromiter(numbers, np.int64)).nonzero()[0]
        self._numbers, self._rows, self._size = self._numbers[kept], self._rows[kept], len(kept)

    def cosines(self, vector: Vector, numbers: Sequence[int]) -> list[float]:
        rows = self._rows[self._numbers[: self._size].searchsorted(numbers)]
        return list(np.vecdot(rows, vector).tolist()) if numbers else []

    def nearest(
        self, vector: Vector, top: int, among: Iterable[int] | None
    ) -> list[tuple[int, float]]:
        if not self._size:
            return []
        numbers, rows = self._numbers[: self._size], self._rows[: self._size]
        # Not `@`, for which BLAS wakes threads that then spin, and take the model's cores.
        if among is None:
            scores = np.vecdot(rows, vector)
        else:
            chosen = numbers.searchsorted(np.sort(np.fromiter(among, np.int64)))
            few = len(chosen) < self._size // 4  # Copying a row costs more than scoring it.
            numbers = numbers[chosen]
            scores = np.vecdot(rows[chosen], vector) if few else np.vecdot(rows, vector)[chosen]
        if len(scores) > max(top, _CHEAPER_TO_SORT):
            best = np.sort(scores.argpartition(-top)[-top:])
            numbers, scores = numbers[best], scores[best]
        best = (-scores).argsort(kind="stable")[:top]
        return list(zip(numbers[best].tolist(), scores[best].tolist(), strict=True))
