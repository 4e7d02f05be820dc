"""Each format comes out as a reader of the page would take it."""

import csv
import datetime
import io
import json
import subprocess
import sys
import zlib
from email.message import EmailMessage

import pytest

from tests.rag.files import (
    bare_pdf,
    filled,
    new_pdf,
    open_document,
    picture_of,
    run,
    saved,
    word,
    zipped,
)
from tests.rag.helpers import texts
from trio_agents import DefinitionError, rag

ROLES = [["Role", "Read", "Write", "Delete"], ["Auditor", "yes", "", ""], ["Cleaner", "", "", "no"]]
PRICES = [["Item", "Wholesale", "Retail"], *([f"Bolt {n}", "", f"{n}.50"] for n in range(90))]


def lines(rows):
    return ["| " + " | ".join(row) + " |" for row in rows]


def tagged(rows, table, row, cell):
    def inside(pair, text):
        return pair.replace("*", text)

    cells = ("".join(inside(cell, text) for text in each) for each in rows)
    return inside(table, "".join(inside(row, each) for each in cells))


def as_csv(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


def as_xlsx(rows):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in rows:
        book.active.append(row)
    return saved(book)


def as_xls(rows):
    book = pytest.importorskip("xlwt").Workbook()
    sheet = book.add_sheet("Sheet")
    for number, row in enumerate(rows):
        for at, cell in enumerate(row):
            sheet.write(number, at, cell)
    return saved(book)


def as_pptx(rows):
    deck = pytest.importorskip("pptx").Presentation()
    shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
    table = shapes.add_table(len(rows), len(rows[0]), 0, 0, 9000, 9000).table
    for cell, text in zip(table.iter_cells(), (it for row in rows for it in row), strict=True):
        cell.text = text
    return saved(deck)


def as_pdf(rows):
    (document := new_pdf()).add_page()
    with document.table(rows, repeat_headings=0):
        pass
    return bytes(document.output())


def as_rtf(rows):
    start = r"\trowd" + "".join(rf"\cellx{n + 1}000" for n in range(len(rows[0])))
    return tagged(rows, r"{\rtf1 *}", rf"{start} *\row", r"\pard\intbl *\cell")


def as_open_table(rows):
    cell = "<table:table-cell><text:p>*</text:p></table:table-cell>"
    table = '<table:table table:name="Sheet">*</table:table>'
    return tagged(rows, table, "<table:table-row>*</table:table-row>", cell)


TABLES = {
    "csv": as_csv,
    "tsv": lambda rows: as_csv(rows, delimiter="\t"),
    "json": lambda rows: json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]]),
    "md": lambda rows: "\n".join(lines([rows[0], ["-" * 3] * len(rows[0]), *rows[1:]])),
    "html": lambda rows: tagged(rows, "<table>*</table>", "<tr>*", "<td>*"),
    "docx": lambda rows: word(
        tagged(rows, "<w:tbl>*</w:tbl>", "<w:tr>*</w:tr>", f"<w:tc><w:p>{run('*')}</w:p></w:tc>")
    ),
    "odt": lambda rows: open_document(as_open_table(rows)),
    "ods": lambda rows: open_document(as_open_table(rows), kind="spreadsheet"),
    "rtf": as_rtf,
    "xlsx": as_xlsx,
    "xls": as_xls,
    "pptx": as_pptx,
    "pdf": as_pdf,
}


@pytest.mark.parametrize("kind", TABLES)
async def test_a_table_keeps_its_empty_cells(read, kind):
    assert texts(await read(f"a.{kind}", TABLES[kind](ROLES))) == ["\n".join(lines(ROLES))]


@pytest.mark.parametrize("kind", TABLES)
async def test_each_passage_of_a_table_has_its_header(read, kind):
    header, *rows = lines(PRICES)
    passages = [it.split("\n") for it in texts(await read(f"a.{kind}", TABLES[kind](PRICES)))]
    assert len(passages) > 2
    assert {passage[0] for passage in passages} == {header}
    assert [row for passage in passages for row in passage[1:]] == rows


