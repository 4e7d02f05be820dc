"""Web pages. lxml mends the markup and finds the content, and anydoc converts that."""

import re
from typing import Any

from ..._vocabulary.extras import needs_extra
from .blocks import NOT_XML, Writer, convert, packed
from .outline import LEVEL, LOWERED, RAISED, Outline, UnreadableError
from .text import decoded

with needs_extra("rag"):
    from lxml import etree

# Not all of <head>: where <body> is left out, libxml2 puts elements such as <main> there.
_NOT_CONTENT = (
    "//title | //script | //style | //template | //noscript | //svg | //nav | //rp | //datalist"
    " | //*[@role='navigation' or @role='search' or @hidden[. != 'until-found']]"
    " | //a[@class='headerlink']"
)
_MAIN = "//*[self::main or @role='main'][not(ancestor::main or ancestor::*[@role='main'])]"
_LAYOUT_TABLES = (
    "//table[@role='presentation' or ((.//table or .//h1 or .//h2) and not(tr/th | */tr/th))]"
)
# The converter knows EPUB's elements, and runs the text of others together or drops it.
_KNOWN = """blockquote br caption del div h1 h2 h3 h4 h5 h6 hr img li ol p pre s strike table
    tbody td tfoot th thead tr ul"""
_BLOCKS = """address article aside body center dd details dialog dl dt fieldset figcaption figure
    footer form head header html legend main section summary"""
_TAGS = {tag: tag for tag in _KNOWN.split()} | dict.fromkeys(_BLOCKS.split(), "div")
_LINE_ENDS = set(_KNOWN.split()) - {"br", "del", "img", "s", "strike"}
_ATTRIBUTES = {"alt", "class", "colspan", "reversed", "rowspan", "start", "style", "type", "value"}
_CHILDREN = {
    **dict.fromkeys(("ol", "ul"), ("li",)),
    **dict.fromkeys(("thead", "tbody", "tfoot"), ("tr",)),
    "table": ("tr", "thead", "tbody", "tfoot", "caption"),
    "tr": ("td", "th"),
}
_CONTROL_REFERENCE = re.compile(r"&#(?:x0*(?:1?[0-9a-f]|fff[ef])|0*(?:[12]?\d|3[01]));", re.I)
# What pages declare that is no Windows code page, and so would never be detected.
_DECLARED = re.compile(
    rb"""(?:charset|encoding)=["']?(iso-8859-(?:1[0345]|[1-9])|koi8-[ru]|euc-jp)\b""", re.IGNORECASE
)
_BOOK = {
    "META-INF/container.xml": b'<container><rootfile full-path="book.opf"/></container>',
    "book.opf": b'<package><item id="page" href="page.xhtml" media-type="application/xhtml+xml"/>'
    b'<spine><itemref idref="page"/></spine></package>',
}


def _value_of(field: Any) -> str:
    """What a form's field shows."""
    if field.tag == "select":
        chosen = field.xpath(".//option[@selected]") or field.xpath("(.//option)[1]")
        return ", ".join("".join(option.itertext()) for option in chosen)
    kind = field.get("type", "").lower()
    if kind in ("checkbox", "radio"):
        return "☐" if field.get("checked") is None else "☒"
    return "" if kind in ("hidden", "password") else field.get("value", "")


def _spell_out(root: Any) -> None:
    for field in list(root.iter("input", "select")):
        value = _value_of(field)
        field.clear(keep_tail=True)
        field.text = f" {value} "
    for element in root.iter("sup", "sub", "rt", "textarea", "button"):
        start, end = {"sup": (RAISED, LEVEL), "sub": (LOWERED, LEVEL), "rt": "()"}.get(
            element.tag, "  "
        )
        if element.find(".//a") is not None and start == RAISED:
            start, end = " ", " "  # It leads to a footnote, and is no exponent.
        element.text = start + (element.text or "")
        etree.SubElement(element, "b").text = end
    for table in root.xpath(_LAYOUT_TABLES):
        for part in table.xpath(". | *[tr] | tr | */tr | tr/td | */tr/td"):
            part.tag = "div"


def _rename(root: Any) -> None:
    formulas = {element for math in root.iter("math") for element in math.iter()}
    for element in root.iterdescendants():
        if element in formulas:
            element.tag = re.sub(r"\W", "-", element.tag)
        elif element.tag == "form" and element.xpath("tr | td | tbody"):
            element.tag = "plain"
        else:
            styled = "class" in element.attrib or "style" in element.attrib
            element.tag = _TAGS.get(element.tag, "span" if styled else "plain")
        if not _ATTRIBUTES.issuperset(element.keys()):  # Some have names that XML forbids.
            kept = {name: value for name, value in element.items() if name in _ATTRIBUTES}
            element.attrib.clear()
            element.attrib.update(kept)
    etree.strip_tags(root, "plain")
    for block in root.iter("div"):
        if next(block.iterdescendants(*_LINE_ENDS), None) is None:
            block.tag = "p"  # The converter ends a line only at a paragraph.


def _adopt_strays(root: Any) -> None:
    """Browsers show what stands in a list or a table outside its items, so keep that too."""
    for parent in list(root.iter(*_CHILDREN)):
        allowed, strays, item = _CHILDREN[parent.tag], etree.Element("div"), None
        strays.text, parent.text = parent.text, None
        for child in list(parent):
            if child.tag in allowed:
                item = child if child.tag == "li" else None
                if (child.tail or "").strip():
                    etree.SubElement(strays if item is None else item, "div").text = child.tail
            elif child.tag in ("td", "th"):
                if item is None:
                    child.addprevious(item := etree.Element("tr"))
                item.append(child)
            else:
                (item if item is not None and item.tag == "li" else strays).append(child)
        if len(strays) or (strays.text or "").strip():
            whole = parent.xpath("self::ol | self::ul") or parent.xpath("ancestor-or-self::table")
            (whole or [parent])[-1].addprevious(strays)


def add_html(markup: str, outline: Outline) -> None:
    parser = etree.HTMLParser(
        encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True
    )
    markup = NOT_XML.sub(" ", _CONTROL_REFERENCE.sub(" ", markup))
    root: Any = etree.fromstring(markup.encode(errors="replace"), parser)
    if parser.error_log.filter_from_fatals():
        raise UnreadableError("it is nested too deeply")
    if root is None:
        return
    if root.find(".//h1") is None:
        outline.heading(1, root.findtext("head/title", ""))
    page = etree.Element("html")
    # The converter applies the rules that hide or strike text.
    etree.SubElement(etree.SubElement(page, "head"), "style").text = "".join(
        root.xpath("//style[not(@media='print')]/text()")
    )
    for element in root.xpath(_NOT_CONTENT):
        element.clear(keep_tail=True)
    _spell_out(root)
    body = etree.SubElement(page, "body")
    for main in root.xpath(_MAIN) or root.xpath("/*"):  # What follows </html> is another root.
        main.tail = None
        body.append(main)
    _rename(body)
    _adopt_strays(body)
    document = convert(packed({**_BOOK, "page.xhtml": etree.tostring(page)}), "epub")
    Writer(document, outline).add(document.blocks)


def read_html(data: bytes, outline: Outline) -> None:
    name = declared[1].decode().lower() if (declared := _DECLARED.search(data, 0, 1024)) else None
    # Browsers read Latin-1 as its Windows superset.
    add_html(decoded(data, outline, "cp1252" if name == "iso-8859-1" else name), outline)
