"""Reads, lists and searches, each within a cap. These block, and run in Trio's threads."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from unicodedata import normalize

import trio
from attrs import frozen

from .._vocabulary.errors import VisibleToolError
from ._entries import Entry, look
from ._folder import Folder, Kind, Names, shown
from ._text import TextFile, unix_line_ends

_EXCERPT = 200
_ENDINGS: dict[Kind, str] = {"file": "", "folder": "/", "link": " (link)", "special": " (special)"}


@frozen
class Reader:
    folder: Folder
    code_page: str | None
    max_bytes: int
    max_characters: int

    def find(self, names: Names) -> Entry:
        if (entry := look(self.folder, names, self.max_bytes)) is None:
            raise VisibleToolError(f"There is no {shown(names)}.")
        return entry

    def text_of(self, names: Names, entry: Entry) -> TextFile:
        require_file(names, entry)
        if file := TextFile.decode(entry.data, self.code_page, is_whole=not entry.unread):
            return file
        size = len(entry.data) + entry.unread
        raise VisibleToolError(f"{shown(names)} is not text. It has {size} bytes.")

    def read(self, path: str, line: int, lines: int | None, column: int) -> str:
        if min(line, column, 1 if lines is None else lines) < 1:
            raise VisibleToolError("line, lines and column are 1 or more.")
        entry = self.find(names := self.folder.resolve(path))
        file = self.text_of(names, entry)
        text = file.text
        total = text.count("\n") + (not text.endswith("\n"))
        if line > total:
            raise VisibleToolError(f"{shown(names)} can be read only to line {total}.")
        line_start = _after_lines(text, 0, line - 1)
        wanted = len(text) if lines is None else _after_lines(text, line_start, lines)
        start = min(line_start + column - 1, _after_lines(text, line_start, 1))
        end, notes = min(wanted, start + self.max_characters), []
        if end < wanted:
            end = text.rfind("\n", start, end) + 1 or end
            line, column = text.count("\n", 0, end) + 1, end - text.rfind("\n", 0, end)
            place = f"line={line}" + (f", column={column}" if column > 1 else "")
            notes.append(f"[Cut off. To read on, pass {place}.]")
        if entry.unread:
            notes.append(f"[Only the first {self.max_bytes} bytes of this file can be read.]")
        if not (file.is_unicode or self.code_page):
            notes.append(f"[This file is not Unicode, and was read as {file.encoding}.]")
        return "\n".join([text[start:end], *notes])

    def listing(self, path: str, pattern: str) -> str:
        found = self._matching(self.folder.resolve(path), pattern)
        kept, notes = self._capped(shown(names) + _ENDINGS[kind] for names, kind in found)
        return "\n".join(sorted(kept) + notes) or "There are no such files."

    def search(self, text: str, path: str, pattern: str) -> str:
        if not text:
            raise VisibleToolError("The text to search for is empty.")
        found = self._matching(self.folder.resolve(path), pattern)
        files = (names for names, kind in found if kind == "file")
        wanted = _folded(unix_line_ends(text))
        kept, notes = self._capped(line for it in files for line in self._search(it, wanted))
        return "\n".join(kept + notes) or "No file has that text."

    def _matching(self, start: Names, pattern: str) -> Iterator[tuple[Names, Kind]]:
        if (entry := look(self.folder, start, 0)) is None:
            raise VisibleToolError(f"There is no {shown(start)}.")
        if entry.kind != "folder":
            yield start, entry.kind
            return
        # Here `*` crosses folders already, and `**/` must match none as well.
        pattern = _folded(pattern).removeprefix("./").replace("**/", "*") or "*"
        for names, kind in self.folder.walk(start):
            trio.from_thread.check_cancelled()
            spellings = names[-1], "/".join(names[len(start) :]), "/".join(names)
            if any(fnmatchcase(_folded(it), pattern) for it in spellings):
                yield names, kind

    def _search(self, names: Names, wanted: str) -> Iterator[str]:
        with suppress(VisibleToolError):  # It is not text, or has just gone.
            try:
                entry = self.find(names)
            except OSError as error:
                yield f"[{shown(names)} was not searched: {error.strerror}.]"
                return
            file = self.text_of(names, entry)
            for number, excerpt in _occurrences(file.text, wanted):
                yield f"{shown(names)}:{number}: {excerpt}"
            if not (file.is_unicode or self.code_page or wanted.isascii()):
                yield f"[{shown(names)} is not Unicode, and was searched as {file.encoding}.]"
            if entry.unread:
                yield f"[Only the first {self.max_bytes} bytes of {shown(names)} were searched.]"

    def _capped(self, lines: Iterable[str]) -> tuple[list[str], list[str]]:
        """The lines that fit, and a note if there were more."""
        kept, room = list[str](), self.max_characters
        for line in lines:
            if (room := room - len(line) - 1) < 0:
                return kept, ["[Cut off. Give a narrower path or pattern to see the rest.]"]
            kept.append(line)
        return kept, []


def require_file(names: Names, entry: Entry) -> None:
    if entry.kind != "file":
        what = "a folder" if entry.kind == "folder" else "not a regular file"
        raise VisibleToolError(f"{shown(names)} is {what}.")


def _after_lines(text: str, start: int, count: int) -> int:
    for _ in range(count):
        if not (start := text.find("\n", start) + 1):
            return len(text)
    return start


def _folded(text: str) -> str:
    return normalize("NFC", text.lower())


def _occurrences(text: str, wanted: str) -> Iterator[tuple[int, str]]:
    """The number of each line where `wanted` begins, in any case, and the text around it."""
    if wanted not in (lower := _folded(text)):
        return
    lines, number, start = text.split("\n"), 0, 0
    while start < len(lower) and (at := lower.find(wanted, start)) >= 0:
        number += lower.count("\n", start, at)
        line, column = lines[number], at - lower.rfind("\n", 0, at) - 1
        first = max(column - _EXCERPT // 2, 0) if len(line) > _EXCERPT else 0
        yield number + 1, line[first : first + _EXCERPT]
        start, number = _after_lines(lower, at, 1), number + 1
