"""`trio-agents chat --files`: diffs, `/undo`, and every way to stop it."""

import os
import signal

import pytest

from tests.cli.support import at_terminal
from tests.files.support import populate, snapshot, writing
from trio_agents.cli import _models

pytestmark = pytest.mark.skipif(os.name != "posix", reason="FileTools needs POSIX")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def before(root):
    return populate(root)


@pytest.fixture
def saved(root, tmp_path):
    return "--files", str(root), "--store", str(tmp_path / "chat.db"), "-c", "work"


def lines(err):
    return [line.strip() for line in err.splitlines()]


def test_a_change_is_shown_as_a_diff_in_which_nothing_is_hidden(chat, root, before):
    code, out, err = chat("--files", str(root), "file:write:a:one|\x1b[8m2\u202e|")
    assert (code, out) == (0, "told Wrote a.\n")
    assert lines(err)[1:] == [
        'run  write_file(path="a")',
        *["--- a/a", "+++ b/a", "@@ -1,2 +1,2 @@", "one", "-two", r"+\x1b[8m2\u202e"],
        "done  write_file: Wrote a.",
    ]


def test_undo_takes_back_a_turn_at_a_time(root, before):
    with at_terminal("--files", str(root)) as screen:
        screen.type("file:write:n/x:new\nfile:delete:a\n/undo\n")
        assert 'undone  delete_file(path="a")' in screen.expect("dropped  the turn 'file:delete:a'")
        assert snapshot(root).keys() - before.keys() == {"n", "n/x"} and (root / "a").exists()
        screen.type("/undo 2\n/undo\n/undo\nhello\n")
        screen.expect("Type /undo")
        screen.expect("no turn to take back")
        screen.expect("heard ['hello']")
    assert snapshot(root) == before


def test_undo_in_a_later_run_and_only_for_the_same_folder(chat, root, before, saved, tmp_path):
    assert chat(*saved, piped=b"file:write:a:1\nfile:write:b:2\n")[0] == 0
    code, _, err = chat(*saved, "--files", str(tmp_path), "/undo")
    assert code == 1 and str(root) in err
    assert chat(*saved, "/undo")[0] == 0
    assert (root / "a").read_text() == "1" and not (root / "b").exists()
    assert chat(*saved, piped=b"/undo\r\nhello\r\n")[:2] == (0, "heard ['hello']\n")
    assert snapshot(root) == before


def test_with_no_files_a_piped_undo_is_only_text(chat):
    _, out, err = chat(piped=b"one\n/undo\n")
    assert out.endswith("heard ['one', '/undo']\n") and "only text" in err


def test_an_undo_that_cannot_be_done_fails_and_never_goes_to_the_model(chat, root, before, saved):
    chat(*saved, "file:delete:a")
    assert chat(*saved[2:], "/undo")[:2] == (1, "")
    assert chat(*saved, piped=b"/undo 2\n")[:2] == (2, "")
    assert chat(*saved, piped=b"/Undo\n")[:2] == (0, "")
    assert snapshot(root) == before


def test_a_turn_from_another_terminal_is_not_undone_unseen(chat, root, saved):
    with at_terminal(*saved) as screen:
        screen.type("mine\n")
        screen.expect("heard")
        screen.expect("\n> ")
        chat(*saved, "file:write:theirs:x")
        screen.type("/undo\n")
        screen.expect("newest turn")
    assert (root / "theirs").exists()


def test_a_file_that_the_user_has_changed_is_left_until_they_say(chat, root, before, saved):
    chat(*saved, piped=b"file:write:b:first\nfile:write:a:1\nfile:write:run:2\n")
    (root / "run").write_text("mine")
    for _ in range(2):
        code, _, err = chat(*saved, "/undo")
        assert code == 4 and "someone else has changed run" in err and "/undo force" in err
    (root / "run").write_text("2")
    assert chat(*saved, "/undo")[0] == 0
    (root / "a").write_text("mine")
    assert chat(*saved, "/undo")[0] == 4
    code, _, err = chat(*saved, "/undo force")
    assert code == 0 and 'stands  write_file(path="a")' in err
    assert (root / "b").exists()
    assert chat(*saved, piped=b"/undo\nhello\n")[:2] == (0, "heard ['hello']\n")
    assert snapshot(root) == before | {"a": (before["a"][0], b"mine")}


def test_force_undoes_the_rest_of_the_turn_in_one_go(chat, root, before, saved, monkeypatch):
    answers = iter([[writing("a"), writing("b")], "Done."])
    monkeypatch.setattr(_models, "_echo", lambda _: next(answers))
    chat(*saved, "both")
    (root / "a").write_text("mine")
    code, _, err = chat(*saved, "/undo force")
    assert code == 0 and lines(err)[-3:] == [
        'undone  write_file(path="b")',
        'stands  write_file(path="a")',
        "dropped  the turn 'both'",
    ]
    assert snapshot(root) == before | {"a": (before["a"][0], b"mine")}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_undoes_the_turn(root, before, number):
    with at_terminal("--files", str(root), "slowly file:write:n/x:new") as screen:
        screen.expect("told Wrote")
        screen.process.send_signal(number)
        screen.expect('undone  write_file(path="n/x")')
        assert screen.process.wait(60) == 128 + number
    assert snapshot(root) == before


@pytest.mark.parametrize("prompt", [[], ["slowly file:write:a:1"]])
def test_a_signal_does_not_hide_a_failed_undo(root, prompt):
    with at_terminal("--files", str(root), *prompt) as screen:
        screen.type("slowly file:write:a:1\n")
        screen.expect("told Wrote")
        (root / "a").write_text("mine")
        screen.process.send_signal(signal.SIGTERM)
        screen.expect("not everything was undone")
        assert screen.process.wait(60) == 4


def test_closing_the_terminal_undoes_the_turn(root, before):
    with at_terminal("--files", str(root)) as screen:
        screen.type("slowly file:write:a:1\n")
        screen.expect("told Wrote")
        # Stopped, so that it cannot fail on the terminal, and exit, before the signal is sent.
        screen.process.send_signal(signal.SIGSTOP)
        screen.hang_up()
        screen.process.send_signal(signal.SIGCONT)
        assert screen.process.wait(60) == 129
    assert snapshot(root) == before


def test_the_next_run_undoes_a_killed_turn(chat, root, before, saved):
    with at_terminal(*saved, "slowly file:write:n/x:new") as screen:
        screen.expect("told Wrote")
    code, _, err = chat(*saved)
    assert code == 0 and 'undone  write_file(path="n/x")' in err
    assert snapshot(root) == before


def test_hide_and_code_page(chat, root):
    (root / "pay").write_text("1")
    (root / "ru").write_bytes("\u0434\u0430".encode("cp1251"))
    options = "--files", str(root), "--hide", "pay", "--code-page", "cp1251"
    out = chat(*options, piped=b"file:read:pay\nfile:write:.git/x:1\nfile:read:ru\n")[1]
    assert out.count("is hidden") == 2 and out.endswith("told \u0434\u0430\n")


@pytest.mark.parametrize("options", [["--files", "no/such"], ["--files", ""], ["--hide", "x"]])
def test_a_wrong_option_is_one_line(chat, options):
    code, _, err = chat(*options, "hello")
    assert code == 2 and len(err.splitlines()) == 1
