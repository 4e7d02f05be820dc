import os

import pytest

from tests.rag.helpers import WordEmbedder
from tests.support.postgres import postgres_dsn  # noqa: F401
from trio_agents import rag


@pytest.fixture
def pgvector_dsn(request):
    try:
        dsn = request.getfixturevalue("postgres_dsn")
        with pytest.importorskip("psycopg").connect(dsn) as connection:
            available = "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"
            if not connection.execute(available).fetchall():
                pytest.skip("the PostgreSQL on PATH has no pgvector")
    except pytest.skip.Exception as reason:
        if os.environ.get("REQUIRE_PGVECTOR"):
            pytest.fail(str(reason))
        raise
    return dsn


@pytest.fixture
def new_index(request, tmp_path):
    """Makes an index of the kind that the test names. The durable ones share their data."""
    pytest.importorskip("numpy")
    kind = getattr(request, "param", "sqlite")
    dsn = request.getfixturevalue("pgvector_dsn") if kind == "postgres" else None

    def make(embedder=None, **options):
        embedder = embedder or WordEmbedder()
        if kind == "memory":
            return rag.MemoryIndex(embedder)
        if kind == "sqlite":
            return rag.SQLiteIndex(tmp_path / "kb 100%?.db", embedder, **options)
        return rag.PostgresIndex(dsn, embedder, **options)

    return make


@pytest.fixture
async def index(new_index):
    async with new_index() as opened:
        yield opened
