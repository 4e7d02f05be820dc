"""The default search finds what keywords or vectors would, in any language, on every index."""

import json
import random
import shutil
from pathlib import Path

import pytest

from tests.rag.files import filled
from tests.rag.helpers import WordEmbedder, everything, texts
from trio_agents import FormatError, UsageError, rag
from trio_agents.rag import Content

every_index = pytest.mark.parametrize("new_index", ["memory", "sqlite", "postgres"], indirect=True)
durable = pytest.mark.parametrize("new_index", ["sqlite", "postgres"], indirect=True)
XQUAD = Path(__file__).parents[3] / "shared/documents/xquad"


class Lost(WordEmbedder):
    """Its vectors say nothing, as an English model's do of Chinese, and it knows that."""

    def _vector(self, text):
        return random.Random(text).choices(range(9), k=8)

    async def fluency(self, text):
        return 0


@every_index
async def test_words_are_found_in_other_forms(new_index):
    found_by = {
        "Die Kündigungsfristen betragen drei Monate": "Kündigung",
        "Условия возврата товаров": "возвраты товара",
        "Iade işlemlerinin süresi": "ıade işlemi",  # noqa: RUF001
        "Palautukset käsitellään viikossa": "palautuksen käsittely",
        "وَبِالْإِجَازَةِ السنوية": "اجازه",
        "שָׁלוֹם לכולם": "שלום",
        "رقم الطلب ٤٤٧١": "4471",
        "นโยบายการคืนสินค้าของร้าน": "คืนสินค้าได้ไหม",
        "គោលការណ៍សងប្រាក់វិញ": "សងប្រាក់",
        "退货须在收到商品后办理": "怎么办理退货",
        "Spotkanie w Łodzi": "lodzi",
    }
    async with new_index(Lost()) as index:
        await index.upsert(map(Content, found_by))
        for text, query in found_by.items():
            assert texts(await index.search(query, top=1)) == [text], query


@every_index
async def test_the_passage_with_a_code_comes_first(index):
    codes = [f"AB-{a}-{b}" for a in (1, 3, 12, 23) for b in (1, 3, 12, 23)]
    codes += ["SKU-12345", "SKU-12354", "v2.1.10", "v2.10.1", "ERR_NO_ROUTE", "ERR_ROUTE_NO"]
    others = [Content(f"What is the price of part {n}? The price is low.") for n in range(70)]
    await index.upsert(
        [*others, *(Content(f"We also stock {it}, in brass.", id=it) for it in codes)]
    )
    for code in codes:
        for query in (f"What is the price of part {code}?", code.lower()):
            assert (await index.search(query))[0].id == code
    assert (await index.search("sku12345"))[0].id == "SKU-12345"


@every_index
async def test_names_of_files_and_folders_are_searched(index, tmp_path):
    pytest.importorskip("anydoc")
    names = ["Acme/a.txt", "Wonka/a.txt", "b_Hooli-2025.txt", "StarkContract.txt"]
    for folder in ("Berlin", "Oslo"):
        await rag.ingest(filled(tmp_path / folder, dict.fromkeys(names, "Ten days.")), index)
    for word, name in zip(("acme", "wonka", "hooli", "stark"), names, strict=True):
        [found] = await index.search(f"days {word} oslo", top=1)
        assert (found.source, Path(found.metadata["collection"]).name) == (name, "Oslo")


@pytest.mark.parametrize("new_index", ["memory", "postgres"], indirect=True)
@pytest.mark.parametrize("language", ["en", "de", "zh"])
async def test_xquad_needs_no_help_from_vectors(new_index, language):
    if not XQUAD.is_dir():
        pytest.skip("XQuAD is not beside the project")
    articles = json.loads((XQUAD / f"{language}.json").read_bytes())["data"]
    paragraphs = [each for article in articles for each in article["paragraphs"]]
    asked = [(it["question"], each["context"]) for each in paragraphs for it in each["qas"]][::7]
    async with new_index() as index:
        await index.upsert(Content(each["context"]) for each in paragraphs)
        found = [
            texts(await index.search(q, top=1, mode="keywords")) == [text] for q, text in asked
        ]
    assert sum(found) >= 0.9 * len(asked)


