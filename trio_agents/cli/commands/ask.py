"""Answer a question from an index, and name the sources that the answer cites."""

import argparse
import sys

from ..._front.agent import Agent
from ..._vocabulary.requests import ModelSettings
from .._citations import citations
from .._models import add_model_arguments, chosen_model
from .._running import run_async
from .._terminal import EscapeFilter
from .._transcript import Transcript
from ._knowledge import (
    add_search_arguments,
    chosen_filter,
    chosen_index,
    chosen_retrieval,
    folder_names,
    require_passages,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)
    add_model_arguments(parser)
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest answer")


async def _ask(args: argparse.Namespace) -> None:
    async with chosen_index(args, create=False) as index:
        retrieval = chosen_retrieval(args, index)
        await require_passages(index, chosen_filter(args))
        folders = await folder_names(index)
        async with chosen_model(args) as model:
            agent = Agent(model, retrieval=retrieval)
            settings, clean = ModelSettings(max_tokens=args.max_tokens), EscapeFilter()
            async with agent.stream_text(args.question, settings=settings) as pieces:
                try:
                    async for piece in pieces:
                        print(clean(piece), end="", flush=True)
                finally:
                    print()
    result = pieces.result
    if lines := citations(result, folders):
        print("\nSources:", *lines, sep="\n")
    if not result.sources:
        print("\nNo passage was found, so this answer has no sources.")
    elif not result.cited:
        print("\nThe answer cites none of the passages that were found; search shows them.")
    sys.stdout.flush()
    Transcript(sys.stderr).note_cost(result.usage)


def run(args: argparse.Namespace) -> int:
    run_async(_ask, args)
    return 0
