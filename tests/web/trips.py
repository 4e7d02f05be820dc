"""An app to serve. The first word of the user's message chooses what its model does.

It shares the folder `TRIPS` with the test. Effects go to the file `ledger` there, and the model
and the compensators stop at gates, which open when a file of their name appears.
"""

import os
import struct
import zlib
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import trio
from starlette.applications import Starlette
from starlette.routing import Mount

import trio_agents as ta
from trio_agents.deltas import ToolCallDelta
from trio_agents.events import PartialThinking
from trio_agents.stores import MemoryStore, SQLiteStore
from trio_agents.testing import Pause, ScriptedModel, tool_call
from trio_agents.web import AgentApp, ask_browser, operators

FOLDER = Path(os.environ.get("TRIPS", "."))
PASSWORD = "a-password-for-these-tests"
MARKUP = '<img src="chat.css" onerror="document.title = 1"><b>bold</b>\u2028end'
PASSAGE = "Trains run hourly. " * 30 + "The last one leaves at midnight."
MARKDOWN = """## Three ways to Munich

The **train** is the best fit [2]. See [the timetable](https://rail.example/times) or use `ICE 501`.

| Way | Time | Price |
| --- | --- | ---: |
| Train | 4 h 10 | €59 |
| Flight | 1 h 05 | €142 |

1. Book by *Friday*.
2. Bring your card.

```python
seat = book("ICE 501", window=True)  # [2]
```

![a map](https://maps.example/pixel.png) [this](javascript:alert(1)) <script>alert(1)</script>
"""
LONG_NAME = "transfer_between_accounts_and_notify_the_holder_of_both"


def _png():
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(
        b"\0" + b"".join(bytes([x, 120, y * 2]) for x in range(200)) for y in range(120)
    )
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 200, 120, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


PNG = _png()


def note(*words):
    with (FOLDER / "ledger").open("a") as ledger:
        print(*words, file=ledger)


async def gate(name):
    while not (FOLDER / name).exists():  # noqa: ASYNC110
        await trio.sleep(0.02)


@ta.tool
async def book(item: str, context: ta.ToolContext) -> dict[str, str]:
    await context.progress("holding")
    note("book", item)
    return {"booked": item}


@book.compensate(rewind_for=3600, when_unknown=True)
async def unbook(result: dict[str, str] | None, item: str) -> None:
    if item.startswith("slow"):
        await gate(item)
    if item.startswith("stuck") and not (FOLDER / item).exists():
        raise OSError("secret")
    note("unbook", item)


@ta.tool
async def mail(to: str) -> str:
    note("mail", to)
    return "sent"


@ta.tool(approval=True)
async def pay(item: str, euros: int) -> str:
    note("pay", item)
    return "paid"


@pay.compensate
async def refund(result: str, item: str) -> None:
    note("unpay", item)


@ta.tool(name=LONG_NAME, approval=True)
async def transfer(to: str, note: str) -> str:
    return "transferred"


@ta.tool(read_only=True)
async def draw() -> list[str | ta.Image]:
    return ["A map.", ta.Image(PNG, "image/png", name="map.png")]


@ta.tool(external=True)
async def locate(question: str) -> str: ...


async def approver(request):
    is_large = request.call.arguments.get("euros", 0) > 1000
    return ta.Park(approver="a manager") if is_large else await ask_browser(request)


class Notes:
    async def augment(self, message, history, invocation):
        sources = [
            ta.Content(MARKUP, source="javascript:alert(1)"),
            ta.Content(
                PASSAGE, source="https://rail.example/times", metadata={"heading": "Trains"}
            ),
        ]
        if not message.text.startswith(("trip", "plan", "look")):
            return message, []
        return ta.UserMessage([*message.parts, *[it.text for it in sources]]), sources


def in_pieces(index, item):
    """As some servers send it: in fragments, and with the same id every time."""
    return [ToolCallDelta(index, '{"item": ', "same", "book"), ToolCallDelta(index, f'"{item}"}}')]


