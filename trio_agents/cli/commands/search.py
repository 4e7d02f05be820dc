"""Print the passages of an index that best answer a question."""

import argparse
import sys
import textwrap
from collections.abc import Sequence

import trio

from ... import rag
from .._terminal import strip_escapes
from ._knowledge import add_search_arguments, chosen_index, chosen_retriever, citation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)


async def _search(args: argparse.Namespace) -> Sequence[rag.Content]:
    async with chosen_index(args, create=False) as index:
        return await chosen_retriever(args, index)(rag.Query(args.question))


def run(args: argparse.Namespace) -> int:
    contents = trio.run(_search, args)
    for number, content in enumerate(contents, 1):
        # Indented, so that a passage cannot pose as a citation.
        text = textwrap.indent(strip_escapes(content.text), "    ")
        print(f"{citation(number, content)}\n{text}\n")
    if not contents:
        print("Nothing was found.", file=sys.stderr)
    return 0