async def test_a_merged_cell_stands_in_each_place_that_it_covers(read):
    page = """<table><tr><td rowspan=2>Team<td colspan=2>Rights<tr><td>Read<td>a|b
        <tr><td colspan=3>Night shift"""
    page += "<tr><td rowspan=2>Ops<td>yes<td><tr><td><td>no" * 30
    first, *_, last = texts(await read("a.html", page))
    header = "| Team | Rights | Rights |\n| Team | Read | a\\|b |\n"
    assert first.startswith(f"{header}| Night shift |\n| Ops | yes |  |\n| Ops |  | no |")
    assert last.startswith(header)


async def test_a_row_too_long_for_a_passage_names_each_value(read):
    names = [f"column {n}" for n in range(80)]
    rows = [["Part", *names], ["P-1", *map(str, range(79)), "word " * 400]]
    passages = [it for it in texts(await read("a.csv", as_csv(rows))) if "|" not in it]
    assert all(passage.startswith("Part: P-1\ncolumn ") for passage in passages)
    assert "\ncolumn 78: 78" in "".join(passages)
    assert "".join(passages).count("word") == 400


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
async def test_a_csv_file_as_spreadsheets_save_it(read, delimiter, encoding):
    rows = [["Café", "Preis", "PLZ"], ["Größe, klein", "1,50", "01067"], ['5" Rohr', "2,00", ""]]
    above = [["Prices for 2026"], []]
    text = as_csv([*above, *rows[:2], [], rows[2], ["", "", ""]], delimiter=delimiter)
    [passage] = await read("a.CSV", text.encode(encoding))
    assert passage.text == "Prices for 2026\n\n" + "\n".join(lines(rows))


async def test_a_second_table_on_a_sheet_has_its_own_header(read):
    staff = [["Name", "Desk", "Floor"], *([f"Person {n}", "left", str(n)] for n in range(60))]
    *_, last = await read("a.xlsx", as_xlsx([*PRICES, [], ["Staff"], [], *staff]))
    assert last.text.startswith("| Name | Desk | Floor |\n| Person")


RAISED, LOWERED = (f'<w:vertAlign w:val="{it}script"/>' for it in ("super", "sub"))
STYLED = '<w:rStyle w:val="Up"/>'
SHIFTED = {
    "docx": word(
        f"<w:p>{run('10')}{run('-', RAISED)}{run('6', STYLED)}{run(' H')}"
        f"{run('2', LOWERED)}{run('O ')}{run('30', '<w:strike/>')}{run('9', '<w:vanish/>')}"
        f"<w:del><w:r><w:delText>8</w:delText></w:r></w:del>{run('60 1')}{run('st', RAISED)}</w:p>",
        styles=f'<w:style w:type="character" w:styleId="Up"><w:rPr>{RAISED}</w:rPr></w:style>',
    ),
    "html": "<style>.old{text-decoration:line-through}</style>10<sup>-6</sup> H<sub>2</sub>O "
    "<del>30</del><span class=old>8</span><b hidden>9</b>60 1<sup>st</sup>",
    "rtf": r"{\rtf1 10\super -6\nosupersub  H{\sub 2}O {\strike 30}{\v 9}{\deleted 8}"
    r"60 1{\super\f0 st}}",
    "odt": open_document(
        '<text:p>10<text:span text:style-name="up">-6</text:span> H'
        '<text:span text:style-name="down">2</text:span>O <text:span text:style-name="out">30'
        '</text:span>60 1<text:span text:style-name="up">st</text:span></text:p>',
        "".join(
            f'<style:style style:name="{name}" style:family="text">'
            f"<style:text-properties style:{look}/></style:style>"
            for name, look in (
                ("up", 'text-position="super 58%"'),
                ("down", 'text-position="-33% 58%"'),
                ("out", 'text-line-through-style="solid"'),
            )
        ),
    ),
}


@pytest.mark.parametrize("kind", SHIFTED)
async def test_superscripts_and_struck_text_join_no_number(read, kind):
    assert texts(await read(f"a.{kind}", SHIFTED[kind])) == ["10^-6 H2O 60 1st"]


