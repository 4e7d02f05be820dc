"""Retrieval beside LangChain's, on the same embeddings.

pip install ".[rag]" langchain-core uvloop
python tests/benchmarks/retrieval_speed.py [PASSAGES ...]
"""

import statistics
import sys
import time

import numpy as np
import trio
import uvloop
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore

from trio_agents import Agent
from trio_agents.rag import Content, MemoryIndex, Retrieval
from trio_agents.testing import ScriptedModel

VECTORS = np.random.default_rng(0).standard_normal((100_000, 384), np.float32)
QUERY = "passage 7"


class Lookup(Embeddings):
    """Costs next to nothing, so that only the libraries are measured."""

    name = "lookup"

    def embed_documents(self, texts):
        return [VECTORS[int(text.split()[1])].tolist() for text in texts]

    def embed_query(self, text):
        return self.embed_documents([text])[0]

    async def aembed_query(self, text):
        return self.embed_query(text)


class OurLookup:
    name = "lookup"

    async def embed(self, texts):
        return Lookup().embed_documents(texts)


async def cpu_ms(call, repeat):
    await call()
    rounds = []
    for _ in range(3):
        start = time.process_time()
        for _ in range(repeat):
            await call()
        rounds.append((time.process_time() - start) / repeat * 1000)
    return statistics.median(rounds)


async def ours(texts, repeat):
    async with MemoryIndex(OurLookup()) as index:
        await index.upsert(map(Content, texts))
        retrieval = Retrieval([index.retriever(mode="vectors")])
        agent = Agent(ScriptedModel("An answer.", repeat=True), retrieval=retrieval)
        return [content.text for content in await retrieval(QUERY)], {
            "retrieval": await cpu_ms(lambda: retrieval(QUERY), repeat),
            "answer": await cpu_ms(lambda: agent.run(QUERY), repeat),
        }


async def theirs(texts, repeat):
    async def joined(documents):
        return "\n\n".join(document.page_content for document in documents)

    retriever = InMemoryVectorStore.from_texts(texts, Lookup()).as_retriever(search_kwargs={"k": 5})
    chain = (
        {"context": retriever | joined, "question": RunnablePassthrough()}
        | ChatPromptTemplate.from_template("{context}\n\n{question}")
        | FakeListChatModel(responses=["An answer."])
        | StrOutputParser()
    )
    return [document.page_content for document in await retriever.ainvoke(QUERY)], {
        "retrieval": await cpu_ms(lambda: retriever.ainvoke(QUERY), repeat),
        "answer": await cpu_ms(lambda: chain.ainvoke(QUERY), repeat),
    }


async def five_slow_retrievers():
    async def slow(query):
        await trio.sleep(0.1)
        return [Content("found")]

    agent = Agent(ScriptedModel("An answer.", repeat=True), retrieval=Retrieval([slow] * 5))
    times = []
    for _ in range(20):
        start = time.perf_counter()
        await agent.run(QUERY)
        times.append((time.perf_counter() - start) * 1000)
    print(
        f"five retrievers of 100 ms: median {statistics.median(times):.1f}, most {max(times):.1f}"
    )


if __name__ == "__main__":
    trio.run(five_slow_retrievers)
    print("\n| Passages | Retrieval | LangChain's retriever | Ratio ", end="")
    print("| Whole answer | LangChain's chain | Ratio |\n" + "| --- " * 7 + "|")
    for size, repeat in ((10, 500), (100, 100), (1000, 20), (100_000, 1)):
        if sys.argv[1:] and str(size) not in sys.argv[1:]:
            continue
        texts = [f"passage {n}" for n in range(size)]
        found, us = trio.run(ours, texts, max(repeat, 20))
        expected, them = uvloop.run(theirs(texts, repeat))
        assert found == expected
        cells = [f"{us[job]:.3f} | {them[job]:,.2f} | {them[job] / us[job]:.1f}" for job in us]
        print(f"| {size:,} |", " | ".join(cells), "|", flush=True)
