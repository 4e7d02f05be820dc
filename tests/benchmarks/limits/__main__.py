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
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

from .trials import CLOCK, TRIALS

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


def run(module, row):
    importlib.import_module(module)
    trial = TRIALS[row]
    resource.setrlimit(resource.RLIMIT_DATA, (int(trial.gigabytes * 1e9),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (trial.cpu_seconds,) * 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    logging.getLogger().addHandler(logging.NullHandler())
    began = time.process_time()
    trio.run(trial.function, clock=CLOCK)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = time.process_time() - began + children.ru_utime + children.ru_stime
    # Our own `ru_maxrss` would start at the size of the parent.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(f"{seconds:.2f} s | {max(peak, children.ru_maxrss) / 1024:.0f} MiB")


def holds(row):
    command = [sys.executable, "-m", __package__, "--child", TRIALS[row].function.__module__, row]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            timeout=TRIALS[row].wall_seconds,
        )
    cost = "FAILED |" if done.returncode else done.stdout.decode().splitlines()[-1]
    print(f"| {row} | {cost} |", flush=True)
    return not done.returncode


def main(words, slow):
    for module in MODULES:
        importlib.import_module(f".{module}", __package__)
    if unmatched := sorted({row for _, row in rows()} ^ TRIALS.keys()):
        sys.exit(f"These lack either a row or a trial: {unmatched}")
    print("| Limit | CPU | Peak memory |\n| --- | --- | --- |", flush=True)
    results = []
    for heading, row in rows():
        if any(word.lower() in f"{heading}: {row}".lower() for word in words or [""]):
            if slow or not TRIALS[row].slow:
                results.append(holds(row))
            else:
                print(f"| {row} | only with `--slow` | |", flush=True)
    print(f"\n{sum(results)} of {len(results)} held.")
    sys.exit(not (results and all(results)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--slow", action="store_true")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run(*options.child)
    else:
        main(options.words, options.slow)
