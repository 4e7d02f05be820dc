"""The providers against their vendors' SDKs, and what hedging buys.

Run as `python -m tests.benchmarks.providers [stream] [history] [hedge] [wrappers]`.
`stream` needs openai, anthropic, google-genai and botocore. Times are the CPU time of the
client's thread, the least of three runs after a warm-up.
"""

import http.server
import random
import statistics
import sys
import threading
import time
from contextlib import contextmanager
from importlib.metadata import version

import trio
import trio.testing

from tests.support.protocols import ANTHROPIC, CHAT, GEMINI, KEY, PROTOCOLS, RESPONSES
from trio_agents import (
    AssistantMessage,
    ChatRequest,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from trio_agents.routing import Fallback, Hedge, Limiter
from trio_agents.testing import Pause, ScriptedModel

TOKENS = [f" word{n % 100}" for n in range(10_000)]
HI = ChatRequest([UserMessage("hi")])
MESSAGES = [{"role": "user", "content": "hi"}]
SDKS = {"OpenAIChat": "openai", "OpenAIResponses": "openai", "Anthropic": "anthropic"}
SDKS |= {"Gemini": "google-genai", "Bedrock": "botocore"}


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells):
    show(*cells)
    show(*["---"] * len(cells))


@contextmanager
def streaming_server(protocol):
    """Answers each request with all the tokens at once, one to an event and an HTTP chunk."""
    [head, *chunks] = protocol.stream(*protocol.events(TOKENS, []))
    answer = head + b"".join(chunks)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.wfile.write(answer)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *details: None  # An SDK may hang up at the end marker.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def least_ms(work):
    times = []
    for _ in range(4):
        began = time.thread_time()
        await work()
        times.append(time.thread_time() - began)
    return min(times[1:]) * 1000


def sdk_reader(protocol, url):
    """A function that gives the pieces of text, through the SDK's lowest streaming interface."""
    if protocol in (CHAT, RESPONSES):
        import openai

        client = openai.OpenAI(base_url=url, api_key=KEY)
        if protocol is CHAT:
            create = client.chat.completions.create
            return lambda: [
                choice.delta.content or ""
                for chunk in create(model="m", messages=MESSAGES, stream=True)
                for choice in chunk.choices
            ]
        return lambda: [
            event.delta
            for event in client.responses.create(model="m", input="hi", stream=True)
            if event.type == "response.output_text.delta"
        ]
    if protocol is ANTHROPIC:
        import anthropic

        create = anthropic.Anthropic(base_url=url, api_key=KEY).messages.create
        return lambda: [
            event.delta.text
            for event in create(model="m", max_tokens=9, messages=MESSAGES, stream=True)
            if event.type == "content_block_delta"
        ]
    if protocol is GEMINI:
        from google import genai

        client = genai.Client(api_key=KEY, http_options={"base_url": url})
        return lambda: [
            it.text for it in client.models.generate_content_stream(model="m", contents="hi")
        ]
    import botocore.session

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
    session = botocore.session.Session()
    client = session.create_client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    return lambda: [
        event["contentBlockDelta"]["delta"]["text"]
        for event in client.converse_stream(modelId="m")["stream"]
        if "contentBlockDelta" in event
    ]


async def read(model):
    async with model.stream(HI) as chunks:
        assert "".join([chunk.text async for chunk in chunks]) == "".join(TOKENS)


async def compare_with_sdk(protocol, url):
    pieces, package = sdk_reader(protocol, url), SDKS[protocol.kind]
    sdk = f"{package} {version(package).rpartition('.')[0]}"

    async def through_sdk():
        assert "".join(pieces()) == "".join(TOKENS)

    async with protocol.open(url) as model:
        ours, theirs = await least_ms(lambda: read(model)), await least_ms(through_sdk)
    show(f"`{protocol}`", f"{ours:.1f} ms", sdk, f"{theirs:.0f} ms", f"1/{theirs / ours:.0f}")


def stream():
    heading("Provider", "CPU", "SDK", "SDK's CPU", "Ratio")
    for protocol in PROTOCOLS:
        with streaming_server(protocol) as url:
            trio.run(compare_with_sdk, protocol, url)


async def compare_sizes(small, large):
    heading("Provider", f"{len(small):,} messages", f"{len(large):,} messages")
    for protocol in PROTOCOLS:
        async with protocol.open() as model:
            times = []
            for messages in (small, large):

                async def encode(model=model, messages=messages):
                    model.stream(ChatRequest(messages))  # It is not entered, so nothing is sent.

                times.append(await least_ms(encode))
        show(f"`{protocol}`", *[f"{it:.1f} ms" for it in times])


def history():
    def turn(n):
        call = AssistantMessage([ToolCall(f"call_{n}", "weather", {"city": "Ulm"})])
        result = ToolResultMessage(f"call_{n}", "weather", "rain " * 20)
        return [UserMessage("words " * 30), call, result, AssistantMessage("words " * 60)]

    trio.run(compare_sizes, *[[m for n in range(size) for m in turn(n)] for size in (250, 2500)])


async def simulate(delay):
    """A request begins after about a second, but one in twenty takes ten times as long."""
    rng, waits = random.Random(0), []

    def answer(request):
        return [Pause(rng.uniform(0.8, 1.2) * (10 if rng.random() < 0.05 else 1)), "ok"]

    inner = ScriptedModel(answer, repeat=True)
    model = inner if delay is None else Hedge(inner, delay=delay)

    async def timed():
        began = trio.current_time()
        await model.chat(HI)
        waits.append(trio.current_time() - began)

    async with trio.open_nursery() as nursery:
        for _ in range(5000):
            nursery.start_soon(timed)
    cuts, more = statistics.quantiles(waits, n=100), len(inner.requests) / len(waits) - 1
    show(
        f"{delay} s" if delay else "no hedge",
        f"{cuts[49]:.2f} s",
        f"{cuts[98]:.2f} s",
        f"{more:.1%}",
    )


def hedge():
    heading("`delay`", "p50", "p99", "Extra requests")
    for delay in (None, 1.0, 1.5, 3.0):
        trio.run(simulate, delay, clock=trio.testing.MockClock(autojump_threshold=0))


async def compare_wrappers():
    async def thousand(model):
        for _ in range(1000):
            async with model.stream(HI) as chunks:
                assert [chunk async for chunk in chunks]

    inner = ScriptedModel("ok", repeat=True)
    limiter = Limiter(inner, concurrency=9, requests_per_minute=10**6, tokens_per_minute=10**9)
    bare = await least_ms(lambda: thousand(inner))
    for model in (Fallback(inner, inner), limiter, Hedge(inner, delay=9)):
        added = await least_ms(lambda model=model: thousand(model)) - bare
        print(f"{type(model).__name__:16} adds {added:.0f} µs to a request")


def wrappers():
    trio.run(compare_wrappers)


if __name__ == "__main__":
    for part in (stream, history, hedge, wrappers):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
            print()
