import argparse
import io
import os
import signal
import sys
import zipfile

import pytest
import trio

from tests.rag.files import filled, pdf
from tests.rag.helpers import WordEmbedder, everything, texts
from trio_agents import DefinitionError, UsageError, rag
from trio_agents.cli.commands import ingest as command
from trio_agents.testing import cancellation_sweep

pytest.importorskip("semantic_text_splitter")
every_index = pytest.mark.parametrize("new_index", ["memory", "sqlite", "postgres"], indirect=True)


async def held(index):
    """Each passage's source, page, heading and text."""
    found = await everything(index)
    rows = [(c.source, c.metadata.get("page"), c.metadata.get("heading"), c.text) for c in found]
    return sorted(rows, key=repr)


def docx():
    document = pytest.importorskip("docx").Document()
    document.add_heading("Prices", 1)
    document.add_paragraph("Tea is <b>cheap</b>.")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ["Tea", "€2"], strict=True):
        cell.text = text
    document.add_heading("Extras", 2)
    document.add_paragraph("Milk is free.")
    document.save(data := io.BytesIO())
    return data.getvalue()


HTML = """<title>T</title><nav>Menu</nav><main><h1>Guide<a class=headerlink>¶</a></h1>
<p>One <b>bo</b>ld\n  word &amp; <!-- no -->more.<script>no()</script> End<pre>if x:\n    y</pre>
<h2>Table</h2><table><tr><th>a<th>b<tr><td><p>1</p><td>2</table></main><footer>Legal</footer>"""
MARKDOWN = (
    "---\ntitle: T\n---\n# Top\nIntro\n\n```\n# code\n```\n\nSub\n---\nBody\n# Alone\n# Next\nEnd\n"
)


async def test_each_format_keeps_its_structure(folder, index):
    files = {"a.txt": "Plain.", "b.md": MARKDOWN, "c.html": HTML, "sub/d.docx": docx()}
    files["e.pdf"] = pdf(["Cover"], ["Before", "#Refunds", "Two weeks."], ["Or less."])
    report = await rag.ingest(filled(folder, files), index)
    assert (report.added, report.skipped, report.done) == (sorted(files), {}, 5)
    assert set(await held(index)) == {
        ("a.txt", None, None, "Plain."),
        ("b.md", None, None, "title: T"),
        ("b.md", None, "Top", "Intro\n\n```\n# code\n```"),
        ("b.md", None, "Top > Sub", "Body"),
        ("b.md", None, "Alone", "Alone"),
        ("b.md", None, "Next", "End"),
        ("c.html", None, "Guide", "One bold word & more. End\n\nif x:\n    y"),
        ("c.html", None, "Guide > Table", "| a | b |\n| 1 | 2 |"),
        ("sub/d.docx", None, "Prices", "Tea is <b>cheap</b>.\n\n| Tea | €2 |"),
        ("sub/d.docx", None, "Prices > Extras", "Milk is free."),
        ("e.pdf", 1, None, "Cover"),
        ("e.pdf", 2, None, "Before"),
        ("e.pdf", 2, "Refunds", "Two weeks."),
        ("e.pdf", 3, "Refunds", "Or less."),
    }


@pytest.mark.parametrize(
    ("text", "code_page"),
    [
        ("The café serves crème brûlée for €5, a naïve “bargain”.", "cp1252"),
        ("Refunds take 14 days. Ask Zoë.", "cp1252"),
        ("The price is £5.", "cp1252"),
        ("Größere Übungen für Anfänger stehen im Handbuch.", "cp1252"),
        ("Zwrot pieniędzy następuje w ciągu czternastu dni, proszę państwa.", "cp1250"),
        ("Возврат товара возможен в течение четырнадцати дней.", "cp1251"),
        ("返品は十四日以内に受け付けます。", "cp932"),
        ("退货须在收到商品后十四天内办理。", "gbk"),
    ],
)
async def test_files_as_people_save_them_give_the_same_passages(folder, index, text, code_page):
    forms = {"md": f"# Rules\n{text}\n\nEnd\n", "htm": f"<h1>Rules</h1>\n<p>{text}<p>End\n"}
    files = {
        f"{encoding}-{len(newline)}.{suffix.upper()}": body.replace("\n", newline).encode(encoding)
        for suffix, body in forms.items()
        for encoding in ("utf-8", "utf-8-sig", "utf-16", code_page)
        for newline in ("\n", "\r\n")
    }
    await rag.ingest(filled(folder, files), index)
    assert await held(index) == [(name, None, "Rules", f"{text}\n\nEnd") for name in sorted(files)]


