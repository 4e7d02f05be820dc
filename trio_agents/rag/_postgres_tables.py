"""An index's tables in PostgreSQL, with pgvector's HNSW and the built-in text search."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._vocabulary.errors import StoreError
from .._vocabulary.extras import needs_extra
from .._vocabulary.json import dumps, loads
from ._filters import AnyOf, Conditions
from ._fusion import DAMPING
from ._index import Hit, Row, Search
from ._vectors import Vector, as_vector

with needs_extra("postgres"):
    from psycopg import ClientCursor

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

# A search is one statement, so it takes one round trip and sees one state of the index.
# HNSW may give up before it has found enough rows that match, and it cannot serve the second order.
_NEAREST = """
    WITH query AS MATERIALIZED (SELECT %(vector)s::halfvec AS wanted),
    rough AS MATERIALIZED (
        SELECT number, vector <#> (TABLE query) AS distance FROM {passages}
        WHERE {where} AND {many} ORDER BY distance LIMIT %(depth)s),
    enough AS (SELECT count(*) = %(depth)s FROM rough)
    SELECT number, -distance AS score FROM rough WHERE (TABLE enough)
    UNION ALL (
        SELECT number, -(vector <#> (TABLE query)) AS score FROM {passages}
        WHERE {where} AND NOT (TABLE enough) ORDER BY score DESC, number LIMIT %(depth)s)
"""
_MANY = """EXISTS (
    WITH matching AS MATERIALIZED (SELECT FROM {passages} WHERE {where})
    SELECT FROM matching OFFSET %(few)s)
"""
# ts_rank does not know how rare a word is, so each word's rank is weighted as in BM25.
_MATCHING = """
    WITH wanted AS (
        SELECT DISTINCT plainto_tsquery('english', term) AS word
        FROM unnest(%(words)s::text[]) term),
    hits AS MATERIALIZED (
        SELECT numbers, ranks, cardinality(numbers)::float8 AS df FROM wanted, LATERAL (
            SELECT array_agg(number) AS numbers, array_agg(ts_rank(words, word, 1)) AS ranks
            FROM {passages} WHERE words @@ word AND {where}) AS found),
    total AS (
        SELECT greatest(reltuples, (SELECT sum(df) FROM hits)) AS n
        FROM pg_class WHERE oid = '{passages}'::regclass)
    SELECT number, sum(rank * ln(1 + (n - df + 0.5) / (df + 0.5))) AS score
    FROM hits, total, unnest(numbers, ranks) AS hit (number, rank)
    GROUP BY number ORDER BY score DESC, number LIMIT %(depth)s
"""
_RANK = "row_number() OVER (ORDER BY score DESC, number) AS rank"
_HIT = "SELECT id, text, source, metadata, score"
_SEARCHES = {
    "vectors": f"{_HIT} FROM ({_NEAREST}) best",
    "keywords": f"{_HIT} FROM ({_MATCHING}) best",
    # This gives what `fuse_keys` would.
    "hybrid": f"""{_HIT} FROM (
        SELECT number, sum(1 / ({DAMPING} + rank)::float8) AS score, min(start + rank) AS seen
        FROM (
            SELECT number, {_RANK}, 0 AS start FROM ({_NEAREST}) near UNION ALL
            SELECT number, {_RANK}, %(depth)s FROM ({_MATCHING}) alike) ranked
        GROUP BY number ORDER BY score DESC, seen LIMIT %(top)s) best""",
}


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
    """`check` raises once the transaction should stop. `name` is a plain identifier."""

    def __init__(self, connection: Any, name: str, check: Callable[[], None]) -> None:
        self._connection, self._check = connection, check
        self._names = {"passages": f"{name}_passages", "settings": f"{name}_settings"}

    def _execute(self, statement: str, *parameters: object) -> Any:
        return self._run(statement, parameters or None)

    def _run(self, statement: str, parameters: object, where: str = "") -> Any:
        self._check()
        # A prepared plan would ignore how selective each filter is.
        query = statement.format(**self._names, where=where)
        return self._connection.execute(query, parameters, prepare=False)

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
            where += " AND id = ANY (%(ids)s)"
            parameters["ids"] = list(ids)
        query = "DELETE FROM {passages} WHERE {where}"
        return int(self._run(query, parameters, where).rowcount)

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

    def search(self, search: Search) -> Sequence[Hit]:
        self._check()
        cursor = self._connection.execute(self.statements_for(search), prepare=False)
        cursor.nextset()
        return list(cursor.fetchall())

    def statements_for(self, search: Search) -> str:
        """Settings, and then the query. libpq quotes the values, so that both can go at once."""
        mode, vector, words, conditions, depth, top = search
        where, parameters = _where(conditions)
        text = None if vector is None else _json(vector.tolist())
        parameters.update(vector=text, words=list(words), depth=depth, top=top, few=_EXACT_ROWS)
        statements = f"""
            SELECT set_config('jit', 'off', true),
                set_config('hnsw.iterative_scan', 'strict_order', true),
                set_config('hnsw.ef_search', '{max(depth, _CANDIDATES)}', true);
            {_SEARCHES[mode].replace("{many}", _MANY if conditions else "true")}
            JOIN {{passages}} USING (number)
            ORDER BY score DESC, {"seen" if mode == "hybrid" else "number"}"""
        filled = statements.format(**self._names, where=where)
        return ClientCursor(self._connection).mogrify(filled, parameters)
