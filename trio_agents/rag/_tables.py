"""What an index asks of a database."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from ._filters import Conditions
from ._keywords import Keywords
from ._rows import Row, stored_terms
from ._vectors import Vector

Hit: TypeAlias = tuple[str, str, str | None, str, float]  # Id, text, source, metadata and score.

FORMAT_VERSION = 2


class Search(NamedTuple):
    """The best `depth` by `vector`, by `keywords` or by each, and of those the best `top`.

    `fluency` says how far the vector is to be trusted.
    """

    vector: Vector | None
    keywords: Keywords | None
    conditions: Conditions
    depth: int
    top: int
    fluency: float


class Candidate(NamedTuple):
    number: int
    cosine: float
    bm25: float


class Tables(Protocol):
    """An index's tables, in which each passage has a number. Every method blocks."""

    def settings(self) -> dict[str, str]:
        """Empty if the tables are not there."""

    def create(self) -> None: ...
    def migrate(self, terms: Callable[[str, str | None, str, str | None], str]) -> None:
        """From format 1. `terms` takes a passage's text, source, metadata and collection."""

    def record(self, settings: Mapping[str, str]) -> None:
        """Add or replace settings. `dimensions` comes before the first vectors."""

    def insert(self, rows: Sequence[Row], vectors: Mapping[bytes, Vector]) -> None: ...
    def holders(self, ids: Sequence[str], conditions: Conditions) -> list[tuple[int, str, str]]:
        """The number, id and metadata of each passage that has one of `ids`, and matches."""

    def remove(self, numbers: Sequence[int]) -> None: ...
    def delete(self, conditions: Conditions) -> int: ...
    def delete_documents(self, collection: str, paths: Sequence[str]) -> None: ...
    def count(self, conditions: Conditions) -> int: ...
    def vectors(self, digests: Sequence[bytes]) -> dict[bytes, Vector]: ...
    def collections(self) -> Iterable[str]: ...
    def versions(self, collection: str) -> Iterable[tuple[str, str, int]]:
        """Each document's path and version, and how many passages it has now."""

    def metadata_in(self, collection: str) -> str | None:
        """That of any one of its passages."""

    def candidates(self, search: Search) -> list[Candidate]:
        """The best of each kind, all with both scores. A kind that is not asked for scores 0."""

    def terms(self, numbers: Sequence[int]) -> dict[int, str]: ...
    def hits(self, scores: Mapping[int, float]) -> list[Hit]: ...


def set_up(tables: Tables) -> dict[str, str]:
    """Create or migrate the tables, unless another process came first, and give their settings."""
    if not (settings := tables.settings()):
        tables.create()
    elif settings.get("format") == "1":
        tables.migrate(stored_terms)
    else:
        return settings
    tables.record({"format": str(FORMAT_VERSION)})
    return tables.settings()
