"""Reads scans with RapidOCR, whose models come in its package."""

import io
import os
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from attrs import evolve

from ..._vocabulary.extras import needs_extra
from .._forks import no_fork
from .layout import Layout, Piece
from .outline import Outline, UnreadableError
from .tables import add_grid

# ONNX Runtime reports to its maker unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

with needs_extra("ocr"):
    import numpy as np
    from PIL import Image, ImageOps, ImageSequence

PIXELS = 2000  # Along the longer side. The models take no more.
_MAX_PIXELS = 80_000_000
_FEWEST_PIXELS = 300  # A smaller picture is an icon or a logo.
_MAX_PAGES = 1000
_SURE = 0.9


@cache
def _engine(process: int) -> Any:
    """One for each process, as its threads do not cross a fork."""
    with needs_extra("ocr"):
        from rapidocr import RapidOCR
    return RapidOCR(params={"Global.log_level": "critical", "Global.use_cls": False})


class _Line(NamedTuple):
    box: Any  # Its corners, clockwise from the top left.
    text: str
    confidence: float


def _recognised(picture: Image.Image) -> list[_Line]:
    engine = _engine(os.getpid())
    with no_fork:
        found = engine(picture)
    if not getattr(found, "txts", None):
        return []
    return list(map(_Line, found.boxes, found.txts, found.scores))


def _upright(picture: Image.Image) -> list[_Line]:
    """A page may have been fed in sideways or upside down. It reads best the right way up."""
    lines = _recognised(picture)
    width, height = sum((np.ptp(line.box, axis=0) for line in lines), np.zeros(2))
    if height > width:
        tries = [_recognised(picture.rotate(angle, expand=True)) for angle in (90, 270)]
    elif lines and fmean(line.confidence for line in lines) > _SURE:
        return lines
    else:
        tries = [lines, _recognised(picture.rotate(180))]
    return max(tries, key=lambda found: sum(len(it.text) * it.confidence**4 for it in found))


def _joined(line: list[Piece]) -> list[Piece]:
    """From left to right. OCR may cut a cell in two, and a table's headings may touch too."""
    pieces: list[Piece] = []
    for piece in sorted(line, key=lambda piece: piece.left):
        last = pieces[-1] if pieces else None
        touches = last is not None and piece.left - last.right < piece.height / 2
        if last and touches and not (last.text[-1:] + piece.text[:1]).isalpha():
            pieces[-1] = evolve(last, text=f"{last.text} {piece.text}", right=piece.right)
        else:
            pieces.append(piece)
    return pieces


def pieces_in(picture: Image.Image, scale: float = 1) -> list[Piece]:
    """The lines of text, top to bottom, in units of `scale` pixels and with any skew taken out."""
    found = _upright(picture.convert("RGB"))
    if not found:
        return []
    boxes = np.array([line.box for line in found]) / scale
    along = (boxes[:, 1] - boxes[:, 0]).sum(axis=0)
    cos, sin = along / np.hypot(*along)
    boxes = boxes @ np.array([[cos, -sin], [sin, cos]])
    pieces = []
    for box, (_, text, _) in zip(boxes, found, strict=True):
        (left, top), (right, bottom) = box.min(axis=0), box.max(axis=0)
        margin = (bottom - top) / 6  # The boxes are drawn wide, and would overlap.
        pieces.append(Piece(text, left + margin, right - margin, top + margin, bottom - margin))
    lines: list[list[Piece]] = []
    for piece in sorted(pieces, key=lambda piece: piece.middle):
        if not lines or not piece.is_level_with(lines[-1][0]):
            lines.append([])
        lines[-1].append(piece)
    return [piece for line in lines for piece in _joined(line)]


def read_picture(data: bytes, outline: Outline) -> None:
    layout = Layout()
    with Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "TIFF"]) as file:
        is_paged = file.format == "TIFF"
        for number, frame in enumerate(ImageSequence.Iterator(file) if is_paged else [file], 1):
            if frame.width * frame.height > _MAX_PIXELS or number > _MAX_PAGES:
                raise UnreadableError("it is too large: it has too many pixels or pages")
            if max(frame.size) < _FEWEST_PIXELS:
                continue
            if is_paged:
                outline.move_to(page=number)
            upright = ImageOps.exif_transpose(frame).convert("RGBA")
            upright.thumbnail((PIXELS, PIXELS))
            paper = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
            if pieces := pieces_in(paper):
                outline.warn("it was read by OCR, which can make mistakes")
            for block in layout.blocks(pieces):
                outline.text(block) if isinstance(block, str) else add_grid(outline, block)
