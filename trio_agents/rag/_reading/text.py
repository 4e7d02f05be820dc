"""Plain text and source code, and the decoding that other text formats share."""

import io
import re

from ..._vocabulary.extras import needs_extra
from .outline import Outline, UnreadableError
from .secrets import without_quoted_secrets, without_secret_settings

with needs_extra("rag"):
    import chardet

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS = ["cp874", "cp932", "gb18030", "cp949", "big5", *(f"cp{n}" for n in range(1250, 1259))]
# A terminal's colours and cursor movements, which would make a log look binary.
_ESCAPES = re.compile(rb"\x1b(?:\[[0-9;?]{0,64}[A-Za-z]|\(B(?=\x1b))")


def encoding_of(data: bytes, code_page: str | None) -> str | None:
    """Raises `ValueError` if the code page is not known."""
    return chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=_UNICODE + ([code_page] if code_page else _WINDOWS),
        no_match_encoding=code_page or "cp1252",
    )["encoding"]


def decoded(data: bytes, outline: Outline, declared: str | None = None) -> str:
    code_page, data = outline.options.code_page or declared, _ESCAPES.sub(b"", data)
    if (encoding := encoding_of(data, code_page)) is None:
        raise UnreadableError("it is damaged, or is not text")
    if not (code_page or data.isascii() or encoding.lower().startswith("utf")):
        outline.warn(f"it was read as {encoding}; if that is wrong, name its code page")
    return io.TextIOWrapper(io.BytesIO(data), encoding).read()


def read_text(data: bytes, outline: Outline) -> None:
    outline.text(decoded(data, outline))


def read_code(data: bytes, outline: Outline) -> None:
    outline.text(without_quoted_secrets(decoded(data, outline), outline.warn))


def read_settings(data: bytes, outline: Outline) -> None:
    outline.text(without_secret_settings(decoded(data, outline), outline.warn))
