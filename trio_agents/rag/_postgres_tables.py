"""An index's tables in PostgreSQL, with pgvector's HNSW and the built-in text search."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._vocabulary.errors import StoreError
from .._vocabulary.json import dumps, loads
from ._filters import AnyOf, Conditions
from ._index import Ranking, Row
from ._vectors import Vector, as_vector

MAX_DIMENSIONS = 4000  # Of halfvec in an HNSW index.
_CANDIDATES = 200
# Among so few rows that match a filter, HNSW is slower than comparing each, and misses some.
_EXACT_ROWS = 5000
# A tsvector holds at most 1 MB, in which each word takes a few bytes more than its own.
_MAX_TERMS_CHARACTERS = 150_000

_SCHEMA = (
    "CREATE TABLE {settings} (name text PRIMARY KEY, value text NOT NULL)",
    """CREATE TABLE {passages} (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL UNIQUE,
        digest bytea NOT NULL, collection text, document text, version text,
        source text, metadata text NOT NULL, text text NOT NULL,
        attributes jsonb NOT NULL, words tsvector NOT NULL)""",
    "ALTER TABLE {passages} ALTER words SET STORAGE MAIN",
    "CREATE INDEX ON {passages} (digest)",
    "CREATE INDEX ON {passages} (md5(collection), md5(document))",
    "CREATE INDEX ON {passages} USING gin (attributes jsonb_path_ops)",
    "CREATE INDEX ON {passages} USING gin (words)",
)

# ts_rank does not know how rare a word is, so each word's rank is weighted as in BM25.
_MATCHING = """
    WITH wanted AS (
        SELECT DISTINCT plainto_tsquery('english', term) AS word FROM unnest(%s::text[]) term),
    hits AS MATERIALIZED (
        SELECT numbers, ranks, cardinality(numbers)::float8 AS df FROM wanted, LATERAL (
            SELECT array_agg(number) AS numbers, array_agg(ts_rank(words, word, 1)) AS ranks
            FROM {passages} WHERE words @@ word AND {where}) AS found),
    total AS (
        SELECT greatest(reltuples, (SELECT sum(df) FROM hits)) AS n
        FROM pg_class WHERE oid = '{passages}'::regclass)
    SELECT number, sum(rank * ln(1 + (n - df + 0.5) / (df + 0.5))) AS score
    FROM hits, total, unnest(numbers, ranks) AS hit (number, rank)
    GROUP BY number ORDER BY score DESC, number LIMIT %s
