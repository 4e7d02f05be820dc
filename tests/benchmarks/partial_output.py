"""CPU to read a large object as partial values: `python partial_output.py [--every-chunk]`.

Needs pydantic-ai-slim[openai] and uvloop. Both libraries read the same pieces of text, from a
server on loopback and then from a model in the process. `--every-chunk` also times pydantic-ai
with its debouncing off, which is slow.
"""

import asyncio
import json
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from sys import argv

from _cpu import cpu_seconds
from openai import AsyncOpenAI
from pydantic_ai import Agent as PeerAgent
from pydantic_ai import NativeOutput
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.providers.openai import OpenAIProvider

from trio_agents import Agent
from trio_agents.providers import OpenAIChat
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


@contextmanager
def serving(answer):
    """It writes bytes that were made beforehand, so it adds next to no CPU."""
    head = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
    choices = [{"delta": {"content": piece}} for piece in pieces_of(answer)]
    choices.append({"delta": {}, "finish_reason": "stop"})
    events = [json.dumps({**head, "choices": [{"index": 0, **choice}]}) for choice in choices]
    body = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(200)
            self.send_header("content-type", "text/event-stream")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


@asynccontextmanager
async def ours(answer, url):
    async def job():
        async with agent.stream("go", output=Catalogue) as events:
            async for value in events.partial_values():
                last = value
        assert events.output == answer
        assert len(last["items"]) == len(answer.items)

    scripted = ScriptedModel(pieces_of(answer), repeat=True)
    async with OpenAIChat("gpt-4o", base_url=url, api_key="unused") if url else scripted as model:
        agent = Agent(model)
        yield job


@asynccontextmanager
async def theirs(answer, url, **options):
    pieces = pieces_of(answer)

    async def stream(messages, info):
        for piece in pieces:
            await asyncio.sleep(0)
            yield piece

    async def job():
        async with agent.run_stream("go") as run:
            async for value in run.stream_output(**options):
                last = value
        assert last == answer

    async with AsyncOpenAI(base_url=url, api_key="unused") if url else nullcontext() as client:
        if url:
            model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
        else:
            profile = ModelProfile(supports_json_schema_output=True)
            model = FunctionModel(stream_function=stream, profile=profile)
        agent = PeerAgent(model, output_type=NativeOutput(Catalogue))
        yield job


def main():
    peers = {"pydantic-ai, a value each 0.1 s (its default)": {}}
    if "--every-chunk" in argv:
        peers["pydantic-ai, each chunk"] = {"debounce_by": None}
    print("| Model | trio_agents |", " | ".join(peers), "|\n" + "| --- " * (2 + len(peers)) + "|")
    answer = catalogue(100_000)
    with serving(answer) as served:
        for title, url in [("Over HTTP on loopback", served), ("In the process", None)]:
            entrants = {"trio_agents": partial(ours, answer, url)}
            entrants |= {name: partial(theirs, answer, url, **it) for name, it in peers.items()}
            us, *them = cpu_seconds(entrants, repeat=1).values()
            cells = [f"{1e3 * each:,.0f} (ratio {us / each:.2g})" for each in them]
            print(f"| {title} | {1e3 * us:.0f} |", " | ".join(cells), "|", flush=True)
    print("\n| Over HTTP | 100 KB | 1 MB |\n| --- | --- | --- |")
    for shape in ("array", "string"):
        cells = []
        for size in (100_000, 1_000_000):
            answer = catalogue(size, one_string=shape == "string")
            with serving(answer) as url:
                [us] = cpu_seconds({"trio_agents": partial(ours, answer, url)}, repeat=1).values()
            cells.append(f"{1e3 * us:.0f}")
        print(f"| One {shape} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
