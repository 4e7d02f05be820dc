"""Small files that would take minutes, if a step took quadratic time."""

from trio_agents import rag


async def test_a_long_run_of_combining_marks(index):
    await index.upsert([rag.Content("zebra " + "\u0301\u0316" * 300_000)])
    assert await index.search("zebra", mode="keywords")


async def test_a_huge_heading_is_not_counted_for_each_section_under_it(index, tmp_path):
    counted = []

    async def token_limit():
        return rag.TokenLimit(256, lambda text: counted.append(len(text)) or len(text) // 3)

    index.embedder.token_limit = token_limit
    (folder := tmp_path / "documents").mkdir()
    (folder / "a.md").write_text(f"# {'a ' * 50_000}\n" + "## b\nc\n" * 200)
    assert (await rag.ingest(folder, index)).passages == 200
    assert sum(counted) < 100_000
