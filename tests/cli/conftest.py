import sys

import pytest

from tests.cli.support import script
from trio_agents.cli import _models, main


@pytest.fixture
def chat(monkeypatch, tmp_path, capsys):
    """Runs the command in this process, with `piped` as its input."""
    monkeypatch.setattr(_models, "_echo", script)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    def run(*options, piped=b""):
        (tmp_path / "input").write_bytes(piped)
        with (tmp_path / "input").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return main(["chat", "--model", "scripted", *options]), *capsys.readouterr()

    return run
