"""Print the passages of an index that best answer a question."""

import argparse
import sys
import textwrap

from .._citations import citation
from .._running import run_async
from .._terminal import strip_escapes
from ._knowledge import add_search_arguments, chosen_index, chosen_retrieval, folder_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)


async def _search(args: argparse.Namespace) -> None:
    async with chosen_index(args, create=False) as index:
        contents = await chosen_retrieval(args, index)(args.question)
        folders = await folder_names(index)
    for number, content in enumerate(contents, 1):
        # Indented, so that a passage cannot pose as a citation.
        text = textwrap.indent(strip_escapes(content.text), "    ")
        print(f"{citation(number, content, folders)}\n{text}\n")
    if not contents:
        print(f"Nothing was found{' that matches --where' * bool(args.where)}.", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    run_async(_search, args)
    return 0
