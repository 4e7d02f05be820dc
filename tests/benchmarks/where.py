"""Where the CPU goes on the yardstick: `python tests/benchmarks/where.py ../shared/yardstick`.

It samples the stack with `signal.ITIMER_PROF`, and charges each sample to the nearest layer.
"""

import importlib
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import trio

# The yardstick's scripts, with more calls so that there are enough samples.
WORKLOADS = {
    "call": ("t3-n200-p0", 20, 1000),
    "stream": ("t3-n200-p0", 10, 1000),
    "live": ("t3-n100-p20", 20, 10),
    "crowd": ("t3-n50-p40", 1000, 2),
}
LAYERS = {
    "Sockets": ("_http/connection.py", "_io_epoll.py"),
    "Trio's scheduler and scopes": ("/trio/",),
    "httpx": ("/httpx/",),
    "Our HTTP": ("trio_agents/_http/",),
    "Encoding and decoding": ("trio_agents/providers/", "assembly.py", "chunks.py"),
    "The runtime and the rest": ("trio_agents/", "contestants.py"),
}


def layer_of(frame):
    while frame:
        for layer, marks in LAYERS.items():
            if any(mark in frame.f_code.co_filename for mark in marks):
                return layer
        frame = frame.f_back


async def profile(contestant, url, workload):
    script, workers, calls = WORKLOADS[workload]
    frames = []
    async with contestant(url, script) as (call, stream):

        async def work():
            for _ in range(calls):
                await (call if workload == "call" else stream)()

        signal.signal(signal.SIGPROF, lambda _, at: frames.append((layer_of(at), at.f_code)))
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        start = time.process_time()
        async with trio.open_nursery() as nursery:
            for _ in range(workers):
                nursery.start_soon(work)
        signal.setitimer(signal.ITIMER_PROF, 0)
    each = (time.process_time() - start) * 1e6 / workers / calls
    layers = Counter(layer for layer, _ in frames)
    [(code, most)] = Counter(code for _, code in frames).most_common(1)
    shares = " | ".join(f"{layers[layer] / len(frames):.0%}" for layer in LAYERS)
    print(f"| `{workload}` | {each:.0f} | {shares} | {code.co_name}, {most / len(frames):.0%} |")


if __name__ == "__main__":
    sys.path.append(folder := sys.argv[1])
    ours = importlib.import_module("contestants").trio_agents
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    command = [sys.executable, Path(folder, "server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            address = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            print("| Workload | µs |", " | ".join(LAYERS), "| Dearest function |")
            for name in WORKLOADS:
                trio.run(profile, ours, address, name)
        finally:
            server.terminate()
