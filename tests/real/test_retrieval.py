"""Retrieval with real models. PYTHON_DOCS names a folder of Python's HTML documentation."""

import os
from pathlib import Path

import pytest

from trio_agents import Agent, ModelSettings, rag
from trio_agents.cli import main
from trio_agents.providers import OpenAIChat

pytestmark = pytest.mark.real_model
pytest.importorskip("semantic_text_splitter")

PASSAGES = [
    rag.Content("Parking is free for visitors."),
    rag.Content("We refund purchases within two weeks."),
    rag.Content("Lunch is served at noon."),
]


def test_ask_answers_from_pythons_documentation(llama_url, tmp_path, capsys):
    folder = Path(os.environ.get("PYTHON_DOCS", "/usr/share/doc/python3/html")) / "using"
    if not folder.is_dir():
        pytest.skip("Debian's python3-doc is not installed")
    index = ["--db", str(tmp_path / "kb.db")]
    assert main(["ingest", str(folder), *index]) == 0
    question = "Which registry value lifts the 260 character limit on paths in Windows?"
    model = ["--model", "openai:chat", "--base-url", llama_url, "--max-tokens", "120"]
    assert main(["ask", question, *index, *model, "--top", "3"]) == 0
    answer, _, sources = capsys.readouterr().out.partition("Sources:")
    assert "LongPathsEnabled" in answer
    assert "windows.html" in sources or "cites none" in answer + sources  # It is a small model.


async def test_a_follow_up_is_condensed(llama_url):
    asked = []

    async def record(query):
        asked.append(query)
        return []

    settings = ModelSettings(temperature=0, max_tokens=40)
    async with OpenAIChat("chat", base_url=llama_url, settings=settings) as model:
        agent = Agent(model, retrieval=rag.Retrieval([record], transform=rag.Condense(model)))
        await agent.run("In which country is Oslo?", conversation="c")
        await agent.run("How many people live in that city?", conversation="c")
    assert "Oslo" in asked[1]


async def test_embeddings_from_a_server(ollama_url):
    async with (
        rag.OpenAIEmbeddings("embed", base_url=ollama_url, batch_size=2) as embedder,
        rag.MemoryIndex(embedder) as index,
    ):
        await index.upsert(PASSAGES)
        [found] = await index.search("Can I get my money back?", top=1, mode="vectors")
    assert found.text == PASSAGES[1].text


async def test_reranking_by_a_server(rerank_url):
    async with rag.CohereReranker("rerank", base_url=rerank_url, top=2) as rerank:
        first, _ = await rerank("How long does a refund take?", PASSAGES)
    assert first.text == PASSAGES[1].text