async def test_the_same_in_a_pdf(read):
    (document := new_pdf()).add_page()
    document.write_html("Rated 10<sup>6</sup> times, <s>30</s>60 days, <u>all</u> told")
    assert texts(await read("a.pdf", bytes(document.output()))) == [
        "Rated 10^6 times, 60 days, all told"
    ]


async def test_word_numbers_fields_equations_notes_and_margins(read):
    def level(number, start, text):
        return (
            f'<w:lvl w:ilvl="{number}"><w:start w:val="{start}"/><w:numFmt w:val="decimal"/>'
            f'<w:lvlText w:val="{text}"/></w:lvl>'
        )

    def clause(number, text):
        place = f'<w:numPr><w:ilvl w:val="{number}"/><w:numId w:val="1"/></w:numPr>'
        return f"<w:p><w:pPr>{place}</w:pPr>{text}</w:p>"

    def field(data):
        return (
            f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'
            '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
        )

    power = "<m:e><m:r><m:t>x</m:t></m:r></m:e><m:sup><m:r><m:t>2</m:t></m:r></m:sup>"
    choices = '<w:result w:val="1"/><w:listEntry w:val="Red"/><w:listEntry w:val="Blue"/>'
    body = clause(0, f'<w:fldSimple w:instr="REF a">{run("Acme")}</w:fldSimple>')
    body += clause(1, f"<m:oMath><m:sSup>{power}</m:sSup></m:oMath>")
    body += clause(1, run("$250") + '<w:r><w:footnoteReference w:id="2"/></w:r>')
    body += clause(1, field("<w:checkBox><w:checked/></w:checkBox>"))
    body += clause(1, field(f"<w:ddList>{choices}</w:ddList>"))
    body += clause(1, '<w:r><w:t>5</w:t><w:sym w:font="Symbol" w:char="F06D"/><w:t>g</w:t></w:r>')
    document = word(
        body,
        numbering=f'<w:abstractNum w:abstractNumId="0">{level(0, 7, "%1.")}{level(1, 1, "%1.%2")}'
        '</w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>',
        footnotes=f'<w:footnote w:id="2"><w:p>{run("Net.")}</w:p></w:footnote>',
        header1=f"<w:p>{run('Contract K-44')}</w:p>",
        footer1=f"<w:p>{run('Page 1 of 9')}</w:p>",
    )
    assert texts(await read("a.docx", document)) == [
        "Contract K-44\n\n7. Acme\n  7.1 $x^{2}$\n  7.2 $250 [note: Net.]\n  7.3 ☒\n  7.4 Blue\n"
        "  7.5 5μg"
    ]


async def test_slides_know_their_number_and_have_their_notes(read):
    deck = pytest.importorskip("pptx").Presentation()
    first, _, third = (deck.slides.add_slide(deck.slide_layouts[n]) for n in (5, 6, 6))
    first.shapes.title.text, first.notes_slide.notes_text_frame.text = "Plan", "Say less."
    paragraph = third.shapes.add_textbox(0, 0, 9, 9).text_frame.paragraphs[0]
    for text, look in (("10", {}), ("6", {"baseline": "30000"}), ("7", {"strike": "sngStrike"})):
        (piece := paragraph.add_run()).text = text
        piece.font._element.attrib.update(look)
    assert [
        (it.metadata["slide"], it.metadata.get("heading"), it.text)
        for it in await read("a.pptx", saved(deck))
    ] == [(1, "Plan", "Speaker notes: Say less."), (3, None, "10^6")]


def xlsx_with_formats(values):
    openpyxl = pytest.importorskip("openpyxl")
    from openpyxl.cell.rich_text import CellRichText, InlineFont, TextBlock

    book = openpyxl.Workbook()
    (sheet := book.active).title = "Q1 & Q2"
    for at, (value, pattern) in enumerate(values, 1):
        sheet.cell(1, at, f"c{at}")
        sheet.cell(2, at, value).number_format = pattern
    sheet["A3"] = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "6"))
    sheet.cell(3, 2, 30).font = openpyxl.styles.Font(strike=True)
    sheet.row_dimensions.group(3, hidden=True)
    (hidden := book.create_sheet("Pay"))["A1"], hidden.sheet_state = "secret", "hidden"
    return saved(book)


