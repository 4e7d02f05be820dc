"""The jobs of `wide.py` through each edge. `python wide_edges.py peers|growth [EDGE] [JOB ...]`

`peers` sets the cheapest peer beside each job, and `growth` a tenth of the job. Each contestant has
a process of its own, whose CPU is the figure, and every answer is checked. It needs Linux, and
`pip install "pydantic-ai-slim[openai,ag-ui,mcp,cli]" "agno[os,agui,mcp]" openai-agents
"langchain[mcp,openai]" openinference-instrumentation-agno opentelemetry-sdk uvicorn uvloop`
beside the `all` extra.
"""

import gc
import http.client
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import run

import _edge_peers as edges
import uvloop
from _chat_server import ANSWER, running
from _peers import PEERS, Job
from wide import JOBS

SECONDS = 0.15  # A job is repeated until it has taken this much CPU.
TRACED = 8  # Which copies of a large value are alive together depends on the order of tasks.


def by_line(job, send, receive):
    return lambda number: send("go") or receive().strip()


def by_mcp(job, send, receive):
    def request(id, method, **params):
        send(json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}))
        while (reply := json.loads(receive())).get("id") != id:
            pass
        return reply["result"]

    client = {"name": "client", "version": "1"}
    request("hello", "initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
    send(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}))
    call = partial(request, method="tools/call", name="ask", arguments={"prompt": "go"})
    return lambda number: call(number)["content"][0]["text"]


def ag_ui_body(job, thread):
    source = {"type": "data", "value": job.picture_url.partition(",")[2], "mimeType": "image/png"}
    content = [{"type": "text", "text": "go"}, {"type": "image", "source": source}]
    messages = [*job.history, {"role": "user", "content": content if job.image else "go"}]
    messages = [{"id": str(id), **message} for id, message in enumerate(messages)]
    empty = {"tools": [], "context": [], "state": {}, "forwardedProps": {}}
    return {"threadId": thread, "runId": thread, "messages": messages, **empty}


def ai_sdk_body(job, thread):
    messages = [
        {"id": str(id), "role": it["role"], "parts": [{"type": "text", "text": it["content"]}]}
        for id, it in enumerate([*job.history, {"role": "user", "content": "go"}])
    ]
    if job.image:
        file = {"type": "file", "url": job.picture_url, "mediaType": "image/png"}
        messages[-1]["parts"].append(file)
    return {"id": thread, "trigger": "submit-message", "messages": messages}


def by_http(path, body, text_kind, result_kind, job, send, receive):
    connection = http.client.HTTPConnection("127.0.0.1", int(receive()))

    def ask(number):
        sent = json.dumps(body(job, str(number)))
        connection.request("POST", path, sent, {"content-type": "application/json"})
        lines = connection.getresponse().read().splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        results = [str(it) for it in events if it["type"] == result_kind]
        expected = "".join(ANSWER) if job.depth else "r" * job.result
        assert sum(expected in it for it in results) == job.rounds, lines[-3:]
        return "".join(it["delta"] for it in events if it["type"] == text_kind)

    return ask


by_ag_ui = partial(by_http, "/ag-ui", ag_ui_body, "TEXT_MESSAGE_CONTENT", "TOOL_CALL_RESULT")
by_ai_sdk = partial(by_http, "/ai-sdk", ai_sdk_body, "text-delta", "tool-output-available")


def live(contestant, stdin, stdout, meter):
    def answer():
        while True:
            meter.send(meter.recv()())

    os.dup2(stdin, 0), os.dup2(stdout, 1)
    sys.stdin = os.fdopen(0)
    threading.Thread(target=answer, daemon=True).start()
    contestant()


@contextmanager
def forked(client, contestant, url, job):
    """Gives a function that has the contestant do the job, and one that runs code beside it."""
    (stdin, requests), (replies, stdout), (near, far) = os.pipe(), os.pipe(), multiprocessing.Pipe()
    arguments = partial(contestant, url, job), stdin, stdout, far
    process = multiprocessing.get_context("fork").Process(target=live, args=arguments)
    process.start()
    os.close(stdin), os.close(stdout)
    with open(requests, "w", buffering=1) as sent, open(replies) as received:
        try:
            ask = client(job, partial(print, file=sent), received.readline)
            yield ask, lambda function: near.send(function) or near.recv()
        finally:
            process.kill()


