"""Retrieval, indexes and ingestion."""

import io
import time
import zipfile
from functools import partial

import psycopg
import trio
from PIL import Image
from pytest import raises

import trio_agents as ta
from tests.rag.files import bare_pdf
from tests.rag.helpers import WordEmbedder, finding, texts
from tests.support.postgres import shared_server
from tests.support.server import reply, serve
from trio_agents import Content, DefinitionError, rag
from trio_agents.testing import ScriptedModel

from .stores import locked
from .trials import MIB, Gauge, row, scripted, takes


def in_memory():
    return rag.MemoryIndex(WordEmbedder())


def on_postgres(dimensions=64):
    return rag.PostgresIndex(shared_server().new_database(), WordEmbedder(dimensions=dimensions))


async def message_with(*passages):
    agent = scripted("a", retrieval=rag.Retrieval([finding(*passages)]))
    return (await agent.run("go")).sources, agent.model.requests[0].messages[-1].text


@row("Retrieved text in a message")
async def _():
    sources, text = await message_with(*[f"{n} {'x' * 3000}" for n in range(1000)])
    assert len(sources) == 3
    [best], text = await message_with("x" * 10 * MIB, "y")
    assert 11_900 < len(best.text) < len(text) < 12_400


@row("A passage's source or heading in a message")
async def _():
    _, text = await message_with(Content("a", source="Ж" * MIB, metadata={"heading": "Я" * MIB}))
    assert text.count("Ж") == text.count("Я") == 300


@row("A query to an index, a reranker or a rewriting model")
async def _():
    query, index, model = f"A{'x' * 10 * MIB}Z", in_memory(), ScriptedModel("a")
    await index.upsert([Content("a")])
    await index.search(query)
    await rag.Expand(model)(rag.Query(query))
    async with serve(reply({"results": []})) as server:
        await rag.CohereReranker(base_url=server.url)(query, [Content("a")])
        await rag.TavilySearch(base_url=server.url)(query)
    asked = [index.embedder.texts[-1], model.requests[0].messages[-1].text]
    asked += [request.json["query"] for request in server.requests]
    assert [(it[0], len(it), it[-1]) for it in asked] == [("A", n, "Z") for n in [1999] * 3 + [399]]


@row("Keywords in a query")
async def _():
    await (index := in_memory()).upsert([Content("w127"), Content("w128")])
    found = await index.search(" ".join(f"w{n}" for n in range(300)), mode="keywords")
    assert texts(found) == ["w127"]


@row("`top` of an index's search")
async def _():
    for index in (in_memory(), on_postgres()):
        async with index:
            await index.upsert([Content(f"a {number}") for number in range(1100)])
            assert len(await index.search("a", top=1000)) == 1000
            with raises(DefinitionError):
                await index.search("a", top=1001)


@row("Values in an `AnyOf`")
async def _():
    for index in (in_memory(), on_postgres()):
        async with index:
            await index.upsert([Content("a", metadata={"n": 9999})])
            assert await index.search("a", where={"n": rag.AnyOf(range(10_000))})
    with raises(DefinitionError):
        rag.AnyOf(range(10_001))


@row("A passage's id")
async def _():
    widest = "".join(chr(0x20000 + number * 7919 % 40_000) for number in range(500))
    for index in (in_memory(), on_postgres()):
        async with index:
            await index.upsert([Content("a", id=widest)])
            with raises(DefinitionError):
                await index.upsert([Content("a", id="x" * 501)])


@row("Keywords of a passage in `PostgresIndex`")
async def _():
    text = " ".join(f"w{number:08}" for number in range(500_000))
    async with on_postgres() as index:
        await index.upsert([Content(text)])
        assert texts(await index.search("w00014990", mode="keywords")) == [text]
        assert not await index.search("w00015001", mode="keywords")


@row("A passage given to `upsert`", gigabytes=3)
async def _():
    start = "The ferry leaves at noon. " * 50
    async with rag.MemoryIndex() as index:
        await index.upsert([Content(start + end * 200_000) for end in ("Owls ", "Taxes ")])
        first, second = await index.search("When is the boat?", mode="vectors")
    assert abs(first.score - second.score) < 1e-5 and len(first.text) > 10**6


@row("Dimensions in `PostgresIndex`")
async def _():
    async with on_postgres(4000) as index:
        await index.upsert([Content("a")])
        assert await index.search("a", mode="vectors")
    async with on_postgres(4001) as index:
        with raises(ta.StoreError):
            await index.upsert([Content("a")])


