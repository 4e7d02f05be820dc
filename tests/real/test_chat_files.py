"""`chat --files` and `/undo`, on real models."""

import os
import sys
from functools import partial

import pytest

from tests.files.support import populate, snapshot
from trio_agents import ModelSettings, providers
from trio_agents.cli import main

pytestmark = pytest.mark.real_model


@pytest.fixture(params=["local", "ollama"])
def model(request, monkeypatch):
    """The options that choose it."""
    if request.param == "local":
        pytest.importorskip("mistralrs")
        return []
    steady = partial(providers.open_model, settings=ModelSettings(temperature=0))
    monkeypatch.setattr(providers, "open_model", steady)
    return ["--model", "openai:chat", "--base-url", request.getfixturevalue("ollama_url")]


def test_the_model_writes_a_file_and_a_later_run_undoes_it(model, tmp_path, monkeypatch, capsys):
    def chat(*words):
        with open(os.devnull) as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            assert main(["chat", "--files", str(root), "--store", f"{root}.db", *words]) == 0
        return capsys.readouterr().err

    (root := tmp_path / "root").mkdir()
    before = populate(root)
    assert "+hello" in chat(*model, 'Write the text "hello" to the file hello.txt.')
    assert (root / "hello.txt").read_text().strip() == "hello"
    assert 'undone  write_file(path="hello.txt")' in chat("--model", "scripted", "/undo")
    assert snapshot(root) == before
