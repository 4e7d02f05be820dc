"""Rewrites an XLS workbook as XLSX, as the converter sees no formatting within an XLS cell."""

import io
from collections.abc import Iterator
from itertools import pairwise
from typing import Any
from xml.sax.saxutils import escape, quoteattr

from ..._vocabulary.extras import needs_extra
from .blocks import NOT_XML
from .outline import Outline, UnreadableError

with needs_extra("rag"):
    import xlrd  # type: ignore[import-untyped]

_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_LINK = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_SHIFTS = {1: '<vertAlign val="superscript"/>', 2: '<vertAlign val="subscript"/>'}
_FIRST_OWN_FORMAT = 164


def _font(font: Any) -> str:
    return _SHIFTS.get(font.escapement, "") + ("<strike/>" if font.struck_out else "")


def _cell(book: Any, sheet: Any, row: int, column: int) -> str:
    cell = sheet.cell(row, column)
    start = f'<c r="{xlrd.cellname(row, column)}" s="{cell.xf_index}"'
    if cell.ctype == xlrd.XL_CELL_TEXT:
        text, runs = cell.value, sheet.rich_text_runlist_map.get((row, column), [])
        fonts = [(0, book.xf_list[cell.xf_index].font_index), *runs, (len(text), 0)]
        pieces = "".join(
            f"<r><rPr>{_font(book.font_list[font])}</rPr>"
            f'<t xml:space="preserve">{escape(text[first:last])}</t></r>'
            for (first, font), (last, _) in pairwise(fonts)
        )
        return f'{start} t="inlineStr"><is>{pieces}</is></c>'
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return f'{start} t="e"><v>{xlrd.error_text_from_code.get(cell.value, "")}</v></c>'
    return (
        f'{start} t="{"b" if cell.ctype == xlrd.XL_CELL_BOOLEAN else "n"}"><v>{cell.value}</v></c>'
    )


def _folding(line: Any) -> str:
    return f' hidden="1" outlineLevel="{line.outline_level}"' if line and line.hidden else ""


def _sheet(book: Any, sheet: Any) -> Iterator[str]:
    yield f"<worksheet {_MAIN}><cols>"
    for at, column in sheet.colinfo_map.items():
        yield f'<col min="{at + 1}" max="{at + 1}"{_folding(column)}/>'
    yield "</cols><sheetData>"
    for row in range(sheet.nrows):
        yield f'<row r="{row + 1}"{_folding(sheet.rowinfo_map.get(row))}>'
        for column, kind in enumerate(sheet.row_types(row)):
            if kind not in (xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK):
                yield _cell(book, sheet, row, column)
        yield "</row>"
    yield "</sheetData>"
    if ("_filterdatabase", sheet.number) in book.name_and_scope_map:
        yield "<autoFilter/>"
    yield "<mergeCells>"
    for top, below, left, beyond in sheet.merged_cells:
        corners = xlrd.cellname(top, left), xlrd.cellname(below - 1, beyond - 1)
        yield f'<mergeCell ref="{":".join(corners)}"/>'
    yield "</mergeCells></worksheet>"


def _styles(book: Any) -> Iterator[str]:
    yield f"<styleSheet {_MAIN}><numFmts>"
    for key, each in book.format_map.items():
        if each.format_str and (key >= _FIRST_OWN_FORMAT or each.type != xlrd.formatting.FDT):
            yield f'<numFmt numFmtId="{key}" formatCode={quoteattr(each.format_str)}/>'
    yield "</numFmts><fonts>"
    yield from (f"<font>{_font(font)}</font>" for font in book.font_list)
    yield "</fonts><cellXfs>"
    yield from (f'<xf numFmtId="{x.format_key}" fontId="{x.font_index}"/>' for x in book.xf_list)
    yield "</cellXfs></styleSheet>"


def _workbook(book: Any) -> Iterator[str]:
    yield f'<workbook {_MAIN} xmlns:r="{_LINK}"><workbookPr date1904="{book.datemode}"/><sheets>'
    for at, sheet in enumerate(book.sheets()):
        state = "hidden" if sheet.visibility else "visible"
        yield f'<sheet name={quoteattr(sheet.name)} state="{state}" r:id="sheet{at}"/>'
    yield "</sheets></workbook>"


def _links(book: Any) -> Iterator[str]:
    yield '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'
    yield f'<Relationship Id="styles" Type="{_LINK}/styles" Target="styles.xml"/>'
    for at in range(book.nsheets):
        target = f"worksheets/{at}.xml"
        yield f'<Relationship Id="sheet{at}" Type="{_LINK}/worksheet" Target="{target}"/>'
    yield "</Relationships>"


def as_xlsx_parts(data: bytes, outline: Outline) -> dict[str, bytes]:
    def written(pieces: Iterator[str]) -> bytes:
        file = io.BytesIO()
        for piece in pieces:  # A text that many cells share is written for each.
            outline.unpack(file.write(NOT_XML.sub(" ", piece).encode(errors="replace")))
        return file.getvalue()

    try:
        book = xlrd.open_workbook(
            file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except xlrd.XLRDError as error:
        if "encrypted" in str(error):
            raise UnreadableError("it is encrypted") from None
        raise
    parts = {f"xl/worksheets/{at}.xml": _sheet(book, each) for at, each in enumerate(book.sheets())}
    parts["xl/workbook.xml"], parts["xl/_rels/workbook.xml.rels"] = _workbook(book), _links(book)
    parts["xl/styles.xml"] = _styles(book)
    return {name: written(pieces) for name, pieces in parts.items()}
