"""What a chat shows of costs, commit actions and rounds that start again."""

import os
import sys

import pytest
import trio

from tests.support.bank import charging, mailing
from trio_agents import ModelError, Usage, events
from trio_agents.cli import _models
from trio_agents.cli._chat import Chat
from trio_agents.cli._transcript import Transcript
from trio_agents.deltas import Finish


@pytest.fixture
def converse(monkeypatch, tmp_path, capsys):
    """A chat in a pipe, with an agent that the command's options cannot make."""

    def run(agent, piped):
        (tmp_path / "input").write_text(piped)
        with (tmp_path / "input").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return trio.run(Chat("c", [], None).run, agent), *capsys.readouterr()

    return run


def test_cost_is_shown_where_it_is_known(chat, monkeypatch):
    assert "cost" not in chat("hello")[2]
    costs = iter([0.000012, 0.25])
    monkeypatch.setattr(_models, "_echo", lambda _: ["ok", Usage(9, 1, cost=next(costs)), Finish()])
    code, out, err = chat(piped=b"one\ntwo\n")
    assert (code, out) == (0, "ok\nok\n")
    assert [line.strip() for line in err.splitlines()[1:]] == [
        "cost  $0.000012 for 9 tokens in and 1 out",
        "cost  $0.2500 for 9 tokens in and 1 out; $0.2500 so far",
    ]


def test_a_failed_turn_has_its_cost_too(converse, bank):
    spent = [charging(5), Usage(9, 1, cost=0.5), Finish("tool_calls")]
    code, _, err = converse(bank.agent(spent, ModelError("down")), "go\n")
    assert code == 3 and "cost  $0.5000" in err and err.count("undone  charge") == 1


def test_a_turn_whose_commit_action_fails_has_committed(converse, bank):
    bank.down = ["mail ada"]
    code, out, err = converse(bank.agent([charging(5), mailing("ada")], "Done."), "one\ntwo\n")
    assert (code, out, bank.standing) == (6, "Done.\nDone.\n", [5, 5])
    assert "the call committed, but mail" in err and "undone" not in err and "stands" not in err


def restart(*pieces):
    transcript = Transcript(sys.stderr)
    for piece in pieces:
        transcript.show(events.PartialResponse(piece))
    transcript.show(events.RoundRestarted())
    transcript.show(events.PartialResponse("new"))


@pytest.mark.parametrize(
    ("pieces", "up"),
    [(["ten", " chars."], ""), (["a\n", "x" * 11], "\x1b[2A"), (["\u4e8c" * 6], "\x1b[1A")],
)
def test_a_terminal_erases_the_text_of_a_restarted_round(monkeypatch, pieces, up):
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 10))
    with open(ours, "rb", 0) as screen, open(theirs, "w", encoding="utf-8") as terminal:
        with monkeypatch.context() as patch:
            patch.setenv("TERM", "xterm")
            patch.setattr(sys, "stdout", terminal)
            restart(*pieces)
        shown = b""
        while not shown.endswith(b"new"):
            shown += screen.read(100)
    assert shown.decode().endswith(f"{pieces[-1]}\r{up}\x1b[Jnew")


def test_a_pipe_is_told_that_the_text_is_dropped(capsys):
    restart("old")
    out, err = capsys.readouterr()
    assert out == "old\nnew" and "dropped" in err
