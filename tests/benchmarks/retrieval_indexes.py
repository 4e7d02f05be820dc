"""Latency, and recall against exact search, of SQLite and pgvector.

The passages and vectors are those of kb.db, which `trio-agents ingest` wrote. If it has too few,
each further passage is a copy whose vector is moved part of the way towards another's.

OPENBLAS_NUM_THREADS=1 python -m tests.benchmarks.retrieval_indexes kb.db 10000
"""

import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing

import numpy as np
import psycopg
import trio

from tests.benchmarks.retrieval_quality import QUESTIONS
from tests.support.postgres import shared_server
from trio_agents import rag

TENANTS = 100


class Lookup:
    name = "lookup"

    def __init__(self, vectors):
        self._vectors = vectors

    async def embed(self, texts):
        return [self._vectors[text] for text in texts]


def corpus(database, size):
    with closing(sqlite3.connect(database)) as connection:
        rows = connection.execute(
            "SELECT text, vector FROM rag_passages LIMIT ?", [size]
        ).fetchall()
    real = np.array([np.frombuffer(vector, "<f4") for _, vector in rows])
    vectors = real[np.arange(size) % len(real)]
    vectors[len(real) :] += (
        0.6 * real[np.random.default_rng(0).integers(len(real), size=size - len(real))]
    )
    print(f"{size:,} passages, of which {len(real):,} are real")
    texts = [f"{rows[n % len(rows)][0]} #{n}" for n in range(size)]
    return texts, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


async def fill(index, texts):
    for start in range(0, len(texts), 1000):
        await index.upsert(
            rag.Content(text, id=str(n), metadata={"tenant": n % TENANTS})
            for n, text in enumerate(texts[start : start + 1000], start)
        )


async def load(index, texts, connection):
    """Building the HNSW index afterwards is faster than adding each row to it."""
    await fill(index, texts[:1])
    query = "SELECT indexdef FROM pg_indexes WHERE indexname = 'rag_passages_hnsw'"
    [(definition,)] = connection.execute(query)
    connection.execute("DROP INDEX rag_passages_hnsw")
    await fill(index, texts)
    connection.execute("SET maintenance_work_mem = '1GB'; SET max_parallel_maintenance_workers = 0")
    connection.execute(definition)


async def measure(index, queries, vectors):
    for mode, where in (
        ("vectors", None),
        ("vectors", {"tenant": 0}),
        ("hybrid", None),
        ("hybrid", {"tenant": 0}),
    ):
        await index.search(next(iter(queries)), where=where, mode=mode)
        step, times, hits = TENANTS if where else 1, [], 0
        for query, vector in queries.items():
            start = time.perf_counter()
            found = await index.search(query, top=10, where=where, mode=mode)
            times.append((time.perf_counter() - start) * 1000)
            tenth = np.sort(vectors[::step] @ vector)[-10]
            hits += sum(vectors[int(content.id)] @ vector >= tenth - 1e-6 for content in found)
        recall = f", recall@10 {hits / 10 / len(queries):.3f}" if mode == "vectors" else ""
        print(
            f"{type(index).__name__:13} {mode:7} {'1% filter' if where else 'no filter'}: median "
            f"{statistics.median(times):.1f} ms, p95 {np.percentile(times, 95):.1f} ms{recall}",
            flush=True,
        )


async def main(database, size):
    texts, vectors = corpus(database, int(size))
    questions = [question["question"] for question in QUESTIONS]
    embedded = np.array(await rag.LocalEmbeddings().embed(questions), np.float32)
    queries = dict(zip(questions, embedded, strict=True))
    embedder = Lookup(dict(zip(texts, vectors, strict=True)) | queries)
    with tempfile.TemporaryDirectory() as folder:
        async with rag.SQLiteIndex(f"{folder}/kb.db", embedder) as index:
            start = time.perf_counter()
            await fill(index, texts)
            print(f"SQLite filled in {time.perf_counter() - start:.0f} s")
            await measure(index, queries, vectors)
    dsn = shared_server().new_database()
    async with rag.PostgresIndex(dsn, embedder) as index:
        start = time.perf_counter()
        with psycopg.connect(dsn, autocommit=True) as connection:
            await (fill(index, texts) if len(texts) <= 10_000 else load(index, texts, connection))
            print(f"PostgreSQL filled in {time.perf_counter() - start:.0f} s")
            connection.execute("VACUUM ANALYZE")  # As autovacuum would have, in time.
        await measure(index, queries, vectors)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