def xls_with_formats(values):
    xlwt = pytest.importorskip("xlwt")
    book = xlwt.Workbook()
    sheet, hidden = book.add_sheet("Q1 & Q2"), book.add_sheet("Pay")
    for at, (value, pattern) in enumerate(values):
        sheet.write(0, at, f"c{at + 1}")
        sheet.write(1, at, value, xlwt.easyxf(num_format_str=pattern))
    sheet.write_rich_text(2, 0, ["10", ("6", xlwt.easyfont("escapement superscript"))])
    sheet.write(2, 1, 30, xlwt.easyxf("font: struck_out on"))
    sheet.row(2).level, sheet.row(2).hidden, hidden.visibility = 1, True, 1
    hidden.write(0, 0, "secret")
    return saved(book)


@pytest.mark.parametrize(
    ("kind", "write"), [("xlsx", xlsx_with_formats), ("xls", xls_with_formats)]
)
async def test_a_sheet_is_read_as_it_is_shown(read, kind, write):
    values = [(0.155, "0.0%"), (501, "00000"), (datetime.date(2026, 3, 1), "yyyy-mm-dd")]
    [passage] = await read(
        f"a.{kind}", write([*values, (1234.5, '#,##0.00 "€"'), (True, "General")])
    )
    assert passage.metadata["sheet"] == "Q1 & Q2"
    assert passage.text.split("\n")[1:] == lines(
        [["15.5%", "00501", "2026-03-01", "1,234.50 €", "TRUE"], ["10^6", "", "", "", ""]]
    )
    assert read.report.warnings == {f"a.{kind}": "these sheets are hidden, and were left out: Pay"}


async def test_a_formula_that_was_never_calculated_is_reported(read):
    await read("a.xlsx", as_xlsx([["a", "b"], [1, "=A2*2"]]))
    assert "formulas have no saved value" in read.report.warnings["a.xlsx"]


@pytest.mark.parametrize("kind", ["csv", "html", "xlsx"])
async def test_an_export_that_is_only_named_xls(read, kind):
    assert texts(await read("a.xls", TABLES[kind](ROLES))) == ["\n".join(lines(ROLES))]


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<ol start=4><li>a<li>b</ol><ol type=I><li value=9>c</ol>", "4. a\n5. b\n\nIX. c"),
        ("<dl><dt>a<dd>b</dl><center>c</center><details>d</details>", "a\n\nb\n\nc\n\nd"),
        ("<ul>a<li>b</li><ul><li>c</ul></ul>", "a\n\n- b\n  - c"),
        ("<table>a<form><tr><td>b<td>c</tr></form><td>d<td>e", "a\n\n| b | c |\n| d | e |"),
        ("<table><tr><td>a<td><table><tr><td>b<td>c</table></table>", "a\n\n| b | c |"),
        ("$250<sup><a href=#n>1</a></sup> <o:p x:y=1>b&#1;c</o:p>", "$250 1 b c"),
        ("<font>" * 1000 + "a", "a"),
        ("<math><msup><mi>x</mi><mn>2</mn></msup></math>", "$x^{2}$"),
        (
            "Name<input value=Al><input type=password value=no><input type=checkbox checked>"
            "<select><option>a<option selected>b</select>",
            "Name Al ☒ b",
        ),
    ],
)
async def test_pages_as_people_write_them(read, page, text):
    assert texts(await read("a.html", page)) == [text]


def shown(x, y, text):
    return f"BT /F 12 Tf {x} {y} Td ({text}) Tj ET\n"


