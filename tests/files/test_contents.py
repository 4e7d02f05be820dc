"""What the tools read and write, however a file was saved."""

import os
import re

import pytest

from tests.files.support import populate, snapshot, use
from trio_agents import VisibleToolError
from trio_agents.files import FileTools

SAVED = [("utf-8", ""), ("utf-8", "\ufeff"), ("cp1252", "")]
SAVED += [(f"utf-{bits}-{order}", "\ufeff") for bits in (16, 32) for order in ("le", "be")]


@pytest.fixture
def files(root):
    return FileTools(root)


@pytest.mark.parametrize(("encoding", "mark"), SAVED)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
async def test_a_file_keeps_its_encoding_line_ends_and_mode(root, encoding, mark, end):
    def saved(text):
        return (mark + text.replace("\n", end)).encode(encoding)

    files, file = FileTools(root, code_page="cp1252"), root / "a"
    file.write_bytes(saved("caf\xe9\n5 \u20ac\nlast"))
    file.chmod(0o741)
    assert await use(files.read_file, path="a") == "caf\xe9\n5 \u20ac\nlast"
    assert await use(files.search_files, text="CAF\xc9\n5") == "a:1: caf\xe9"
    await use(files.edit_file, path="a", old="\xe9\n5", new="\xe8\n\n6")
    assert file.read_bytes() == saved("caf\xe8\n\n6 \u20ac\nlast")
    await use(files.write_file, path="a", text="na\xefve\r\nend\n")
    assert snapshot(root) == {"a": ("-rwxr----x", saved("na\xefve\nend\n"))}


async def test_an_edit_leaves_mixed_line_ends_and_stray_bytes(root, files):
    (root / "a").write_bytes(b"\x81\r\nx\ny\rz\r\nx\r\n\x8d")
    answer = await use(files.edit_file, path="a", old="\nx", new="\n1\n2", all_matches=True)
    assert answer == "Edited a in 2 places."
    assert (root / "a").read_bytes() == b"\x81\r\n1\r\n2\ny\rz\r\n1\r\n2\r\n\x8d"


async def test_a_write_leaves_the_mixed_ends_of_the_lines_that_stay(root, files):
    (root / "a").write_bytes(b"a\r\n\nb\r\n\r\nc\n")
    await use(files.write_file, path="a", text="new\na\n\nb\n\nc\nlast")
    assert (root / "a").read_bytes() == b"new\r\na\r\n\nb\r\n\r\nc\nlast"


async def test_an_accent_is_found_however_it_is_composed(root, files):
    (root / "a").write_bytes("cafe\u0301 cre\u0300me".encode())
    assert (await use(files.search_files, text="caf\xe9")).startswith("a:1:")
    await use(files.edit_file, path="a", old="caf\xe9", new="tea")
    assert (root / "a").read_bytes() == "tea cre\u0300me".encode()


async def test_a_code_page_is_never_guessed_in_silence(root, files):
    (root / "a").write_bytes("\u0434\u0430\n".encode("cp1251"))
    assert "was read as cp1252" in await use(files.read_file, path="a")
    assert "was searched as cp1252" in await use(files.search_files, text="\u0434")
    assert await use(FileTools(root, code_page="cp1251").read_file, path="a") == "\u0434\u0430\n"
    with pytest.raises(VisibleToolError, match="is in cp1252, which has no '\u4e8c'"):
        await use(files.edit_file, path="a", old="\n", new="\u4e8c")
    assert "now in UTF-8" in await use(files.write_file, path="a", text="\u4e8c")
    assert (root / "a").read_bytes() == "\u4e8c".encode()


@pytest.mark.parametrize(
    "data", [bytes(range(256)), b"\x00\x01\x02\x03", b"\xff\xfe\x00", b"\x89PNG\r\n\x1a\n\x00"]
)
async def test_what_is_not_text_is_not_read_but_can_be_overwritten(root, files, data):
    (root / "a").write_bytes(data)
    with pytest.raises(VisibleToolError, match="not text"):
        await use(files.read_file, path="a")
    await use(files.write_file, path="a", text="caf\xe9\n")
    assert (root / "a").read_bytes() == b"caf\xc3\xa9\n"


async def test_a_new_file_is_written_as_given_with_the_usual_mode(root, files):
    (root / "usual").write_bytes(b"a\r\nb\n")
    await use(files.write_file, path="n/new", text="a\r\nb\n")
    assert snapshot(root)["n/new"] == snapshot(root)["usual"]


