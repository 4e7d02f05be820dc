"""Answer a question from an index, and name the sources."""

import argparse

import trio

from ... import rag
from ..._front.agent import Agent
from ..._vocabulary.errors import StoreError
from ..._vocabulary.requests import ModelSettings
from .._models import add_model_arguments, chosen_model
from .._terminal import EscapeFilter
from ._knowledge import add_search_arguments, chosen_index, chosen_retriever, citation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_search_arguments(parser)
    add_model_arguments(parser)
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest answer")


async def _ask(args: argparse.Namespace) -> None:
    async with chosen_index(args, create=False) as index:
        retrieval = rag.Retrieval([chosen_retriever(args, index)])
        if not await index.count():
            raise StoreError("the index is empty; trio-agents ingest fills it")
        async with chosen_model(args) as model:
            agent = Agent(model, retrieval=retrieval)
            settings, clean = ModelSettings(max_tokens=args.max_tokens), EscapeFilter()
            async with agent.stream_text(args.question, settings=settings) as pieces:
                try:
                    async for piece in pieces:
                        print(clean(piece), end="", flush=True)
                finally:
                    print()
    sources = pieces.result.sources
    print("\nSources:" if sources else "\nNo passage was found, so this answer has no sources.")
    for number, content in enumerate(sources, 1):
        print(citation(number, content))


def run(args: argparse.Namespace) -> int:
    trio.run(_ask, args)
    return 0
