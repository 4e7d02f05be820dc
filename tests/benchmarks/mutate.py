"""Mutation-tests the runtime: `python tests/benchmarks/mutate.py [--jobs N] [--log F] [FILE ...]`.

A mutant drops one statement, or turns one condition, comparison or constant. It is run in a copy of
the checkout against the tests that reach its line, quickest first. Survivors are printed. With
`--log`, a mutant that an earlier run has caught is not tried again. Needs pytest-cov.
"""

import argparse
import ast
import compileall
import gc
import importlib
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import coverage
import pytest

ROOT = Path(__file__).parents[2]
TURNED = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.And: ast.Or,
    ast.Or: ast.And,
}
PYTEST = ["-q", "-x", "--tb=line", "--assert=plain", "-p", "no:cacheprovider"]
TESTS = [
    f"tests/{it}" for it in ("promises", "agents", "guardrails", "streams", "tools", "recovery")
]
TESTS += ["tests/pipeline", "tests/providers/test_large_files.py"]
TESTS += ["-k", "not (postgres or temporal or crash_sweep or soak)"]
PRELOADED = [
    "trio.testing",
    "httpx",
    "attrs",
    "cattrs",
    "msgspec",
    "httptools",
    "hypothesis",
    "pydantic.main",
    "pytest_trio.plugin",
]
FIRST_TESTS = 12
HUNG_SECONDS = 15


class Mutant(NamedTuple):
    file: Path
    line: int
    name: str  # It holds no line number, so that a log outlives edits elsewhere.
    source: str


def changes(node):
    """Each field of the node that can be changed, with its new value."""
    match node:
        case ast.Expr(ast.Call() | ast.Await()):
            yield "value", ast.Constant(None)
        case ast.If(test) | ast.IfExp(test):
            yield "test", ast.UnaryOp(ast.Not(), test)
        case ast.BoolOp(operator):
            yield "op", TURNED[type(operator)]()
        case ast.Compare(_, [operator]) if type(operator) in TURNED:
            yield "ops", [TURNED[type(operator)]()]
        case ast.Constant(bool(value)):
            yield "value", not value


def mutants(file):
    text = file.read_text()
    tree, lines, seen = ast.parse(text), text.splitlines(), Counter()
    for node in list(ast.walk(tree)):
        for field, new in changes(node):
            old = getattr(node, field)
            setattr(node, field, new)
            name = f"{lines[node.lineno - 1].strip()}  ->  {ast.unparse(node).splitlines()[0]}"
            seen[name] += 1
            yield Mutant(file, node.lineno, f"{file.name} {name} #{seen[name]}", ast.unparse(tree))
            setattr(node, field, old)


class Chosen:
    """A plugin that runs these tests in this order, and dies if one hangs."""

    def __init__(self, tests, seconds):
        self.tests, self.seconds = tests, seconds

    def pytest_collection_modifyitems(self, items):
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[test] for test in self.tests]

    def pytest_runtest_logstart(self, nodeid):
        signal.alarm(HUNG_SECONDS + int(5 * self.seconds[nodeid]))


def passes(tests, seconds):
    """In a fork, which has the dependencies loaded but not the package."""
    if not (child := os.fork()):
        os.setpgid(0, 0)
        output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for stream in (1, 2):
            os.dup2(output, stream)
        files = dict.fromkeys(test.partition("::")[0] for test in tests)
        os._exit(
            pytest.main([*PYTEST, "-p", "pytest_trio.plugin", *files], [Chosen(tests, seconds)])
        )
    _, status = os.waitpid(child, 0)
    subprocess.run(["pkill", "-KILL", "-g", str(child)])
    assert os.waitstatus_to_exitcode(status) not in (3, 5), "pytest did not find the tests"
    return status == 0


def check_with_no_mutant(seconds):
    assert passes(sorted(seconds, key=seconds.get), seconds), Path("output").read_text()


def survives(job):
    mutant, tests, seconds = job
    original = mutant.file.read_text()
    mutant.file.write_text(mutant.source)
    try:
        stages = (tests[:FIRST_TESTS], tests[FIRST_TESTS:])
        return mutant, all(passes(stage, seconds) for stage in stages if stage)
    finally:
        mutant.file.write_text(original)


def enter_copy(source, folder):
    copy = tempfile.mkdtemp(dir=folder)
    for name in ("trio_agents", "tests", "docs"):
        shutil.copytree(source / name, Path(copy, name))
    shutil.copy(source / "pyproject.toml", copy)
    os.chdir(copy)
    os.environ["PYTHONPATH"] = sys.path[0] = copy
    return Path(copy)


def start_worker(source, folder):
    enter_copy(source, folder)
    os.environ["PYTHONDONTWRITEBYTECODE"], sys.dont_write_bytecode = "1", True
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()


def measure():
    """Which tests reach each line, and how long each test takes."""
    options = ["--cov=trio_agents/_runtime", "--cov-context=test", "--cov-report="]
    command = [sys.executable, "-m", "pytest", *PYTEST, "--durations=0", "--durations-min=0"]
    report = subprocess.check_output([*command, *options, *TESTS], text=True)
    (reached := coverage.CoverageData()).read()
    return reached, {test: float(it) for it, test in re.findall(r"(?m)^(\S+)s call +(.+)", report)}


def main(args, folder):
    copy = enter_copy(ROOT, folder)
    reached, seconds = measure()
    compileall.compile_dir(copy, quiet=2)
    caught = set(args.log.read_text().splitlines()) if args.log.exists() else set()
    jobs, total = [], 0
    for file in args.files or sorted(Path("trio_agents/_runtime").rglob("*.py")):
        lines = reached.contexts_by_lineno(str(file.resolve()))
        for mutant in mutants(file):
            tests = {name.rpartition("|")[0] for name in lines.get(mutant.line, ())}
            # A line that runs on import, such as a default, may matter to any test of its file.
            if not tests - {""}:
                tests = {name.rpartition("|")[0] for names in lines.values() for name in names}
            total += 1
            if mutant.name not in caught:
                tests = tests & seconds.keys() or seconds.keys()
                jobs.append((mutant, sorted(tests, key=seconds.get), seconds))
    survivors = 0
    with (
        multiprocessing.get_context("fork").Pool(args.jobs, start_worker, (copy, folder)) as pool,
        args.log.open("a", buffering=1) as log,
    ):
        pool.apply(check_with_no_mutant, [seconds])
        for mutant, survived in pool.imap_unordered(survives, jobs):
            survivors += survived
            print(f"{mutant.line}: " * survived + mutant.name, file=sys.stdout if survived else log)
            sys.stdout.flush()
    print(f"{survivors} of {total} survived")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--log", type=lambda name: Path(name).resolve(), default=os.devnull)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