FORMS = {
    "pdf": bare_pdf(
        shown(70, 700, "Name: ________ Agreed:"),
        "/FT/Tx/T(name)/V(Zephyr)/Rect[110 695 155 712]",
        "/FT/Btn/T(agreed)/V/Yes/AS/Yes/AP<</N<</Yes 4 0 R>>>>/Rect[212 698 222 710]",
        "/FT/Tx/Ff 8192/T(pin)/V(1234)/Rect[300 695 400 712]",
    ),
    "rtf": r"{\rtf1 Name: {\field{\*\fldinst FORMTEXT}{\fldrslt Zephyr}} Agreed: {\field{\*\fldinst"
    r" FORMCHECKBOX {\*\formfield{\fftype1\ffres25\ffdefres1}}}{\fldrslt}}}",
    "odt": open_document(
        '<office:forms><form:form><form:text form:id="a" form:current-value="Zephyr"/>'
        '<form:checkbox form:id="b" form:current-state="checked"/></form:form></office:forms>'
        '<text:p>Name:<draw:control draw:control="a"/>Agreed:<draw:control draw:control="b"/>'
        "</text:p>"
    ),
}


@pytest.mark.parametrize("kind", FORMS)
async def test_a_forms_values_stand_beside_their_labels(read, kind):
    [passage] = await read(f"a.{kind}", FORMS[kind])
    assert passage.text.replace("_", "").split() == ["Name:", "Zephyr", "Agreed:", "☒"]


async def test_a_pdf_keeps_a_codes_hyphen_and_reads_column_by_column(read):
    left, right = ["Order the part SKU-", "12345 from the docu-", "ment."], ["Then wait", "a day."]
    content = "".join(
        shown(x, 700 - 14 * at, line)
        for x, column in ((70, left), (330, right))
        for at, line in enumerate(column)
    )
    assert texts(await read("a.pdf", bare_pdf(content))) == [
        "Order the part SKU-12345 from the document.\nThen wait\na day."
    ]


@pytest.mark.parametrize("turn", ["", "0 1 -1 0 600 0 cm ", "0 -1 1 0 0 800 cm "])
async def test_a_table_without_borders_on_a_page_that_may_be_turned(read, turn):
    content = "".join(
        shown(70 + 90 * at, 500 - 15 * number, cell)
        for number, row in enumerate(ROLES)
        for at, cell in enumerate(row)
    )
    page = f"/Rotate {90 if turn.startswith('0 1') else 270}" if turn else ""
    assert texts(await read("a.pdf", bare_pdf(turn + content, page=page))) == [
        "\n".join(lines(ROLES))
    ]


def stamped_scan():
    (document := new_pdf()).add_page()
    document.image(picture_of("The boiler was serviced in March 2026."), 0, 0, 210)
    document.text(150, 290, "Scanned")
    return bytes(document.output())


async def test_without_ocr_a_scan_is_named_even_if_it_has_a_stamp(read):
    assert texts(await read("a.pdf", stamped_scan())) == ["Scanned"]
    assert read.report.warnings["a.pdf"].endswith("only the ocr extra reads them: 1")
    assert not await read("a.png", b"")
    assert "ocr extra" in read.report.unread["a.png"]


async def test_with_ocr_scans_are_read(read, ocr):
    [passage] = await read("a.pdf", stamped_scan())
    assert passage.text.startswith("The boiler was serviced in March 2026.")
    assert "read by OCR" in read.report.warnings["a.pdf"]
    picture_of("Invoice 4471\nis overdue").rotate(90, expand=True).save(
        file := io.BytesIO(), "TIFF"
    )
    [passage] = await read("a.tif", file.getvalue())
    assert (passage.text, passage.metadata["page"]) == ("Invoice 4471\nis overdue", 1)


