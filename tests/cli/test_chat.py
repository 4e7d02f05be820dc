"""`trio-agents chat`, in a pipe and at a terminal."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.cli.support import ROOT, at_terminal, script
from trio_agents import Agent, Usage, rag, tool
from trio_agents.cli import _mcp_options, _models, main
from trio_agents.cli._chat import Chat
from trio_agents.deltas import Finish
from trio_agents.testing import ScriptedModel, cancellation_sweep

AIRLINE = [sys.executable, str(ROOT / "tests/mcp/airline.py")]


@pytest.fixture
def airline():
    pytest.importorskip("mcp.client")
    return subprocess.list2cmdline(AIRLINE)


def test_each_piped_line_is_a_turn(chat, tmp_path):
    code, out, _ = chat(piped=b"\xef\xbb\xbfone\r\n\r\n/clear\r\nescapes")
    assert (code, out) == (0, "heard ['one']\nheard ['one', '/clear']\nabc\n")
    assert not (tmp_path / "trio-agents").exists()


def test_piped_text_may_be_utf_16(chat):
    out = chat(piped="one\r\ncaf\xe9\r\n".encode("utf-16"))[1]
    assert out == "heard ['one']\nheard ['one', 'caf\xe9']\n"


def test_piped_text_joins_the_prompt(chat):
    assert chat("Sum up:", piped=b"a\nb\n")[:2] == (0, "heard ['Sum up:\\n\\na\\nb']\n")


def test_rounds(chat, airline):
    options = "--mcp", airline, "--allow", "seats", "seats"
    assert chat("--rounds", "2", *options)[0] == 0
    code, _, err = chat("--rounds", "1", *options)
    assert code == 1 and "after 1 round" in err


def test_an_error_ends_a_pipe(chat):
    code, out, err = chat(piped=b"one\nfail\nthree\n")
    assert (code, out) == (3, "heard ['one']\n") and err.endswith("HTTP 500: down\n")


def test_named_conversations_are_saved(chat):
    chat("one", "-c", "trip")
    chat("other", "-c", "work")
    assert chat("two", "-c", "trip")[1] == "heard ['one', 'two']\n"


def test_a_window_drops_old_turns(chat):
    assert chat("--window", "1", piped=b"one\ntwo\n")[1] == "heard ['one']\nheard ['two']\n"


def test_documents_reach_the_model_and_are_named(chat, monkeypatch, tmp_path, capsys):
    for module in ("numpy", "semantic_text_splitter", "chardet", "tqdm"):
        pytest.importorskip(module)
    from tests.rag.helpers import WordEmbedder

    monkeypatch.setitem(vars(rag), "LocalEmbeddings", WordEmbedder)
    notes, index = tmp_path / "docs" / "notes.txt", str(tmp_path / "kb.db")
    notes.parent.mkdir()
    notes.write_text("The wifi password is marzipan.")
    assert chat("--db", index, "wifi")[0] == 1
    assert main(["ingest", str(notes.parent), "--db", index]) == 0
    code, out, _ = chat("--db", index, "What is the wifi password?")
    assert code == 0 and "marzipan" in out
    assert chat("--db", index, "--where", "team=none", "wifi")[:2] == (1, "")
    monkeypatch.setattr(_models, "_echo", lambda _: "Yes [1] [7].")
    assert chat("--db", index, "wifi")[2].split("    source  ")[1:] == [
        "[1] notes.txt\n",
        "[7] (there is no such passage)\n",
    ]
    monkeypatch.setattr(_models, "_echo", lambda _: ["ok", Usage(9, 1, cost=0.5), Finish()])
    assert main(["ask", "wifi", "--db", index, "--model", "scripted"]) == 0
    assert capsys.readouterr().err.endswith("cost  $0.5000 for 9 tokens in and 1 out\n")


def test_in_a_pipe_only_allowed_tools_run(chat, airline):
    code, out, err = chat("--mcp", airline, "--allow", "sea*", piped=b"book\nseats\n")
    assert code == 5 and "--allow book" in err
    assert out.endswith("told seats: []\n")


def test_a_file_of_servers(chat, airline, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPT", AIRLINE[1])
    server = {"command": AIRLINE[0], "args": ["${SCRIPT}"], "env": {"PORT": 1}, "other": True}
    servers = {"a": server, "b": server, "off": {"command": "absent", "disabled": True}}
    file = tmp_path / "my servers.JSON"
    file.write_text(json.dumps({"mcpServers": servers}), encoding="utf-16")
    code, out, _ = chat("--mcp", str(file), "--allow", "*", piped=b"a_book\na_seats\nb_seats\n")
    assert code == 0 and out.endswith("told seats: ['LH1']\ntold seats: []\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_of_servers_as_editors_save_it(tmp_path, monkeypatch, encoding, mark, newline):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FOLDER", "notes")
    server = {"command": "caf\xe9", "cwd": "~/${FOLDER}", "env": {"DEBUG": True, "PORT": 1}}
    text = json.dumps({"mcpServers": {"a": server}}, indent=2, ensure_ascii=False)
    (tmp_path / "my servers.json").write_text(f"{mark}{text}\n", encoding, newline=newline)
    [(name, read)] = _mcp_options._named_by("~/my servers.json")
    assert (name, read.command, read.cwd) == ("a", "caf\xe9", str(tmp_path / "notes"))
    assert _mcp_options._expanded(read.env) == {"DEBUG": "true", "PORT": "1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read"),
        pytest.param("[" * 200_000, "cannot be read", id="deep"),
        ("[]", "mcpServers"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "args"),
        ('{"mcpServers": {"a": {}}}', "either a command or"),
        ('{"mcpServers": {"a": {"command": "${NO_SUCH_NAME}"}}}', "NO_SUCH_NAME"),
    ],
)
def test_a_bad_file_of_servers(chat, tmp_path, text, message):
    (tmp_path / "mcp.json").write_text(text)
    code, _, err = chat("--mcp", str(tmp_path / "mcp.json"))
    assert code == 2 and message in err


@pytest.mark.parametrize(("rule", "message"), [("book", "such as"), ("a=b(c)", "no MCP server")])
def test_a_bad_undo_rule(chat, rule, message):
    code, _, err = chat("--undo", rule)
    assert code == 2 and message in err


def test_ctrl_c_stops_the_turn_and_the_chat_goes_on():
    with at_terminal() as screen:
        screen.type("fail\nslowly\n")
        assert "HTTP 500" in screen.expect("thinking")
        screen.process.send_signal(signal.SIGINT)
        screen.expect("stopping this turn")
        screen.type("again\n/clear\nafresh\n/exit\n")
        screen.expect("heard ['slowly', 'again']")
        screen.expect("heard ['afresh']")
        assert screen.process.wait(60) == 0


def test_one_ctrl_d_leaves_at_the_first_prompt():
    with at_terminal() as screen:
        screen.expect("\n> ")
        screen.type("\x04")
        assert screen.process.wait(60) == 0


def test_ctrl_c_ends_a_pipe():
    with at_terminal(stdin=subprocess.PIPE) as screen:
        os.write(screen.process.stdin.fileno(), b"slowly\nnext\n")
        screen.expect("thinking")
        screen.process.send_signal(signal.SIGINT)
        assert screen.process.wait(60) == 130


def test_it_asks_first_and_ctrl_c_shows_the_undoing(airline):
    with at_terminal("--mcp", airline, "--undo", "book=cancel(seat)", "--allow", "seats") as screen:
        screen.type("book\n")
        assert 'book(flight="LH1")' in screen.expect("Run it?")
        screen.type("\n")
        screen.expect("told The user denied")
        screen.type("book\n")
        screen.expect("Run it?")
        screen.process.send_signal(signal.SIGINT)
        screen.expect("\n> ")
        screen.type("slowly book\n")
        screen.expect("Run it?")
        screen.type("y\n")
        screen.expect('told {"seat":"LH1"}')
        screen.process.send_signal(signal.SIGINT)
        screen.expect('undone  book(flight="LH1")')
        screen.type("seats\n\x04")
        screen.expect("told seats: []")
        assert screen.process.wait(60) == 0


async def test_sweep_stopping_a_turn(autojump_clock, capsys):
    async def scenario(point):
        seats = []

        @tool(approval=True)
        async def book(flight: str) -> None:
            seats.append(flight)

        @book.compensate
        async def unbook(result):
            print("unbooked")
            seats.clear()

        chat = Chat("one", ["book"], None)
        agent = Agent(ScriptedModel(script, repeat=True), tools=[book], approver=chat.approve)
        point.action = lambda: chat._stop_turn and chat._stop_turn()
        with point:
            await chat._turn(agent, "book")
        out, err = capsys.readouterr()
        assert ("undone" in err) == ("unbooked" in out)
        statuses = [getattr(message, "status", "") for message in await agent.store.read("one")]
        assert bool(seats) == ("ok" in statuses)

    assert await cancellation_sweep(scenario) > 10
