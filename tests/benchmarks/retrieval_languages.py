"""Percent of questions whose passage comes first, by language and on exact codes.

FOLDER holds XQuAD's files, by Artetxe, Ruder and Yogatama (CC BY-SA 4.0). Each paragraph is
ingested as a file. PostgreSQL with pgvector must be on PATH.

python -m tests.benchmarks.retrieval_languages FOLDER
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import trio

from tests.rag.files import filled
from tests.support.postgres import shared_server
from trio_agents import rag

MODES = ("keywords", "vectors", "hybrid")


class Remembering(rag.LocalEmbeddings):
    """Embeds each text once for all the indexes."""

    def __init__(self):
        super().__init__()
        self._known = {}

    async def embed(self, texts):
        new = [text for text in texts if text not in self._known]
        self._known.update(zip(new, await super().embed(new), strict=True))
        return [self._known[text] for text in texts]

    async def embed_query(self, text):
        return (await self.embed([text]))[0]


def corpora(folder):
    """Each one's name, and its texts with their questions."""
    for file in sorted(Path(folder).glob("*.json")):
        paragraphs = [
            it for each in json.loads(file.read_bytes())["data"] for it in each["paragraphs"]
        ]
        yield file.stem, {it["context"]: [qa["question"] for qa in it["qas"]] for it in paragraphs}
    pick, things = random.Random(0), ["valve", "pump", "filter", "gasket", "relay"]
    codes = [f"SKU-{n}" for n in pick.sample(range(10_000, 99_999), 120)]
    codes += [f"{kind}-{a}-{b}" for kind in ("AB", "BA") for a in range(8) for b in range(8)]
    texts = [f"{it} is a {pick.choice(things)}. It costs ${pick.randint(5, 400)}." for it in codes]
    yield "codes", {text: [f"What is the price of {text.split()[0]}?"] for text in texts}


async def score(index, corpus, mode):
    found = [
        [it.source for it in await index.search(question, mode=mode)][:1] == [f"{number}.txt"]
        for number, questions in enumerate(corpus.values())
        for question in questions
    ]
    return f"{100 * sum(found) / len(found):.1f}"


async def main(folder, embedder):
    print("| Corpus | Index |", " | ".join(MODES), "|")
    for name, corpus in corpora(folder):
        with tempfile.TemporaryDirectory() as scratch:
            files = filled(Path(scratch, "files"), {f"{n}.txt": it for n, it in enumerate(corpus)})
            for index in (
                rag.MemoryIndex(embedder),
                rag.SQLiteIndex(Path(scratch, "kb.db"), embedder),
                rag.PostgresIndex(shared_server().new_database(), embedder),
            ):
                async with index:
                    await rag.ingest(files, index)
                    scores = [await score(index, corpus, mode) for mode in MODES]
                print(f"| {name} | {type(index).__name__} |", " | ".join(scores), "|", flush=True)


if __name__ == "__main__":
    trio.run(main, sys.argv[1], Remembering())
