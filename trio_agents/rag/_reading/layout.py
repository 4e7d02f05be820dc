"""Turns the pieces of text on a page, from a PDF or a scan, into lines and tables.

A page knows no tables, only where text stands. Pieces side by side make a row, and rows whose
pieces line up make a table. All else keeps the order in which it was drawn.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from attrs import Factory, define, evolve, frozen

from .outline import levelled
from .tables import has_own_header

_LIST_MARK = re.compile(r"[^\w\s]|[\ue000-\uf8ff]|o|\(?\w{1,3}[.)]|\d+(?:\.\d+)+\.?")
_MAX_CELL_LINES = 12
_MAX_COLUMNS = 100
_MAX_PIECES = 5000  # A page with more is a map or a drawing.
_PROSE_CHARACTERS = 35


@frozen
class Piece:
    """Text on one line. `top` is less than `bottom`. `words` tells where each word starts."""

    text: str
    left: float
    right: float
    top: float
    bottom: float
    words: Sequence[tuple[float, str]] = ()

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    def is_level_with(self, other: "Piece") -> bool:
        return abs(self.middle - other.middle) < max(self.height, other.height) / 2


@define
class _Row:
    pieces: list[Piece]
    top: float
    bottom: float
    is_divided: bool = False

    def take(self, other: "_Row") -> None:
        self.pieces += other.pieces
        self.top, self.bottom = min(self.top, other.top), max(self.bottom, other.bottom)
        self.is_divided |= other.is_divided


@define
class _Column:
    left: float
    right: float
    rows: set[int] = Factory(set)

    def take(self, other: "_Column") -> None:
        self.left, self.right = min(self.left, other.left), max(self.right, other.right)
        self.rows |= other.rows


def _overlap(one: Piece | _Column, other: Piece | _Column) -> float:
    """How much of their widths they share. It is negative if there is a gap."""
    return min(one.right, other.right) - max(one.left, other.left)


def _rows(pieces: Sequence[Piece]) -> list[_Row]:
    """A cell's lines are drawn before the next cell is, so a step back up joins them in a row."""
    rows: list[_Row] = []
    for last, piece in zip([None, *pieces], pieces, strict=False):
        row = _Row([piece], piece.top, piece.bottom)
        if last is None:
            pass
        elif _overlap(last, piece) < 0 and (piece.left > last.left or piece.is_level_with(last)):
            rise = last.middle - piece.middle
            if piece.middle < rows[-1].bottom and rise < _MAX_CELL_LINES * piece.height:
                row.is_divided = True
                rows[-1].take(row)
                row = rows.pop()
                while rows and rows[-1].bottom > piece.top + piece.height / 4:
                    rows[-1].take(row)
                    row = rows.pop()
        elif rows[-1].is_divided and _overlap(last, piece) > 0 and piece.middle > last.bottom:
            wraps = piece.top - last.bottom < piece.height / 4
            if piece.middle < rows[-1].bottom or (
                wraps and _overlap(rows[-1].pieces[0], piece) < 0
            ):
                rows[-1].take(row)
                continue
        rows.append(row)
    for row in rows:  # The mark of a list's item is no cell.
        is_item = len(row.pieces) == 2 and _LIST_MARK.fullmatch(row.pieces[0].text)
        row.is_divided &= not is_item and len(row.pieces) <= 2 * _MAX_COLUMNS
    return rows


def _columns(rows: Sequence[_Row]) -> list[_Column]:
    """Narrow pieces come first, so that one across several columns does not join them."""
    columns: list[_Column] = []
    cells = [_Column(p.left, p.right, {at}) for at, row in enumerate(rows) for p in row.pieces]
    for cell in sorted(cells, key=lambda cell: cell.right - cell.left):
        under = [column for column in columns if _overlap(column, cell) > 0]
        if sum(len(each.rows) for each in under) == len(set().union(*(e.rows for e in under))):
            for column in under:
                column.take(cell)
                columns.remove(cell := column)
            columns.append(cell)
        if len(columns) > _MAX_COLUMNS:
            return []
    columns.sort(key=lambda column: column.left)
    # Numbers that are set to the right may not reach their heading.
    for at in reversed(range(1, len(columns))):
        before, column = columns[at - 1 : at + 1]
        if 0 in before.rows and len(before.rows) == 1 and 0 not in column.rows:
            before.take(columns.pop(at))
    return columns


def _cells(row: _Row, columns: Sequence[_Column]) -> list[str]:
    cells: list[list[str]] = [[] for _ in columns]
    for piece in row.pieces:
        shares = [_overlap(piece, column) for column in columns]
        under = [at for at, share in enumerate(shares) if share > 0]
        if len(under) > 1 and piece.words:  # Cells that nearly touch were taken for one.
            for left, word in piece.words:
                cells[next((at for at in under if left < columns[at].right), under[-1])].append(
                    word
                )
        else:
            cells[shares.index(max(shares))].append(piece.text)
    return [levelled(" ".join(cell)) for cell in cells]


def _lines_up(row: _Row, other: _Row) -> bool:
    """Whether more of two rows' pieces stand one above one, than one above two."""
    single = double = 0
    for mine, theirs in ((row, other), (other, row)):
        for piece in mine.pieces:
            under = [each for each in theirs.pieces if _overlap(each, piece) > 0]
            if under and max(each.left for each in under) > min(each.right for each in under):
                double += 1
            else:
                single += bool(under)
    return single > 4 * double


