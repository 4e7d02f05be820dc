"""Says where passages are from."""

from collections.abc import Mapping
from typing import Any

from .._vocabulary.results import Content, Result
from ._terminal import one_line


def citation(number: int, content: Content, folders: Mapping[str, str]) -> str:
    """Where a passage is from. Its folder is named if the index holds several."""
    metadata, place = content.metadata, str(content.source or content.id)
    if folder := folders.get(str(metadata.get("collection"))):
        place += f" (in {folder})"
    for key in ("attachment", "page", "sheet", "slide"):
        place += f", {key} {metadata[key]}" if key in metadata else ""
    if (heading := metadata.get("heading")) and heading != metadata.get("sheet"):
        place += f": {heading}"
    return one_line(f"[{number}] {place}")


def citations(result: Result[Any], folders: Mapping[str, str]) -> list[str]:
    """A line for each number that an answer cites."""
    lines = {number: citation(number, each, folders) for number, each in result.cited.items()}
    lines |= {number: f"[{number}] (there is no such passage)" for number in result.miscited}
    return [lines[number] for number in sorted(lines)]
