"""Runs anydoc, the converter of office formats and HTML, and outlines the blocks that it gives."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping

from ..._vocabulary.extras import needs_extra
from .outline import Outline, UnreadableError, levelled
from .tables import Continued, Merged, add_grid

with needs_extra("rag"):
    import anydoc
    from anydoc import Block, Inline

NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_ROMAN = "1000 m 900 cm 500 d 400 cd 100 c 90 xc 50 l 40 xl 10 x 9 ix 5 v 4 iv 1 i"
_MAX_REPEATED_CHARACTERS = 200


def packed(parts: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def convert(data: bytes, kind: anydoc.Format) -> anydoc.Document:
    """`to_document` works in this process, and never calls anydoc's hosted service."""
    try:
        return anydoc.to_document(data, kind)
    except anydoc.EncryptedError:
        raise UnreadableError("it is encrypted") from None
    except anydoc.ResourceLimitError as error:
        cause = "nested too deeply" if "depth" in error.limit else "too large"
        raise UnreadableError(f"it is {cause} ({error.limit})") from None
    except BaseException as error:
        if type(error).__name__ == "PanicException":  # Rust's, which is no Exception.
            raise UnreadableError(f"it is damaged ({error})") from None
        raise


def _marker(style: str, number: int) -> str:
    if style == "bullet":
        return "-"
    text = str(number)
    if style.endswith("alpha") and 0 < number <= 26:
        text = chr(ord("a") + number - 1)
    elif style.endswith("roman") and 0 < number < 4000:
        text, words = "", _ROMAN.split()
        for value, letters in zip(words[::2], words[1::2], strict=True):
            count, number = divmod(number, int(value))
            text += letters * count
    return f"{text.upper() if style.startswith('upper') else text}."


class Writer:
    """Adds a document's blocks to an outline. Struck text is left out, as it no longer holds."""

    def __init__(self, document: anydoc.Document, outline: Outline) -> None:
        self._outline = outline
        self._notes = {note.id: note.blocks for note in document.notes}

    def inline(self, content: Iterable[Inline] | None) -> str:
        return "".join(map(self._piece, content or ()))

    def _piece(self, piece: Inline) -> str:
        match piece.kind:
            case "text":
                return "" if piece.style and piece.style.strike else piece.text or ""
            case "link":
                return self.inline(piece.content)
            case "image":
                return f" {piece.alt} " if piece.alt else ""
            case "line_break":
                return "\n"
            case "math":
                return f"${piece.text}$"
            case "checkbox":
                return "☒ " if piece.checked else "☐ "
            case "note_ref":  # Beside its sentence, so that the two are found together.
                note = self.flat(self._notes.pop(piece.note_id or "", ()))
                return f" [note: {note}]" if note else ""
        return ""

    def lines(self, blocks: Iterable[Block]) -> Iterator[str]:
        for block in blocks:
            if block.list:
                yield from self._items(block.list)
            elif block.table:
                yield from (" / ".join(row) + ";" for row in self.grid(block.table))
            elif block.blocks:
                yield from self.lines(block.blocks)
            elif text := (block.text or self.inline(block.content)).strip("\n"):
                yield f"${text}$" if block.kind == "math" else text

    def flat(self, blocks: Iterable[Block]) -> str:
        return " ".join(levelled(" ".join(self.lines(blocks))).split())

    def _items(self, items: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(items.items, items.start):
            if lines := list(self.lines(item.blocks)):
                yield f"{item.marker_label or _marker(items.marker, number)} {lines[0].lstrip()}"
                yield from (f"  {line}" for line in lines[1:])

    def grid(self, table: anydoc.Table) -> list[list[str]]:
        """A merged cell's text is at each position that it covers."""
        rows: list[list[str]] = []
        for number, slots in enumerate(table.grid):
            rows.append(row := [])
            for slot in slots:
                if cell := slot.cell:
                    row.append(self.flat(cell.blocks))
                    continue
                text = rows[slot.origin_row or 0][slot.origin_col or 0]
                text = text if len(text) <= _MAX_REPEATED_CHARACTERS else "(merged)"
                self._outline.unpack(len(text))
                row.append(Merged(text) if slot.origin_row == number else Continued(text))
        width = max(map(len, rows), default=0)
        self._outline.unpack(width * len(rows))
        return [row + [""] * (width - len(row)) for row in rows]

    def add(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.kind == "heading":
                self._outline.heading(block.level or 1, self.inline(block.content))
            elif table := block.table:
                self._add_table(table)
            elif block.blocks:
                self.add(block.blocks)
            else:
                self._outline.text("\n".join(self.lines([block])))

    def _add_table(self, table: anydoc.Table) -> None:
        grid = table.grid
        if table.kind == "layout" or (len(grid) == 1 and len(grid[0]) == 1):
            self.add(b for row in grid for slot in row if slot.cell for b in slot.cell.blocks)
        else:
            add_grid(self._outline, self.grid(table), header_rows=table.header_rows)
