"""Cuts sections into passages that an embedder reads whole."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import trio

from .._vocabulary.extras import needs_extra
from .._vocabulary.results import Content
from ._embedding import TokenLimit
from ._index import storable
from ._keywords import normalised
from ._readers import Section

with needs_extra("rag"):
    from semantic_text_splitter import TextSplitter

# Splitting by tokens takes quadratic time in a very long line, so it gets a window at a time.
_WINDOW = 20_000
# A tokenizer may count any long run of letters as one unknown token.
_MAX_CHARACTERS_PER_TOKEN = 12
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def _clean(text: str) -> str:
    plain = _COLOUR.sub("", storable(text)).replace("\xa0", " ").replace("\ufeff", "")
    return normalised("NFC", "\n".join([line.rstrip() for line in plain.split("\n")]))


def _windows(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _WINDOW:
        end = start + _WINDOW
        breaks = (text.rfind(mark, end - _WINDOW // 2, end) for mark in ("\n\n", "\n", ". ", " "))
        end = next((at + 1 for at in breaks if at >= 0), end)
        yield text[start:end]
        start = end
    yield text[start:]


class Splitter:
    """Splits at the largest boundary that fits: paragraph, line, sentence, word, character."""

    def __init__(self, limit: TokenLimit) -> None:
        self._limit = limit

    def _count(self, text: str) -> int:
        return max(self._limit.count(text), len(text) // _MAX_CHARACTERS_PER_TOKEN)

    def _heading(self, titles: tuple[str, ...]) -> str:
        """As many of the innermost titles as fit in a quarter of a passage."""
        room = self._limit.tokens // 4
        for start in range(len(titles)):
            if sum(map(len, titles[start:])) > 2 * room * _MAX_CHARACTERS_PER_TOKEN:
                continue  # Or one huge title would be read again for each section under it.
            if self._count(heading := _clean(" > ".join(titles[start:]))) <= room:
                return heading
        return ""

    def passages(
        self, sections: Iterable[Section], source: str, metadata: Mapping[str, Any]
    ) -> Iterator[Content]:
        for section in sections:
            text, labels = section.text, dict(metadata)
            if heading := self._heading(section.headings):
                labels["heading"] = heading
            elif section.headings:
                text = f"{section.headings[-1]}\n\n{text}"
            if section.page is not None:
                labels["page"] = section.page
            room = self._limit.tokens - (self._count(f"{heading}\n") if heading else 0)
            splitter = TextSplitter.from_callback(self._count, room)
            for window in _windows(_clean(text)):
                trio.from_thread.check_cancelled()
                for piece in splitter.chunks(window):
                    yield Content(piece, source=source, metadata=labels)