async def test_a_write_replaces_the_file_in_one_step(root, files):
    (root / "a").write_text("old")
    with (root / "a").open() as reader:
        await use(files.write_file, path="a", text="new")
        assert reader.read() == "old"


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("read_file", {"path": "b"}, "no b"),
        ("read_file", {"path": "d"}, "a folder"),
        ("read_file", {"path": "a", "line": 3}, "only to line 2"),
        ("read_file", {"path": "a", "lines": 0}, "1 or more"),
        ("list_files", {"path": "b"}, "no b"),
        ("search_files", {"text": ""}, "empty"),
        ("write_file", {"path": "d", "text": ""}, "a folder"),
        ("write_file", {"path": "n/", "text": ""}, "slash"),
        ("write_file", {"path": "a", "text": "\udc80"}, "half a character"),
        ("edit_file", {"path": "a", "old": "", "new": "x"}, "empty"),
        ("edit_file", {"path": "a", "old": "three", "new": "x"}, "does not have"),
        ("edit_file", {"path": "a", "old": "o", "new": "x"}, "2 times"),
        ("move_file", {"source": "a", "destination": "run"}, "exists"),
        ("move_file", {"source": "a", "destination": "n/"}, "slash"),
        ("move_file", {"source": "d", "destination": "d/n/d"}, "into itself"),
        ("delete_file", {"path": "d"}, "not empty"),
    ],
)
async def test_a_refusal_names_its_cause(root, files, name, arguments, message):
    before = populate(root)
    with pytest.raises(VisibleToolError, match=message):
        await use(getattr(files, name), **arguments)
    assert snapshot(root) == before


async def test_a_read_only_file_is_not_replaced(root, files):
    (root / "a").touch(0o444)
    if os.access(root / "a", os.W_OK):
        pytest.skip("this user may write anything")
    with pytest.raises(VisibleToolError, match="read-only"):
        await use(files.write_file, path="a", text="x")


async def test_a_long_file_is_read_whole_in_capped_pieces(root):
    text = "short\n" * 30 + "long " * 100 + "\nlast"
    (root / "a").write_text(text)
    files, pieces, place = FileTools(root, max_characters=100), [], {}
    while place or not pieces:
        piece, _, note = (await use(files.read_file, path="a", **place)).partition("\n[Cut off")
        pieces.append(piece)
        place = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", note)}
    assert "".join(pieces) == text and max(map(len, pieces)) == 100
    assert await use(files.read_file, path="a", line=29, lines=2) == "short\nshort\n"


async def test_of_a_huge_file_only_the_start_is_read_and_it_can_only_be_moved(root):
    with (root / "a").open("wb") as file:
        file.write("\xe9".encode() * 100)
        file.truncate(2**36)
    files = FileTools(root, max_bytes=101)
    assert (await use(files.read_file, path="a")).startswith("\xe9" * 50 + "\n[Only the first 101")
    assert "101 bytes of a were searched" in await use(files.search_files, text="x")
    (root / "b").write_text("x" * 50)
    for tool, arguments in [
        (files.write_file, {"path": "a", "text": ""}),
        (files.edit_file, {"path": "a", "old": "\xe9", "new": ""}),
        (files.delete_file, {"path": "a"}),
        (files.write_file, {"path": "n", "text": "x" * 102}),
        (files.edit_file, {"path": "b", "old": "x", "new": "xyz", "all_matches": True}),
    ]:
        with pytest.raises(VisibleToolError, match="too large"):
            await use(tool, **arguments)
    await use(files.move_file, source="a", destination="c")
    assert (root / "c").stat().st_size == 2**36
    (root / "c").unlink()


async def test_lists(root, files):
    for path in ("b.py", "src/A.PY", "src/deep/c.py", "src/notes.txt"):
        await use(files.write_file, path=path, text="")
    everything = "b.py\nsrc/\nsrc/A.PY\nsrc/deep/\nsrc/deep/c.py\nsrc/notes.txt"
    assert await use(files.list_files) == everything
    for pattern in ("*.py", "**/*.py"):
        assert await use(files.list_files, pattern=pattern) == "b.py\nsrc/A.PY\nsrc/deep/c.py"
    assert await use(files.list_files, path="src", pattern="deep/*") == "src/deep/c.py"
    cut = await use(FileTools(root, max_characters=12).list_files)
    assert cut.startswith("b.py\nsrc/\n[Cut off")


async def test_a_name_that_is_not_utf_8_is_listed(root, files):
    try:
        (root / os.fsdecode(b"caf\xe9")).touch()
    except OSError:
        pytest.skip("this file system has only UTF-8 names")
    assert await use(files.list_files) == "caf\ufffd"


async def test_a_search_is_for_plain_text_and_is_capped(root, files):
    (root / "a.py").write_text("x\n(a+)+$ (A+)+$\naaa\n" + "-" * 999 + "(a+)+$" + "-" * 999)
    (root / "b.txt").write_text("(a+)+$\n" * 100_000)
    found = await use(files.search_files, text="(a+)+$", pattern="*.py")
    assert found == f"a.py:2: (a+)+$ (A+)+$\na.py:4: {'-' * 100}(a+)+${'-' * 94}"
    found = await use(files.search_files, text="(a+)+$", path="b.txt")
    assert len(found) < 50_100 and found.endswith("to see the rest.]")
