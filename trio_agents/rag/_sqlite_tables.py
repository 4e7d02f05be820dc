"""An index's tables in SQLite. Vectors are searched exactly, in a copy that is kept in memory."""

import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence

from .._vocabulary.errors import FormatError
from ._filters import AnyOf, Conditions, Scalar
from ._keywords import Keywords
from ._rows import Row
from ._tables import Candidate, Hit, Search
from ._vectors import Matrix, Vector, from_bytes, to_bytes

# A number is never used twice, so a reader can tell which rows are new to it.
_PASSAGES = """CREATE TABLE rag_passages (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, digest BLOB NOT NULL,
    collection TEXT, document TEXT, version TEXT,
    source TEXT, metadata TEXT NOT NULL, text TEXT NOT NULL, vector BLOB NOT NULL)"""
_LOOK_UPS = (
    "CREATE INDEX rag_by_id ON rag_passages (id)",
    "CREATE INDEX rag_by_digest ON rag_passages (digest)",
    """CREATE INDEX rag_by_document ON rag_passages (collection, document, version)
        WHERE collection IS NOT NULL""",
    "CREATE VIRTUAL TABLE rag_terms USING fts5(terms, tokenize='porter ascii')",
)
_SCHEMA = (
    "CREATE TABLE rag_settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    _PASSAGES,
    """CREATE TABLE rag_attributes (
        key TEXT, value, number INTEGER, PRIMARY KEY (key, value, number)) WITHOUT ROWID""",
    "CREATE INDEX rag_attributes_by_number ON rag_attributes (number)",
    *_LOOK_UPS,
)
# Ids were unique, which SQLite cannot alter in place. A worker that still runs an older release
# fails to write without `rag_words`, where it would have stored the old terms.
_FROM_FORMAT_1 = (
    "DROP TABLE rag_words",
    "ALTER TABLE rag_passages RENAME TO rag_old",
    _PASSAGES,
    "UPDATE sqlite_sequence SET name = 'rag_passages' WHERE name = 'rag_old'",
    "INSERT INTO rag_passages SELECT * FROM rag_old",
    "DROP TABLE rag_old",
    *_LOOK_UPS,
)
_ADD_TERMS = "INSERT INTO rag_terms (rowid, terms) VALUES (?, ?)"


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
        self._matrix = Matrix()
        self._deletions: object = None

    def _execute(self, statement: str, parameters: Sequence[object] = ()) -> sqlite3.Cursor:
        return self.connection.execute(statement, parameters)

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

    def migrate(self, terms: Callable[[str, str | None, str, str | None], str]) -> None:
        for statement in _FROM_FORMAT_1:
            self._execute(statement)
        rows = self._execute("SELECT number, text, source, metadata, collection FROM rag_passages")
        self.connection.executemany(_ADD_TERMS, ((number, terms(*row)) for number, *row in rows))

    def record(self, settings: Mapping[str, str]) -> None:
        self.connection.executemany("REPLACE INTO rag_settings VALUES (?, ?)", settings.items())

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
        many(_ADD_TERMS, ((number, row.terms) for number, row in numbered))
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

    def remove(self, numbers: Iterable[int]) -> None:
        rows = [(number,) for number in sorted(numbers)]
        if rows:
            self.connection.executemany("DELETE FROM rag_passages WHERE number = ?", rows)
            self.connection.executemany("DELETE FROM rag_attributes WHERE number = ?", rows)
            self.connection.executemany("DELETE FROM rag_terms WHERE rowid = ?", rows)
            self._execute("UPDATE rag_settings SET value = value + 1 WHERE name = 'deletions'")

    def holders(self, ids: Sequence[str], conditions: Conditions) -> list[tuple[int, str, str]]:
        query = "SELECT number, id, metadata FROM rag_passages WHERE id = ?"
        held = [row for id in ids for row in self._execute(query, [id])]
        matching = set(self._numbers(*_selection(conditions))) if conditions else None
        return [row for row in held if matching is None or row[0] in matching]

    def delete(self, conditions: Conditions) -> int:
        self.remove(numbers := self._numbers(*_selection(conditions)))
        return len(numbers)

    def delete_documents(self, collection: str, paths: Sequence[str]) -> None:
        query = "SELECT number FROM rag_passages WHERE collection = ? AND document = ?"
        self.remove(n for path in paths for n in self._numbers(query, [collection, path]))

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

    def metadata_in(self, collection: str) -> str | None:
        query = "SELECT metadata FROM rag_passages WHERE collection = ? LIMIT 1"
        return next((metadata for (metadata,) in self._execute(query, [collection])), None)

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

    def _nearest(self, vector: Vector, top: int, conditions: Conditions) -> dict[int, float]:
        self._catch_up()
        among = self._numbers(*_selection(conditions)) if conditions else None
        return dict(self._matrix.nearest(vector, top, among))

    def _matching(self, keywords: Keywords, search: Search, near: list[int]) -> dict[int, float]:
        selection, parameters = _selection(search.conditions)
        # The plus sign keeps SQLite from running the text search once for each number.
        among = f"AND +rowid IN ({selection})" if selection else ""
        wanted = [f'"{term}"' for term in keywords.terms] + [f'"{s}"*' for s in keywords.stems]
        if not wanted:
            return {}
        rows = self._execute(
            f"""SELECT rowid, -bm25(rag_terms) AS score FROM rag_terms
            WHERE rag_terms MATCH ? {among}
            ORDER BY +rowid IN ({_marks(near)}) DESC, score DESC, rowid LIMIT ?""",
            [" OR ".join(wanted), *parameters, *near, search.depth + len(near)],
        ).fetchall()
        rows.sort(key=lambda row: (-row[1], row[0]))
        return dict(rows[: search.depth] + [row for row in rows if row[0] in near])

    def candidates(self, search: Search) -> list[Candidate]:
        vector, keywords = search.vector, search.keywords
        cosines = {} if vector is None else self._nearest(vector, search.depth, search.conditions)
        scores = self._matching(keywords, search, [*cosines]) if keywords else {}
        if vector is not None and (others := [n for n in scores if n not in cosines]):
            cosines.update(zip(others, self._matrix.cosines(vector, others), strict=True))
        return [Candidate(n, cosines.get(n, 0), scores.get(n, 0)) for n in cosines or scores]

    def terms(self, numbers: Sequence[int]) -> dict[int, str]:
        query = f"SELECT rowid, terms FROM rag_terms WHERE rowid IN ({_marks(numbers)})"
        return dict(self._execute(query, numbers))

    def hits(self, scores: Mapping[int, float]) -> list[Hit]:
        query = "SELECT id, text, source, metadata, ? FROM rag_passages WHERE number = ?"
        return [hit for n, score in scores.items() for hit in self._execute(query, (score, n))]