def served(client, contestant, url, job, *, memory=False, to_beat=math.inf):
    """The CPU of one job, and its peak of allocated memory, after a job to warm up."""
    with forked(client, contestant, url, job) as (ask, there):

        def cpu(number):
            start = there(time.process_time)
            assert (answer := ask(number)) == "".join(ANSWER), answer
            return there(time.process_time) - start

        if (first := cpu(0)) > 2 * to_beat + 0.5:  # More than warming up could explain.
            return first, None
        taken = []
        while len(taken) < edges.MOST_CALLS - 1 - TRACED and sum(taken) < SECONDS:
            taken.append(cpu(len(taken) + 1))
        if memory:
            there(tracemalloc.start)
            for number in range(TRACED):
                cpu(len(taken) + 1 + number)
        return statistics.mean(taken), there(tracemalloc.get_traced_memory)[1]


def started(command, url, job, **_):
    """The CPU and the peak resident size of a whole command, whose tools are an MCP server's."""
    with tempfile.TemporaryDirectory() as home:
        file, tally = Path(home, "servers.json"), Path(home, "tally")
        program, *args = edges.tools_command(job, str(tally))
        file.write_text(json.dumps({"mcpServers": {"s": {"command": program, "args": args}}}))
        words = command.format(script=job.script, url=url, file=file).split()
        env = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "unused", "HOME": home}
        done = run([sys.executable, "-c", METERED, *words], env=env, input=b"", capture_output=True)
        assert "".join(ANSWER).encode() in done.stdout, done.stderr[-999:]
        assert len(tally.read_bytes()) == job.rounds
        return [float(word) for word in done.stdout.split()[-2:]]


METERED = """
import atexit, runpy, sys, time
peak = lambda: open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
atexit.register(lambda: print(time.process_time(), peak()))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
CLI = {
    "ours": "trio_agents chat --model openai:{script} --base-url {url} --mcp {file} --allow * go",
    "pydantic_ai": "pydantic_ai --model openai-chat:{script} --mcp-config {file} --no-stream go",
}
# How to measure, whom, and the sizes that the edge has no way to carry.
EDGES = {
    "AG-UI": (partial(served, by_ag_ui), edges.AG_UI, ()),
    "AI SDK": (partial(served, by_ai_sdk), edges.AI_SDK, ()),
    "asyncio": (partial(served, by_line), edges.BRIDGE, ()),
    "MCP client": (partial(served, by_line), edges.MCP_CLIENT, ("depth",)),
    "MCP server": (partial(served, by_mcp), edges.MCP_SERVER, ("messages", "image")),
    "OpenTelemetry": (partial(served, by_line), edges.traces(content=False), ()),
    "traced content": (partial(served, by_line), edges.traces(content=True), ()),
    "CLI": (started, CLI, ("messages", "depth", "rounds")),
}


def peers(measure, contestants, url, size, job):
    ours, ms = [], {}
    for name, contestant in contestants.items():
        if name.startswith("ours"):
            ours.append(1000 * measure(contestant, url, job)[0])
        elif not (job.image and contestant is edges.MCP_CLIENT["openai_agents"]):  # It drops it.
            to_beat = min(ms.values(), default=math.inf) / 1000
            ms[name] = 1000 * measure(contestant, url, job, to_beat=to_beat)[0]
    best = min(ms, key=ms.get)
    ratios = " / ".join(f"{ms[best] / it:.1f}" for it in ours)
    return " / ".join(f"{it:.2f}" for it in ours), f"{ms[best]:.1f} ({best})", ratios


def growth(measure, contestants, url, size, job):
    small, large = job.tenfold(size)
    less, more = (measure(contestants["ours"], url, it, memory=True) for it in (small, large))
    sizes = f"{getattr(small, size):,} to {getattr(large, size):,}"
    return sizes, f"{more[0] / less[0]:.1f}", f"{more[1] / less[1]:.1f}"


def main(table, *words):
    row, headings = {
        "peers": (peers, "trio_agents, ms | Cheapest peer, ms | Ratio"),
        "growth": (growth, "Sizes | Times the CPU | Times the memory"),
    }[table]

    def chosen(names):
        return [name for name in names if any(word in name for word in words)] or names

    print(f"| Edge | Job | {headings} |\n{'| --- ' * 5}|", flush=True)
    with running() as url:
        for peer in PEERS:  # What they import on first use is then imported only once.
            uvloop.run(peer(url, Job())())
        gc.freeze()  # No contestant's collector walks the others' modules.
        for edge in chosen(EDGES):
            measure, contestants, lacks = EDGES[edge]
            for title in chosen(JOBS):
                size, job, _ = JOBS[title]
                if size not in lacks:
                    cells = row(measure, contestants, url, size, job)
                    print("|", " | ".join([edge, title, *cells]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
