"""An agent to serve. The user's message chooses what its model does."""

import trio

from trio_agents import Agent, Content, ModelError, ToolContext, UserMessage, tool
from trio_agents.deltas import ToolCallDelta
from trio_agents.events import PartialThinking
from trio_agents.testing import Pause, ScriptedModel, tool_call
from trio_agents.web import ask_browser

MARKUP = '<img src="chat.css" onerror="document.title = 1"><b>bold</b>\u2028**end**'


@tool
async def book(item: str, context: ToolContext) -> dict[str, str]:
    await context.progress("holding")
    await trio.sleep(0.05)
    return {"booked": item}


@book.compensate
async def unbook(result: dict[str, str], item: str) -> None:
    await trio.sleep(0.05)
    if item == "stuck":
        raise OSError("secret")
    print("undone", item, flush=True)


@tool(approval=True)
async def pay(amount: int) -> str:
    return "paid"


class Notes:
    async def augment(self, message, history, invocation):
        sources = [
            Content(MARKUP, source="javascript:alert(1)"),
            Content("Trains run hourly.", source="https://rail.example/times"),
        ]
        return message, sources if message.text == "trip" else []


def in_pieces(index, item):
    """As some servers send it: in fragments, and with the same id every time."""
    return [ToolCallDelta(index, '{"item": ', "same", "book"), ToolCallDelta(index, f'"{item}"}}')]


BOTH = [PartialThinking("Two things."), "One ", "moment.", *in_pieces(0, "a"), *in_pieces(1, "b")]
SCRIPTS = {
    "trip": [BOTH, in_pieces(0, "c"), ["All ", MARKUP]],
    "wait": [BOTH, ["Waiting", ToolCallDelta(0, '{"it', "same", "book"), Pause(3600)]],
    "stuck": [[*in_pieces(0, "a"), *in_pieces(1, "stuck")], ModelError("secret")],
    "pay": [tool_call("pay", amount=5), "Settled."],
    "delegate": [tool_call("helper", task="inner"), ["Waiting", Pause(3600)]],
    "inner": [tool_call("book", item="a"), "ok"],
}


def respond(request):
    messages = request.messages
    start = max(at for at, message in enumerate(messages) if isinstance(message, UserMessage))
    rounds = sum(hasattr(message, "tool_calls") for message in messages[start:])
    return SCRIPTS[messages[start].text][rounds]


helper = Agent(ScriptedModel(respond, repeat=True), name="helper", tools=[book])
agent = Agent(
    ScriptedModel(respond, repeat=True),
    name="Trips",
    tools=[book, pay, helper.as_tool()],
    retrieval=Notes(),
    approver=ask_browser,
)
