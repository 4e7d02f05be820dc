"""Finds the titles, headers and tables in a grid of cells."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from .outline import Outline, Table

Row = Sequence[str]

_NUMBER = re.compile(r"\W*\d[\d\W]*")  # Amounts and dates too.
_MAX_HEADER_ROWS = 3
_MAX_TITLE_ROWS = 10
_SAMPLE_ROWS = 50


class Merged(str):
    """The text of a merged cell, at a position other than its first."""

    __slots__ = ()


class Continued(Merged):
    """The same, in a row below its first."""

    __slots__ = ()


def _own(row: Row) -> list[str]:
    return [cell for cell in row if cell and not isinstance(cell, Merged)]


def _extent(row: Row) -> int:
    return max((at for at, cell in enumerate(row, 1) if cell), default=0)


def _has_numbers(row: Row) -> bool:
    return any(map(_NUMBER.fullmatch, row))


def has_own_header(rows: Sequence[Row]) -> bool:
    """Whether the first row has words where the second has numbers."""
    pairs = zip(*rows[:2], strict=True) if len(rows) > 1 and not _has_numbers(rows[0]) else ()
    return any(name and _NUMBER.fullmatch(value) for name, value in pairs)


def _title_rows(rows: Sequence[Row]) -> int:
    """How many rows above the header are titles and notes, which fill few of the columns."""
    usual = max(len(_own(row)) for row in rows[:_SAMPLE_ROWS])
    for at, row in enumerate(rows[: min(_MAX_TITLE_ROWS, len(rows) - 1)]):
        own = len(_own(row))
        is_title = own == 1 and usual > (1 if row[0] else 2)  # A header may have an empty corner.
        is_note = own == _extent(row) == 2 and usual > 3  # Such as "Exported", and a date.
        if not (is_title or is_note):
            return at
    return 0


def _divides(above: Row, below: Row, following: Row) -> bool:
    """Whether a row goes on with a header, as January and February do under Q1."""
    if any(isinstance(cell, Continued) for cell in below):
        return True
    over = [cell for cell, under in zip(above, below, strict=True) if _own([under])]
    if any(type(cell) is Merged for cell in over):
        return not (below[0] and _has_numbers(below))
    # The merging may not have been kept, or the row may give the columns' units.
    is_more = "" in over or has_own_header([below, following])
    return is_more and not below[0] and not _has_numbers(below)


def _header_rows(rows: Sequence[Row], declared: int) -> int:
    count = max(declared, 1)
    while count < min(len(rows) - 1, _MAX_HEADER_ROWS) and _divides(*rows[count - 1 : count + 2]):
        count += 1
    return min(count, _MAX_HEADER_ROWS)


def _starts_a_table(block: Sequence[Row], above: Sequence[Row]) -> bool:
    """Whether rows after a gap have a header of their own, or only go on with those `above`."""
    first, *rest = block[_title_rows(block) :][:_SAMPLE_ROWS]
    if not rest or len(_own(first)) < 2:
        return False
    if max(map(_extent, block[:_SAMPLE_ROWS])) > max(map(_extent, above[:_SAMPLE_ROWS])):
        return True
    if _has_numbers(first):
        return False
    narrower = max(map(_extent, (first, *rest))) < min(map(_extent, above[-_SAMPLE_ROWS:]))
    return narrower or has_own_header([first, rest[0]]) or has_own_header([first, above[-1]])


def _separate(rows: Sequence[Row]) -> Iterator[list[Row]]:
    table: list[Row] = []
    titles: list[Row] = []  # Lone cells between gaps, which belong to what follows them.
    for filled, group in groupby(rows, any):
        if not filled:
            continue
        block = list(group)
        if all(len(_own(row)) < 2 for row in block):
            titles += block
            continue
        if table and _starts_a_table(block, table):
            yield table
            table = []
        table += titles + block
        titles = []
    if table or titles:
        yield table + titles


def _without_spare_columns(rows: Sequence[Row]) -> list[Row]:
    used = [at for at, column in enumerate(zip(*rows, strict=True)) if _own(column)]
    return list(rows) if len(used) == len(rows[0]) else [[row[at] for at in used] for row in rows]


def _plain(row: Row) -> Row:
    """A cell that is merged across the whole table is written once."""
    return row[:1] if all(type(cell) is Merged for cell in row[1:]) else row


def add_grid(outline: Outline, rows: Sequence[Row], *, header_rows: int = 0) -> None:
    """Add one table, whose rows are of one length. Its source may have named `header_rows`."""
    if not (rows := [row for row in rows if _own(row)]):
        return
    rows = _without_spare_columns(rows)
    titles = _title_rows(rows)
    outline.text("\n".join(" ".join(_own(row)) for row in rows[:titles]))
    rows = rows[titles:]
    count = _header_rows(rows, header_rows - titles)
    outline.table(Table([*map(_plain, rows[:count])], [*map(_plain, rows[count:])]))


def add_sheet(outline: Outline, rows: Sequence[Row]) -> None:
    """Add a grid that may hold several tables, with empty rows between them."""
    for table in _separate(rows):
        add_grid(outline, table)
