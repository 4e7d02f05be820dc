"""An agent that books, and then thinks for a while. As a script it is an MCP server."""

import sys

import trio

from trio_agents import Agent, ToolContext, ToolResultMessage, tool
from trio_agents.mcp import serve_stdio
from trio_agents.testing import Pause, ScriptedModel, tool_call


class Travel:
    def __init__(self, *answer, undo_seconds=0, undo_fails=False):
        self.seats, self.dependencies = [], []
        self.booked, self.undone = trio.Event(), trio.Event()
        self._undo_seconds, self._undo_fails = undo_seconds, undo_fails

        def script(request):
            done = isinstance(request.messages[-1], ToolResultMessage)
            return list(answer) if done else tool_call("book")

        self.model = ScriptedModel(script, repeat=True)
        self.agent = Agent(self.model, name="travel", tools=[self.book])

    @tool
    async def book(self, context: ToolContext) -> str:
        self.seats.append("12A")
        self.dependencies.append(context.dependencies)
        self.booked.set()
        return "12A"

    @book.compensate
    async def unbook(self, result):
        await trio.sleep(self._undo_seconds)
        self.undone.set()
        if self._undo_fails:
            raise OSError("secret")
        self.seats.remove(result)


async def main(report):
    travel = Travel(Pause(600), undo_seconds=0.3)
    await serve_stdio(travel.agent)
    await trio.Path(report).write_text(f"booked {travel.booked.is_set()}, left {travel.seats}")


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
