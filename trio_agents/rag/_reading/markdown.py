"""Markdown, from a file or from a user's reader. What a page would show stays as written."""

import re

from ..._vocabulary.extras import needs_extra
from .outline import Outline, Reader, Table
from .text import decoded

with needs_extra("rag"):
    from markdown_it import MarkdownIt

_FRONT_MATTER = re.compile(r"---\n(\w+:.*?\n)---\n", re.DOTALL)
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_UNSEEN = re.compile(
    r"""
    (?P<code>(?<!`)(`++)[^`]++\2)
    | <!--(?:(?!<!--|-->).)*+-->
    | (?<![~\\])~~(?!\s)(?:[^~\n]|\n(?!\n))++(?<!\s)~~(?!~)
    """,
    re.VERBOSE | re.DOTALL,
)


def _shown(text: str) -> str:
    """Without comments and struck text, which are only themselves in code."""
    if "<!--" not in text and "~~" not in text:
        return text
    lines = text.split("\n")
    for token in reversed(MarkdownIt().disable("inline").parse(text)):
        if token.type in ("inline", "html_block") and token.map:
            block = slice(*token.map)
            lines[block] = [_UNSEEN.sub(r"\g<code>", "\n".join(lines[block]))]
    return "\n".join(lines)


def _cells(line: str) -> list[str]:
    cells = _CELL_BORDER.split(line.strip().removeprefix("|"))
    return [cell.strip().replace("\\|", "|") for cell in (cells if cells[-1] else cells[:-1])]


def _table(lines: list[str]) -> Table:
    header, _, *rows = map(_cells, lines)
    return Table([header], [row + [""] * (len(header) - len(row)) for row in rows])


def _add(text: str, outline: Outline) -> None:
    if front := _FRONT_MATTER.match(text):  # CommonMark would take it for a heading.
        outline.text(front[1])
        text = text[front.end() :]
    text = _shown(text)
    lines, start = text.split("\n"), 0
    tokens = MarkdownIt().enable("table").disable("inline").parse(text)
    for position, token in enumerate(tokens):
        if token.type in ("heading_open", "table_open") and token.level == 0 and token.map:
            outline.text("\n".join(lines[start : token.map[0]]))
            start = token.map[1]
            if token.type == "table_open":
                outline.table(_table(lines[token.map[0] : start]))
            else:
                outline.heading(int(token.tag[1]), tokens[position + 1].content)
    outline.text("\n".join(lines[start:]))


def read_markdown(data: bytes, outline: Outline) -> None:
    _add(decoded(data, outline), outline)


def read_with(reader: Reader, data: bytes, outline: Outline) -> None:
    answer = reader(data)
    for number, page in enumerate([answer] if isinstance(answer, str) else answer, 1):
        if not isinstance(page, str):
            raise TypeError(f"it must give a str, or one for each page, not {type(page).__name__}")
        if page is not answer:
            outline.move_to(page=number)
        _add(re.sub("\r\n?", "\n", page), outline)
