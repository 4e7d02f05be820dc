"""Documents, slides and workbooks. The content tells the format, as extensions are often wrong."""

import io
import zipfile
from collections.abc import Iterator

from ..._vocabulary.extras import needs_extra
from . import markup, rtf
from .blocks import Writer, convert, packed
from .formats import PICTURES, has_ocr, read_into
from .outline import Outline, UnreadableError
from .tables import add_sheet

with needs_extra("rag"):
    import anydoc

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # The old formats, and what any is wrapped in to encrypt it.
_MARKUP = (".xml", ".rels", ".vml", "mimetype")


def _unpacked(archive: zipfile.ZipFile, parts: list[zipfile.ZipInfo]) -> Iterator[bytes]:
    for part in parts:
        if part.flag_bits & 1:
            raise UnreadableError("it is encrypted")
        if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnreadableError("it is damaged (no office program compresses it so)")
        with archive.open(part) as file:
            yield file.read(part.file_size)  # No more than was counted, whatever it holds.


def _parts(data: bytes, outline: Outline, kinds: tuple[str, ...]) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = [part for part in archive.infolist() if part.filename.lower().endswith(kinds)]
        outline.unpack(sum(part.file_size for part in parts))
        return dict(zip((p.filename for p in parts), _unpacked(archive, parts), strict=True))


def _add_slides(document: anydoc.Document, outline: Outline) -> None:
    writer = Writer(document, outline)
    for block in document.blocks:
        anchor = (block.content[0].anchor if block.content else None) or ""
        if anchor.startswith("slide-"):
            outline.close_headings()
            outline.move_to(slide=int(anchor.removeprefix("slide-")))
        elif block.kind == "block_quote":
            outline.text("Speaker notes: " + "\n".join(writer.lines([block])))
        else:
            writer.add([block])


def _add_sheets(document: anydoc.Document, sheets: dict[str, bool], outline: Outline) -> None:
    if hidden := [name for name, is_shown in sheets.items() if not is_shown]:
        outline.warn(f"these sheets are hidden, and were left out: {', '.join(hidden)}")
    # The converter names no sheet if there is only one to show.
    writer, name = Writer(document, outline), next(filter(sheets.get, sheets), "")
    for block in document.blocks:
        if block.kind == "heading":
            name = writer.inline(block.content)
        elif name not in hidden:
            if outline.place.get("sheet") != name:
                outline.move_to(sheet=name)
                outline.heading(1, name)
            if table := block.table:
                add_sheet(outline, writer.grid(table))
            else:
                writer.add([block])


def _add_scans(data: bytes, outline: Outline) -> None:
    pictures = _parts(data, outline, PICTURES)
    scans = [picture for name, picture in pictures.items() if "thumbnail" not in name.lower()]
    if scans and not has_ocr():
        raise UnreadableError("it is scanned: it has only pictures, which the ocr extra reads")
    for picture in scans:
        read_into(outline, picture, ".png")


def _add_package(parts: markup.Parts, kind: anydoc.Format | None, outline: Outline) -> None:
    markup.amend_package(parts, outline)
    data = packed(parts)
    kind = kind or anydoc.format_from_bytes(data) or "docx"  # The converter says what is wrong.
    document = convert(data, kind)
    if kind == "pptx":
        _add_slides(document, outline)
    elif kind in ("xlsx", "ods"):
        _add_sheets(document, markup.sheets_of(parts, outline), outline)
    else:
        Writer(document, outline).add(document.blocks)


def read_office(data: bytes, outline: Outline) -> None:
    if data.startswith(b"PK"):
        before = len(outline.sections)
        _add_package(_parts(data, outline, _MARKUP), None, outline)
        outline.close_headings()
        if len(outline.sections) == before:
            _add_scans(data, outline)
    elif data.startswith(_COMPOUND_FILE):
        if anydoc.format_from_bytes(data) != "xlsx":
            raise UnreadableError("it is encrypted, or is an old .doc or .ppt file")
        from .xls import as_xlsx_parts

        _add_package(as_xlsx_parts(data, outline), "xlsx", outline)
    elif data.lstrip(b"\xef\xbb\xbf\r\n ").startswith(b"{\\rtf"):
        document = convert(rtf.amended(data[data.index(b"{") :]), "rtf")
        Writer(document, outline).add(document.blocks)
    elif data:  # Programs export pages and tables under these names.
        read_into(outline, data, ".html" if b"<" in data[:16] else ".csv")