@row("Waiting for a locked SQLite index")
async def _():
    async with rag.SQLiteIndex("index.db", WordEmbedder()) as index:
        with locked("index.db"), takes(60, within=0.05, idle=0), raises(ta.StoreError):
            await index.upsert([Content("a")])


@row("A wait for PostgreSQL in `PostgresIndex`")
async def _():
    async with rag.PostgresIndex(dsn := shared_server().new_database(), WordEmbedder()) as index:
        with psycopg.connect(dsn) as other:
            other.execute("LOCK rag_passages")
            start = time.monotonic()
            with raises(ta.StoreError):
                await index.count()
    assert 29 < time.monotonic() - start < 33


@row("An embeddings request")
async def _():
    async def dawdle():
        with gauge:
            await trio.sleep(0.1)

    def vectors(request):
        return [dawdle, *reply({"data": [{"embedding": [1]}] * len(request.json["input"])})]

    for text, size in (("a", 96), ("x" * 5000, 60)):
        gauge = Gauge()
        async with serve(vectors) as server, rag.OpenAIEmbeddings(base_url=server.url) as embedder:
            assert len(await embedder.embed([text] * 1000)) == 1000
        assert (max(len(it.json["input"]) for it in server.requests), gauge.most) == (size, 4)


@row("A Cohere rerank request")
async def _():
    async with serve(reply({"results": []})) as server:
        await rag.CohereReranker(base_url=server.url)("a", [Content("a")] * 2001)
    assert sorted(len(it.json["documents"]) for it in server.requests) == [1, 1000, 1000]


async def ingested(files, **options):
    folder = trio.Path("documents")
    await folder.mkdir(exist_ok=True)
    for name, data in files.items():
        await (folder / name).write_bytes(data)
    return await rag.ingest(folder, in_memory(), **options)


def pdf(pages):
    """Its pages share one stream, so its text is far larger than the file."""
    page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 9999 99]/Contents 3 0 R>>"
    return (
        b"%%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[%s]/Count %d>>endobj\n"
        b"3 0 obj<<>>stream\nBT/F 1 Tf 9 50 Td(%s)Tj ET\nendstream endobj\ntrailer<</Root 1 0 R>>"
    ) % (page * pages, pages, b"word " * 2000)


@row("An ingested file, its unpacked parts, or its text")
async def _():
    await trio.Path("documents").mkdir()
    with zipfile.ZipFile("documents/bomb.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * 50_000_001)
    report = await ingested({"over.txt": b" " * 50_000_001, "fits.txt": b"a".ljust(50_000_000)})
    assert (report.added, sorted(report.skipped)) == (["fits.txt"], ["bomb.docx", "over.txt"])
    report = await ingested({"fits.pdf": pdf(9), "over.pdf": pdf(1000)}, max_file_bytes=100_000)
    assert report.added == ["fits.pdf"] and "over.pdf" in report.skipped
    assert all("too large" in why for why in report.skipped.values())


@row("Nesting of ingested HTML")
async def _():
    report = await ingested({f"{n}.html": b"<div>" * n + b"a" for n in (240, 260, 10**6)})
    assert report.added == ["240.html"] and len(report.skipped) == 2


@row("Elements and texts in one part of an office file, or in a page")
async def _():
    report = await ingested({"over.html": b"<br>" * 2_000_001})
    assert "too large" in report.skipped["over.html"]


@row("Messages attached inside one another")
async def _():
    report = await ingested(
        {f"{n}.eml": b"Content-Type: message/rfc822\n\n" * n + b"\na" for n in (5, 6)}
    )
    assert report.added == ["5.eml"] and "nested too deeply" in report.warnings["6.eml"]


@row("A cell of an ingested CSV file")
async def _():
    report = await ingested({f"{n}.csv": b"a,b\n1," + b"x" * n for n in (131_072, 131_073)})
    assert (report.added, [*report.skipped]) == (["131072.csv"], ["131073.csv"])


@row("A PDF page")
async def _():
    lines = "".join(f"0 -1 Td({number:010000})Tj " for number in range(101))
    report = await ingested({"a.pdf": bare_pdf(f"BT/F 0.1 Tf 9 700 Td {lines}ET")})
    assert "too large" in report.skipped["a.pdf"]


@row("A picture for OCR")
async def _():
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    assert "too large" in (await ingested({"a.png": file.getvalue()})).skipped["a.png"]


@row("An ingested passage")
async def _():
    ingest = partial(ingested, {"line.txt": b"x" * MIB, "words.txt": b"word " * 100_000})
    assert (await ingest()).passages >= (MIB + 500_000) / (256 * 3)
    with raises(DefinitionError):
        await ingest(passage_tokens=15)
