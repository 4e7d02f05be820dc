"""Which reader each file gets, and how a change of that reader is noticed."""

import hashlib
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata, resources
from pathlib import PurePath
from typing import NamedTuple

from ..._vocabulary.errors import MissingExtraError
from .outline import Outline, ReadOptions, UnreadableError


class _Format(NamedTuple):
    module: str
    function: str
    libraries: str  # Those whose upgrade, or arrival, may change what is read.


_TEXT = ".txt .text .rst .adoc .org .tex .log .srt .vtt .ics .vcf changelog license readme"
_SETTINGS = ".yaml .yml .toml .ini .cfg .conf .bash .bat .sh .zsh dockerfile makefile"
_CODE = """
    .c .cc .clj .cmake .cob .cpp .cs .css .cxx .dart .erl .ex .exs .f90 .fs .go .gradle
    .graphql .groovy .h .hpp .hs .java .jl .js .jsx .kt .lua .m .mjs .php .pl .proto .ps1 .py .pyi
    .r .rb .rs .sas .scala .scss .sol .sql .svelte .swift .tf .ts .tsx .vb .vue .xml .zig
"""
_OFFICE = ".docx .docm .dotx .odt .rtf .pptx .pptm .ppsx .xlsx .xlsm .xls .ods"
PICTURES = (".jpeg", ".jpg", ".png", ".tif", ".tiff")
_FORMATS = {
    kind: _Format(*reader)
    for kinds, *reader in [
        (_TEXT, "text", "read_text", "chardet"),
        (_SETTINGS, "text", "read_settings", "chardet"),
        (_CODE, "text", "read_code", "chardet"),
        (".md .markdown .mdx", "markdown", "read_markdown", "chardet markdown-it-py"),
        (".csv .tsv", "data", "read_csv", "chardet"),
        (".json .jsonl .ndjson", "data", "read_json", "chardet"),
        (".html .htm .xhtml", "html", "read_html", "chardet firecrawl-anydoc lxml"),
        (_OFFICE, "office", "read_office", "firecrawl-anydoc rapidocr xlrd"),
        (".pdf", "pdf", "read_pdf", "pypdfium2 rapidocr"),
        (" ".join(PICTURES), "ocr", "read_picture", "rapidocr"),
        (".eml .mht .mhtml", "mail", "read_mail", "chardet firecrawl-anydoc pypdfium2 rapidocr"),
    ]
    for kind in kinds.split()
}


@cache
def installed(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def has_ocr() -> bool:
    return installed("rapidocr") is not None


def kind_of(name: str) -> str:
    """A file's extension, or its whole name if it has none, in lower case."""
    path = PurePath(name.lower())
    return path.suffix or path.name


def why_no_reader(kind: str, options: ReadOptions) -> str | None:
    if kind in options.readers:
        return None
    if kind in PICTURES and not has_ocr():
        return "it is a picture, which only the ocr extra reads"
    if kind in (".doc", ".ppt"):
        return f"it is in an old format; save it as {kind}x"
    return None if kind in _FORMATS else "there is no reader for its type"


@cache
def _own_version() -> str:
    """A digest of this package's code, so that no change to it can be forgotten."""
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    code = [file.read_text("utf-8") for file in files if file.name.endswith(".py")]
    return hashlib.sha256("".join(code).encode()).hexdigest()


def reader_version(kind: str, options: ReadOptions) -> list[str | None] | None:
    """What changes when this kind's reader does, or `None` for a user's that has no `version`."""
    if kind not in options.readers:
        return [_own_version(), *map(installed, _FORMATS[kind].libraries.split())]
    version = getattr(options.readers[kind], "version", None)
    return None if version is None else [_own_version(), str(version)]


def _function(module: str, name: str) -> Callable[..., None]:
    function: Callable[..., None] = getattr(import_module(f".{module}", __package__), name)
    return function


def read_into(outline: Outline, data: bytes, kind: str) -> None:
    """Raises `UnreadableError` for whatever is wrong with the file."""
    try:
        if own := outline.options.readers.get(kind):
            _function("markdown", "read_with")(own, data, outline)
        else:
            _function(*_FORMATS[kind][:2])(data, outline)
    except (UnreadableError, MissingExtraError):
        raise
    except RecursionError:
        raise UnreadableError("it is nested too deeply") from None
    except Exception as error:  # Parsers fail on damaged input in every way there is.
        cause = "its reader failed" if kind in outline.options.readers else "it is damaged"
        raise UnreadableError(f"{cause} ({str(error) or type(error).__name__})") from error
    outline.close_headings()
