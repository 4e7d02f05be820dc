"""An index's tables in PostgreSQL, with pgvector's HNSW and the built-in text search."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._vocabulary.errors import StoreError
from .._vocabulary.json import dumps, loads
from ._filters import AnyOf, Conditions
from ._rows import Row
from ._tables import Candidate, Hit, Search
from ._vectors import Vector, as_vector

MAX_DIMENSIONS = 4000  # Of halfvec in an HNSW index.
HNSW_CANDIDATES = 200
# Among so few rows that match a filter, HNSW is slower than comparing each, and misses some.
_EXACT_ROWS = 5000
# A tsvector holds at most 1 MB, in which each word takes a few bytes more than its own.
_MAX_TERMS_CHARACTERS = 150_000

_ROWS_PER_STATEMENT = 200  # So that no statement comes near the time limit.

# Terms have a table of their own, as changing a passage's row would add its vector to HNSW again.
_LOOK_UPS = (
    "CREATE INDEX ON {passages} (id)",
    """CREATE TABLE {terms} (
        number bigint PRIMARY KEY, size integer NOT NULL,
        attributes jsonb NOT NULL, words tsvector NOT NULL, terms text NOT NULL)""",
    "ALTER TABLE {terms} ALTER words SET STORAGE MAIN",
    "CREATE INDEX ON {terms} USING gin (attributes jsonb_path_ops)",
    "CREATE INDEX ON {terms} USING gin (words)",
)
_SCHEMA = (
    "CREATE TABLE {settings} (name text PRIMARY KEY, value text NOT NULL)",
    """CREATE TABLE {passages} (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL,
        digest bytea NOT NULL, collection text, document text, version text,
        source text, metadata text NOT NULL, text text NOT NULL, attributes jsonb NOT NULL)""",
    "CREATE INDEX ON {passages} (digest)",
    "CREATE INDEX ON {passages} (md5(collection), md5(document))",
    "CREATE INDEX ON {passages} USING gin (attributes jsonb_path_ops)",
    *_LOOK_UPS,
)
# A worker that still runs an older release fails without `words`, and so stores no old terms.
_FROM_FORMAT_1 = (
    "ALTER TABLE {passages} DROP CONSTRAINT {passages}_id_key, DROP words",
    *_LOOK_UPS,
)
_INSERT = """
    INSERT INTO {passages} (
        id, digest, collection, document, version, source, metadata, text, attributes, vector)
    SELECT * FROM unnest(
        %s::text[], %s::bytea[], %s::text[], %s::text[], %s::text[], %s::text[], %s::text[],
        %s::text[], %s::text[]::jsonb[], %s::text[]::halfvec[])
    RETURNING number
"""
_ADD_TERMS = """
    INSERT INTO {terms}
    SELECT number, length(terms), attributes, to_tsvector('english', terms), terms
    FROM unnest(%s::bigint[], %s::text[]) AS given (number, terms) JOIN {passages} USING (number)
