"""Amends an office file's XML, so that the converter keeps what a reader of the page would see.

It would join superscripts to the text before them, show hidden text, and lose forms' values,
page headers, filtered rows and the slides' numbers.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._vocabulary.extras import needs_extra
from .outline import LEVEL, LOWERED, RAISED, Outline

with needs_extra("rag"):
    from lxml import etree

Parts = dict[str, bytes]

_MAX_TAGS = 4_000_000  # The converter refuses more, so no tree is built for them.
_SHIFTS = {"superscript": RAISED, "subscript": LOWERED}
_RUN_PROPERTIES = ("{*}vertAlign", "{*}vanish", "{*}rStyle")
_OFF = ("0", "false", "off")
# Symbol fonts draw these in place of the letters that are stored.
_SYMBOLS = {
    "Wingdings": dict(zip("\xfe\xfd\x78\xa8\x6f\x71\xfc\xfb", "☒☒☒☐☐☐✓✗", strict=True)),
    "Wingdings 2": dict(zip("RST\xa3PO", "☒☒☒☐✓✗", strict=True)),
    "Symbol": dict(
        zip("abdlmpsDSW\xa3\xb3\xb9\xb1\xb0\xb4\xbb\xae", "αβδλμπσΔΣΩ≤≥≠±°\xd7≈→", strict=True)
    ),
}


def _tree(data: bytes, outline: Outline) -> Any:
    if data.count(b"<") > _MAX_TAGS:
        raise outline.options.too_large()
    return etree.fromstring(data, etree.XMLParser(resolve_entities=False, recover=True))


def _attribute(element: Any, name: str, default: str = "") -> str:
    """By its local name, as strict and transitional files differ in their namespaces."""
    items = () if element is None else element.items()
    return next((value for key, value in items if key.rpartition("}")[2] == name), default)


def _is_on(switch: Any) -> bool:
    return switch is not None and _attribute(switch, "val") not in _OFF


def _shift(texts: Any, mark: str | None) -> None:
    for text in texts if mark else ():
        text.text = f"{mark}{text.text or ''}{LEVEL}"


def _replace_with_text(element: Any, text: str) -> None:
    element.clear()
    element.tag, element.text = f"{{{etree.QName(element).namespace}}}t", text


def _field_value(field: Any) -> str:
    """What an old form's check box or list shows. Its text fields need no help."""
    if (box := field.find("{*}checkBox")) is not None:
        state = box.find("{*}checked")
        return "☒" if _is_on(box.find("{*}default") if state is None else state) else "☐"
    entries = [_attribute(entry, "val") for entry in field.iterfind("{*}ddList/{*}listEntry")]
    chosen = int(_attribute(field.find("{*}ddList/{*}result"), "val", "0"))
    return "".join(entries[chosen : chosen + 1])


def _amend_word(root: Any, parts: Parts, outline: Outline) -> None:
    if (body := root.find("{*}body")) is not None:
        body[:0] = _page_margins(parts, outline)
    for hyphen in root.iter("{*}noBreakHyphen"):
        _replace_with_text(hyphen, "-")
    for symbol in root.iter("{*}sym"):
        letter = chr(int(_attribute(symbol, "char", "20"), 16) & 0xFF)
        _replace_with_text(symbol, _SYMBOLS.get(_attribute(symbol, "font"), {}).get(letter, " "))
    for field in list(root.iter("{*}ffData")):
        if value := _field_value(field):
            field.getparent().addprevious(text := etree.Element(field.tag))
            _replace_with_text(text, value)
    styles = {
        _attribute(style, "styleId"): style.find("{*}rPr")
        for style in _tree(parts.get("word/styles.xml", b"<none/>"), outline).iter("{*}style")
    }
    for run in {each.getparent().getparent() for each in root.iter(*_RUN_PROPERTIES)}:
        own = run.find("{*}rPr")
        if own is not None and run.tag.endswith("}r"):
            inherited = styles.get(_attribute(own.find("{*}rStyle"), "val"))
            found = {
                etree.QName(each).localname: each
                for properties in (inherited, own)
                if properties is not None
                for each in properties.iterchildren(*_RUN_PROPERTIES)
            }
            _shift(run.iterfind("{*}t"), _SHIFTS.get(_attribute(found.get("vertAlign"), "val")))
            if _is_on(found.get("vanish")):
                run.clear()


