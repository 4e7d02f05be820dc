"""Small documents of each kind, written by hand or by the libraries that programs use."""

import io
import zipfile

import pytest

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
MATH = "http://schemas.openxmlformats.org/officeDocument/2006/math"


def filled(folder, files):
    folder.mkdir(exist_ok=True, parents=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def word(body, **parts):
    spaces = f'xmlns:w="{WORD}" xmlns:m="{MATH}"'
    parts["document"] = f"<w:body>{body}</w:body>"
    return zipped({f"word/{n}.xml": f"<w:{n} {spaces}>{xml}</w:{n}>" for n, xml in parts.items()})


def open_document(body, styles="", kind="text"):
    names = "office", "text", "table", "style", "form"
    spaces = [f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in names]
    spaces.append('xmlns:draw="urn:oasis:names:tc:opendocument:xmlns:drawing:1.0"')
    content = (
        f"<office:document-content {' '.join(spaces)}>"
        f"<office:automatic-styles>{styles}</office:automatic-styles>"
        f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"
        "</office:document-content>"
    )
    mimetype = f"application/vnd.oasis.opendocument.{kind}"
    return zipped({"mimetype": mimetype, "content.xml": content})


def new_pdf():
    document = pytest.importorskip("fpdf").FPDF()
    document.set_font("helvetica")
    return document


def pdf(*pages, password=None):
    """A page is a list of lines, of which those after `#` are bookmarked, or `None` for a scan."""
    document = new_pdf()
    if password:
        document.set_encryption(owner_password="owner", user_password=password)
    for lines in pages:
        document.add_page()
        if lines is None:
            document.image(pytest.importorskip("PIL.Image").new("L", (9, 9)))
        for line in lines or ():
            if line.startswith("#"):
                document.start_section(line := line[1:])
            document.cell(text=line, new_x="LEFT", new_y="NEXT")
    return bytes(document.output())


def bare_pdf(content, *fields, page=""):
    """One page of drawing commands, with a form's fields."""
    links = " ".join(f"{number} 0 R" for number in range(5, 5 + len(fields)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{links}]>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Annots[{links}]{page}>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
        *(f"<</Type/Annot/Subtype/Widget{field}>>" for field in fields),
    ]
    numbered = "".join(f"{number} 0 obj{each} endobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.7\n{numbered}trailer<</Root 1 0 R>>".encode("latin-1")


def picture_of(text):
    picture = pytest.importorskip("PIL.Image").new("L", (840, 1188), "white")
    pytest.importorskip("PIL.ImageDraw").Draw(picture).text((60, 90), text, font_size=30)
    return picture
