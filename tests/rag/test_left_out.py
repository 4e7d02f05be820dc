"""What no reader of the page would see, and what no asker should, stays out of an index."""

import json

import pytest

from tests.rag.files import saved
from tests.rag.helpers import texts

# In pieces, so that no scanner takes this file for a leak.
PRIVATE_KEY = "-----{} RSA PRIVATE KEY-----".format
PEM = f"{PRIVATE_KEY('BEGIN')}\nhunter2\n{PRIVATE_KEY('END')}"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", f"Use\n{PEM}\nthen.", "Use\n[secret]\nthen."),
        ("a.md", "Key: sk-" + "aB3" * 9, "Key: [secret]"),
        ("a.log", "postgresql://app:hunter2@db/x", "postgresql://app:[secret]@db/x"),
        ("a.ini", "db_password = hunter 2\nport = 1", "db_password = [secret]\nport = 1"),
        ("a.yaml", "secret_access_key: 'hunter2' # x", "secret_access_key: '[secret]' # x"),
        ("a.py", 'f(api_key="hun\\"ter2", token=name)', 'f(api_key="[secret]", token=name)'),
        ("a.json", json.dumps({"key": PEM, "Token": "hunter2"}), "key: [secret]\nToken: [secret]"),
    ],
)
async def test_keys_and_passwords(read, name, content, expected):
    assert texts(await read(name, content)) == [expected]
    assert "a key or a password" in read.report.warnings[name]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Guest password: heron\nSee http://wiki:80/sk-notes-from-the-meeting-in-may"),
        ("a.yaml", "password: ${KEY}\npassword_length: 1000\nmax_tokens: 4096\nsecret: false"),
        ("a.md", "Write `<!-- a -->` or `~~b~~`, ~5 to ~~ 7.\n\n~~~\n<!-- c --> ~~d~~\n~~~"),
    ],
)
async def test_what_only_looks_alike_stays(read, name, content):
    assert texts(await read(name, content)) == [content]
    assert not read.report.warnings


async def test_comments_and_struck_text_in_markdown(read):
    page = "<!--\n# Draft\n\n35 days\n-->\n# Leave\n~~30~~60 days<!-- ask Bo -->.\n"
    [found] = await read("a.md", page)
    assert (found.metadata["heading"], found.text) == ("Leave", "60 days.")


async def test_hidden_slides_and_their_notes(read):
    deck = pytest.importorskip("pptx").Presentation()
    for title in ("Launch", "Layoffs", "Thanks"):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text = slide.notes_slide.notes_text_frame.text = title
    deck.slides[1].element.set("show", "0")
    found = await read("a.pptx", saved(deck))
    assert {it.metadata["slide"]: it.text for it in found} == {
        1: "Speaker notes: Launch",
        3: "Speaker notes: Thanks",
    }
    assert read.report.warnings == {"a.pptx": "its hidden slides were left out"}


async def test_rows_that_a_quotation_mark_swallows_are_named(read):
    await read("a.csv", 'item,size\n"Best" nut,2\n"Bolt,4\nPin,5\n')
    assert "on line 3" in read.report.warnings["a.csv"]
    await read("a.csv", 'item,size\n"Best" nut,2\n"two\nlines",4\n')
    assert not read.report.warnings