"""

# HNSW may give up before it has found enough rows that match, and it cannot serve the second order.
_NEAREST = """
    WITH rough AS MATERIALIZED (
        SELECT number, vector <#> (TABLE query) AS distance FROM {passages}
        WHERE {where} AND {many} ORDER BY distance LIMIT %(depth)s),
    enough AS (SELECT count(*) = %(depth)s FROM rough)
    SELECT number FROM rough WHERE (TABLE enough)
    UNION ALL (
        SELECT number FROM {passages} WHERE {where} AND NOT (TABLE enough)
        ORDER BY -(vector <#> (TABLE query)) DESC, number LIMIT %(depth)s)
"""
_MANY = """EXISTS (
    WITH matching AS MATERIALIZED (SELECT FROM {passages} WHERE {where})
    SELECT FROM matching OFFSET %(few)s)
"""
# BM25 as SQLite's FTS5 has it. ts_rank adds 0.1 / 1.6449 / n² for a word's nth occurrence, which
# is solved for the count. The planner's estimate of the rows serves where they are many.
_SCORES = """
    WITH wanted AS (
        SELECT plainto_tsquery('english', term) AS word FROM unnest(%(terms)s::text[]) term UNION
        SELECT to_tsquery('english', stem || ':*') FROM unnest(%(stems)s::text[]) stem),
    hits AS MATERIALIZED (
        SELECT found.*, cardinality(numbers)::float8 AS df FROM wanted, LATERAL (
            SELECT array_agg(number) AS numbers, array_agg(ts_rank(words, word)) AS ranks,
                array_agg(size) AS sizes, sum(size)::float8 AS sizes_sum
            FROM {terms} WHERE words @@ word AND {where}) AS found),
    corpus AS MATERIALIZED (
        SELECT (SELECT sum(sizes_sum) / sum(df) FROM hits) AS usual, greatest(
            (SELECT max(df) FROM hits),
            CASE WHEN reltuples < 1000 THEN (SELECT count(*) FROM {terms}) ELSE reltuples END) AS n
        FROM pg_class WHERE oid = '{terms}'::regclass),
    weighted AS MATERIALIZED (
        SELECT hits.*, usual, greatest(ln((n - df + 0.5) / (df + 0.5)), 1e-6) AS idf
        FROM hits, corpus)
    SELECT number, sum(idf * 2.2 / (1 + (0.3 + size / usual * 0.9)
        / (1 / greatest(1.6449 - 16.449 * rank, 0.02) - 0.5))) AS score
    FROM weighted, unnest(numbers, ranks, sizes) AS hit (number, rank, size) GROUP BY number
"""
_NONE = "SELECT 0::bigint AS number, 0::float8 AS score WHERE false"
_CHOSEN = """
    WITH query AS MATERIALIZED (SELECT %(vector)s::halfvec AS wanted),
    scores AS MATERIALIZED ({scores}),
    chosen AS (
        SELECT number FROM ({nearest}) near UNION
        (SELECT number FROM scores ORDER BY score DESC, number LIMIT %(depth)s))
    SELECT number, {cosine}, coalesce(score, 0) FROM chosen LEFT JOIN scores USING (number)
"""
_COSINE = "(SELECT -(vector <#> (TABLE query)) FROM {passages} p WHERE p.number = chosen.number)"


def _json(value: object) -> str:
    return dumps(value).decode()


def _where(conditions: Conditions) -> tuple[str, dict[str, object]]:
    tests = ["true"]
    parameters: dict[str, object] = {}
    for at, (key, condition) in enumerate(conditions.items()):
        if isinstance(condition, AnyOf):
            tests.append(f"attributes @> ANY (%(any{at})s::text[]::jsonb[])")
            parameters[f"any{at}"] = [_json({key: [value]}) for value in condition.values]
        else:
            bounds = {f"b{n}": bound for n, bound in enumerate(condition.bounds.items())}
            path = " && ".join(f"@ {operator} ${name}" for name, (operator, _) in bounds.items())
            values = f"attributes -> %(key{at})s::text"
            tests.append(f"jsonb_path_exists({values}, '$[*] ? ({path})', %(bounds{at})s::jsonb)")
            parameters[f"key{at}"] = key
            parameters[f"bounds{at}"] = _json({name: bound for name, (_, bound) in bounds.items()})
    return " AND ".join(tests), parameters


class PostgresTables:
    """`name` is a plain identifier."""

    def __init__(self, connection: Any, name: str) -> None:
        self._connection = connection
        self._names = {table: f"{name}_{table}" for table in ("passages", "settings", "terms")}

    def _execute(self, statement: str, *parameters: object) -> Any:
        return self._run(statement, parameters or None)

    def _run(self, statement: str, parameters: object, where: str = "") -> Any:
        return self._connection.execute(statement.format(**self._names, where=where), parameters)

    def settings(self) -> dict[str, str]:
        # Unlike to_regclass, this sees a table that was made while we waited for the lock.
        exists = "SELECT FROM pg_class WHERE relname = '{settings}' AND pg_table_is_visible(oid)"
        if self._execute(exists).rowcount:
            return dict(self._execute("SELECT name, value FROM {settings}").fetchall())
        return {}

    def create(self) -> None:
        self._execute("SELECT pg_advisory_xact_lock(hashtext('trio_agents.rag'))")
        self._execute("CREATE EXTENSION IF NOT EXISTS vector")
        [(version,)] = self._execute("SELECT extversion FROM pg_extension WHERE extname = 'vector'")
        if tuple(map(int, version.split(".")[:2])) < (0, 8):
            raise StoreError(f"an index needs pgvector 0.8 or later, not {version}")
        for statement in _SCHEMA:
            self._execute(statement)

    def migrate(self, terms: Callable[[str, str | None, str, str | None], str]) -> None:
        for statement in _FROM_FORMAT_1:
            self._execute(statement)
        query = """SELECT number, text, source, metadata, collection FROM {passages}
            WHERE number > %s ORDER BY number LIMIT %s"""
        last = 0
        while rows := self._execute(query, last, _ROWS_PER_STATEMENT).fetchall():
            self._add_terms([row[0] for row in rows], [terms(*row[1:]) for row in rows])
            last = rows[-1][0]
        self._execute("ANALYZE {terms}")

    def _add_terms(self, numbers: list[int], terms: list[str]) -> None:
        self._execute(_ADD_TERMS, numbers, [each[:_MAX_TERMS_CHARACTERS] for each in terms])

    def record(self, settings: Mapping[str, str]) -> None:
        for setting in settings.items():
            self._execute(
                """INSERT INTO {settings} VALUES (%s, %s)
                ON CONFLICT (name) DO UPDATE SET value = excluded.value""",
                *setting,
            )
        if "dimensions" in settings:
            self._add_vectors(int(settings["dimensions"]))

    def _add_vectors(self, dimensions: int) -> None:
        if dimensions > MAX_DIMENSIONS:
            raise StoreError(f"pgvector indexes {MAX_DIMENSIONS} dimensions, not {dimensions}")
        self._execute(f"ALTER TABLE {{passages}} ADD vector halfvec({dimensions}) NOT NULL")
        self._execute("ALTER TABLE {passages} ALTER vector SET STORAGE MAIN")
        self._execute(
            "CREATE INDEX {passages}_hnsw ON {passages} USING hnsw (vector halfvec_ip_ops)"
        )

    def insert(self, rows: Sequence[Row], vectors: Mapping[bytes, Vector]) -> None:
        def values(row: Row) -> Sequence[object]:
            origin = row.collection, row.document, row.version, row.source
            searched = _json(row.attributes), _json(vectors[row.digest].tolist())
            return row.id, row.digest, *origin, row.metadata, row.text, *searched

        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            batch = rows[start : start + _ROWS_PER_STATEMENT]
            added = self._execute(_INSERT, *map(list, zip(*map(values, batch), strict=True)))
            self._add_terms(sorted(number for (number,) in added), [row.terms for row in batch])

    def holders(self, ids: Sequence[str], conditions: Conditions) -> list[tuple[int, str, str]]:
        where, parameters = _where(conditions)
        query = "SELECT number, id, metadata FROM {passages} WHERE id = ANY (%(ids)s) AND {where}"
        return list(self._run(query, {**parameters, "ids": list(ids)}, where))

    def remove(self, numbers: Sequence[int]) -> None:
        for start in range(0, len(numbers), size := 25 * _ROWS_PER_STATEMENT):
            batch = list(numbers[start : start + size])
            for table in ("{passages}", "{terms}"):
                self._execute(f"DELETE FROM {table} WHERE number = ANY (%s::bigint[])", batch)

    def delete(self, conditions: Conditions) -> int:
        where, parameters = _where(conditions)
        found = self._run("SELECT number FROM {passages} WHERE {where}", parameters, where)
        self.remove(numbers := [number for (number,) in found])
        return len(numbers)

    def delete_documents(self, collection: str, paths: Sequence[str]) -> None:
        query = """SELECT number FROM {passages} WHERE md5(collection) = md5(%s) AND collection = %s
            AND md5(document) = ANY (ARRAY(SELECT md5(unnest(%s::text[]))))
            AND document = ANY (%s)"""
        if paths:
            found = self._execute(query, collection, collection, list(paths), list(paths))
            self.remove([number for (number,) in found])

    def count(self, conditions: Conditions) -> int:
        where, parameters = _where(conditions)
        query = "SELECT count(*) FROM {passages} WHERE {where}"
        return int(self._run(query, parameters, where).fetchone()[0])

    def vectors(self, digests: Sequence[bytes]) -> dict[bytes, Vector]:
        query = "SELECT DISTINCT ON (digest) digest, vector FROM {passages} WHERE digest = ANY (%s)"
        return {digest: as_vector(loads(v)) for digest, v in self._execute(query, list(digests))}

    def collections(self) -> Iterable[str]:
        query = "SELECT DISTINCT collection FROM {passages} WHERE collection IS NOT NULL"
        return [name for (name,) in self._execute(query)]

    def versions(self, collection: str) -> Iterable[tuple[str, str, int]]:
        query = """SELECT document, min(version), count(*) FROM {passages}
            WHERE md5(collection) = md5(%s) AND collection = %s GROUP BY document"""
        return list(self._execute(query, collection, collection))

    def metadata_in(self, collection: str) -> str | None:
        query = """SELECT metadata FROM {passages}
            WHERE md5(collection) = md5(%s) AND collection = %s LIMIT 1"""
        return next((each for (each,) in self._execute(query, collection, collection)), None)

    def candidates(self, search: Search) -> list[Candidate]:
        vector, keywords, conditions, depth = search[:4]
        where, parameters = _where(conditions)
        parameters.update(depth=depth, few=_EXACT_ROWS, vector=None)
        scores, nearest, cosine = _NONE, _NONE, "0"
        if keywords is not None:
            parameters.update(terms=keywords.terms, stems=keywords.stems)
            scores = _SCORES
        if vector is not None:
            parameters["vector"] = _json(vector.tolist())
            nearest, cosine = _NEAREST.replace("{many}", _MANY if conditions else "true"), _COSINE
        if vector is not None and depth > HNSW_CANDIDATES:
            self._execute(f"SET LOCAL hnsw.ef_search = {depth:d}")
        query = _CHOSEN.format(scores=scores, nearest=nearest, cosine=cosine)
        return [Candidate(*row) for row in self._run(query, parameters, where)]

    def terms(self, numbers: Sequence[int]) -> dict[int, str]:
        query = "SELECT number, terms FROM {terms} WHERE number = ANY (%s::bigint[])"
        return dict(self._execute(query, list(numbers)).fetchall())

    def hits(self, scores: Mapping[int, float]) -> list[Hit]:
        query = """SELECT number, id, text, source, metadata FROM {passages}
            WHERE number = ANY (%s::bigint[])"""
        rows = self._execute(query, list(scores))
        hits = {
            n: (id, text, source, metadata, scores[n]) for n, id, text, source, metadata in rows
        }
        return [hits[number] for number in scores]
