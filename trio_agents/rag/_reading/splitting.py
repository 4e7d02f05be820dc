"""Cuts sections into passages that an embedder reads whole."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, zip_longest
from typing import Any

import trio

from ..._vocabulary.extras import needs_extra
from ..._vocabulary.results import Content
from .._embedding import TokenLimit
from .._keywords import normalised, storable
from .outline import Section, Table

with needs_extra("rag"):
    from semantic_text_splitter import TextSplitter

# Splitting by tokens takes quadratic time in a very long line, so it gets a window at a time.
_WINDOW = 20_000
# A tokenizer may count any long run of letters as one unknown token.
_MAX_CHARACTERS_PER_TOKEN = 12
_UNSEEN = re.compile("\x1b\\[[0-9;]*m|[\xad\ufeff]")  # Colours, soft hyphens and byte-order marks.


def _clean(text: str) -> str:
    plain = _UNSEEN.sub("", storable(text)).replace("\xa0", " ")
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


def _line(row: Sequence[str]) -> str:
    return _clean("| " + " | ".join([cell.replace("|", "\\|") for cell in row]) + " |")


class Splitter:
    """Splits text at the largest boundary that fits, and a table between rows, under its header."""

    def __init__(self, limit: TokenLimit) -> None:
        self._limit = limit

    def _count(self, text: str) -> int:
        return max(self._limit.count(text), len(text) // _MAX_CHARACTERS_PER_TOKEN)

    def _size(self, text: str, room: int) -> int:
        """Its tokens with a line break, or just more than `room` if it is far too long."""
        return room + 1 if len(text) > room * _MAX_CHARACTERS_PER_TOKEN else self._count(text) + 1

    def _heading(self, titles: tuple[str, ...]) -> str:
        """As many of the innermost titles as fit in a quarter of a passage."""
        room = self._limit.tokens // 4
        for start in range(len(titles)):
            if sum(map(len, titles[start:])) > 2 * room * _MAX_CHARACTERS_PER_TOKEN:
                continue  # Or one huge title would be read again for each section under it.
            if self._count(heading := _clean(" > ".join(titles[start:]))) <= room:
                return heading
        return ""

    def _text(self, text: str, room: int) -> Iterator[str]:
        splitter = TextSplitter.from_callback(self._count, room)
        for window in _windows(_clean(text)):
            trio.from_thread.check_cancelled()
            yield from splitter.chunks(window)

    def _packed(self, pieces: Iterable[str], room: int, between: str) -> Iterator[str]:
        """Join neighbours for as long as they fit."""
        group: list[str] = []
        used = 0
        for piece in pieces:
            trio.from_thread.check_cancelled()
            if (used := used + (size := self._size(piece, room))) > room and group:
                yield between.join(group)
                group, used = [], size
            group.append(piece)
        if group:
            yield between.join(group)

    def _record(self, row: Sequence[str], names: Sequence[str], room: int) -> Iterator[str]:
        """A row that is too long, as `name: value` lines. Each passage starts with the first."""
        fields = [(name, value) for name, value in zip_longest(names, row, fillvalue="") if value]
        key = _clean(": ".join(filter(None, fields[0]))) if fields else ""
        if len(fields) > 1 and (size := self._size(key, room)) <= room // 4:
            key, fields, room = f"{key}\n", fields[1:], room - size
        else:
            key = ""
        lines: list[str] = []
        for name, value in fields:
            label = _clean(f"{name}:") + " " if name else ""
            if (size := self._size(label, room)) > room // 2:
                label, value, size = "", label + value, 0
            lines += [label + piece for piece in self._text(value, room - size)]
        return (key + text for text in self._packed(lines, room, "\n"))

    def _table(self, table: Table, room: int) -> Iterator[str]:
        header = "\n".join(map(_line, table.header))
        if not any(map(any, table.rows)):
            yield from self._text(header, room)
            return
        left = room - self._size(header, room)
        columns = zip_longest(*table.header, fillvalue="")
        names = [" ".join(dict.fromkeys(filter(None, column))) for column in columns]
        if left < room // 2:  # So that it is kept, even for columns that have no values.
            yield from self._text(header, room)
        lines = ((row, _line(row)) for row in table.rows)
        fitting = groupby(lines, lambda it: left >= room // 2 and self._size(it[1], left) <= left)
        for fits, group in fitting:
            if fits:
                rows = self._packed((line for _, line in group), left, "\n")
                yield from (f"{header}\n{text}" for text in rows)
            else:
                yield from (text for row, _ in group for text in self._record(row, names, room))

    def _parts(self, blocks: Sequence[str | Table], room: int) -> Iterator[Iterator[str]]:
        """The pieces of each table, and of each stretch of text."""
        for is_text, group in groupby(blocks, lambda block: isinstance(block, str)):
            if is_text:
                yield self._text("\n\n".join(map(str, group)), room)
            else:
                yield from (self._table(it, room) for it in group if isinstance(it, Table))

    def _pieces(self, blocks: Sequence[str | Table], room: int) -> list[str]:
        """A table shares a passage with the text around it, if there is room."""
        pieces: list[str] = []
        for part in self._parts(blocks, room):
            if (first := next(part, None)) is not None:
                seam = (
                    list(self._packed([pieces.pop(), first], room, "\n\n")) if pieces else [first]
                )
                pieces += *seam, *part
        return pieces

    def passages(
        self, sections: Iterable[Section], source: str, metadata: Mapping[str, Any]
    ) -> Iterator[Content]:
        for section in sections:
            place = {k: _clean(v) if isinstance(v, str) else v for k, v in section.place.items()}
            blocks, labels = section.blocks, {**place, **metadata}
            if heading := self._heading(section.headings):
                labels["heading"] = heading
            elif section.headings:
                blocks = [section.headings[-1], *blocks]
            room = self._limit.tokens - (self._count(f"{heading}\n") if heading else 0)
            for piece in self._pieces(blocks, room):
                yield Content(piece, source=source, metadata=labels)
