"""An MCP server for the tests. It runs in the test's own loop, over HTTP, or as a script."""

import base64
import os
import sys

import trio
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

NAMES = ["book", "cancel", "seats", "wait", "picture", "full", "crash", "die", "pid"]
PAGE = 4


def text(words, **fields):
    return types.CallToolResult(content=[types.TextContent(text=words)], **fields)


class Airline:
    def __init__(self, on_call=None):
        self.names = list(NAMES)
        self.seats = []
        self.waiting, self.cancelled = trio.Event(), trio.Event()
        self.server = Server("airline", on_list_tools=self.list, on_call_tool=on_call or self.call)

    async def list(self, context, params):
        at = int(params.cursor) if params and params.cursor else 0
        schema = {"type": "object", "properties": {"flight": {"type": "string"}}}
        hints = types.ToolAnnotations(read_only_hint=True)
        return types.ListToolsResult(
            tools=[
                types.Tool(name=name, input_schema=schema, annotations=hints)
                for name in self.names[at : at + PAGE]
            ],
            next_cursor=str(at + PAGE) if at + PAGE < len(self.names) else None,
        )

    async def call(self, context, params):
        match params.name:
            case "book":
                self.seats.append(params.arguments["flight"])
                return text("booked", structured_content={"seat": params.arguments["flight"]})
            case "cancel":
                self.seats.remove(params.arguments["seat"])
            case "wait":
                await context.session.report_progress(1, 2, "waiting")
                self.waiting.set()
                try:
                    await trio.sleep_forever()
                finally:
                    self.cancelled.set()
            case "picture":
                data = base64.b64encode(b"x" * 2_000_000).decode()
                return types.CallToolResult(
                    content=[types.ImageContent(data=data, mime_type="image/png")]
                )
            case "full":
                return text("The flight is full.", is_error=True)
            case "crash":
                raise MCPError(types.INTERNAL_ERROR, "the database is down")
            case "die":
                os._exit(1)
            case "pid":
                return text(str(os.getpid()))
        return text(f"{params.name}: {self.seats}")

    async def serve(self, read, write):
        await self.server.run(read, write, self.server.create_initialization_options())


async def main():
    async with stdio_server() as streams:
        await Airline().serve(*streams)


COMMAND = (sys.executable, __file__)

if __name__ == "__main__":
    trio.run(main)
