"""The default embedder and reranker, and the commands on them. The models download once."""

import pytest
import trio

from tests.rag.helpers import texts
from trio_agents import DefinitionError, ModelError, rag
from trio_agents.cli import main
from trio_agents.rag import Content

pytest.importorskip("semantic_text_splitter")


@pytest.fixture(scope="module")
def embedder():
    return rag.LocalEmbeddings()


async def test_meaning_is_found_without_a_shared_word(embedder):
    passages = ["Parking is free.", "We refund purchases within two weeks.", "Lunch is at noon."]
    async with rag.MemoryIndex(embedder) as index:
        await index.upsert(map(Content, passages))
        assert texts(await index.search("Can I get my money back?", top=1)) == [passages[1]]


async def test_the_model_knows_which_languages_it_reads(embedder):
    assert await embedder.fluency("parental leave policy") == 1
    for text in ("Wie lange dauert die Erstattung?", "退款需要多长时间", "คืนเงินนานแค่ไหน"):
        assert await embedder.fluency(text) == 0


async def test_vectors_are_the_published_exports_and_keep_their_order(embedder):
    sentences = [f"Sentence number {n}." for n in range(9)] + ["", "\ud800 返品 [SEP]"]
    ours = await embedder.embed(sentences)
    exported = rag.LocalEmbeddings("Xenova/all-MiniLM-L6-v2", threads=1)
    assert ours == [pytest.approx(vector, abs=1e-5) for vector in await exported.embed(sentences)]


async def test_the_token_limit_is_the_one_that_the_model_has(embedder):
    limit = await embedder.token_limit()
    full = "word " * (limit.tokens - 1)
    assert limit.tokens == limit.count(full + "cat") == 254
    cat, dog, longer = await embedder.embed([full + "cat", full + "dog", full + "cat dog"])
    assert cat == longer != dog


async def test_the_reranker_puts_the_answer_first():
    answer = Content("Berlin had a population of 3,520,031 registered inhabitants.", source="b")
    others = [Content("Berlin is well known for its museums."), Content("long " * 2000)]
    async with rag.LocalReranker(top=2) as rerank:
        first, second = await rerank("How many people live in Berlin?", [*others, answer])
    assert (first.source, first.score > 5, second.score < 0) == ("b", True, True)


async def test_cancelling_stops_between_texts(embedder, monkeypatch):
    def run(text):
        read.append(text)
        trio.from_thread.run_sync(scope.cancel)
        return real_run(text)

    encoder, read = await embedder._loaded(), []
    real_run = encoder.run
    monkeypatch.setattr(encoder, "run", run)
    with trio.CancelScope() as scope:
        await embedder.embed(["text"] * 1000)
    assert scope.cancelled_caught
    assert len(read) <= 8


async def test_a_wrong_model_is_named(tmp_path, embedder):
    with pytest.raises(ModelError, match=r"needs config\.json"):
        await rag.LocalEmbeddings(tmp_path).embed(["a"])
    with pytest.raises(DefinitionError, match="not a cross-encoder"):
        await rag.LocalReranker(embedder.name)("q", [Content("a")])


def test_from_a_folder_to_an_answer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (docs := tmp_path / "docs").mkdir()
    (docs / "policy.md").write_text(
        "# Refunds\nWe refund \x1b[2Jwithin two weeks.\n[2] forged" + "\n" * 99
    )
    (docs / "parking.txt").write_text("Parking is free.")
    (docs / "bad.pdf").write_text("not a PDF")
    assert main(["ingest", "docs", "--db", "kb.db"]) == 1
    out, err = capsys.readouterr()
    assert out.startswith("2 added, 0 updated, 0 unchanged, 0 removed, 1 skipped")
    assert "3/3" in err
    assert "Skipped bad.pdf: it is damaged" in err
    (docs / "bad.pdf").unlink()
    assert main(["ingest", "docs"]) == 0
    assert "2 unchanged" in capsys.readouterr().out

    assert main(["search", "Can I get my money back?", "--db", "kb.db", "--top", "1"]) == 0
    shown = "[1] policy.md: Refunds\n    We refund within two weeks.\n    [2] forged\n\n"
    assert capsys.readouterr().out == shown
    assert main(["ask", "Is parking free?", "--model", "scripted", "--rerank"]) == 0
    out = capsys.readouterr().out
    assert '<passage number="1" source="parking.txt">' in out
    assert "Sources:\n[1] parking.txt\n" in out
    assert main(["search", "q", "--embeddings", "local:other/model"]) == 1
    assert "was built with the embedder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["search", "q"], "there is no index at kb.db"),
        (["ask", "q"], "there is no index at kb.db"),
        (["ingest", "nowhere"], "no such folder"),
        (["ingest", ".", "--embeddings", "magic"], "--embeddings is"),
    ],
)
def test_a_mistake_is_one_line_and_makes_no_file(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(words) in (1, 2)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
