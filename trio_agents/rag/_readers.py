"""Reads each kind of file into sections. Everything here blocks."""

import io
import re
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import trio
from attrs import Factory, define, evolve, frozen

from .._vocabulary.errors import DefinitionError
from .._vocabulary.extras import needs_extra

with needs_extra("rag"):
    import chardet
    import mammoth  # type: ignore[import-untyped]
    import pypdfium2 as pdfium  # type: ignore[import-untyped]
    from lxml import etree
    from markdown_it import MarkdownIt


class UnreadableError(Exception):
    """Says, to follow a file's name, why it cannot be read."""


@frozen
class Section:
    text: str
    headings: tuple[str, ...]
    page: int | None


@define
class Outline:
    """Collects a document's text under the headings that are open."""

    sections: list[Section] = Factory(list)
    warning: str | None = None
    _open: list[tuple[int, str]] = Factory(list)
    _unused: bool = False

    def heading(self, level: int, title: str) -> None:
        if title := " ".join(title.split()).strip("¶ "):
            if self._open and level <= self._open[-1][0]:
                self.finish()
            self._open = [*(outer for outer in self._open if outer[0] < level), (level, title)]
            self._unused = True

    def text(self, text: str, page: int | None = None) -> None:
        if text := text.strip():
            self.sections.append(Section(text, tuple(title for _, title in self._open), page))
            self._unused = False

    def finish(self) -> None:
        """A heading with nothing under it is its own text, or it could not be found."""
        if self._unused:
            self.text(self._open[-1][1])


_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS = ["cp874", "cp932", "gb18030", "cp949", "big5", *(f"cp{n}" for n in range(1250, 1259))]


@frozen
class ReadOptions:
    max_bytes: int
    code_page: str | None

    def __attrs_post_init__(self) -> None:
        try:
            self.encoding_of(b"")
        except ValueError:
            raise DefinitionError(f"the code page {self.code_page!r} is not known") from None

    def too_large(self) -> UnreadableError:
        return UnreadableError(f"it is too large: it holds more than {self.max_bytes:,} bytes")

    def encoding_of(self, data: bytes) -> str | None:
        return chardet.detect(
            data,
            max_bytes=len(data) + 1,
            include_encodings=_UNICODE + ([self.code_page] if self.code_page else _WINDOWS),
            no_match_encoding=self.code_page or "cp1252",
        )["encoding"]


def _decoded(data: bytes, outline: Outline, options: ReadOptions) -> str:
    if (encoding := options.encoding_of(data)) is None:
        raise UnreadableError("it is damaged, or is not text")
    if not (options.code_page or data.isascii() or encoding.lower().startswith("utf")):
        outline.warning = f"it was read as {encoding}; if that is wrong, name its code page"
    return io.TextIOWrapper(io.BytesIO(data), encoding).read()


def _read_text(data: bytes, outline: Outline, options: ReadOptions) -> None:
    outline.text(_decoded(data, outline, options))


_FRONT_MATTER = re.compile(r"---\n(\w+:.*?\n)---\n", re.DOTALL)


def _read_markdown(data: bytes, outline: Outline, options: ReadOptions) -> None:
    text = _decoded(data, outline, options)
    if front := _FRONT_MATTER.match(text):  # CommonMark would take it for a heading.
        outline.text(front[1])
        text = text[front.end() :]
    lines, start = text.split("\n"), 0
    tokens = MarkdownIt().disable("inline").parse(text)
    for position, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            outline.text("\n".join(lines[start : token.map[0]]))
            outline.heading(int(token.tag[1]), tokens[position + 1].content)
            start = token.map[1]
    outline.text("\n".join(lines[start:]))


# Not all of <head>: where <body> is left out, libxml2 puts elements such as <main> there.
_NOT_CONTENT = (
    "//title | //script | //style | //template | //noscript | //svg | //nav"
    " | //*[@role='navigation' or @role='search'] | //a[@class='headerlink']"
)
_MAIN = "//*[self::main or @role='main'][not(ancestor::main or ancestor::*[@role='main'])]"
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BLOCKS = (
    "address article aside blockquote caption details div dl figcaption figure footer form header "
    "hr main ol p pre section summary table ul"
)
_BREAKS = dict.fromkeys(_BLOCKS.split(), 2) | dict.fromkeys(("br", "dd", "dt", "li", "tr"), 1)
_SPACES = re.compile(r"\s+")


