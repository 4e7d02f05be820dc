"""Splits a docstring in Google, NumPy or Sphinx style into what a model should read."""

import inspect
import re

_SECTION = re.compile(
    r"(Args|Arguments|Parameters|Keyword Args|Attributes|Returns?|Yields|Raises)"
    r"(?::|\n-{3,})[ \t]*$"
    r"|:(?=(?:param|type|returns?|rtype|raises?)\b)",
    re.MULTILINE,
)
_ENTRY = re.compile(r"(\w++)\s*+(?:\(.*?\))?\s*+(?::\s*+(.*))?")
_SPHINX_PARAMETER = re.compile(r"param\s++(?:[^:]*\s)?(\w++):(.*)", re.DOTALL)


def parse_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter."""
    text = inspect.cleandoc(docstring or "")
    starts = [m for m in _SECTION.finditer(text) if text[m.start() - 1 : m.start()] in ("", "\n")]
    ends = [match.start() for match in starts] + [len(text)]
    prose, parameters = [text[: ends[0]].strip()], {}
    for match, end in zip(starts, ends[1:], strict=True):
        body = text[match.end() : end]
        if match[1] is None:
            if found := _SPHINX_PARAMETER.match(body):
                parameters[found[1]] = " ".join(found[2].split())
        elif match[1].startswith(("Arg", "Param", "Keyword", "Attr")):
            prose.append(_read_entries(body, parameters, numpy="---" in match[0]))
        elif match[1].startswith("Return"):
            prose.append(f"Returns: {' '.join(body.split())}")
    return "\n\n".join(filter(None, prose)), parameters


def _read_entries(body: str, parameters: dict[str, str], *, numpy: bool) -> str:
    """Add a section's entries to `parameters`, and return the prose that follows them."""
    lines = [line for line in body.splitlines() if line.strip()]
    margins = [len(line) - len(line.lstrip()) for line in lines]
    name = ""
    for at, (line, margin) in enumerate(zip(lines, margins, strict=True)):
        if margin < margins[0]:
            return "\n".join(lines[at:])
        if margin == margins[0] and (entry := _ENTRY.fullmatch(line.strip())):
            name = entry[1]
            parameters[name] = "" if numpy else entry[2] or ""
        elif name:
            parameters[name] = f"{parameters[name]} {line.strip()}".strip()
    return ""
