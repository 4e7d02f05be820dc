"""A scripted model for `chat`, and a terminal to run it in."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from trio_agents import ModelError, ToolResultMessage, UserMessage
from trio_agents.testing import Pause, tool_call

ROOT = Path(__file__).parents[2]


def script(request):
    """The model: the user's last word says what it does."""
    said = [message.text for message in request.messages if isinstance(message, UserMessage)]
    word, last = said[-1].split()[-1], request.messages[-1]
    if isinstance(last, ToolResultMessage):
        return [f"told {last.text}", Pause(600 if "slowly" in said[-1] else 0)]
    if word.startswith("file:"):
        _, name, *words = word.split(":")
        arguments = {"path": words[0]} | (
            {"text": words[1].replace("|", "\n")} if words[1:] else {}
        )
        return tool_call(f"{name}_file", **arguments)
    if word.endswith(("book", "seats")):
        return tool_call(word, flight="LH1")
    return {
        "fail": ModelError("down", status=500),
        "slowly": ["thinking", Pause(600)],
        "escapes": ["a\x1b]0;ti", "tle\x07b\x1b[", "2Jc\r"],
    }.get(word, f"heard {said}")


class Screen:
    def __init__(self, process, descriptor):
        self.process, self.descriptor, self.unread = process, descriptor, b""

    def expect(self, text):
        """Wait for `text`, and return what came before it."""
        while text.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], 60)[0], self.unread
            self.unread += os.read(self.descriptor, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def hang_up(self):
        """As closing the terminal's window does."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self.descriptor)
        self.process.send_signal(signal.SIGHUP)

    def type(self, text):
        os.write(self.descriptor, text.encode())


@contextmanager
def at_terminal(*options, stdin=None):
    program = (
        "import signal, sys; from tests.cli.support import script\n"
        "from trio_agents.cli import _models, main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        "_models._echo = script; sys.exit(main())"
    )
    ours, theirs = pytest.importorskip("pty").openpty()
    with subprocess.Popen(
        [sys.executable, "-c", program, "chat", "--model", "scripted", *options],
        stdin=stdin or theirs,
        stdout=theirs,
        stderr=theirs,
        cwd=ROOT,
        env={**os.environ, "NO_COLOR": "1"},
    ) as process:
        try:
            yield Screen(process, ours)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
