"""Recall@5 on Python's documentation, by the model-labelled questions beside this file.

FOLDER holds faq, howto, reference, tutorial and using, from the HTML in Debian's python3.11-doc.
A question is a hit if one of the five passages is from a section that its label names.

python tests/benchmarks/retrieval_quality.py FOLDER kb.db  # Or a postgresql:// URL.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import trio

from trio_agents import rag

QUESTIONS = json.loads(Path(__file__).with_name("retrieval_questions.json").read_bytes())[
    "questions"
]


def answers(content, question):
    title = content.metadata.get("heading", "").rpartition(" > ")[2]
    return any(content.source == page and part in title for page, part in question["sections"])


async def main(folder, database):
    kind = rag.PostgresIndex if database.startswith("postgres") else rag.SQLiteIndex
    async with kind(database) as index, rag.LocalReranker() as reranker:
        await rag.ingest(folder, index, collection="python")
        print(f"{await index.count():,} passages, {len(QUESTIONS)} questions")
        ways = {mode: index.retriever(mode=mode) for mode in ("keywords", "vectors", "hybrid")}
        ways["reranked"] = rag.Retrieval([index.retriever(top=20)], rerank=reranker)
        for name, retriever in ways.items():
            ranks, times = [], []
            for question in QUESTIONS:
                start = time.process_time()
                found = await retriever(question["question"])
                times.append((time.process_time() - start) * 1000)
                ranks += [n for n, c in enumerate(found, 1) if answers(c, question)][:1]
            print(
                f"{name:9} recall@5 {len(ranks) / len(QUESTIONS):.2f} ({len(ranks)}), "
                f"first {ranks.count(1)}, {statistics.median(times):.1f} ms of CPU"
            )


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
