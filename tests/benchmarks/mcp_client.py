"""CPU that `MCPTools` spends in this process, as a ratio to the SDK's client alone."""

import sys
import time
from pathlib import Path

import trio
from mcp import Client, StdioServerParameters

from trio_agents.mcp import MCPTools

AIRLINE = str(Path(__file__).parents[1] / "mcp" / "airline.py")


async def cpu(count, function, *args):
    await function(*args)
    began = time.process_time()
    for _ in range(count):
        await function(*args)
    return (time.process_time() - began) / count


async def main():
    parameters = StdioServerParameters(command=sys.executable, args=[AIRLINE])
    client = Client(parameters, validate_tool_results=False)
    async with client as sdk, MCPTools.stdio(sys.executable, AIRLINE) as ours:

        async def sdk_list(cursor=None):
            while cursor := (await sdk.list_tools(cursor=cursor)).next_cursor:
                pass

        for label, count, theirs, mine, args in [
            ("small result", 500, sdk.call_tool, ours.call, ["seats"]),
            ("2 MB image", 20, sdk.call_tool, ours.call, ["picture"]),
            ("list of 3 pages", 200, sdk_list, ours.list_tools, []),
        ]:
            alone, wrapped = await cpu(count, theirs, *args), await cpu(count, mine, *args)
            print(f"{label}: {wrapped * 1000:.2f} ms, {wrapped / alone:.2f} times the SDK's")


trio.run(main)