@every_index
async def test_tenants_have_ids_of_their_own(index):
    for text, tenant in (("old", "acme"), ("globex's", "globex"), ("all", None), ("new", "acme")):
        await index.upsert([Content(text, id="faq", metadata={"tenant": tenant, "text": text})])
    assert sorted(texts(await everything(index))) == ["all", "globex's", "new"]
    with pytest.raises(UsageError, match="several tenants"):
        await index.delete(["faq"])
    assert await index.delete(["faq"], where={"tenant": "acme"}) == 1
    assert sorted(texts(await everything(index))) == ["all", "globex's"]


async def test_the_tenants_key_can_be_named_and_a_tenant_taken_off_a_list(new_index):
    async with new_index(tenant_key="org") as index:
        await index.upsert(Content("a", id="1", metadata={"org": it}) for it in (["x", "y"], "z"))
        await index.upsert([Content("b", id="1", metadata={"org": ["x"]})])
        assert [await index.count(where={"org": it}) for it in "xyz"] == [1, 0, 1]


@every_index
async def test_tenants_cannot_share_a_collections_name(index, folder):
    pytest.importorskip("anydoc")
    filled(folder, {"a.txt": "one"})
    await rag.ingest(folder, index, collection="manuals", metadata={"tenant": "acme"})
    for metadata in ({"tenant": "globex"}, {}):
        with pytest.raises(UsageError, match="another tenant's"):
            await rag.ingest(folder, index, collection="manuals", metadata=metadata)
    assert await index.count(where={"tenant": "acme"}) == 1


@pytest.fixture
def format_1(request, new_index):
    """Opens what release 0.2.0 stored."""
    index = new_index()
    if isinstance(index, rag.SQLiteIndex):
        shutil.copy(Path(__file__).with_name("format_1.sqlite"), index.path)
    else:
        with pytest.importorskip("psycopg").connect(request.getfixturevalue("postgres_dsn")) as db:
            db.execute(Path(__file__).with_name("format_1.sql").read_text("utf-8"))
    return lambda name="words": new_index(WordEmbedder(name, dimensions=16))


@durable
async def test_format_1_is_migrated_without_embedding(format_1):
    with pytest.raises(FormatError, match="built with the embedder"):
        await format_1("other").__aenter__()
    async with format_1() as index, format_1() as second:
        assert (await index.count(), await second.collections()) == (5, ["shared"])
        for query, start in (("返品", "返品"), ("AB-3-12", "Order AB-3"), ("wonka", "Role")):
            assert (await index.search(query, mode="keywords"))[0].text.startswith(start)
        assert index.embedder.texts == []
        for mode in ("keywords", "vectors", "hybrid"):
            [found] = await index.search("refunds", where={"page": 2}, mode=mode)
            assert (found.id, found.source, found.text) == (
                "a",
                "a.md",
                "Refunds take fourteen days",
            )
            assert found.metadata == {"page": 2, "tenant": "acme"}
        await index.upsert([Content("Other", id="a", metadata={"tenant": "globex"})])
        assert len(await everything(second)) == 6


@durable
async def test_a_migration_that_fails_changes_nothing(format_1, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("trio_agents.rag._tables.stored_terms", lambda *row: 1 / 0)
        await format_1().__aenter__()
    async with format_1() as index:
        assert len(await index.search("order", mode="keywords")) == 2


@durable
async def test_what_format_1_misread_is_read_again(format_1, folder):
    pytest.importorskip("anydoc")
    page = "<table><tr><td>Role<td>Read<td>Delete<tr><td>Cleaner<td><td>yes</table>"
    async with format_1() as index:
        report = await rag.ingest(
            filled(folder, {"Wonka/roles.html": page}), index, collection="shared"
        )
        [found] = await index.search("cleaner", mode="keywords")
    assert (report.updated, found.text[-20:]) == (["Wonka/roles.html"], "| Cleaner |  | yes |")
