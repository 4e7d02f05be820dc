"""What every reader makes of a file: text and tables, under headings, at a page, sheet or slide."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import trio
from attrs import Factory, define, frozen

from ..._vocabulary.errors import TrioAgentsError
from .secrets import without_keys

Reader: TypeAlias = Callable[[bytes], str | Iterable[str]]

# Readers put these noncharacters around superscripts and subscripts.
RAISED, LOWERED, LEVEL = "\ufdd0", "\ufdd1", "\ufdd2"
_MARK = re.compile("[\ufdd0-\ufdd2]")
_SHIFTED = re.compile("([\ufdd0\ufdd1])([^\ufdd0-\ufdd2]*)\ufdd2")
_ADJACENT = re.compile("([\ufdd0\ufdd1])[^\ufdd0-\ufdd2]*\ufdd2(?:\\1[^\ufdd0-\ufdd2]*\ufdd2)+")
_ORDINAL_ENDINGS = {"st", "nd", "rd", "th", "e", "er", "re", "ère", "ème", "o", "a", "º", "ª"}


class UnreadableError(TrioAgentsError):
    """A file cannot be read. The message follows the file's name, as in "it is encrypted"."""


@frozen
class ReadOptions:
    max_bytes: int
    code_page: str | None = None
    readers: Mapping[str, Reader] = Factory(dict)

    def too_large(self) -> UnreadableError:
        return UnreadableError(f"it is too large: it holds more than {self.max_bytes:,} bytes")


@frozen
class Table:
    """Each row of `header` and `rows` has a cell for each column, or is one cell across all."""

    header: Sequence[Sequence[str]]
    rows: Sequence[Sequence[str]]


@frozen
class Section:
    blocks: list[str | Table]
    headings: tuple[str, ...]
    place: Mapping[str, str | int]


def _spelled(shifted: re.Match[str]) -> str:
    mark, text = shifted.groups()
    before, core = shifted.string[shifted.start() - 1 : shifted.start()], text.strip()
    if mark == LOWERED:  # H2O is what people search for, but 101 in base 2 is not 1012.
        return f"_{text}" if before.isdigit() and text[:1].isdigit() else text
    if not any(map(str.isalnum, core)) or (before.isdigit() and core in _ORDINAL_ENDINGS):
        return text
    after = shifted.string[shifted.end() : shifted.end() + 1]
    plain = core.lstrip("-\u2212").isalnum() and not after.isalnum()
    return text.replace(core, f"^{core}" if plain else f"^({core})")


def levelled(text: str) -> str:
    """Text whose superscripts are written out, as in 10^6, so that they join no number."""
    if text.isascii() or not _MARK.search(text):
        return text
    joined = _ADJACENT.sub(lambda runs: f"{runs[1]}{_MARK.sub('', runs[0])}{LEVEL}", text)
    return _MARK.sub("", _SHIFTED.sub(_spelled, joined))


@define
class Outline:
    """Collects a document's sections. It refuses more text than a file may hold."""

    options: ReadOptions
    sections: list[Section] = Factory(list)
    warnings: list[str] = Factory(list)
    place: Mapping[str, str | int] = Factory(dict)
    depth: int = 0  # How many messages this file is attached inside.
    _open: list[tuple[int, str]] = Factory(list)
    _unused: bool = False
    _size: int = 0
    _unpacked: int = 0

    def unpack(self, size: int) -> None:
        """Count bytes that are about to be decompressed."""
        self._unpacked += size
        if self._unpacked > self.options.max_bytes:
            raise self.options.too_large()

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def heading(self, level: int, title: str) -> None:
        if title := " ".join(levelled(title).split()).strip("¶ "):
            if self._open and level <= self._open[-1][0]:
                self._use_heading()
            self._open = [*(outer for outer in self._open if outer[0] < level), (level, title)]
            self._unused = True

    def text(self, text: str) -> None:
        if text := without_keys(levelled(text), self.warn).strip():
            self._add(text, len(text))

    def table(self, table: Table) -> None:
        rows = (*table.header, *table.rows)
        self._add(table, sum(len(row) + sum(map(len, row)) for row in rows))

    def _add(self, block: str | Table, size: int) -> None:
        trio.from_thread.check_cancelled()
        self._size += size
        if self._size > self.options.max_bytes:
            raise self.options.too_large()
        headings = tuple(title for _, title in self._open)
        last = self.sections[-1] if self.sections else None
        if last is None or self._unused or (last.headings, last.place) != (headings, self.place):
            self.sections.append(last := Section([], headings, self.place))
        last.blocks.append(block)
        self._unused = False

    def _use_heading(self) -> None:
        """A heading with nothing under it is its own text, or it could not be found."""
        if self._unused:
            self.text(self._open[-1][1])

    def close_headings(self) -> None:
        self._use_heading()
        self._open = []

    def move_to(self, **place: str | int) -> None:
        """Go on at another page, sheet or slide."""
        self.place = {**self.place, **place}
