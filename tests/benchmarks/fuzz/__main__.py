"""Fuzzes every parser of ours: `python -m tests.benchmarks.fuzz [TARGET ...] [--seconds 60]`.

It needs atheris, and the `test` and `all` extras. A finding is an error that is not the parser's
own, a wrong result, an input that takes 2 s of CPU or 1 GiB, or one that costs over ten times as
much when a part of it is repeated four times as often. Each target keeps its corpus and findings
under `--folder`, and `--seconds 0` only tries those findings again.
"""

import argparse
import gc
import hashlib
import importlib
import inspect
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
import traceback
import zlib
from pathlib import Path

import atheris

from .mutation import mutate, pumped

PROTOCOLS = ["openai-chat", "openai-responses", "anthropic", "gemini", "bedrock"]
# Each target's module, and the packages whose coverage guides it.
TARGETS = {
    "http": ("replies", "_http providers mcp"),
    **dict.fromkeys(PROTOCOLS, ("replies", "_http providers _vocabulary")),
    "services": ("replies", "rag providers"),
    "arguments": ("texts", "_typing _tools"),
    "repairs": ("texts", "_typing _tools"),
    "text": ("texts", "_typing _vocabulary providers cli rag"),
    "messages": ("stored", "_vocabulary"),
    "ledger": ("stored", "_ledger"),
    **dict.fromkeys(["format-1", "facts", "turns"], ("stored", "_ledger _runtime stores")),
    "web": ("uploads", "web"),
    "documents": ("uploads", "rag"),
}
MAX_BYTES = 12_000
MAX_SECONDS = 2.0


def cost(parse, data):
    began = time.process_time()
    parse(data)
    return time.process_time() - began


class Judge:
    """Notes each distinct finding and goes on, as libFuzzer would stop at the first."""

    def __init__(self, parse, folder):
        self.parse, self.folder = parse, folder
        self.findings, self.inputs, self.slowest = set(), 0, 0.0

    def check_growth(self, data):
        if (small := cost(self.parse, pumped(data, 20_000))) > 0.1:
            large = cost(self.parse, pumped(data, 80_000))
            assert large < 10 * small, f"four times the input took {small:.2f} s to {large:.2f} s"

    def __call__(self, data):
        self.inputs += 1
        try:
            self.slowest = max(self.slowest, spent := cost(self.parse, data))
            assert spent < MAX_SECONDS, f"it took {spent:.1f} s"
            if zlib.crc32(data) % 64 == 0:
                self.check_growth(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [it for it in frames if "trio_agents" in it.filename] or frames
            key = f"{type(error).__name__} at {Path(ours[-1].filename).name}:{ours[-1].lineno}"
            if key not in self.findings:
                self.findings.add(key)
                (file := self.folder / hashlib.sha1(data).hexdigest()[:12]).write_bytes(data)
                print(f"FINDING {key}: {error!r:.200}\n  in {file}", file=sys.stderr)


def fuzz(name, folder, seconds):
    module, packages = TARGETS[name]
    corpus, findings = folder / name / "corpus", folder / name / "findings"
    corpus.mkdir(parents=True, exist_ok=True)
    findings.mkdir(exist_ok=True)
    logging.disable()
    guides = tuple(f"trio_agents.{package}" for package in packages.split())
    parse, seeds = importlib.import_module(f".{module}", __package__).TARGETS[name]
    for number, seed in enumerate(seeds()):
        parse(seed)  # This also loads what is imported on use.
        (corpus / f"seed-{number}").write_bytes(seed)
    judge, began = Judge(parse, findings), time.process_time()
    for file in sorted(findings.iterdir()):
        judge(file.read_bytes())
    instrument(guides)

    def one(data):
        if (spent := time.process_time() - began) < seconds:
            return judge(data)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        cells = f"{spent:.0f} s | {judge.inputs:,} | {judge.slowest:.2f} s | {peak:.0f} MiB"
        print(f"| `{name}` | {cells} | {len(judge.findings)} |", flush=True)
        os._exit(bool(judge.findings))  # libFuzzer counts only wall time, and never returns.

    flags = f"-verbosity=0 -timeout=60 -rss_limit_mb=1024 -max_len={MAX_BYTES}".split()
    flags.append(f"-artifact_prefix={findings}/")
    atheris.Setup([sys.argv[0], *flags, str(corpus)], one, custom_mutator=mutate)
    atheris.Fuzz()


def instrument(packages):
    """atheris's import hook takes only top-level names, and the runtime would slow each input."""
    for function in filter(inspect.isfunction, gc.get_objects()):
        is_written = "trio_agents" in function.__code__.co_filename  # attrs makes the others.
        if is_written and (function.__module__ or "").startswith(packages):
            atheris.instrument_func(function)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, help="of CPU, for each target")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "trio-fuzz"))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        fuzz(options.child, options.folder, options.seconds)
    print("| Target | CPU | Inputs | Slowest input | Peak memory | Findings |")
    print("| --- | --- | --- | --- | --- | --- |", flush=True)
    command = [sys.executable, "-m", __package__, *sys.argv[1:], "--child"]
    codes = [subprocess.run([*command, name]).returncode for name in options.targets or TARGETS]
    sys.exit(any(codes))
