"""PDF files: each page's text under its bookmarks, and OCR for the pages that are scans."""

import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import trio

from ..._vocabulary.extras import needs_extra
from .._forks import no_fork
from .formats import has_ocr
from .layout import Layout, Piece, with_inserts
from .outline import Outline, UnreadableError
from .pdf_page import BROKEN, Page
from .tables import add_grid

with needs_extra("rag"):
    import pypdfium2 as pdfium  # type: ignore[import-untyped]

_ENTERED = threading.Lock()
_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
_STREAM = re.compile(rb"(?<!end)stream\r?\n")
_BROKEN_WORD = re.compile(rf"(?<!\S)([^\s{BROKEN}]*+){BROKEN}\s*(\w*)")
_CHUNK = 16_384


@contextmanager
def _in_pdfium() -> Iterator[None]:
    """PDFium may not be entered from two threads."""
    with no_fork, _ENTERED:
        yield


def _refuse_bombs(data: bytes, outline: Outline) -> None:
    """PDFium unpacks a stream whole, however large. Drawing takes more bytes than its text."""
    left, position = outline.options.max_bytes * 5, 0
    while start := _STREAM.search(data, position):
        position, stream = start.end(), zlib.decompressobj()
        if b"/Image" in data[max(start.start() - 300, 0) : start.start()].rpartition(b" obj")[2]:
            continue
        with suppress(zlib.error):
            while not stream.eof and (chunk := data[position : position + _CHUNK]):
                if (left := left - len(stream.decompress(chunk))) < 0:
                    raise outline.options.too_large()
                position += len(chunk) - len(stream.unused_data)


def _bookmarks(document: Any) -> dict[int, list[tuple[int, str]]]:
    by_page: dict[int, list[tuple[int, str]]] = {}
    for mark in document.get_toc():
        if (target := mark.get_dest()) and (index := target.get_index()) is not None:
            by_page.setdefault(index + 1, []).append((mark.level + 1, mark.get_title()))
    return by_page


def _mended(text: str) -> str:
    """Join each word that is broken across lines. A code or a known compound keeps its hyphen."""

    def mend(word: re.Match[str]) -> str:
        start, end = word.groups()
        is_word = start.lstrip("(\"'“").isalpha() and start[-2:].islower() and len(start) > 1
        is_soft = is_word and end.isalpha() and end.islower() and f"{start}-{end}" not in text
        return f"{start}{'' if is_soft else '-'}{end}"

    return _BROKEN_WORD.sub(mend, text).replace(BROKEN, "-") if BROKEN in text else text


def _add_page(
    pieces: list[Piece], layout: Layout, marks: list[tuple[int, str]], outline: Outline
) -> None:
    blocks = list(layout.blocks(pieces))
    for level, title in marks:
        words = r"\s+".join(map(re.escape, title.split()))
        for at, block in enumerate(blocks):
            if isinstance(block, str) and (line := re.search(rf"^[\d. ]*{words} *$", block, re.M)):
                _add_blocks([*blocks[:at], block[: line.start()]], outline)
                blocks[: at + 1] = [block[line.end() :]]
                title = line[0]  # With its number, which bookmarks often leave out.
                break
        outline.heading(level, title)
    _add_blocks(blocks, outline)


def _add_blocks(blocks: list[str | list[list[str]]], outline: Outline) -> None:
    for block in blocks:
        if isinstance(block, str):
            outline.text(_mended(block))
        else:
            add_grid(outline, [[_mended(cell) for cell in row] for row in block])


def _read_page(document: Any, number: int) -> tuple[list[Piece], bool | None]:
    """A page's text and, if it is a scan, whether OCR found any more."""
    with _in_pdfium(), closing(document[number - 1]) as handle:
        page = Page(handle, document.formenv)
        pieces = with_inserts(page.pieces(), page.field_values())
        if not page.is_scan(pieces):
            return pieces, None
        if not has_ocr():
            return pieces, False
        from . import ocr

        scale = ocr.PIXELS / max(handle.get_size())
        with closing(handle.render(scale)) as bitmap:
            picture = bitmap.to_pil().copy()
    seen = ocr.pieces_in(picture, scale)
    # Text that the file holds is exact, so it is preferred unless it is only a stamp.
    if sum(len(piece.text) for piece in seen) > 1.2 * sum(len(piece.text) for piece in pieces):
        return seen, True
    return pieces, False


def _open(data: bytes) -> Any:
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise UnreadableError("it is encrypted") from None
        raise
    if document.get_formtype() == pdfium.raw.FORMTYPE_ACRO_FORM:
        document.init_forms()
    return document


def read_pdf(data: bytes, outline: Outline) -> None:
    _refuse_bombs(data, outline)
    scans: dict[bool, list[str]] = {True: [], False: []}
    layout, is_blank = Layout(), True
    with _in_pdfium():
        document = _open(data)
    try:
        with _in_pdfium():
            bookmarks, count = _bookmarks(document), len(document)
        for number in range(1, count + 1):
            trio.from_thread.check_cancelled()
            pieces, is_recognised = _read_page(document, number)
            if is_recognised is not None:
                scans[is_recognised].append(str(number))
            is_blank = is_blank and not pieces
            outline.move_to(page=number)
            _add_page(pieces, layout, bookmarks.get(number, []), outline)
    finally:
        with _in_pdfium():
            document.close()
    cause = "OCR found no text in them" if has_ocr() else "only the ocr extra reads them"
    if is_blank:
        raise UnreadableError(
            f"its pages are scanned, and {cause}" if scans[False] else "it is blank"
        )
    if scans[False]:
        outline.warn(f"these pages are scanned, and {cause}: {', '.join(scans[False])}")
    if scans[True]:
        outline.warn(
            f"these pages were read by OCR, which can make mistakes: {', '.join(scans[True])}"
        )
