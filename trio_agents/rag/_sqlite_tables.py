"""An index's tables in SQLite. Vectors are searched exactly, in a copy that is kept in memory."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from .._vocabulary.errors import FormatError
from ._filters import AnyOf, Conditions, Scalar
from ._fusion import fuse_keys
from ._index import Hit, Row, Search
from ._vectors import Matrix, Vector, from_bytes, to_bytes

Ranking: TypeAlias = list[tuple[int, float]]

_SCHEMA = (
    "CREATE TABLE rag_settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    # A number is never used twice, so a reader can tell which rows are new to it.
    """CREATE TABLE rag_passages (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, digest BLOB NOT NULL,
        collection TEXT, document TEXT, version TEXT,
        source TEXT, metadata TEXT NOT NULL, text TEXT NOT NULL, vector BLOB NOT NULL)""",
    "CREATE INDEX rag_by_digest ON rag_passages (digest)",
    """CREATE INDEX rag_by_document ON rag_passages (collection, document, version)
        WHERE collection IS NOT NULL""",
    """CREATE TABLE rag_attributes (
        key TEXT, value, number INTEGER, PRIMARY KEY (key, value, number)) WITHOUT ROWID""",
    "CREATE INDEX rag_attributes_by_number ON rag_attributes (number)",
    "CREATE VIRTUAL TABLE rag_words USING fts5(terms, tokenize='porter ascii')",
)


def _stored(value: Scalar) -> object:
    """SQLite has no bool, and `True` must not match 1."""
    return bytes([value]) if isinstance(value, bool) else value


def _marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))


def _selection(conditions: Conditions) -> tuple[str, list[object]]:
    """A query for the numbers of the rows that match, and its parameters."""
    selects: list[str] = []
    parameters: list[object] = []
    for key, condition in conditions.items():
        if isinstance(condition, AnyOf):
            test = f"value IN ({_marks(condition.values)})"
            parameters += key, *map(_stored, condition.values)
        else:
            bounds = condition.bounds.values()
            kinds = "'text'" if isinstance(next(iter(bounds)), str) else "'integer', 'real'"
            test = "".join(f"value {operator} ? AND " for operator in condition.bounds)
            test += f"typeof(value) IN ({kinds})"
            parameters += key, *bounds
        selects.append(f"SELECT DISTINCT number FROM rag_attributes WHERE key = ? AND {test}")
    return " INTERSECT ".join(selects), parameters


class SQLiteTables:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._execute = connection.execute
        self._matrix = Matrix()
        self._deletions: object = None

    def settings(self) -> dict[str, str]:
        if self._execute("SELECT 1 FROM sqlite_master WHERE name = 'rag_settings'").fetchall():
            return dict(self._execute("SELECT name, value FROM rag_settings"))
        if self._execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall():
            raise FormatError("the file is a database, but not an index; name a new file")
        return {}

    def size(self) -> int:
        """In bytes."""
        return self._numbers("PRAGMA page_count", ())[0] * self._numbers("PRAGMA page_size", ())[0]

    def create(self) -> None:
        for statement in _SCHEMA:
            self._execute(statement)
        self.record({"deletions": "0"})

    def record(self, settings: Mapping[str, str]) -> None:
        self.connection.executemany("INSERT INTO rag_settings VALUES (?, ?)", settings.items())

    def insert(self, rows: Sequence[Row], vectors: Mapping[bytes, Vector]) -> None:
        used = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'rag_passages'"
        [last] = self._numbers(used, ())
        numbered, many = list(enumerate(rows, last + 1)), self.connection.executemany

        def passages() -> Iterable[Sequence[object]]:
            for number, row in numbered:
                origin = row.collection, row.document, row.version, row.source
                vector = to_bytes(vectors[row.digest])
                yield number, row.id, row.digest, *origin, row.metadata, row.text, vector

        many("INSERT INTO rag_passages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", passages())
        many(
            "INSERT INTO rag_words (rowid, terms) VALUES (?, ?)",
            ((number, row.terms) for number, row in numbered),
        )
        many(
            "INSERT OR IGNORE INTO rag_attributes VALUES (?, ?, ?)",
            (
                (key, _stored(value), number)
                for number, row in numbered
                for key, values in row.attributes.items()
                for value in values
            ),
        )

    def _numbers(self, query: str, parameters: Sequence[object]) -> list[int]:
        return [number for (number,) in self._execute(query, parameters)]

    def _remove(self, numbers: Iterable[int]) -> int:
        rows = [(number,) for number in sorted(numbers)]
        if rows:
            self.connection.executemany("DELETE FROM rag_passages WHERE number = ?", rows)
            self.connection.executemany("DELETE FROM rag_attributes WHERE number = ?", rows)
            self.connection.executemany("DELETE FROM rag_words WHERE rowid = ?", rows)
            self._execute("UPDATE rag_settings SET value = value + 1 WHERE name = 'deletions'")
        return len(rows)

    def delete(self, ids: Sequence[str] | None, conditions: Conditions) -> int:
        chosen = [set(self._numbers(*_selection(conditions)))] if conditions else []
        if ids is not None:
            query = "SELECT number FROM rag_passages WHERE id = ?"
            chosen.append({number for id in ids for number in self._numbers(query, [id])})
        return self._remove(set.intersection(*chosen))

    def delete_documents(self, collection: str, paths: Sequence[str]) -> None:
        query = "SELECT number FROM rag_passages WHERE collection = ? AND document = ?"
        self._remove(n for path in paths for n in self._numbers(query, [collection, path]))

    def count(self, conditions: Conditions) -> int:
        selection, parameters = _selection(conditions)
        return self._numbers(f"SELECT count(*) FROM ({selection or 'rag_passages'})", parameters)[0]

    def vectors(self, digests: Sequence[bytes]) -> dict[bytes, Vector]:
        query = "SELECT vector FROM rag_passages WHERE digest = ? LIMIT 1"
        return {d: from_bytes(data) for d in digests for (data,) in self._execute(query, [d])}

    def collections(self) -> Iterable[str]:
        query = "SELECT DISTINCT collection FROM rag_passages WHERE collection IS NOT NULL"
        return [name for (name,) in self._execute(query)]

    def versions(self, collection: str) -> Iterable[tuple[str, str, int]]:
        return self._execute(
            """SELECT document, min(version), count(*) FROM rag_passages
            WHERE collection = ? GROUP BY document""",
            [collection],
        )

    def _catch_up(self) -> None:
        """Bring the copy of the vectors up to date with what any process has written."""
        new, last = "FROM rag_passages WHERE number > ?", [self._matrix.last]
        [(count, deletions)] = self._execute(
            f"SELECT (SELECT count(*) {new}), value FROM rag_settings WHERE name = 'deletions'",
            last,
        )
        if deletions != self._deletions:
            self._matrix.keep(self._numbers("SELECT number FROM rag_passages", ()))
            self._deletions = deletions
        if count:
            rows = self._execute(f"SELECT number, vector {new} ORDER BY number", last)
            self._matrix.extend(rows, count)

    def _nearest(self, vector: Vector, top: int, conditions: Conditions) -> Ranking:
        self._catch_up()
        among = self._numbers(*_selection(conditions)) if conditions else None
        return self._matrix.nearest(vector, top, among)

    def _matching(self, words: Sequence[str], top: int, conditions: Conditions) -> Ranking:
        selection, parameters = _selection(conditions)
        # The plus sign keeps SQLite from running the text search once for each number.
        among = f"AND +rowid IN ({selection})" if conditions else ""
        return self._execute(
            f"""SELECT rowid, -bm25(rag_words) AS score FROM rag_words
            WHERE rag_words MATCH ? {among} ORDER BY score DESC, rowid LIMIT ?""",
            [" OR ".join(f'"{word}"' for word in words), *parameters, top],
        ).fetchall()

    def search(self, search: Search) -> Sequence[Hit]:
        mode, vector, words, conditions, depth, top = search
        near = [] if vector is None else self._nearest(vector, depth, conditions)
        alike = self._matching(words, depth, conditions) if words else []
        best = fuse_keys(map(dict, (near, alike)))[:top] if mode == "hybrid" else near or alike
        query = "SELECT id, text, source, metadata, ? FROM rag_passages WHERE number = ?"
        return [hit for number, score in best for hit in self._execute(query, (score, number))]