def _worth_reading(margins: Iterable[tuple[Any, str]]) -> list[Any]:
    """The blocks of the pages' headers and footers, each once, without bare page numbers."""
    blocks = {text: block for block, text in margins}
    return [b for text, b in blocks.items() if len(re.sub(r"[\W\d]", "", text)) > len("Pageof")]


def _page_margins(parts: Parts, outline: Outline) -> list[Any]:
    return _worth_reading(
        (block, "".join(each.text or "" for each in block.iter("{*}t")))
        for name, data in parts.items()
        if re.fullmatch(r"word/(header|footer)\d*\.xml", name)
        for block in _tree(data, outline)
    )


def _amend_slide(root: Any, parts: Parts, outline: Outline) -> None:
    for properties in root.iterfind(".//{*}r/{*}rPr"):
        texts, baseline = properties.getparent().findall("{*}t"), properties.get("baseline", "0")
        if baseline.strip("0%"):
            _shift(texts, LOWERED if baseline.startswith("-") else RAISED)
        if properties.get("strike", "noStrike") != "noStrike":
            for text in texts:
                text.text = ""


def _amend_cell_text(root: Any, parts: Parts, outline: Outline) -> None:
    for properties in root.iterfind(".//{*}r/{*}rPr"):
        texts = properties.getparent().findall("{*}t")
        _shift(texts, _SHIFTS.get(_attribute(properties.find("{*}vertAlign"), "val")))
        if _is_on(properties.find("{*}strike")):
            for text in texts:
                text.text = ""


def _struck_styles(parts: Parts, outline: Outline) -> set[str]:
    if b"strike" not in (data := parts.get("xl/styles.xml", b"")):
        return set()
    root = _tree(data, outline)
    fonts = enumerate(root.iterfind("{*}fonts/{*}font"))
    struck = {str(at) for at, font in fonts if _is_on(font.find("{*}strike"))}
    styles = enumerate(root.iterfind("{*}cellXfs/{*}xf"))
    return {str(at) for at, style in styles if style.get("fontId") in struck}


def _amend_sheet(root: Any, parts: Parts, outline: Outline) -> None:
    _amend_cell_text(root, parts, outline)
    is_filtered = any(root.find(tag) is not None for tag in ("{*}autoFilter", "{*}tableParts"))
    for line in root.iter("{*}row", "{*}col"):
        if line.get("hidden", "0") not in _OFF:
            if line.get("outlineLevel", "0") != "0" or (is_filtered and line.tag.endswith("row")):
                del line.attrib["hidden"]  # It is only folded away, or filtered out.
            else:
                outline.warn("its hidden rows and columns were left out")
    struck = _struck_styles(parts, outline)
    for cell in root.iter("{*}c") if struck else ():
        if cell.get("s") in struck and cell.find(".//{*}r") is None:
            cell[:], cell.attrib["t"] = [], "n"
    for formula in root.iter("{*}f"):
        cell = formula.getparent()
        if cell.tag.endswith("}c") and cell.get("t") is None and not cell.findtext("{*}v"):
            outline.warn("some formulas have no saved value; save it in a spreadsheet program")


def _control_value(control: Any) -> str:
    kind = etree.QName(control).localname
    if kind in ("checkbox", "radio") or _attribute(control, "type").endswith("FORMCHECKBOX"):
        states = _attribute(control, "current-state"), _attribute(control, "current-selected")
        ticks = [_attribute(it, "value") for it in control if "Checked" in _attribute(it, "name")]
        is_ticked = not {"checked", "true"}.isdisjoint([*states, *ticks])
        return f"{'☒' if is_ticked else '☐'} {_attribute(control, 'label')}"
    chosen = [it for it in control if _attribute(it, "current-selected") == "true"]
    value = "" if kind == "password" else _attribute(control, "current-value")
    return value or ", ".join(_attribute(option, "label") for option in chosen)


