"""What Anthropic would charge for input, by default and with our savings off. `python bill.py`

Nothing is timed. A token is four characters of a request's JSON.
"""

import json

import httpx

from trio_agents import Agent, Limits, ModelSettings
from trio_agents.memory import TokenWindow
from trio_agents.providers import Anthropic
from trio_agents.rag import Content, Retrieval

# From Anthropic's page on prompt caching: the prices against a plain token's, the shortest prefix
# that is cached, and how many blocks before a mark are searched for an earlier one.
WRITE, READ, SHORTEST, LOOK_BACK = 1.25, 0.1, 1024, 20


class Meter:
    """Answers each question after `rounds` tool calls, and adds up the bill."""

    def __init__(self, rounds):
        self.rounds, self.asked, self.total, self.cached = rounds, 0, 0.0, set()

    def __call__(self, request):
        body = json.loads(request.content)
        self.charge(body)
        self.asked += 1
        content, reason = {"type": "text", "text": "Here is how it works. " * 15}, "end_turn"
        if self.asked % (self.rounds + 1):
            call = {"id": f"t{self.asked}", "name": "read", "input": {"path": f"{self.asked}.py"}}
            content, reason = {"type": "tool_use", **call}, "tool_use"
        return httpx.Response(200, json={"content": [content], "stop_reason": reason})

    def charge(self, body):
        parts = [body.get("tools", []), body["system"], *[it["content"] for it in body["messages"]]]
        blocks = [
            block
            for part in parts
            for block in ([{"type": "text", "text": part}] if isinstance(part, str) else part)
        ]
        marked = [at for at, block in enumerate(blocks, 1) if block.pop("cache_control", None)]
        texts = [json.dumps(block, sort_keys=True) for block in blocks]

        def tokens(count):
            return sum(map(len, texts[:count])) / 4

        marked = [at for at in marked if tokens(at) >= SHORTEST]
        tried = {count for at in marked for count in range(max(at - LOOK_BACK, 0) + 1, at + 1)}
        hit = max([it for it in tried if hash(tuple(texts[:it])) in self.cached], default=0)
        last = max([hit, *marked])
        self.cached |= {hash(tuple(texts[:at])) for at in marked}
        self.total += READ * tokens(hit) + WRITE * (tokens(last) - tokens(hit))
        self.total += tokens(len(texts)) - tokens(last)


async def read(path: str) -> str:
    """Read a file."""
    return f"# {path}\n" + "total += price\n" * 200


async def search(query):
    return [Content(f"{n}. On {query} " + "A rule applies. " * 70) for n in range(5)]


# Questions, tool rounds for each, and the agent's parts.
JOBS = {
    "One call of 30 tool rounds": (1, 30, {"tools": [read]}),
    "80 turns with a tool round each": (80, 1, {"tools": [read]}),
    "25 turns with five passages each": (25, 0, {"retrieval": Retrieval([search])}),
}


def bill(questions, rounds, parts, *, saves):
    client = httpx.AsyncClient(transport=httpx.MockTransport(meter := Meter(rounds)))
    model = Anthropic("claude-sonnet-4-6", api_key="unused", http_client=client, streaming=False)
    agent = Agent(
        model,
        system="Keep to the handbook, and be kind. " * 200,
        settings=ModelSettings() if saves else ModelSettings(cache=False),
        window=TokenWindow(50_000, exact=not saves),
        limits=Limits(rounds=50),
        **parts,
    )
    for number in range(questions):
        agent.run_sync(f"What about case {number}?", conversation="c")
    assert meter.asked == questions * (rounds + 1)
    return meter.total / 1000


if __name__ == "__main__":
    for title, job in JOBS.items():
        default, off = bill(*job, saves=True), bill(*job, saves=False)
        print(f"| {title} | {default:,.0f} | {off:,.0f} | {off / default:.1f} |")
