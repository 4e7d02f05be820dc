"""CPU to read a large object as partial values. Needs pydantic-ai-slim and uvloop.

Both models are in the process, and give the same pieces of text. `--every-chunk` also times
pydantic-ai with its debouncing off, which takes minutes.
"""

import asyncio
import json
import sys
from contextlib import nullcontext
from dataclasses import dataclass

from _cpu import cpu_seconds, report
from pydantic_ai import Agent as PeerAgent
from pydantic_ai import NativeOutput
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.profiles import ModelProfile

from trio_agents import Agent
from trio_agents.testing import ScriptedModel

PIECE = 16


@dataclass
class Item:
    id: int
    name: str = ""
    note: str = ""


@dataclass
class Catalogue:
    items: list[Item]


def catalogue(size, *, one_string=False):
    if one_string:
        return Catalogue([Item(0, "long", "word " * (size // 5))])
    return Catalogue([Item(n, f"item {n:05}", "a few words about it") for n in range(size // 68)])


def pieces_of(answer):
    text = json.dumps(answer, default=vars)
    return [text[at : at + PIECE] for at in range(0, len(text), PIECE)]


def ours(answer):
    agent = Agent(ScriptedModel(pieces_of(answer), repeat=True))

    async def job():
        async with agent.stream("go", output=Catalogue) as events:
            async for value in events.partial_values():
                last = value
        assert events.output == answer
        assert len(last["items"]) == len(answer.items)

    return lambda: nullcontext(job)


def theirs(answer, **options):
    pieces = pieces_of(answer)

    async def stream(messages, info):
        for piece in pieces:
            await asyncio.sleep(0)
            yield piece

    profile = ModelProfile(supports_json_schema_output=True)
    model = FunctionModel(stream_function=stream, profile=profile)
    agent = PeerAgent(model, output_type=NativeOutput(Catalogue))

    async def job():
        async with agent.run_stream("go") as run:
            async for value in run.stream_output(**options):
                last = value
        assert last == answer

    return lambda: nullcontext(job)


def main():
    answer = catalogue(100_000)
    entrants = {"trio_agents": ours(answer), "pydantic-ai, a value each 0.1 s": theirs(answer)}
    report("100 KB", cpu_seconds(entrants), 1e3, "ms")
    if "--every-chunk" in sys.argv:
        entrants = {"trio_agents": ours(answer), "pydantic-ai": theirs(answer, debounce_by=None)}
        report("100 KB, a value for each chunk", cpu_seconds(entrants, repeat=1), 1e3, "ms")
    growth = {
        f"trio_agents, {size // 1000} KB {shape}": ours(
            catalogue(size, one_string=shape == "string")
        )
        for shape in ("array", "string")
        for size in (100_000, 1_000_000)
    }
    report("Growth", cpu_seconds(growth, repeat=1), 1e3, "ms")


if __name__ == "__main__":
    main()
