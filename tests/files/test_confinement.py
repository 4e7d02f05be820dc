"""No path or link leads out of the root, or to what is hidden in it."""

import os

import pytest

from tests.files.support import agent_on, populate, snapshot, use, writing
from trio_agents import DefinitionError, VisibleToolError
from trio_agents.files import FileTools
from trio_agents.stores import SQLiteStore
from trio_agents.testing import tool_call


@pytest.fixture
def files(root):
    populate(root)
    for folder in (root.with_name("root2"), root / ".git"):
        folder.mkdir()
        (folder / "secret").write_text("marzipan")
    links = {"out": "../root2", "leak": "../root2/secret", "dangling": "../root2/new"}
    for name, target in (links | {"hop": "leak", "git": ".git", "loop": "loop"}).items():
        (root / name).symlink_to(target)
    return FileTools(root)


def reaching(files, path):
    return [
        (files.read_file, {"path": path}),
        (files.list_files, {"path": path}),
        (files.search_files, {"path": path, "text": "m"}),
        (files.write_file, {"path": path, "text": "x"}),
        (files.edit_file, {"path": path, "old": "m", "new": "x"}),
        (files.move_file, {"source": "a", "destination": path}),
        (files.move_file, {"source": path, "destination": "taken"}),
        (files.delete_file, {"path": path}),
    ]


async def refuse(root, attempts):
    before = snapshot(root.parent)
    for tool, arguments in attempts:
        with pytest.raises(VisibleToolError) as refusal:
            await use(tool, **arguments)
        assert str(root.parent) not in str(refusal.value) or str(root.parent) in str(arguments)
    assert snapshot(root.parent) == before


@pytest.mark.parametrize(
    "path",
    [
        *["..", "../root2/secret", "../root2/new/x", "d/../../root2/secret", "{root}2/secret"],
        *["n/../../root2/secret", "out/secret", "out/new/x", "out/../root2/secret", "~/x"],
        *["loop/../leak/x", "loop/../out/secret", "loop/x", "a/x"],
        *[".git", ".git/secret", ".GIT/new", "d/.git/x", "git/secret", ".trio-agents-1.tmp"],
        *["a\x00b", "\ud800", pytest.param("n/" + "x" * 256, id="name")],
        pytest.param("n/" * 100_000, id="path"),
    ],
)
async def test_every_tool_refuses(root, files, path):
    await refuse(root, reaching(files, path.format(root=root)))


@pytest.mark.parametrize("link", ["leak", "hop", "dangling", "out"])
async def test_a_link_to_the_outside_can_only_be_moved_or_deleted_itself(root, files, link):
    await refuse(root, reaching(files, link)[:-2])
    outside = snapshot(root.with_name("root2"))
    await use(files.move_file, source=link, destination="d/moved")
    await use(files.delete_file, path="d/moved")
    assert link not in snapshot(root) and snapshot(root.with_name("root2")) == outside


async def test_lists_and_searches_enter_no_link_and_nothing_hidden(files):
    assert await use(files.search_files, text="marzipan") == "No file has that text."
    listed = await use(files.list_files)
    assert "out (link)" in listed and "secret" not in listed and ".git" not in listed


async def test_a_link_that_appears_after_the_check_is_not_followed(root, files, monkeypatch):
    resolve = os.path.realpath

    def resolve_and_swap(path):
        real = resolve(path)
        (root / "empty").rmdir()
        (root / "empty").symlink_to("../root2")
        return real

    outside = snapshot(root.with_name("root2"))
    for tool, arguments in reaching(files, "empty/secret")[:5]:
        with monkeypatch.context() as patch, pytest.raises(VisibleToolError):
            patch.setattr(os.path, "realpath", resolve_and_swap)
            await use(tool, **arguments)
        (root / "empty").unlink()
        (root / "empty").mkdir()
    assert snapshot(root.with_name("root2")) == outside


async def test_a_write_does_not_reach_a_hard_link_outside(root, files):
    (root / "hard").hardlink_to(secret := root.with_name("root2") / "secret")
    await use(files.write_file, path="hard", text="x")
    assert secret.read_text() == "marzipan"


async def test_a_pipe_is_refused_and_never_waited_for(root, files):
    os.mkfifo(root / "pipe")
    attempts = reaching(files, "pipe")
    await refuse(root, attempts[:1] + attempts[3:])
    assert await use(files.search_files, text="marzipan") == "No file has that text."


@pytest.mark.parametrize("path", ["", ".", "d/..", "../root"])
async def test_the_root_itself_stays(root, files, path):
    await refuse(root, reaching(files, path)[3:])


async def test_paths_that_stay_inside_work(root, files):
    (root.parent / "alias").symlink_to(root)
    files = FileTools(root.parent / "alias")
    for path in ("./a", "d/../a", "link", f"{root}/a", f"{root.parent}/alias/a", "../root/a"):
        await use(files.write_file, path=path, text=path)
        assert (root / "a").read_text() == path
    assert (root / "link").is_symlink()


async def test_hide(root):
    for name in (".git", ".env", ".env.local", ".env.example", "key.PEM", "a.sql", "b.sql"):
        (root / name).write_text("marzipan")
    assert await use(FileTools(root).list_files) == ".env.example\na.sql\nb.sql"
    files = FileTools(root, hide=["*.sql", "*.example", "!.env"])
    assert await use(files.search_files, text="marzipan") == ".env:1: marzipan"
    await refuse(root, reaching(files, "key.PEM"))


async def test_a_store_inside_the_root_is_out_of_reach(root):
    names = ["chat.db", "chat.db-wal", "chat.db-shm", "chat.db-owners/writing"]
    async with SQLiteStore(root / "chat.db") as store:
        rounds = [*map(writing, names), tool_call("list_files")]
        result = await agent_on(root, rounds, "Done.", store=store).run("go")
    *refusals, listed = [it.message.text for it in result.tool_executions]
    assert all("SQLite database" in it for it in refusals)
    assert listed == "There are no such files."


async def test_read_only(root):
    tools = await FileTools(root, read_only=True).list_tools()
    assert [it.name for it in tools] == ["read_file", "list_files", "search_files"]


@pytest.mark.parametrize(
    "options",
    [{"root": ""}, {"root": "/no/such"}, {"hide": ["a/b"]}, {"code_page": "x"}, {"max_bytes": 0}],
)
def test_bad_options(root, options):
    with pytest.raises(DefinitionError):
        FileTools(**{"root": root} | options)
