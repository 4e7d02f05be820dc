import re
import zlib

import trio

from trio_agents.rag import Content


class WordEmbedder:
    """Texts are near if they share words. It records what it is asked."""

    def __init__(self, name="words", dimensions=64):
        self.name, self.dimensions, self.texts = name, dimensions, []

    async def embed(self, texts):
        await trio.lowlevel.checkpoint()
        self.texts += texts
        return [self._vector(text) for text in texts]

    def _vector(self, text):
        vector = [0.0] * self.dimensions
        for word in re.findall(r"\w+", text.lower()):
            vector[zlib.crc32(word.encode()) % self.dimensions] += 1
        return vector


def finding(*found, delay=0, asked=None):
    async def retriever(query):
        if asked is not None:
            asked.append(query)
        await trio.sleep(delay)
        return [Content(each) if isinstance(each, str) else each for each in found]

    return retriever


def texts(contents):
    return [content.text for content in contents]


async def everything(index):
    return await index.search("anything", top=1000, mode="vectors")
