"""One page of a PDF: where its text stands, what is struck out, and what is filled in."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from ..._vocabulary.extras import needs_extra
from .layout import Piece
from .outline import LEVEL, LOWERED, RAISED, UnreadableError

with needs_extra("rag"):
    from pypdfium2 import raw  # type: ignore[import-untyped]

BROKEN = "\x02"  # PDFium's mark for a hyphen at the end of a line.
_MAX_CHARACTERS = 1_000_000
_MAX_RULES = 2000  # A page with more is a drawing.
_MAX_FIELDS = 2000
_PRIVATE = re.compile("^[\uf0a7\uf0b7\uf0d8]$")  # The bullets of symbol fonts.
_STAMP_CHARACTERS = 500
_THIN = 8  # Large letters are struck out with thick lines.
_STRUCK = "\ufdd3"  # Keeps the place of a letter, so that no gap opens.


class _Box(NamedTuple):
    left: float
    right: float
    top: float
    bottom: float


class _Word(NamedTuple):
    text: str
    box: _Box
    starts_line: bool


def _string(function: Callable[..., int], *arguments: object) -> str:
    buffer = ctypes.create_string_buffer(size := function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")


class Page:
    """Coordinates are turned so that the text is upright, and go down the page."""

    def __init__(self, page: Any, forms: Any) -> None:
        self._page, self._forms, self._turns = page, forms, 0
        self._strikes: list[_Box] = []
        self._rules: list[_Box] = []
        self._pictured, self._paths = 0.0, 0

    def _box(self, left: float, bottom: float, right: float, top: float) -> _Box:
        box = _Box(left, right, -top, -bottom)
        for _ in range(self._turns):
            box = _Box(box.top, box.bottom, -box.right, -box.left)
        return box

    def _annotations(self) -> Iterator[tuple[Any, int, _Box]]:
        for index in range(min(raw.FPDFPage_GetAnnotCount(self._page), _MAX_FIELDS)):
            note, area = raw.FPDFPage_GetAnnot(self._page, index), raw.FS_RECTF()
            try:
                is_hidden = raw.FPDFAnnot_GetFlags(note) & raw.FPDF_ANNOT_FLAG_HIDDEN
                if raw.FPDFAnnot_GetRect(note, area) and not is_hidden:
                    low, high = sorted((area.bottom, area.top))
                    box = self._box(area.left, low, area.right, high)
                    yield note, raw.FPDFAnnot_GetSubtype(note), box
            finally:
                raw.FPDFPage_CloseAnnot(note)

    def _survey(self) -> None:
        """Note the pictures, and the lines that may strike text out or part two cells."""
        for each in self._page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]):
            if each.type == raw.FPDF_PAGEOBJ_PATH:
                self._paths += 1
                if self._paths > _MAX_RULES:
                    continue
            bounds, outer = each.get_bounds(), each.container
            while outer is not None:
                bounds, outer = outer.get_matrix().on_rect(*bounds), outer.container
            box = self._box(*bounds)
            width, height = box.right - box.left, box.bottom - box.top
            if each.type == raw.FPDF_PAGEOBJ_IMAGE:
                self._pictured += width * height
            elif min(width, height) < _THIN:
                (self._strikes if width > height else self._rules).append(box)
        for note, kind, _ in self._annotations():
            if kind == raw.FPDF_ANNOT_STRIKEOUT:
                for index in range(min(raw.FPDFAnnot_CountAttachmentPoints(note), _MAX_RULES)):
                    raw.FPDFAnnot_GetAttachmentPoints(note, index, quad := raw.FS_QUADPOINTSF())
                    xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y3)
                    self._strikes.append(self._box(min(xs), min(ys), max(xs), max(ys)))

    def _characters(self) -> list[tuple[str, _Box]]:
        with closing(self._page.get_textpage()) as text:
            handle, area = text.raw, raw.FS_RECTF()
            if (count := text.count_chars()) > _MAX_CHARACTERS:
                raise UnreadableError("it is too large: one page has over a million characters")
            sample = range(0, count, max(count // 20, 1))
            angles = [raw.FPDFText_GetCharAngle(handle, index) for index in sample]
            turns = Counter(round(angle / (math.pi / 2)) % 4 for angle in angles)
            self._turns = max(turns, key=turns.__getitem__, default=0)
            characters = []
            for index in range(count):
                raw.FPDFText_GetLooseCharBox(handle, index, area)
                letter = chr(raw.FPDFText_GetUnicode(handle, index) or 32).replace("\ufffe", BROKEN)
                characters.append((letter, self._box(area.left, area.bottom, area.right, area.top)))
        return characters

    def _without_struck(self, characters: list[tuple[str, _Box]]) -> list[tuple[str, _Box]]:
        """A line strikes text out if it goes through its middle, and starts and ends with it."""
        by_height: dict[int, list[int]] = {}
        for at, (letter, box) in enumerate(characters if self._strikes else ()):
            if not letter.isspace():
                by_height.setdefault(int((box.top + box.bottom) / 20), []).append(at)
        struck: set[int] = set()
        for line in self._strikes:
            level, crossed = (line.top + line.bottom) / 2, {}
            for band in range(int(level / 10) - 1, int(level / 10) + 2):
                for at in by_height.get(band, ()):
                    left, right, top, bottom = box = characters[at][1]
                    is_within = line.left < (left + right) / 2 < line.right
                    if is_within and 0.35 < (level - top) / (bottom - top or 1) < 0.7:
                        crossed[at] = box
            if boxes := crossed.values():
                overhang = line.right - line.left - max(b.right for b in boxes) + min(boxes).left
                if overhang < min(boxes).bottom - min(boxes).top:
                    struck.update(crossed)
        return [
            (_STRUCK if at in struck else letter, box)
            for at, (letter, box) in enumerate(characters)
        ]

    def pieces(self) -> list[Piece]:
        """The text in the order in which it was drawn, cut at line ends, wide gaps and rules."""
        characters = self._characters()
        self._survey()
        groups: list[list[_Word]] = []
        for word in _words(self._without_struck(characters)):
            if word.starts_line or self._are_apart(groups[-1][-1].box, word.box):
                groups.append([])
            groups[-1].append(word)
        return [piece for piece in map(_piece, groups) if piece.text]

    def _are_apart(self, last: _Box, box: _Box) -> bool:
        start, end = min(last.right, box.right), max(last.left, box.left)
        height, middle = box.bottom - box.top, (box.top + box.bottom) / 2
        return end - start > height * 0.9 or (
            end - start > height * 0.3
            and any(
                start < r.right and r.left < end and r.top < middle < r.bottom for r in self._rules
            )
        )

    def _value(self, widget: Any) -> str:
        forms = self._forms
        kind = raw.FPDFAnnot_GetFormFieldType(forms, widget)
        if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
            return "☒" if raw.FPDFAnnot_IsChecked(forms, widget) else "☐"
        if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
            options = range(raw.FPDFAnnot_GetOptionCount(forms, widget))
            if chosen := [
                at for at in options if raw.FPDFAnnot_IsOptionSelected(forms, widget, at)
            ]:
                return ", ".join(
                    _string(raw.FPDFAnnot_GetOptionLabel, forms, widget, n) for n in chosen
                )
        elif raw.FPDFAnnot_GetFormFieldFlags(forms, widget) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
            return ""
        return _string(raw.FPDFAnnot_GetFormFieldValue, forms, widget)

    def field_values(self) -> list[Piece]:
        """What was filled into the form, or typed onto the page."""
        values = []
        for note, kind, box in self._annotations():
            if kind == raw.FPDF_ANNOT_WIDGET and self._forms:
                text = self._value(note)
            elif kind in (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_WIDGET):
                key = b"Contents" if kind == raw.FPDF_ANNOT_FREETEXT else b"V"
                text = _string(raw.FPDFAnnot_GetStringValue, note, key)
            else:
                continue
            if text := " ".join(text.split()):  # A tall field is read from its first line.
                values.append(
                    Piece(text, box.left, box.right, box.top, min(box.bottom, box.top + 20))
                )
        return values

    def is_scan(self, pieces: Sequence[Piece]) -> bool:
        """Whether the page is a picture, with at most a stamp of text on it."""
        width, height = self._page.get_size()
        characters = sum(len(piece.text) for piece in pieces)
        if not characters:
            return self._pictured > 0 or self._paths > 100  # Letters may be drawn as shapes.
        share = self._pictured / (width * height)
        return (share > 0.5 and characters < _STAMP_CHARACTERS) or (
            share > 0.15 and characters < 100
        )


def _words(characters: Sequence[tuple[str, _Box]]) -> Iterator[_Word]:
    """Words, with their superscripts marked. PDFium may take one of those for a new line."""
    text, gap, shift, starts_line = "", "\n", "", True
    left = right = top = bottom = 0.0
    for letter, box in characters:
        if letter.isspace():
            gap = "\n" if letter in "\r\n" or gap == "\n" else " "
            continue
        height, own = bottom - top, box.bottom - box.top
        is_level = (
            box.top < bottom - min(height, own) / 4 and box.bottom > top + min(height, own) / 4
        )
        touches = bool(text) and is_level and abs(box.left - right) < height / 8
        mark = ""
        if touches and own < height * 0.85:
            rise = (bottom - box.bottom) / height
            mark = RAISED if rise > 0.25 else LOWERED if rise < -0.02 else ""
        elif text and shift and not gap and own < height * 0.85:
            mark = shift
        is_far = is_level and max(box.left - right, left - box.right) > max(height, own)
        if (gap and not (touches and (mark or shift))) or text.endswith(BROKEN) or is_far:
            if text:
                yield _Word(text + LEVEL * bool(shift), _Box(left, right, top, bottom), starts_line)
                starts_line = not is_level and (gap == "\n" or text.endswith(BROKEN))
            text, shift, mark = "", "", ""
            left, right, top, bottom = box
        if mark != shift:
            text, shift = text + LEVEL * bool(shift) + mark, mark
        text, gap = text + letter, ""
        left, right = min(left, box.left), max(right, box.right)
        if not mark and own > height:
            top, bottom = box.top, box.bottom
    if text:
        yield _Word(text + LEVEL * bool(shift), _Box(left, right, top, bottom), starts_line)


def _piece(words: Sequence[_Word]) -> Piece:
    lefts, rights, tops, bottoms = zip(*(word.box for word in words), strict=True)
    kept = [(word.box.left, word.text.replace(_STRUCK, "")) for word in words]
    starts = [(left, _PRIVATE.sub("•", text)) for left, text in kept if text]
    text, top = " ".join(text for _, text in starts), min(tops)
    return Piece(text, min(lefts), max(rights), top, max(*bottoms, top + 1), starts)
