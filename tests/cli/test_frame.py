"""Help, errors and the terminal filter."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_agents import CompensationError, ModelError, RoundLimitError, ToolCall
from trio_agents.cli import main
from trio_agents.cli._failures import report
from trio_agents.cli._terminal import EscapeFilter, strip_escapes
from trio_agents.cli._transcript import written

EXTRAS = {"mcp", "mistralrs", "huggingface_hub", "starlette", "hypercorn", "numpy", "pydantic"}


def test_help_loads_no_extra():
    program = (
        "import atexit, sys, trio_agents.cli as cli\n"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
        "cli.main(['--help'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert "demo" in done.stdout and "trio" in done.stderr.split()
    assert not EXTRAS & set(done.stderr.split())


def test_the_scripted_demo_commits_and_then_undoes(capsys):
    assert main(["demo", "--model", "scripted"]) == 0
    out, err = capsys.readouterr()
    first, second = out.split("\n2. ")
    assert "scripted" in err
    assert "committed" in first and "undone" not in first
    assert 'undone  book_flight(destination="Lisbon")' in second
    assert first.index("emails  none") < first.index("is on its way") < first.index("sent  ")
    assert 'undone  send_email(to="ada@example.com", subject="Trip to Lisbon")' in second
    assert [line.strip() for line in second.splitlines()[-2:]] == [
        "bookings  flight to Munich",
        "emails  'Trip to Munich' to ada@example.com",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--model", "gpt"], "VENDOR:NAME"), (["--base-url", "http://127.0.0.1:1"], "--base-url")],
)
def test_a_wrong_model_is_one_line(capsys, options, message):
    assert main(["demo", *options]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (RoundLimitError("rounds"), 1),
        (ModelError("one\n\x1b[2Jtwo", status=500), 3),
        (BaseExceptionGroup("", [KeyboardInterrupt(), CompensationError([])]), 4),
        (BaseExceptionGroup("", [KeyboardInterrupt()]), 130),
    ],
)
def test_exit_codes(capsys, error, code):
    assert report(error) == code
    [line] = capsys.readouterr().err.splitlines()
    assert "\x1b" not in line


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        report(ZeroDivisionError())


SEQUENCES = [
    "\x1b[31;1m",
    "\x1b]0;title\x07",
    "\x1b]52;c;AAAA\x1b\\",
    "\x9b2J",
    "\x1bc",
    "\x1b(B",
    "\r",
    "\u202e",
]


@given(st.lists(st.sampled_from([*SEQUENCES, "a", "[1m", "é\n\t"])), st.integers(1, 9))
def test_sequences_are_stripped_at_any_split(parts, size):
    text, strip = "".join(parts), EscapeFilter()
    shown = "".join(strip(text[at : at + size]) for at in range(0, len(text), size))
    assert shown == "".join(part for part in parts if part not in SEQUENCES)


def test_a_sequence_that_never_ends_hides_one_line_at_most():
    assert strip_escapes("a\x1b]0;b\nc") == "a\nc"
    assert len(strip_escapes("\x1b]" + "x" * 5000)) > 2000


def test_a_call_is_shown_with_nothing_hidden():
    call = ToolCall("1", "run", {"line\n": "ls\x9b8m \u202erm é"})
    assert written(call) == 'run(line\\n="ls\\x9b8m \\u202erm é")'
