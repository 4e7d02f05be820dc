"""CPU to ingest a folder with no embedding or OCR, beside markitdown's to convert it.

Each side has a process of its own. Files that markitdown cannot convert are counted only for us.

pip install "markitdown[docx,pdf,pptx,xls,xlsx]"
python tests/benchmarks/retrieval_reading.py FOLDER
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def ours(folder):
    import trio

    from trio_agents import rag
    from trio_agents.rag._reading import formats

    class Instant:
        name = "instant"

        async def embed(self, texts):
            return [[1.0]] * len(texts)

    installed = formats.installed
    formats.installed = lambda name: None if name == "rapidocr" else installed(name)
    return lambda: trio.run(rag.ingest, folder, rag.MemoryIndex(Instant()))


def markitdown(folder):
    from markitdown import MarkItDown, MarkItDownException

    converter = MarkItDown()

    def convert():
        for file in Path(folder).iterdir():
            with suppress(MarkItDownException):
                converter.convert(file)

    return convert


if __name__ == "__main__" and len(sys.argv) == 3:
    (read := {"ours": ours, "markitdown": markitdown}[sys.argv[2]](sys.argv[1]))()
    first = time.process_time()
    for _ in range(3):
        read()
    later = (time.process_time() - first) / 3
    print(f"{sys.argv[2]}: {first:.2f} s with imports, then {later:.2f} s a run")
elif __name__ == "__main__":
    for side in ("ours", "markitdown"):
        subprocess.run([sys.executable, __file__, sys.argv[1], side], check=True)
