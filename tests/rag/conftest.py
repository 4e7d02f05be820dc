import os

import pytest

from tests.rag.files import filled
from tests.rag.helpers import WordEmbedder
from tests.support.postgres import postgres_dsn  # noqa: F401
from trio_agents import rag
from trio_agents.rag._reading import formats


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


@pytest.fixture
def folder(tmp_path):
    return filled(tmp_path / "docs", {})


@pytest.fixture(autouse=True)
def without_ocr(request, monkeypatch):
    """OCR is slow, so only the tests that ask for `ocr` have the extra."""
    if "ocr" not in request.fixturenames:
        real = formats.installed
        monkeypatch.setattr(formats, "installed", lambda it: None if it == "rapidocr" else real(it))


@pytest.fixture
def ocr():
    pytest.importorskip("rapidocr")


@pytest.fixture
def read(folder):
    """Ingests one file, and gives its passages in order. `read.report` has the rest."""
    pytest.importorskip("anydoc")

    async def read(name, content, **options):
        async with rag.MemoryIndex(WordEmbedder()) as index:
            filled(folder, {name: content})
            read.report = await rag.ingest(folder, index, include=name, **options)
            return await index.search("?", top=1000, mode="vectors")

    return read
