"""The `trio-agents` command."""

import argparse
import io
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

from . import commands
from ._failures import report

__all__ = ["main"]


def _parser(first_word: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trio-agents", description="LLM agents on Trio that are safe to stop."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    found = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    names = [name for name in found if not name.startswith("_")]
    for name in [first_word] if first_word in names else names:
        command = import_module(f"{commands.__name__}.{name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(_run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser(words[0] if words else None).parse_args(words or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal cannot.
    try:
        code: int = args._run(args)
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
        return report(error)
    return code