async def test_a_guessed_code_page_is_reported_and_can_be_named(folder, index):
    filled(folder, {"a.txt": "25°C ½ µm".encode("cp1252"), "b.txt": "返品"})
    assert (await rag.ingest(folder, index)).warnings.keys() == {"a.txt"}
    assert not (await rag.ingest(folder, index, code_page="windows-1252")).warnings
    assert sorted(texts(await everything(index))) == ["25°C ½ µm", "返品"]
    with pytest.raises(DefinitionError, match="code page 'klingon'"):
        await rag.ingest(folder, index, code_page="klingon")


async def test_untidy_files_lose_nothing_but_what_cannot_be_seen(folder, index):
    files = {"a.txt": "one\xa0two  \ncafe\u0301", "b.html": "<title>T</title><p>in</html><p>after"}
    await rag.ingest(filled(folder, files), index)
    expected = [("a.txt", None, None, "one two\ncafé"), ("b.html", None, "T", "in\n\nafter")]
    assert await held(index) == expected


async def test_passages_fit_the_embedder_and_lose_nothing(folder, new_index):
    class Limited(WordEmbedder):
        async def token_limit(self):
            return rag.TokenLimit(40, lambda text: len(text.split()))

    words = [f"w{n}" for n in range(6000)]
    files = {"a.md": "# Two words\n" + " ".join(words), "b.md": "# " + "long " * 60 + "\nbody"}
    async with new_index(Limited()) as index:
        await rag.ingest(filled(folder, files), index)
        kept = " ".join(texts(await everything(index))).split()
    assert max(len(text.split()) for text in index.embedder.texts) == 40
    assert set(kept) == {*words, "long", "body"}
    assert len([word for word in kept if word.startswith("w")]) == len(words)


@every_index
async def test_running_again_does_only_what_changed(folder, index, tmp_path):
    files = {"a.md": "# A\none\n# B\ntwo", "b.txt": "bee", "c.txt": "sea", "d.txt": "dee"}
    await rag.ingest(filled(tmp_path / "docs2", {"b.txt": "other"}), index)
    await rag.ingest(filled(folder, files | {"e.txt": "eee"}), index)
    index.embedder.texts.clear()
    filled(folder, {"a.md": "# A\none\n# B\nthree", "e.txt": ""})
    (folder / "b.txt").unlink()
    (folder / "c.txt").rename(folder / "moved.txt")
    report = await rag.ingest(folder / ".." / "docs", index)
    assert (report.added, report.updated) == (["moved.txt"], ["a.md", "e.txt"])
    assert (report.unchanged, report.removed) == (["d.txt"], ["b.txt", "c.txt"])
    assert index.embedder.texts == ["B\nthree"]
    assert sorted(texts(await everything(index))) == ["dee", "one", "other", "sea", "three"]

    await index.delete(where={"heading": "B"})
    assert (await rag.ingest(folder, index)).updated == ["a.md"]
    await rag.ingest(folder, index, metadata={"tenant": "t"}, collection=str(folder.resolve()))
    assert (await index.count(where={"tenant": "t"}), await index.count()) == (4, 5)


