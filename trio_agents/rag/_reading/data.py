"""CSV and JSON. Values stay as they were written, so 007 and 1.10 keep their zeros."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from .outline import Outline, Table
from .secrets import without_quoted_secrets
from .tables import add_sheet
from .text import decoded

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's way to name it.
_SAMPLE_CHARACTERS = 65_536


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _agreement(sample: str, separator: str) -> int:
    """How many rows it cuts into one number of cells. Unlike csv.Sniffer, this bears titles."""
    widths = Counter(len(row) for row in _rows(sample, separator) if len(row) > 1)
    return max(widths.values(), default=0)


def _warn_of_open_quote(text: str, separator: str, outline: Outline) -> None:
    """A quotation mark that is not closed makes one cell of the rows after it."""
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        first = rows.line_num + 1
        try:
            if next(rows, None) is None:
                return
        except csv.Error:
            if rows.line_num > first:
                return outline.warn(f"a quotation mark on line {first} has joined rows; close it")


def read_csv(data: bytes, outline: Outline) -> None:
    text = decoded(data, outline)
    if named := _SEPARATOR_LINE.match(text):
        separator, text = named[1], text[named.end() :]
    else:  # The comma loses a tie, as it may be a decimal comma.
        separator = max("\t;,|", key=lambda each: _agreement(text[:_SAMPLE_CHARACTERS], each))
    rows = [[" ".join(cell.split()) for cell in row] for row in _rows(text, separator)]
    if len(rows) < text.count("\n"):
        _warn_of_open_quote(text, separator, outline)
    width = max(map(len, rows), default=0)
    outline.unpack(width * len(rows))
    for row in rows:
        row += [""] * (width - len(row))
    add_sheet(outline, rows)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _records(items: list[Any]) -> Table | None:
    """A list of flat objects with the same keys is a table."""
    keys = items[0].keys() if len(items) > 1 and isinstance(items[0], dict) else None
    if keys and all(
        isinstance(item, dict) and item.keys() == keys and all(map(_is_scalar, item.values()))
        for item in items
    ):
        rows = [[" ".join(_written(item[key]).split()) for key in keys] for item in items]
        return Table([list(keys)], rows)
    return None


def _blocks(value: Any, path: str) -> Iterator[str | Table]:
    """A line for each value, with its whole path, so that any passage can be read alone."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _blocks(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and (table := _records(value)):
        yield from (path, table)
    elif isinstance(value, list) and not all(map(_is_scalar, value)):
        for position, item in enumerate(value):
            yield from _blocks(item, f"{path}[{position}]")
            yield ""  # Passages end between items, if they can.
    else:
        text = ", ".join(map(_written, value)) if isinstance(value, list) else _written(value)
        yield f"{path}: {text}" if path else text


def _values(text: str) -> list[Any]:
    """One value, or one after another as in JSON Lines."""
    decoder, spaces = json.JSONDecoder(parse_float=str, parse_int=str), re.compile(r"\s*")
    values, position = [], 0
    while (gap := spaces.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        values.append(value)
    return values


def read_json(data: bytes, outline: Outline) -> None:
    text = without_quoted_secrets(decoded(data, outline), outline.warn)
    try:
        values = _values(text)
    except ValueError:  # Settings files often have comments.
        return outline.text(text)
    blocks = _blocks(values[0] if len(values) == 1 else values, "")
    for _, group in groupby(blocks, type):
        lines = []
        for block in group:
            if isinstance(block, Table):
                outline.table(block)
            else:
                outline.unpack(len(block))  # A long path is written again for each value under it.
                lines.append(block)
        outline.text("\n".join(lines))