class _Flow:
    """Text as a browser lays it out: spaces collapsed, and breaks between blocks."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._gap = ""
        self.cells = self.preformatted = 0

    def edge(self, tag: str, step: int) -> None:
        """An element starts, if `step` is 1, or ends."""
        if tag in ("td", "th"):
            self.cells += step
            if step > 0 and "\n" not in self._gap:
                self._gap = " | "
        elif breaks := _BREAKS.get(tag):
            if self.cells and tag != "tr":  # A row stays on one line.
                self._gap = self._gap or " "
            else:
                self._gap = "\n" * max(breaks, self._gap.count("\n"))
        self.preformatted += step * (tag == "pre")

    def write(self, text: str | None) -> None:
        if not text:
            return
        if self.preformatted:
            self._pieces += self._gap, text
            self._gap = ""
            return
        if text[0].isspace():
            self._gap = self._gap or " "
        if words := _SPACES.sub(" ", text).strip():
            self._pieces += self._gap, words
            self._gap = " " * text[-1].isspace()

    def take(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text


def _outline_html(markup: str, outline: Outline) -> None:
    parser = etree.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True
    )
    root: Any = etree.fromstring(markup.encode(errors="replace"), parser)
    if parser.error_log.filter_from_fatals():
        raise UnreadableError("its elements are nested too deeply")
    if root is None:
        return
    if root.find(".//h1") is None:
        outline.heading(1, root.findtext("head/title", ""))
    for element in root.xpath(_NOT_CONTENT):
        element.clear(keep_tail=True)
    flow = _Flow()
    for main in root.xpath(_MAIN) or root.xpath("/*"):  # What follows </html> is another root.
        main.tail = None
        for event, element in etree.iterwalk(main, events=("start", "end")):
            starts = event == "start"
            if (level := _HEADINGS.get(element.tag)) is None:
                flow.edge(element.tag, 1 if starts else -1)
            elif starts:
                outline.text(flow.take())
            else:
                outline.heading(level, flow.take())
            flow.write(element.text if starts else element.tail)
    outline.text(flow.take())


# What pages declare that is no Windows code page, and so would never be detected.
_DECLARED = re.compile(
    rb"""(?:charset|encoding)=["']?(iso-8859-(?:1[0345]|[1-9])|koi8-[ru]|euc-jp)\b""", re.IGNORECASE
)


def _read_html(data: bytes, outline: Outline, options: ReadOptions) -> None:
    if not options.code_page and (declared := _DECLARED.search(data, 0, 1024)):
        name = declared[1].decode().lower()
        # Browsers read Latin-1 as its Windows superset.
        options = evolve(options, code_page="cp1252" if name == "iso-8859-1" else name)
    _outline_html(_decoded(data, outline, options), outline)


_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # What Word wraps an encrypted document in.


def _read_docx(data: bytes, outline: Outline, options: ReadOptions) -> None:
    if data.startswith(_COMPOUND_FILE):
        raise UnreadableError("it is encrypted, or is an old .doc file")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = archive.infolist()
    pictures = [part for part in parts if "/media/" in part.filename and "xml" not in part.filename]
    if sum(p.file_size for p in parts) - sum(p.file_size for p in pictures) > options.max_bytes:
        raise options.too_large()
    converted = mammoth.convert_to_html(
        io.BytesIO(data),
        style_map="p[style-name='Title'] => h1:fresh",
        include_embedded_style_map=False,
        convert_image=lambda image: [],
    )
    _outline_html(converted.value, outline)
    if pictures and not outline.sections:
        raise UnreadableError("it is scanned: it has pictures and no text")


_PDFIUM = threading.Lock()  # PDFium may not be entered from two threads.
_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)


def _bookmarks(document: Any) -> dict[int, list[tuple[int, str]]]:
    by_page: dict[int, list[tuple[int, str]]] = {}
    for mark in document.get_toc():
        if (target := mark.get_dest()) and (index := target.get_index()) is not None:
            by_page.setdefault(index, []).append((mark.level, mark.get_title()))
    return by_page


def _pages(document: Any, gaps: list[int]) -> Iterator[str]:
    for index in range(len(document)):
        trio.from_thread.check_cancelled()
        with closing(document[index]) as page, closing(page.get_textpage()) as characters:
            text = characters.get_text_bounded()
            if not text.strip() and any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])):
                gaps.append(index + 1)
        # PDFium marks the hyphen of a word that is broken across lines.
        yield text.replace("\r\n", "\n").replace("\x02", "").replace("\ufffe", "")


def _read_pdf(data: bytes, outline: Outline, options: ReadOptions) -> None:
    gaps: list[int] = []
    with _PDFIUM:
        try:
            document = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            if error.err_code in _LOCKED:
                raise UnreadableError("it is encrypted") from None
            raise
        with closing(document):
            bookmarks, size, blank = _bookmarks(document), 0, True
            for index, text in enumerate(_pages(document, gaps)):
                if (size := size + len(text)) > options.max_bytes:
                    raise options.too_large()
                blank = blank and not text.strip()
                for level, title in bookmarks.get(index, ()):
                    words = r"\s+".join(map(re.escape, title.split()))
                    if line := re.search(rf"^[\d. ]*{words} *$", text, re.MULTILINE):
                        outline.text(text[: line.start()], index + 1)
                        text = text[line.end() :]
                    outline.heading(level, title)
                outline.text(text, index + 1)
    if blank:
        raise UnreadableError("it is scanned, or blank: no page has any text")
    if gaps:
        outline.warning = f"these pages are scanned, and were left out: {', '.join(map(str, gaps))}"


READERS: dict[str, Callable[[bytes, Outline, ReadOptions], None]] = {
    **dict.fromkeys((".txt", ".text", ".rst"), _read_text),
    **dict.fromkeys((".md", ".markdown"), _read_markdown),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _read_html),
    ".docx": _read_docx,
    ".pdf": _read_pdf,
}


def read_outline(data: bytes, suffix: str, options: ReadOptions) -> Outline:
    """Raises `UnreadableError`, whatever went wrong."""
    outline = Outline()
    try:
        READERS[suffix.lower()](data, outline, options)
    except UnreadableError:
        raise
    except Exception as error:  # Parsers fail on damaged input in every way there is.
        raise UnreadableError(f"it is damaged ({str(error) or type(error).__name__})") from error
    outline.finish()
    return outline
