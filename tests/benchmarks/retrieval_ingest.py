"""Ingestion beside the embedder alone, and its memory as the corpus grows.

python tests/benchmarks/retrieval_ingest.py FOLDER
"""

import resource
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import trio

from trio_agents import rag


class Recording(rag.LocalEmbeddings):
    async def embed(self, texts):
        self.texts += texts
        return await super().embed(texts)


class Instant:
    name = "instant"

    async def embed(self, texts):
        return [np.random.default_rng(zlib.crc32(t.encode())).random(384) for t in texts]


async def timed(function, *arguments):
    cpu, wall = time.process_time(), time.perf_counter()
    await function(*arguments)
    return time.process_time() - cpu, time.perf_counter() - wall


async def speed(folder, scratch):
    async with Recording() as embedder, rag.SQLiteIndex(scratch / "kb.db", embedder) as index:
        embedder.texts = []
        whole = await timed(rag.ingest, folder, index)
        again = await timed(rag.ingest, folder, index)
        alone = await timed(rag.LocalEmbeddings.embed, embedder, embedder.texts)
    print(f"{len(embedder.texts):,} passages; a second run took {again[1]:.2f} s")
    for name, ours, floor in zip(("CPU", "wall"), whole, alone, strict=True):
        print(
            f"{name}: {ours:.1f} s against {floor:.1f} s for the embedder, {ours / floor:.2f} times"
        )


async def memory(folder, database):
    async with rag.SQLiteIndex(database, Instant()) as index:
        report = await rag.ingest(folder, index)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{report.passages:,} passages: {peak} MiB, {time.process_time():.1f} s of CPU")


if __name__ == "__main__" and len(sys.argv) == 3:
    trio.run(memory, *sys.argv[1:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # First, as a child's peak memory starts from its parent's.
        for copies in (1, 10, 30):
            for copy in range(copies):
                shutil.copytree(sys.argv[1], scratch / "copies" / str(copy), dirs_exist_ok=True)
            command = [sys.executable, __file__, scratch / "copies", scratch / f"{copies}.db"]
            subprocess.run(command, check=True)
        trio.run(speed, sys.argv[1], scratch)
