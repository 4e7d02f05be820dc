"""The jobs of `wide.py` on the other four providers. `python wide_providers.py [survey] [WORD ...]`

Words choose providers and jobs. Each job runs beside the peers that came near to being the cheapest
at it, and `survey` finds those, by timing every peer that speaks the protocol for some minutes.
It needs uvloop, agno, aiobotocore, openai-agents, langchain, langchain-openai, langchain-anthropic,
langchain-google-genai, langchain-aws and pydantic-ai-slim[openai,anthropic,google,bedrock].
"""

import asyncio
import sys
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import product

import _peers
import trio
from _cpu import cpu_seconds, peak_bytes
from _provider_peers import NAMES, Opened, ProviderJob
from _provider_server import running
from wide import JOBS, checked

PATIENCE = 8
# The cheapest peers in `survey`, by provider and size, where agno does not lead by a tenth.
CONTENDERS = {
    ("OpenAIResponses", "arguments"): ["agno", "openai_agents"],
    ("OpenAIResponses", "image"): ["agno", "openai_agents"],
    ("Anthropic", "messages"): ["langchain"],
    ("Anthropic", "arguments"): ["agno", "pydantic_ai"],
    ("Anthropic", "image"): ["agno", "pydantic_ai"],
    ("Gemini", "messages"): ["pydantic_ai"],
    ("Gemini", "image"): ["agno", "pydantic_ai"],
    ("Gemini", "rounds"): ["pydantic_ai"],
    ("Bedrock", "image"): ["agno", "pydantic_ai"],
}


@asynccontextmanager
async def contestant(library, url, job):
    async with Opened() as opened:
        if (library, job.provider) == ("agno", "Bedrock"):
            await opened.open_bedrock(job.address(url))
        yield checked(getattr(_peers, library)(url, replace(job, opened=opened)))


def growth(url, size, job, times):
    """Our time and memory for ten times the size, as multiples."""
    small, large = job.tenfold(size)
    ours = {
        f"trio_agents {it}": partial(contestant, "trio_agents", url, it) for it in (small, large)
    }
    less, more = cpu_seconds(ours, times=times * 3).values()
    least, most = (trio.run(peak_bytes, make()) for make in ours.values())
    return more / less, most / least


def row(url, size, job, times):
    libraries = ["trio_agents", *CONTENDERS.get((job.provider, size), ["agno"])]
    taken = cpu_seconds({it: partial(contestant, it, url, job) for it in libraries}, times=times)
    ours = taken.pop("trio_agents")
    best = min(taken, key=taken.get)
    figures = [f"{it:.1f}" for it in (taken[best] / ours, *growth(url, size, job, times))]
    return [f"{1000 * ours:.2f}", f"{1000 * taken[best]:.1f} ({best})", *figures]


def survey(url, size, job, times):
    """One timing of each peer, which is given up if a run takes over `PATIENCE` seconds."""

    @asynccontextmanager
    async def hurried(library):
        async with contestant(library, url, job) as run:
            yield lambda: asyncio.wait_for(run(), PATIENCE)

    def milliseconds(library):
        if library == "openai_agents" and job.provider != "OpenAIResponses":
            return ""  # It reaches other vendors only through a third library.
        try:
            taken = cpu_seconds({library: partial(hurried, library)}, times=times, repeat=1)
        except TimeoutError:
            return "gave up"
        return f"{1000 * taken[library]:.1f}"

    return [milliseconds(peer.__name__) for peer in _peers.PEERS]


def chosen(names, words):
    return [name for name in names if any(word in name for word in words)] or names


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    words = sys.argv[1:]
    measure, heads = row, ["Ours", "Peer", "Ratio", "Time, tenfold", "Memory, tenfold"]
    if "survey" in words:
        measure, heads = survey, [peer.__name__ for peer in _peers.PEERS]
    show("Provider", "Job", *heads)
    show(*["---"] * (2 + len(heads)))
    with running() as address:
        for provider, title in product(chosen(NAMES, words), chosen(JOBS, words)):
            size, job, times = JOBS[title]
            job = ProviderJob(**asdict(job), provider=provider)
            show(f"`{provider}`", title, *measure(address, size, job, times))
