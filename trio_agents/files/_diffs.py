"""A change as a unified diff, for people to read. Its size and its cost are bounded."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice, takewhile

from ._entries import Entry
from ._text import TextFile

_CONTEXT = 3
_MAX_COMPARED = 1000  # `difflib` takes quadratic time or worse.
_MAX_SHOWN = 400
_MAX_WIDTH = 500


def diff(path: str, before: Entry | None, after: Entry | None, code_page: str | None) -> str:
    old, new = [TextFile.decode(it.data if it else b"", code_page) for it in (before, after)]
    if before is not None and before.kind != "file":
        return f"deleted {before.kind} {_name(path)}"
    lines = [
        f"--- {_name(f'a/{path}') if before else '/dev/null'}",
        f"+++ {_name(f'b/{path}') if after else '/dev/null'}",
    ]
    if old is None or new is None:
        sizes = [len(it.data) if it else 0 for it in (before, after)]
        lines.append(f"\\ Not text: {sizes[0]} bytes before, {sizes[1]} after")
    lines += _hunks(_lines(old), _lines(new))
    return "\n".join(lines)


def diff_of_move(source: str, destination: str) -> str:
    return f"rename from {_name(source)}\nrename to {_name(destination)}"


def _name(path: str) -> str:
    """A line end in a name must not pose as a line of the diff."""
    return path if path.isprintable() else repr(path)


def _lines(file: TextFile | None) -> list[str]:
    return re.findall(r".*\n|.+", file.text) if file else []


def _count_same(old: list[str], new: list[str]) -> int:
    """Of their first lines, less those that are shown as context."""
    same = takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))
    return max(sum(1 for _ in same) - _CONTEXT, 0)


def _hunks(old: list[str], new: list[str]) -> list[str]:
    head = _count_same(old, new)
    tail = _count_same(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    lines = _compare(old[:_MAX_COMPARED], new[:_MAX_COMPARED], head)
    shown = list(islice(lines, _MAX_SHOWN))
    if next(lines, None) or max(len(old), len(new)) > _MAX_COMPARED:
        shown.append("\\ The rest of this change is not shown")
    return shown


def _compare(old: list[str], new: list[str], skipped: int) -> Iterator[str]:
    def span(start: int, end: int) -> str:
        return f"{skipped + start + (end > start)},{end - start}"

    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        first, last = group[0], group[-1]
        yield f"@@ -{span(first[1], last[2])} +{span(first[3], last[4])} @@"
        for tag, old_start, old_end, new_start, new_end in group:
            yield from _marked(" " if tag == "equal" else "-", old[old_start:old_end])
            yield from _marked("+", [] if tag == "equal" else new[new_start:new_end])


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        text = line.removesuffix("\n")
        yield mark + (text if len(text) <= _MAX_WIDTH else f"{text[:_MAX_WIDTH]}[...]")
        if text == line:
            yield "\\ No newline at end of file"