def _amend_open_document(root: Any, parts: Parts, outline: Outline) -> None:
    shared = _tree(parts.get("styles.xml", b"<none/>"), outline)
    if (body := root.find("{*}body/{*}text")) is not None:
        margins = shared.iterfind(".//{*}master-page/*/*")
        body[:0] = _worth_reading((block, "".join(block.itertext())) for block in margins)
    controls = {_attribute(each, "id"): each for each in root.iterfind(".//{*}form/*")}
    for place in list(root.iter("{*}control", "{*}fieldmark")):
        value = _control_value(controls.get(_attribute(place, "control"), place))
        place.tail = f" {value} {place.tail or ''}"
    styles = {
        _attribute(properties.getparent(), "name"): properties
        for tree in (shared, root)
        for properties in tree.iter("{*}text-properties")
    }
    for span in list(root.iter("{*}span")):
        properties = styles.get(_attribute(span, "style-name"))
        position = _attribute(properties, "text-position", "0").partition(" ")[0]
        is_struck = _attribute(properties, "text-line-through-style", "none") != "none"
        if is_struck or _attribute(properties, "display") == "none":
            span.clear(keep_tail=True)
        elif position.strip("0%"):
            span.text = (LOWERED if position.startswith(("sub", "-")) else RAISED) + (
                span.text or ""
            )
            etree.SubElement(span, span.tag).text = LEVEL


# Each part's name, what it holds if it needs amending, and the function that does so.
_AMENDMENTS: list[tuple[str, bytes, Callable[[Any, Parts, Outline], None]]] = [
    (r"word/(document\d*|footnotes|endnotes)\.xml", b"", _amend_word),
    (r"ppt/(slides|notesSlides)/[^/]+\.xml", rb'baseline="-?[1-9]|lStrike', _amend_slide),
    (r"xl/sharedStrings\.xml", rb"vertAlign|strike", _amend_cell_text),
    (r"xl/worksheets/[^/]+\.xml", b"", _amend_sheet),
    (r"content\.xml", b"", _amend_open_document),
]
_SLIDE_NAME = re.compile(r"(ppt/slides)/([^/]+\.xml)")
_SLIDE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/slide"
_LINKS = b'<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"/>'


def _slides_linked_to_themselves(parts: Parts, outline: Outline) -> Iterator[tuple[str, bytes]]:
    """The converter marks where a slide starts only if a link leads there."""
    for name in parts:
        if slide := _SLIDE_NAME.fullmatch(name):
            links = f"{slide[1]}/_rels/{slide[2]}.rels"
            root = _tree(parts.get(links, _LINKS), outline)
            etree.SubElement(root, root.tag[:-1], Id="self", Type=_SLIDE, Target=slide[2])
            yield links, etree.tostring(root)


def _empty_hidden_slides(parts: Parts, outline: Outline) -> None:
    """They stay, so that the others keep their numbers. Their links lead to their notes."""
    for name, data in list(parts.items()):
        if (slide := _SLIDE_NAME.fullmatch(name)) and b"show=" in data:
            root = _tree(data, outline)
            if root.get("show") in _OFF:
                outline.warn("its hidden slides were left out")
                for shapes in root.findall("{*}cSld/{*}spTree"):
                    shapes.clear()
                parts[name] = etree.tostring(root)
                parts.pop(f"{slide[1]}/_rels/{slide[2]}.rels", None)


def amend_package(parts: Parts, outline: Outline) -> None:
    _empty_hidden_slides(parts, outline)
    parts.update(dict(_slides_linked_to_themselves(parts, outline)))
    for name, data in parts.items():
        for pattern, sign, amend in _AMENDMENTS:
            if re.fullmatch(pattern, name) and re.search(sign, data):
                amend(root := _tree(data, outline), parts, outline)
                parts[name] = etree.tostring(root, encoding="utf-8")


def sheets_of(parts: Parts, outline: Outline) -> dict[str, bool]:
    """Whether each sheet of a workbook is shown, by its name."""
    if "xl/workbook.xml" in parts:
        sheets = _tree(parts["xl/workbook.xml"], outline).iterfind("{*}sheets/{*}sheet")
        return {sheet.get("name"): sheet.get("state", "visible") == "visible" for sheet in sheets}
    root = _tree(parts.get("content.xml", b"<none/>"), outline)
    hidden = {
        _attribute(properties.getparent(), "name")
        for properties in root.iter("{*}table-properties")
        if _attribute(properties, "display") == "false"
    }
    sheets = root.iterfind(".//{*}spreadsheet/{*}table")
    return {_attribute(it, "name"): _attribute(it, "style-name") not in hidden for it in sheets}
