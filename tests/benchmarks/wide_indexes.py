"""Each index, small and large, beside the cheapest peer that does the same job.

    python -m tests.benchmarks.wide_indexes [Memory] [SQLite] [PostgreSQL]

Needs numpy, uvloop, pytest, langchain-community, sqlite-vec, langchain-postgres and agno, a Python
whose sqlite3 can load extensions, and PostgreSQL with pgvector on PATH. The embedder is a look-up.
"""

import gc
import itertools
import logging
import statistics
import sys
import tempfile
import time
import tracemalloc
import warnings
from contextlib import asynccontextmanager, closing
from functools import partial

import numpy as np
import psycopg
import trio
import uvloop

from tests.benchmarks import _cpu  # noqa: F401  It turns the peers' telemetry off.
from tests.support.postgres import shared_server
from trio_agents import rag

DIMENSIONS, TOP, QUERIES = 384, 5, 10
VECTORS = {}
_tables = (f"t{number}" for number in itertools.count())


def corpus(size):
    """Passages of 80 words with Zipf's frequencies, and queries of four words from some."""
    random = np.random.default_rng(0)
    weights = 1 / np.arange(10, 20_010)
    words = random.choice(len(weights), (size + 1, 80), p=weights / weights.sum())
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    VECTORS.update(zip(texts, random.standard_normal((size + 1, DIMENSIONS)).tolist(), strict=True))
    queries = {" ".join(text.split()[:4]): text for text in texts[1 :: size // QUERIES]}
    VECTORS.update({query: VECTORS[text] for query, text in queries.items()})
    return texts, queries


def look_up(texts):
    return [VECTORS.get(text) or [1.0] * DIMENSIONS for text in texts]


def metadata(number):
    return {"tenant": number % 10}


# Each store gives `upsert(texts, first_number)`, and a search for each mode that it has.


@asynccontextmanager
async def ours(kind, place):
    class Lookup:
        name = "lookup"

        async def embed(self, texts):
            return look_up(texts)

    async def upsert(texts, first):
        await index.upsert(
            rag.Content(text, id=str(n), metadata=metadata(n))
            for n, text in enumerate(texts, first)
        )

    async def search(mode, query):
        return [found.text for found in await index.search(query, top=TOP, mode=mode)]

    make = {
        "Memory": rag.MemoryIndex,
        "SQLite": partial(rag.SQLiteIndex, f"{place}/{next(_tables)}.db"),
        "PostgreSQL": partial(rag.PostgresIndex, place, name=next(_tables)),
    }
    async with make[kind](Lookup()) as index:
        yield upsert, {mode: partial(search, mode) for mode in ("vectors", "hybrid")}


def langchain_embeddings():
    from langchain_core.embeddings import Embeddings

    class Lookup(Embeddings):
        def embed_documents(self, texts):
            return look_up(texts)

        def embed_query(self, text):
            return look_up([text])[0]

        async def aembed_documents(self, texts):
            return look_up(texts)

        async def aembed_query(self, text):
            return look_up([text])[0]

    return Lookup()


async def langchain_upsert(store, texts, first):
    numbers = range(first, first + len(texts))
    await store.aadd_texts(texts, [*map(metadata, numbers)], ids=[*map(str, numbers)])


async def langchain_search(store, query, **options):
    return [found.page_content for found in await store.asimilarity_search(query, TOP, **options)]


@asynccontextmanager
async def langchain_memory(_):
    from langchain_core.vectorstores import InMemoryVectorStore

    store = InMemoryVectorStore(langchain_embeddings())
    yield partial(langchain_upsert, store), {"vectors": partial(langchain_search, store)}


@asynccontextmanager
async def langchain_sqlite(folder):
    """It has only blocking methods, which run on the loop here. It appends, and has no ids."""
    from langchain_community.vectorstores import SQLiteVec

    async def upsert(texts, first):
        store.add_texts(texts, [metadata(n) for n in range(first, first + len(texts))])

    async def search(query):
        return [found.page_content for found in store.similarity_search(query, TOP)]

    with closing(SQLiteVec.create_connection(f"{folder}/{next(_tables)}.db")) as connection:
        store = SQLiteVec("passages", connection, langchain_embeddings())
        yield upsert, {"vectors": search}


@asynccontextmanager
async def langchain_postgres(dsn):
    from langchain_postgres import Column, PGEngine, PGVectorStore
    from langchain_postgres.v2 import hybrid_search_config as hybrid
    from langchain_postgres.v2.indexes import HNSWIndex
    from sqlalchemy.ext.asyncio import create_async_engine

    def config(**options):
        fuse = hybrid.reciprocal_rank_fusion
        return hybrid.HybridSearchConfig(tsv_column="words", fusion_function=fuse, **options)

    def both(query):
        chosen = config(fts_query=query, primary_top_k=TOP, secondary_top_k=TOP)
        return langchain_search(store, query, hybrid_search_config=chosen)

    engine = PGEngine.from_engine(create_async_engine(dsn.replace(":", "+asyncpg:", 1)))
    table, id = next(_tables), Column("langchain_id", "TEXT")
    await engine.ainit_vectorstore_table(
        table, DIMENSIONS, id_column=id, hybrid_search_config=config()
    )
    store = await PGVectorStore.create(
        engine, langchain_embeddings(), table, hybrid_search_config=config(index_name=f"{table}w")
    )
    await store.aapply_vector_index(HNSWIndex())
    await store.aapply_hybrid_search_index()
    vectors = partial(langchain_search, store, hybrid_search_config=None)
    yield partial(langchain_upsert, store), {"vectors": vectors, "hybrid": both}
    await engine.close()


@asynccontextmanager
async def agno_postgres(dsn):
    from agno.knowledge.document import Document
    from agno.knowledge.embedder.base import Embedder
    from agno.vectordb.pgvector import PgVector, SearchType

    class Lookup(Embedder):
        def get_embedding(self, text):
            return look_up([text])[0]

        async def async_get_embeddings_batch_and_usage(self, texts):
            return look_up(texts), [None] * len(texts)

    async def upsert(texts, first):
        numbered = enumerate(texts, first)
        documents = [Document(text, id=str(n), meta_data=metadata(n)) for n, text in numbered]
        await store.async_upsert(str(first), documents)

    async def search(kind, query):
        store.search_type = kind
        return [found.content for found in await store.async_search(query, TOP)]

    url, embedder = dsn.replace(":", "+psycopg:", 1), Lookup(DIMENSIONS, enable_batch=True)
    store = PgVector(next(_tables), db_url=url, embedder=embedder)
    store.create()
    with psycopg.connect(dsn) as connection:  # `optimize` would do this, but fails on psycopg 3.
        for method in (
            "hnsw (embedding vector_cosine_ops)",
            "gin (to_tsvector('english', content))",
        ):
            connection.execute(f"CREATE INDEX ON ai.{store.table_name} USING {method}")
    kinds = {"vectors": SearchType.vector, "hybrid": SearchType.hybrid}
    yield upsert, {mode: partial(search, kind) for mode, kind in kinds.items()}
    store.db_engine.dispose()


INDEXES = {
    "Memory": ((10, 1000, 10_000), {"LangChain": langchain_memory}),
    "SQLite": ((10, 1000, 10_000), {"LangChain": langchain_sqlite}),
    "PostgreSQL": ((10, 200, 2000), {"LangChain": langchain_postgres, "agno": agno_postgres}),
}


async def timed(job, count=1):
    """The process's CPU time and the wall time, in ms for each of `count`."""
    cpu, wall = time.process_time(), time.perf_counter()
    await job()
    return 1e3 * (time.process_time() - cpu) / count, 1e3 * (time.perf_counter() - wall) / count


async def ask(search, queries):
    for query, answer in queries.items():
        assert answer in await search(query)


async def measure(store, place, texts, queries):
    """The median times of each job, in new stores that have had one passage."""
    samples = {}
    for left in reversed(range(9 if len(texts) < 100 else 1)):
        async with store(place) as (upsert, searches):
            await upsert(texts[:1], 0)
            gc.collect()
            samples.setdefault("upsert", []).append(await timed(partial(upsert, texts[1:], 1)))
            if not left:
                if place.startswith("postgres"):
                    with psycopg.connect(place, autocommit=True) as connection:
                        connection.execute("VACUUM ANALYZE")  # As autovacuum would, in time.
                for mode, search in searches.items():
                    job = partial(ask, search, queries)
                    _, slow = await timed(job)
                    rounds = range(3 if slow > 100 else 15)
                    samples[mode] = [await timed(job, len(queries)) for _ in rounds]
    return {job: [*map(statistics.median, zip(*it, strict=True))] for job, it in samples.items()}


async def peak_bytes(store, place, texts, queries):
    """Of Python's and numpy's memory, in each job. SQLite's own is not counted."""
    peaks = {}
    async with store(place) as (upsert, searches):
        jobs = {mode: partial(ask, search, queries) for mode, search in searches.items()}
        for name, job in {"upsert": partial(upsert, texts, 0), **jobs}.items():
            tracemalloc.start()
            await job()
            _, peaks[name] = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    return peaks


def compare(kind, place):
    sizes, peers = INDEXES[kind]
    store, earlier = partial(ours, kind), None
    for size in sizes:
        data = place, *corpus(size)
        our_times = trio.run(measure, store, *data)
        peaks = trio.run(peak_bytes, store, *data) if size > 10 else None
        their_times = {name: uvloop.run(measure(peer, *data)) for name, peer in peers.items()}
        for job, (cpu, wall) in our_times.items():
            beside, growth = "| |", "|"
            if rivals := [(*each[job], name) for name, each in their_times.items() if job in each]:
                their_cpu, their_wall, name = min(rivals)
                beside = f"{name} | {figure(their_cpu)}, {figure(their_wall)}"
                beside += f" | {figure(their_cpu / cpu)}"
            if earlier:
                (cpu_before, wall_before), peak_before = (each[job] for each in earlier)
                growth = f"{cpu / cpu_before:.1f}, {wall / wall_before:.1f}"
                growth += f" | {peaks[job] / peak_before:.1f}"
            row = f"| {kind} | {size:,} | {job} | {figure(cpu)}, {figure(wall)} | {beside} |"
            print(row, growth, "|", flush=True)
        earlier = peaks and (our_times, peaks)


def figure(value):
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"


def main(*chosen):
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*langchain-community")
    print("| Index | Passages | Job | CPU, wall | Peer | Its CPU, wall | Ratio of CPU ", end="")
    print("| CPU, wall for ten times the size | Memory for ten times the size |")
    print("| --- " * 9 + "|")
    for kind in chosen or INDEXES:
        with tempfile.TemporaryDirectory() as folder:
            compare(kind, shared_server().new_database() if kind == "PostgreSQL" else folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