"""


def _json(value: object) -> str:
    return dumps(value).decode()


def _where(conditions: Conditions) -> tuple[str, list[object]]:
    tests = ["true"]
    parameters: list[object] = []
    for key, condition in conditions.items():
        if isinstance(condition, AnyOf):
            tests.append("attributes @> ANY (%s::text[]::jsonb[])")
            parameters.append([_json({key: [value]}) for value in condition.values])
        else:
            bounds = {f"b{n}": bound for n, bound in enumerate(condition.bounds.items())}
            path = " && ".join(f"@ {operator} ${name}" for name, (operator, _) in bounds.items())
            tests.append(f"jsonb_path_exists(attributes -> %s::text, '$[*] ? ({path})', %s::jsonb)")
            parameters += key, _json({name: bound for name, (_, bound) in bounds.items()})
    return " AND ".join(tests), parameters


class PostgresTables:
    """`check` raises once the transaction should stop. `name` is a plain identifier."""

    def __init__(self, connection: Any, name: str, check: Callable[[], None]) -> None:
        self._connection, self._check = connection, check
        self._names = {"passages": f"{name}_passages", "settings": f"{name}_settings"}

    def _execute(self, statement: str, *parameters: object, where: str = "") -> Any:
        self._check()
        # A prepared plan would ignore how selective each filter is.
        query = statement.format(**self._names, where=where)
        return self._connection.execute(query, parameters or None, prepare=False)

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

    def record(self, settings: Mapping[str, str]) -> None:
        for setting in settings.items():
            self._execute("INSERT INTO {settings} VALUES (%s, %s)", *setting)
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
        def values() -> Iterable[Sequence[object]]:
            for row in rows:
                self._check()
                origin = row.collection, row.document, row.version, row.source
                searched = _json(row.attributes), row.terms[:_MAX_TERMS_CHARACTERS]
                vector = _json(vectors[row.digest].tolist())
                yield row.id, row.digest, *origin, row.metadata, row.text, *searched, vector

        if rows:
            statement = """INSERT INTO {passages} VALUES (
                DEFAULT, %s, %s, %s, %s, %s, %s, %s, %s, %s, to_tsvector('english', %s), %s)"""
            self._connection.cursor().executemany(statement.format(**self._names), values())

    def delete(self, ids: Sequence[str] | None, conditions: Conditions) -> int:
        where, parameters = _where(conditions)
        if ids is not None:
            where += " AND id = ANY (%s)"
            parameters.append(list(ids))
        return int(
            self._execute("DELETE FROM {passages} WHERE {where}", *parameters, where=where).rowcount
        )

    def delete_documents(self, collection: str, paths: Sequence[str]) -> None:
        for path in paths:
            self._execute(
                """DELETE FROM {passages} WHERE md5(collection) = md5(%s) AND collection = %s
                AND md5(document) = md5(%s) AND document = %s""",
                *(collection, collection, path, path),
            )

    def count(self, conditions: Conditions) -> int:
        where, parameters = _where(conditions)
        query = "SELECT count(*) FROM {passages} WHERE {where}"
        return int(self._execute(query, *parameters, where=where).fetchone()[0])

    def vectors(self, digests: Sequence[bytes]) -> dict[bytes, Vector]:
        if "dimensions" not in self.settings():
            return {}
        query = "SELECT DISTINCT ON (digest) digest, vector FROM {passages} WHERE digest = ANY (%s)"
        return {digest: as_vector(loads(v)) for digest, v in self._execute(query, list(digests))}

    def collections(self) -> Iterable[str]:
        query = "SELECT DISTINCT collection FROM {passages} WHERE collection IS NOT NULL"
        return [name for (name,) in self._execute(query)]

    def versions(self, collection: str) -> Iterable[tuple[str, str, int]]:
        query = """SELECT document, min(version), count(*) FROM {passages}
            WHERE md5(collection) = md5(%s) AND collection = %s GROUP BY document"""
        return list(self._execute(query, collection, collection))

    def nearest(self, vector: Vector, top: int, conditions: Conditions) -> Ranking:
        def search(order: str) -> Ranking:
            query = f"""SELECT number, -(vector <#> %s::halfvec) FROM {{passages}} WHERE {{where}}
                ORDER BY {order} LIMIT %s"""
            return list(self._execute(query, text, *parameters, text, top, where=where))

        text, (where, parameters) = _json(vector.tolist()), _where(conditions)
        exact = "(vector <#> %s::halfvec) + 0, number"  # HNSW cannot serve this order.
        if conditions:
            query = """WITH matching AS MATERIALIZED (SELECT FROM {passages} WHERE {where})
                SELECT FROM matching OFFSET %s LIMIT 1"""
            if not self._execute(query, *parameters, _EXACT_ROWS, where=where).rowcount:
                return search(exact)
        self._execute(
            f"SET LOCAL hnsw.ef_search = {max(top, _CANDIDATES)};"
            "SET LOCAL hnsw.iterative_scan = strict_order"
        )
        found = search("vector <#> %s::halfvec")
        # HNSW may give up before it has found enough rows that match.
        return found if len(found) == top else search(exact)

    def matching(self, words: Sequence[str], top: int, conditions: Conditions) -> Ranking:
        where, parameters = _where(conditions)
        return list(self._execute(_MATCHING, list(words), *parameters, top, where=where))

    def fetch(self, numbers: Sequence[int]) -> Iterable[tuple[int, str, str, str | None, str]]:
        query = "SELECT number, id, text, source, metadata FROM {passages} WHERE number = ANY (%s)"
        return list(self._execute(query, list(numbers)))
