"""Checkers infer its types, and catch a misspelt option."""

from pathlib import Path

import pytest


def test_mypy_infers_each_type(tmp_path):
    api = pytest.importorskip("mypy.api")
    sample = str(Path(__file__).with_name("inferred.py"))
    report, _, status = api.run([sample, "--follow-imports=silent", f"--cache-dir={tmp_path}"])
    assert status == 0, report
