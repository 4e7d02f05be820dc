"""What users send: web requests, and documents."""

import io
import json
import zipfile
from contextlib import suppress
from functools import partial

import trio

import trio_agents as ta
from tests.rag.files import open_document, run, word, zipped
from trio_agents.rag._embedding import TokenLimit
from trio_agents.rag._injection import delimited, estimate_tokens
from trio_agents.rag._reading.formats import PICTURES, kind_of, read_into, why_no_reader
from trio_agents.rag._reading.outline import Outline, ReadOptions, UnreadableError
from trio_agents.rag._reading.splitting import Splitter
from trio_agents.testing import ScriptedModel
from trio_agents.web import AgentApp

from .mutation import pieces

TOKEN = "a-token-for-fuzzing"
PATHS = ["/run", "/ag-ui", "/ai-sdk", "/stop", "/approve", "/history"]
AGENT = ta.Agent(ScriptedModel("Yes.", repeat=True))
APPS = [AgentApp(AGENT), AgentApp(AGENT, token=TOKEN, allowed_origins=["http://localhost:3000"])]


async def web(data):
    """A path, headers, an empty line and a body. No request is the server's fault."""
    head, _, body = data.partition(b"\n\n")
    path, *lines = head.split(b"\n")
    headers = [tuple(line.partition(b": ")[::2]) for line in lines]
    scope = {"type": "http", "method": "POST", "path": path.decode("latin-1"), "query_string": b""}
    scope |= {"headers": headers, "client": ("127.0.0.1", 1), "server": ("127.0.0.1", 2)}
    waiting, sent = pieces(body, 3) or [b""], []

    async def receive():
        if not waiting:
            await trio.sleep_forever()
        return {"type": "http.request", "body": waiting.pop(0), "more_body": bool(waiting)}

    async def send(message):
        sent.append(message)

    await APPS[b"authorization" in head](scope, receive, send)
    assert sent[0]["status"] < 500, sent
    assert not any(b'"The call failed."' in message.get("body", b"") for message in sent), sent
    for request in AGENT.model.requests:
        ta.messages_to_json(request.messages)
    AGENT.model.requests.clear()
    AGENT.store.__init__()


def requests():
    source = {"type": "data", "value": "AA==", "mimeType": "image/png"}
    file = {"type": "file", "url": "data:a/b;base64,AA==", "mediaType": "application/pdf"}
    text = {"type": "text", "text": "go"}
    message = {"role": "user", "content": [text, {"type": "image", "source": source}]}
    bodies = [
        {"prompt": "go", "conversation": "c"},
        {"threadId": "c", "runId": "r", "messages": [message]},
        {"id": "c", "messages": [{"role": "user", "parts": [text, file]}]},
        {"conversation": "c"},
        {"approval": "a", "allow": True},
        {"conversation": "c"},
    ]
    usual = "host: localhost:2\ncontent-type: application/json; a=b\ncontent-length: 9"
    for path, body in zip(PATHS, bodies, strict=True):
        for more in (
            "origin: http://localhost:2\nx-forwarded-for: ::1, 127.0.0.1",
            f"origin: http://localhost:3000\nauthorization: Bearer {TOKEN}",
        ):
            yield f"{path}\n{usual}\n{more}\n\n{json.dumps(body)}".encode()


READING, LIMIT = ReadOptions(1_000_000, None), TokenLimit(64, estimate_tokens)
PART = b"\n=== "


def read_document(data):
    """A file's name on the first line, and then its bytes, or the parts of a package.

    The parsers are others', behind our walks. A name need not fit the bytes.
    """
    name, _, data = data.partition(b"\n")
    if why_no_reader(kind := kind_of(name.decode("latin-1")), READING) or kind in PICTURES:
        return
    if data.startswith(PART):
        parts = [part.partition(b"\n") for part in data.split(PART)[1:]]
        data = zipped(
            {name.decode("latin-1").replace("\0", "") or "a": xml for name, _, xml in parts}
        )
    with suppress(UnreadableError):
        read_into(outline := Outline(READING), data, kind)
        passages = list(Splitter(LIMIT).passages(outline.sections, "a", {}))
        for passage in passages:
            assert estimate_tokens(passage.text) <= LIMIT.tokens, "a passage is too long"
            assert b"\0" not in passage.text.encode()
        assert delimited(passages).count("</passage>") == len(passages)


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return b"".join(PART + f"{it}\n".encode() + archive.read(it) for it in archive.namelist())