def _runs(rows: Sequence[_Row]) -> Iterator[list[_Row]]:
    """Each run of divided rows that line up, with short rows among them. Others come alone."""
    run: list[_Row] = []
    short: list[_Row] = []
    fullest = None
    for row in rows:
        height, above = row.pieces[0].height, (short or run or [row])[-1]
        is_near = -3 * height < row.top - above.bottom < 4 * height
        if fullest and is_near and row.is_divided and _lines_up(row, fullest):
            run += [*short, row]
            short, fullest = [], max(fullest, row, key=lambda each: len(each.pieces))
        elif fullest and is_near and not row.is_divided and not short and _is_cell(row, fullest):
            short.append(row)
        else:
            yield from filter(None, (run, short))
            run, short, fullest = ([row], [], row) if row.is_divided else ([], [], None)
            if not run:
                yield [row]
    yield from filter(None, (run, short))


def _is_cell(row: _Row, other: _Row) -> bool:
    """Whether a lone piece is a row whose other cells are empty, and no heading or sentence."""
    return abs(row.pieces[0].height / other.pieces[0].height - 1) < 0.1 and _lines_up(row, other)


def _text(pieces: Sequence[Piece]) -> str:
    text = [pieces[0].text] if pieces else []
    for last, piece in pairwise(pieces):
        is_apart = piece.top - last.bottom > piece.height * 0.7
        text += " " if piece.is_level_with(last) else "\n\n" if is_apart else "\n", piece.text
    return "".join(text)


def _cut(piece: Piece, at: float) -> list[Piece]:
    before = [word for word in piece.words if word[0] < at]
    if not before or not (after := piece.words[len(before) :]):
        return [piece]
    texts = [" ".join(word for _, word in words) for words in (before, after)]
    return [
        evolve(piece, text=texts[0], right=at, words=before),
        evolve(piece, text=texts[1], left=after[0][0], words=after),
    ]


def with_inserts(pieces: list[Piece], inserts: Sequence[Piece]) -> list[Piece]:
    """Put a form's values, which are drawn apart from the page, beside their labels."""
    for insert in sorted(inserts, key=lambda piece: (piece.top, piece.left)):
        if line := [at for at, piece in enumerate(pieces) if piece.is_level_with(insert)]:
            before = [at for at in line if pieces[at].left <= insert.left]
            # A box may have its label on either side. A value has it in front.
            labels = line if insert.text in "☒☐" else before or line
            at = max(labels, key=lambda at: _overlap(pieces[at], insert))
            level = evolve(insert, top=pieces[at].top, bottom=pieces[at].bottom)
            parts = [*_cut(pieces[at], insert.left), level]
            pieces[at : at + 1] = sorted(parts, key=lambda piece: piece.left)
        else:
            above = [at for at, piece in enumerate(pieces) if piece.middle < insert.middle]
            at = max(
                above,
                key=lambda at: pieces[at].middle + min(_overlap(pieces[at], insert), 0) / 10,
                default=-1,
            )
            pieces.insert(at + 1, insert)
    return pieces


class Layout:
    """Lays out one page after another, as a table may go on without its header."""

    def __init__(self) -> None:
        self._last: tuple[list[_Column], list[str]] | None = None

    def blocks(self, pieces: Sequence[Piece]) -> Iterator[str | list[list[str]]]:
        """Text, and the rows of each table."""
        earlier, self._last = self._last, None
        if len(pieces) > _MAX_PIECES:
            yield _text(pieces)
            return
        loose: list[Piece] = []
        for run in _runs(_rows(pieces)):
            columns = _columns(run) if run[0].is_divided else []
            own = [piece for row in run for piece in row.pieces]
            grid = [_cells(row, columns) for row in run] if len(columns) > 1 else []
            goes_on = grid and len(loose) <= 2 and not has_own_header(grid)
            if goes_on and earlier and _continues(columns, earlier[0]):
                columns, header = earlier
                grid = [_cells(row, columns) for row in run]
                grid = grid if header in grid[:3] else [header, *grid]
            elif len(grid) < 2 or not _is_table(run, columns):
                loose += own
                continue
            elif _is_prose(run, columns):
                loose += sorted(own, key=lambda p: sum(p.left >= c.right for c in columns))
                continue
            yield from (_text(loose), grid)
            earlier, loose, self._last = None, [], (columns, grid[0])
        if len(loose) > 3:  # More than a page's footer.
            self._last = None
        yield _text(loose)


def _continues(columns: Sequence[_Column], earlier: Sequence[_Column]) -> bool:
    under = [[at for at, e in enumerate(earlier) if _overlap(e, each) > 0] for each in columns]
    distinct = {tuple(each) for each in under if len(each) == 1}
    return len(distinct) == len(columns) > len(earlier) / 2


def _is_table(rows: Sequence[_Row], columns: Sequence[_Column]) -> bool:
    """Wide spaces in running text may line up by chance, but leave pieces across the columns."""
    pieces = [piece for row in rows for piece in row.pieces]
    across = sum(sum(_overlap(piece, each) > 0 for each in columns) > 1 for piece in pieces)
    return across * 5 <= len(pieces) and sum(len(column.rows) > 1 for column in columns) > 1


def _is_prose(rows: Sequence[_Row], columns: Sequence[_Column]) -> bool:
    """Whether these are columns of running text, which a scan gives line by line."""
    if len(rows) < 5 or any(len(row.pieces) > len(columns) for row in rows):
        return False
    lengths = [[len(p.text) for r in rows for p in r.pieces if _overlap(p, c) > 0] for c in columns]
    return all(median(each) > _PROSE_CHARACTERS for each in lengths)