@every_index
async def test_a_tenant_cannot_replace_anothers_documents_by_accident(folder, index):
    await rag.ingest(filled(folder, {"a.txt": "acme's"}), index, metadata={"tenant": "acme"})
    filled(folder, {"a.txt": "globex's"})
    for metadata in ({"tenant": "globex"}, None):
        with pytest.raises(UsageError, match="other metadata"):
            await rag.ingest(folder, index, metadata=metadata)
    await rag.ingest(folder, index, metadata={"tenant": "globex"}, collection="globex")
    for tenant in ("acme", "globex"):
        assert texts(await index.search("any", where={"tenant": tenant})) == [f"{tenant}'s"]

    await index.upsert([rag.Content("loose")])
    assert await index.collections() == [str(folder.resolve()), "globex"]
    assert [await index.delete_collection("globex") for _ in range(2)] == [1, 0]
    assert sorted(texts(await everything(index))) == ["acme's", "loose"]


async def test_a_folder_that_has_moved_leaves_no_old_text(folder, index, tmp_path):
    files = {"a.txt": "one", "b.txt": "two", "c.txt": "old"}
    await rag.ingest(filled(folder, files), index)
    assert not (await rag.ingest(filled(tmp_path / "copy", files), index)).moved_from
    await rag.ingest(theirs := filled(tmp_path / "theirs", files), index, metadata={"tenant": "t"})
    theirs.rename(tmp_path / "unmounted")
    report = await rag.ingest(filled(folder.rename(tmp_path / "new"), {"c.txt": "new"}), index)
    assert report.moved_from == [str(folder.resolve())]
    left = [os.path.basename(name) for name in await index.collections()]
    assert left == ["copy", "new", "theirs"]


async def test_a_retriever_with_no_filter_gives_no_tenants_passages(folder, index):
    await rag.ingest(filled(folder, {"a.txt": "ours"}), index, metadata={"tenant": "acme"})
    for retriever in (index, index.retriever(top=2)):
        with pytest.raises(UsageError, match="needs a filter"):
            await rag.Retrieval([retriever])("ours")
    assert texts(await rag.Retrieval([index.retriever(where={})])("ours")) == ["ours"]


def test_the_command_names_a_folder_that_has_moved_and_removes_it(folder, monkeypatch, capsys):
    def run(path, *options):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        assert command.run(parser.parse_args([str(path), "--db", str(db), *options])) == 0
        return capsys.readouterr()

    monkeypatch.setattr(rag, "LocalEmbeddings", WordEmbedder)
    monkeypatch.setenv("HF_HUB_VERBOSITY", "error")
    db, moved = folder.with_name("kb.db"), folder.with_name("moved")
    assert "--remove" not in run(filled(folder, {"a.txt": "one"})).err
    filled(folder.rename(moved), {"a.txt": "changed past knowing"})
    assert f"holds {folder.resolve()}, which is not there" in run(moved).err
    assert run(folder, "--remove").out == "1 removed\n"
    with pytest.raises(UsageError, match=r"its folders are: .*moved"):
        run(folder, "--remove")
    assert "1 unchanged" in run(moved).out


@pytest.mark.parametrize(
    ("text", "declared", "saved"),
    [
        ("“Très” €5", "ISO-8859-1", "cp1252"),
        ("Très", "iso-8859-1", "utf-8"),
        ("Très", "windows-1252", "cp1252"),
        ("Zażółć gęślą jaźń", "iso-8859-2", "iso-8859-2"),
        ("Возврат", "koi8-r", "koi8-r"),
        ("返品は十四日以内", "euc-jp", "euc-jp"),
        *(("plain", f"iso-8859-{n}", "ascii") for n in range(3, 17)),
    ],
)
async def test_a_page_that_declares_its_charset(folder, index, text, declared, saved):
    page = f'<meta charset="{declared}"><p>{text}'.encode(saved)
    await rag.ingest(filled(folder, {"a.html": page}), index)
    assert texts(await everything(index)) == [text]


async def test_bookmarks_do_not_hide_that_a_pdf_is_scanned(folder, index):
    document = pytest.importorskip("fpdf").FPDF()
    for title in ("One", "Two"):
        document.add_page()
        document.start_section(title)
        document.image(pytest.importorskip("PIL.Image").new("L", (9, 9)))
    report = await rag.ingest(filled(folder, {"a.pdf": bytes(document.output())}), index)
    assert "scanned" in report.skipped["a.pdf"]


