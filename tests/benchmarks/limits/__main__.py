"""Tries each row of docs/limits.md: `python -m tests.benchmarks.limits [WORDS ...]`, on Linux.

Each trial has a process of its own, capped at 1.5 GB of data and 30 s of CPU. It fails if a row has
no trial. WORDS choose the rows, or the headings, that hold them. It needs the `test` and `all`
extras, and on PATH `temporal`, and PostgreSQL with pgvector. Rows that take minutes or gigabytes
run only with `--slow`, which needs the `local` extra too.
"""

import argparse
import importlib
import logging
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

import trio

from .trials import CLOCK, TRIALS, peak_mib

ROOT = Path(__file__).parents[3]
MODULES = [it.stem for it in Path(__file__).parent.glob("[a-z]*.py")]


def rows():
    """The heading and the first cell of each row."""
    heading, lines = "", (ROOT / "docs" / "limits.md").read_text().splitlines()
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if line.startswith("## "):
            heading = line[3:]
        elif line.startswith("|") and not any(it.startswith("| --") for it in (line, following)):
            yield heading, line.split("|")[1].strip()


def run(row):
    trial = TRIALS[row]
    resource.setrlimit(resource.RLIMIT_DATA, (int(trial.gigabytes * 1e9),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (trial.cpu_seconds,) * 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    signal.alarm(trial.wall_seconds)
    logging.getLogger().addHandler(logging.NullHandler())
    trio.run(trial.function, clock=CLOCK)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = time.process_time() + children.ru_utime + children.ru_stime
    peak = max(peak_mib(), children.ru_maxrss / 1024)
    print(f"| {row} | {seconds:.2f} s | {peak:.0f} MiB |", flush=True)


def run_each(module, *rows):
    """In forks, which share the module's imports. It exits with the number that failed."""
    importlib.import_module(module)
    failed, folder = 0, os.getcwd()
    for row in rows:
        os.chdir(tempfile.mkdtemp(dir=folder))
        if not (child := os.fork()):
            return run(row)  # It leaves as a program does, so that its servers are stopped.
        if os.waitpid(child, 0)[1]:
            failed += 1
            print(f"| {row} | FAILED | |", flush=True)
    sys.exit(failed)


def main(words, slow):
    for module in MODULES:
        importlib.import_module(f".{module}", __package__)
    if unmatched := sorted({row for _, row in rows()} ^ TRIALS.keys()):
        sys.exit(f"These lack either a row or a trial: {unmatched}")
    chosen = [
        row
        for heading, row in rows()
        if any(word.lower() in f"{heading}: {row}".lower() for word in words or [""])
        and (slow or not TRIALS[row].slow)
    ]
    print("| Limit | CPU | Peak memory |\n| --- | --- | --- |", flush=True)
    failed = 0
    for module, group in groupby(chosen, lambda row: TRIALS[row].function.__module__):
        with tempfile.TemporaryDirectory() as folder:
            environment = {**os.environ, "PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
            command = [sys.executable, "-m", __package__, "--child", module, *group]
            failed += abs(subprocess.run(command, cwd=folder, env=environment).returncode)
    print(f"\n{len(chosen) - failed} of {len(chosen)} held.")
    sys.exit(bool(failed or not chosen))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--slow", action="store_true")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_each(*options.child)
    else:
        main(options.words, options.slow)