def scripts(it):
    """`it` is the rest of the message. A path is a gate."""
    both = [PartialThinking("Two things."), "One ", "moment.", *in_pieces(0, f"{it}a")]
    both += in_pieces(1, f"{it}b")
    booking, held = tool_call("book", item=it), ["Waiting", Path(it or "-"), " is over."]
    fails_once = lambda error: ["Fine now."] if (FOLDER / it).exists() else [error]  # noqa: E731
    return {
        "trip": [both, in_pieces(0, f"{it}c"), ["All ", MARKUP]],
        "plan": [[PartialThinking("Compare them."), booking], [*MARKDOWN.splitlines(True)]],
        "wait": [both, ["Waiting", ToolCallDelta(0, '{"it', "same", "book"), Pause(3600)]],
        "book": [booking, [f"Booked {it}, answer ", os.urandom(2).hex()]],
        "hold": [booking, held],
        "mail": [[booking, tool_call("mail", to=it)], held],
        "stuck": [[booking, tool_call("book", item=f"stuck{it}")], ta.ModelError("secret")],
        "pay": [booking, tool_call("pay", item=it, euros=5), "Settled."],
        "payhold": [tool_call("pay", item=it, euros=5), held],
        "large": [booking, tool_call("pay", item=it, euros=5000), "Settled."],
        "mixed": [[tool_call("pay", item=it, euros=5), tool_call("locate", question="?")], "Both."],
        "transfer": [tool_call(LONG_NAME, to="DE89 3704 0044", note="rent\u202e for May"), "Sent."],
        "delegate": [tool_call("helper", task=f"look {it}"), ["Hourly [2]. ", *held]],
        "look": [booking, "They run hourly [2]."],
        "draw": [tool_call("draw"), "Here it is."],
        "locate": [tool_call("locate", question="Where are you?"), "Found."],
        "confetti": [tool_call("confetti", colour="red"), "Thrown."],
        "hang": [[Path(it or "-"), "At last."]],
        "limited": [fails_once(ta.RateLimitError("secret", retryable=True, retry_after=600))],
        "key": [fails_once(ta.AuthenticationError("secret", status=401))],
        "cut": [booking, ["Half an ", *fails_once(_CUT)]],
        "long": [_long(it)] if it in _LONG else [],
    }


_CUT = ta.IncompleteResponseError("secret", retryable=True, retry_after=600)
_LONG = {
    "prose": lambda n: f" word{n % 97}" + ("\n\n" if n % 60 == 59 else ""),
    "paragraph": lambda n: f" word{n % 97}",
    "code": lambda n: ("```\n" if not n else "") + f" x{n % 97}" + ("\n" if n % 8 == 7 else ""),
    "list": lambda n: ("\n- " if n % 10 == 0 else "") + f" **w{n % 97}**",
    "table": lambda n: (
        ("a|b|c|d\n-|-|-|-" if not n else "") + ("\n" if n % 4 == 0 else "|") + "cell"
    ),
}


def _long(kind):
    """20,000 tokens, at about 2,000 a second."""
    steps = [it for n in range(20_000) for it in [_LONG[kind](n), *[Pause(0.01)] * (n % 20 == 0)]]
    return [*steps, "\n\nThe end."]


def respond(request):
    said = [it for it in request.messages if isinstance(it, ta.UserMessage)]
    asked = [it for it in said if not it.text.startswith("also")][-1]
    start = max(at for at, it in enumerate(request.messages) if it is asked)
    rounds = sum(hasattr(it, "tool_calls") for it in request.messages[start:])
    word, _, rest = asked.text.partition("\n")[0].partition(" ")
    if rounds < len(script := scripts(rest).get(word, [])):
        return script[rounds]
    files = [f"{it.name} ({len(it.data)} bytes)" for it in said[-1].parts if hasattr(it, "data")]
    return " ".join(["You said:", said[-1].text, *files])


class Gated(list):
    """Steps that pause at each gate for as long as it is shut."""

    def __iter__(self):
        for step in super().__iter__():
            if isinstance(step, Path):
                (FOLDER / f"{step}.pid").write_text(str(os.getpid()))
                while not (FOLDER / step).exists():
                    yield Pause(0.02)
            else:
                yield step


def answer(request):
    return Gated(steps) if isinstance(steps := respond(request), list) else steps


def make_agent(store=None):
    helper = ta.Agent(
        ScriptedModel(answer, repeat=True), name="helper", tools=[book], retrieval=Notes()
    )
    return ta.Agent(
        ScriptedModel(answer, repeat=True),
        name="Trips",
        tools=[book, mail, pay, transfer, draw, locate, helper.as_tool()],
        retrieval=Notes(),
        approver=approver,
        store=store,
    )


agent = make_agent()


@asynccontextmanager
async def app():
    """`TRIPS_STORE` is a file's name or PostgreSQL's address."""
    where, opened = os.environ.get("TRIPS_STORE"), nullcontext(MemoryStore())
    if where and where.startswith("postgresql:"):
        opened = ta.stores.PostgresStore(where, dead_after=2)
    elif where:
        opened = SQLiteStore(FOLDER / where)
    async with opened as store:
        yield AgentApp(
            make_agent(store),
            token=os.environ.get("TRIPS_TOKEN"),
            console=operators({"maria": PASSWORD}),
            client_tools=True,
            client_context=True,
        )


def on_file():
    return AgentApp(make_agent(SQLiteStore(FOLDER / "db")))


def mounted():
    """It gets no lifespan events."""
    return Starlette(routes=[Mount("", AgentApp(agent))])