async def test_mail_with_its_attachments(read):
    inner = EmailMessage()
    inner.set_content("“Très” bien".encode("cp1252"), "text", "plain", params={"charset": "latin1"})
    mail = EmailMessage()
    mail["From"], mail["Subject"] = "Zoë <zoe@example.com>", "Größe"
    mail.set_content("3060 days")
    mail.add_alternative("<p><s>30</s>60 days", subtype="html")
    mail.add_attachment(as_csv(ROLES).encode(), "text", "csv", filename="roles.csv")
    mail.add_attachment(b"?", "application", "octet-stream", filename="plan.dwg")
    mail.add_attachment(inner, filename="older.eml")
    body, *attached = await read("a.eml", mail.as_bytes())
    assert body.text == (
        "From: Zoë <zoe@example.com>\nSubject: Größe\nAttached: roles.csv, plan.dwg, older.eml\n\n"
        "60 days"
    )
    assert [(it.metadata["attachment"], it.text) for it in attached] == [
        ("roles.csv", "\n".join(lines(ROLES))),
        ("older.eml", "“Très” bien"),
    ]
    assert "plan.dwg was not read: there is no reader" in read.report.warnings["a.eml"]


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.json", '{"a": {"b": 1.10, "c": ["\\u00e9", null]}}', "a.b: 1.10\na.c: é, null"),
        ("a.jsonl", '{"a": 1}\n{"b": true}\n', "[0].a: 1\n\n[1].b: true"),
        ("a.json", '// note\n{"a": 1}', '// note\n{"a": 1}'),
        ("a.py", "# not a heading\nif a:\n    b()\n", "# not a heading\nif a:\n    b()"),
        ("Makefile", "all:\n\tcc", "all:\n\tcc"),
        ("a.log", "\x1b[32mINFO\x1b[0m done\x1b[K\n" * 2, "INFO done\nINFO done"),
    ],
)
async def test_data_code_and_logs(read, name, content, text):
    assert texts(await read(name, content)) == [text]


async def test_a_users_own_reader(read):
    def pages(data):
        yield from (f"# Plan\n{page}" for page in data.decode().split("\f"))

    def refuse(data):
        raise rag.UnreadableError("it is a sketch")

    found = await read("a.DWG", "one\ftwo", readers={".dwg": pages})
    assert [(it.text, it.metadata["page"]) for it in found] == [("one", 1), ("two", 2)]
    assert texts(await read("a.pdf", "mine", readers={".PDF": bytes.decode})) == ["mine"]
    for reader, cause in ((refuse, "it is a sketch"), (list, "its reader failed (it must give")):
        await read("b.dwg", "x", readers={".dwg": reader})
        assert read.report.skipped["b.dwg"].startswith(cause)
    for wrong in ({"dwg": pages}, {".dwg": read}):
        with pytest.raises(DefinitionError, match="reader"):
            await read("b.dwg", "x", readers=wrong)


def deflated_pdf(size):
    stream = zlib.compress(b" " * size)
    return bare_pdf("*").replace(b">>stream\n*", b"/Filter/FlateDecode>>stream\n" + stream)


LARGE = {
    "a.xlsx": lambda: zipped({"xl/sharedStrings.xml": " " * 200_000}),
    "a.pptx": lambda: zipped({f"ppt/slides/{n}.xml": " " * 9000 for n in range(20)}),
    "a.odt": lambda: open_document(" " * 200_000),
    "a.pdf": lambda: deflated_pdf(600_000),
    "a.html": lambda: "<table>" + "<tr><td colspan=900>text" * 900,
    "a.csv": lambda: "," * 9000 + "\na" * 9000,
    "a.json": lambda: json.dumps({"k" * 9000: {str(n): n for n in range(900)}}),
    "b.xlsx": lambda: as_xlsx([["text " * 4000]] * 20),
    "b.xls": lambda: as_xls([["text " * 4000]] * 20),
}


@pytest.mark.parametrize("name", LARGE)
async def test_a_small_file_that_holds_too_much_is_refused(read, name):
    assert len(content := LARGE[name]()) < 100_000
    assert not await read(name, content, max_file_bytes=100_000)
    assert "too large" in read.report.skipped[name]


def test_no_reader_is_imported_before_a_file_needs_it(folder, pytestconfig):
    pytest.importorskip("anydoc")
    code = """
import sys, trio
from tests.rag.helpers import WordEmbedder
from trio_agents import rag
assert trio.run(rag.ingest, sys.argv[1], rag.MemoryIndex(WordEmbedder())).added
assert not {"anydoc", "lxml", "markdown_it", "pypdfium2", "rapidocr", "xlrd"} & sys.modules.keys()
"""
    command = [sys.executable, "-c", code, filled(folder, {"a.txt": "one"})]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
