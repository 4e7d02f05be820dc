"""Email: its headers, its body, and each attachment that has a reader."""

import codecs
import email
from email import policy
from email.message import MIMEPart
from typing import Any

from .formats import PICTURES, kind_of, read_into, why_no_reader
from .outline import Outline, UnreadableError
from .text import decoded

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_MAX_DEPTH = 5
# Mail programs write these names for their larger relatives.
_SUPERSETS = {"iso8859-1": "cp1252", "gb2312": "gb18030", "euc_kr": "cp949", "shift_jis": "cp932"}


def _text_of(part: Any, outline: Outline) -> str:
    data = part.get_payload(decode=True)
    try:
        name = codecs.lookup(part.get_content_charset("")).name
        return str(data.decode(_SUPERSETS.get(name, name))).replace("\r\n", "\n")
    except (LookupError, UnicodeError):  # It names no charset, or a wrong one.
        return decoded(data, outline)


def _attach(name: str, kind: str, data: bytes, outline: Outline) -> None:
    place = outline.place
    outline.close_headings()
    outline.move_to(attachment=name)
    outline.depth += 1
    try:
        if outline.depth > _MAX_DEPTH:
            raise UnreadableError("it is nested too deeply")
        if cause := why_no_reader(kind, outline.options):
            raise UnreadableError(cause)
        read_into(outline, data, kind)
    except UnreadableError as error:
        outline.warn(f"the attachment {name} was not read: {error}")
    outline.place = place
    outline.depth -= 1


def _add_body(part: Any, outline: Outline, attached: list[Any]) -> None:
    kind = part.get_content_type()
    if kind == "multipart/alternative":  # HTML has the tables and the struck text.
        if (best := part.get_body(("related", "html", "plain"))) is not None:
            _add_body(best, outline, attached)
        attached += [inner for inner in part.walk() if inner.is_attachment()]
    elif kind.startswith("multipart/") and part.is_multipart():
        for inner in part.iter_parts():
            _add_body(inner, outline, attached)
    elif part.get_filename() or part.is_attachment() or kind == "message/rfc822":
        attached.append(part)
    elif kind == "text/html":
        from .html import add_html

        add_html(_text_of(part, outline), outline)
    elif kind in ("text/plain", "text/calendar") or kind.startswith("multipart/"):
        outline.text(_text_of(part, outline))


def read_mail(data: bytes, outline: Outline) -> None:
    message = email.message_from_bytes(data.removeprefix(codecs.BOM_UTF8), policy=policy.default)
    attached: list[MIMEPart] = []
    outline.heading(0, message.get("Subject", ""))
    lines = [f"{name}: {message[name]}" for name in _HEADERS if message[name]]
    names = [name for part in message.walk() if (name := part.get_filename())]
    outline.text("\n".join(lines + [f"Attached: {', '.join(names)}"] * bool(names)))
    _add_body(message, outline, attached)
    for part in dict.fromkeys(attached):
        name, content = part.get_filename() or "unnamed", part.get_payload(decode=True)
        if part.get_content_type() == "message/rfc822":
            _attach(name, ".eml", part.get_content().as_bytes(), outline)
        elif isinstance(content, bytes) and (part.is_attachment() or kind_of(name) not in PICTURES):
            _attach(name, kind_of(name), content, outline)