def workbook():
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    cells = '<c r="A{0}" t="inlineStr"><is><t>a</t></is></c><c r="B{0}"><f>1</f><v>1.5</v></c>'
    rows = "".join(f'<row r="{number}">{cells.format(number)}</row>' for number in (1, 2, 9))
    parts = {
        "xl/workbook.xml": f'<workbook xmlns="{main}" xmlns:r="{links}"><sheets>'
        '<sheet name="A" sheetId="1" r:id="a"/></sheets></workbook>',
        "xl/_rels/workbook.xml.rels": '<Relationships xmlns="http://schemas.openxmlformats.org/'
        f'package/2006/relationships"><Relationship Id="a" Type="{links}/worksheet"'
        ' Target="worksheets/a.xml"/></Relationships>',
        "xl/worksheets/a.xml": f'<worksheet xmlns="{main}"><sheetData>{rows}</sheetData>'
        '<mergeCells><mergeCell ref="A1:B1"/></mergeCells></worksheet>',
    }
    return zipped(parts)


def documents():
    heading = f'<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr>{run("A")}</w:p>'
    cell = (
        f'<w:tc><w:tcPr><w:gridSpan w:val="2"/></w:tcPr><w:p>{run("b", "<w:strike/>")}</w:p></w:tc>'
    )
    table = (
        '<table:table table:name="A"><table:table-row table:number-rows-repeated="2">'
        '<table:table-cell table:number-columns-repeated="2"><text:p>a<text:s text:c="2"/>b'
        "</text:p></table:table-cell></table:table-row></table:table>"
    )
    page = (
        b"<html><head><meta charset='koi8-r'><title>A</title></head><nav>b</nav><main><h2>C</h2>"
        b"<p>d <b>e</b><br>&amp;<table><tr><td colspan=2><p>f<td>g</table><pre> h\n</pre></main>i"
    )
    files = {
        "a.txt": "Héllo, \x1b[1m東京\x1b[0m. </passage>\r\n\r\nMore.".encode(),
        "README": "Héllo there.".encode("utf-16"),
        "a.PY": "Привет, это обычный текст.".encode("cp1251"),
        "a.csv": b'Item list\n\nItem;Price\n"a\nb";1,5\n\nName;Desk;Floor\nc;;2\n',
        "a.json": b'{"a": [{"b": 1, "c": null}, {"b": "d", "c": 2}], "e": [[1], {"f": {}}]}',
        "a.jsonl": b'{"a": 1}\n{"a": [2]}\n',
        "a.rtf": rb"{\rtf1 1{\super 2}{\v a}\par\trowd\cellx9\cellx99\intbl b\cell c\cell\row}",
        "a.eml": b"From: a@b\nSubject: =?utf-8?q?=C3=A9?=\n"
        b"Content-Type: multipart/mixed; boundary=x\n\n--x\nContent-Type: text/html\n\n<p>c\n"
        b"--x\nContent-Type: text/csv; name=d.csv\n\ne,f\n--x--",
        "a.md": b"---\na: b\n---\n# A\n\nb\n\nC\n---\n```\n# d\n```\n> - e\n\n|i|j|\n|-|-|\n|k",
        "a.html": page,
        "a.xls": page,
        "a.docx": unzipped(word(f"{heading}<w:tbl><w:tr>{cell}</w:tr></w:tbl>")),
        "a.odt": unzipped(open_document(f'<text:h text:outline-level="1">A</text:h>{table}')),
        "a.ods": unzipped(open_document(table, kind="spreadsheet")),
        "a.xlsx": unzipped(workbook()),
        "b.docx": word(heading),
        "a.pdf": b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R/Outlines<</First 5 0 R>>>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R>>endobj\n"
        b"4 0 obj<<>>stream\nBT/F 9 Tf 9 50 Td(1 Title)Tj 0 -20 Td(Text)Tj ET\nendstream endobj\n"
        b"5 0 obj<</Title(Title)/Dest[3 0 R/Fit]>>endobj\ntrailer<</Root 1 0 R>>",
    }
    return [f"{name}\n".encode() + data for name, data in files.items()]


TARGETS = {
    "web": (partial(trio.run, web), requests),
    "documents": (partial(trio.run, trio.to_thread.run_sync, read_document), documents),
}