async def test_a_named_collection_may_move(folder, index, tmp_path):
    await rag.ingest(filled(folder, {"a.txt": "one"}), index, collection="manuals")
    report = await rag.ingest(folder.rename(tmp_path / "new"), index, collection="manuals")
    assert (report.unchanged, await index.count()) == (["a.txt"], 1)


async def test_what_cannot_be_seen_is_not_removed(folder, index, tmp_path, monkeypatch):
    def scandir(path):
        if str(path).endswith("sub"):
            raise PermissionError(13, "Permission denied", path)
        return real_scandir(path)

    await rag.ingest(filled(folder, {"a.pdf": pdf(["one"]), "sub/b.txt": "two"}), index)
    before, real_scandir = await held(index), os.scandir
    filled(folder, {"a.pdf": "half a download"})
    with monkeypatch.context() as patch:  # Root may read any folder.
        patch.setattr(os, "scandir", scandir)
        assert (await rag.ingest(folder, index)).skipped.keys() == {"a.pdf", "sub"}
    folder.rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError):
        await rag.ingest(folder, index)
    assert (await rag.ingest(filled(folder, {".keep": ""}), index)).removed == []
    assert await held(index) == before


async def test_each_bad_file_is_named_with_its_cause(folder, index, tmp_path):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * 2_000_000)
    causes = {
        "scan.pdf": (pdf(None), "scanned"),
        "locked.pdf": (pdf(["x"], password="secret"), "encrypted"),
        "cut.pdf": (pdf(["x"])[:200], "damaged"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(600), "encrypted"),
        "cut.docx": (docx()[:900], "damaged"),
        "packed.docx": (packed.getvalue(), "too large"),
        "big.txt": ("x" * 1_000_001, "too large"),
        "binary.txt": (bytes(range(256)) * 9, "not text"),
        "deep.html": ("<div>" * 100_000 + "x", "nested too deeply"),
    }
    filled(folder, {name: content for name, (content, _) in causes.items()})
    filled(
        folder, {"good.txt": "fine", "part.pdf": pdf(["x"], None), "a.png": "", "empty.html": ""}
    )
    filled(folder, {".env.txt": "no", ".git/a.txt": "no", "~$a.docx": "no"})
    (folder / "link.txt").symlink_to(filled(tmp_path / "private", {"a.txt": "no"}) / "a.txt")
    (folder / "links").symlink_to(tmp_path / "private")
    os.mkfifo(folder / "pipe.txt")
    expected = {name: cause for name, (_, cause) in causes.items()}
    expected |= {"link.txt": "outside", "links": "link to a folder", "pipe.txt": "regular"}
    report = await rag.ingest(folder, index, max_file_bytes=1_000_000)
    assert report.skipped.keys() == expected.keys()
    assert all(cause in report.skipped[name] for name, cause in expected.items()), report.skipped
    assert (report.added, report.ignored) == (["good.txt", "part.pdf"], ["a.png"])
    assert report.warnings["part.pdf"].endswith("reads them: 2")
    assert sorted(texts(await everything(index))) == ["fine", "x"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse the name")
async def test_a_name_that_is_not_utf8(folder, index):
    await rag.ingest(filled(folder, {os.fsdecode(b"caf\xe9.txt"): "one"}), index)
    assert (await rag.ingest(folder, index)).unchanged == ["caf\\xe9.txt"]


async def test_bins_dependencies_and_secrets_are_passed_over(folder, index):
    unwanted = ["$Recycle.Bin/a.txt", "a/@eaDir/a.txt", "a/node_modules/a.md", "a/app.min.js"]
    unwanted += ["env/pyvenv.cfg", "php/vendor/autoload.php", "Credentials.json"]
    wanted = ["Env/a.txt" if sys.platform == "linux" else "a.txt", "Vendor/a.txt"]
    report = await rag.ingest(filled(folder, dict.fromkeys(unwanted + wanted, "word")), index)
    assert (report.added, len(report.unread), report.skipped) == (sorted(wanted), len(unwanted), {})


async def test_what_is_excluded_is_removed_and_what_is_not_included_stays(folder, index):
    filled(folder, dict.fromkeys(["a.txt", "b.MD", "hr/c.md", "hr/#1 [x].txt", "it/hr.md"], "word"))
    assert (await rag.ingest(folder, index, include="*.md", exclude=["hr/"])).added == [
        "b.MD",
        "it/hr.md",
    ]
    report = await rag.ingest(folder, index, include=["hr"], exclude=["#1*", "./it/**"])
    assert (report.added, report.removed) == (["hr/c.md"], ["it/hr.md"])
    assert report.unread["b.MD"] == "it is not included"
    assert len((await rag.ingest(folder, index, exclude="*")).removed) == 2


async def test_files_are_read_again_when_their_reader_changes(folder, index, monkeypatch):
    async def updated(reader):
        return (await rag.ingest(folder, index, readers={".own": reader})).updated

    def versioned(data):
        calls.append(data)
        return "two"

    calls, versioned.version = [], 1
    filled(folder, {"a.txt": "word", "b.own": "word"})
    assert await updated(bytes.decode) == await updated(bytes.decode) == []
    assert await updated(lambda data: "one") == await updated(versioned) == ["b.own"]
    assert (await updated(versioned), len(calls)) == ([], 1)
    index.embedder.texts.clear()
    monkeypatch.setattr("trio_agents.rag._reading.formats.installed", lambda name: "upgraded")
    assert (await updated(versioned), index.embedder.texts) == (["a.txt"], [])


async def test_metadata_cannot_replace_the_citation(folder, index):
    with pytest.raises(DefinitionError, match="page"):
        await rag.ingest(folder, index, metadata={"page": 1})


def edition(folder, word, files=3, sections=3):
    body = "".join(f"# {n}\n{word}\n" for n in range(sections))
    return filled(folder, {f"{n}.md": body for n in range(files)})


async def editions_held(index):
    by_file = {}
    for content in await everything(index):
        by_file.setdefault(content.source, []).append(content.text)
    return {(len(found), *set(found)) for found in by_file.values()}


@every_index
async def test_cancelling_leaves_each_document_wholly_old_or_new(folder, index):
    async def scenario(point):
        await rag.ingest(edition(folder, "old"), index)
        edition(folder, "new", sections=2)
        with point:
            await rag.ingest(folder, index)
        assert await editions_held(index) <= {(3, "old"), (2, "new")}

    assert await cancellation_sweep(scenario) > 20
    assert await editions_held(index) == {(2, "new")}


KILLED = """
import os, signal, sys, trio
from tests.rag.helpers import WordEmbedder
from trio_agents import rag
from trio_agents.rag._sqlite_tables import SQLiteTables

insert, writes = SQLiteTables.insert, []

def insert_or_die(self, rows, vectors):
    writes.append(rows)
    if len(writes) == 2:
        insert(self, rows[:5], vectors)
        os.kill(os.getpid(), signal.SIGKILL)
    insert(self, rows, vectors)

SQLiteTables.insert = insert_or_die
trio.run(rag.ingest, sys.argv[1], rag.SQLiteIndex(sys.argv[2], WordEmbedder()))
"""


async def test_a_kill_in_the_middle_of_a_write(folder, index, pytestconfig):
    await rag.ingest(edition(folder, "old", sections=70), index)
    command = [sys.executable, "-c", KILLED, edition(folder, "new", sections=65), index.path]
    done = await trio.run_process(command, check=False, cwd=pytestconfig.rootpath)
    assert done.returncode == -signal.SIGKILL
    assert await editions_held(index) == {(70, "old"), (65, "new")}
    assert len((await rag.ingest(folder, index)).updated) == 2
