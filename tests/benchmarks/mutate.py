"""Mutation-tests the runtime: `python tests/benchmarks/mutate.py [--sample N] [FILE ...]`.

A mutant drops one statement, or turns one condition, comparison or constant. It is run in a copy of
the checkout against the tests that reach its line. Survivors are printed. Needs pytest-cov.
"""

import argparse
import ast
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage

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
PYTEST = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
MOST_TESTS = 150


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
    tree = ast.parse(file.read_text())
    for node in list(ast.walk(tree)):
        for field, new in changes(node):
            old = getattr(node, field)
            setattr(node, field, new)
            yield file, node.lineno, ast.unparse(node).splitlines()[0], ast.unparse(tree)
            setattr(node, field, old)


def survives(file, source, tests):
    original = file.read_text()
    file.write_text(source)
    try:
        done = subprocess.run([*PYTEST, *tests], capture_output=True, timeout=25)
    except subprocess.TimeoutExpired:
        return False
    finally:
        file.write_text(original)
    assert done.returncode != 4, done.stdout  # Pytest did not find a test.
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*")
    parser.add_argument("--sample", type=int)
    parser.add_argument("--tests", nargs="+", default=["tests/core"])
    args = parser.parse_args()
    measure = ["--cov=trio_agents/_runtime", "--cov-context=test", "--cov-report="]
    subprocess.run([*PYTEST, *measure, *args.tests], check=True, capture_output=True)
    (reached := coverage.CoverageData()).read()
    files = [*map(Path, args.files)] or sorted(Path("trio_agents/_runtime").glob("*.py"))
    lines = {file: reached.contexts_by_lineno(str(file.resolve())) for file in files}
    every = [it for file in files for it in mutants(file) if any(lines[file].get(it[1], ()))]
    chance, survivors = random.Random(0), 0
    chosen = chance.sample(every, min(args.sample or len(every), len(every)))
    for number, (file, line, change, source) in enumerate(chosen, 1):
        tests = sorted({name.rpartition("|")[0] for name in lines[file][line] if name})
        if survives(file, source, tests if len(tests) <= MOST_TESTS else args.tests):
            survivors += 1
            print(f"[{number}] {file}:{line}: {change}", flush=True)
    print(f"{survivors} of {len(chosen)} survived; {len(every)} are on lines that tests reach")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as copy:
        for name in ("trio_agents", "tests"):
            shutil.copytree(ROOT / name, Path(copy, name))
        shutil.copy(ROOT / "pyproject.toml", copy)
        os.chdir(copy)
        main()
